"""The part of our `Trainer` that scores each row of a pipeline once, and gives results by row."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional as F

from streamtok.integrations.accelerator import EvaluationLoader
from streamtok.integrations.causal_lm import scores_filler
from streamtok.rows.collate import IGNORED_LABEL


class EvaluatingTrainer(transformers.Trainer):
    _evaluation: EvaluationLoader | None = None
    _scores: Tensor
    """This process's summed loss in an evaluation, and how many targets that is over."""

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Report the mean loss per target. The mean over batches would vary with their size."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        gather = partial(dataloader.gather, use_gather_object=self.args.eval_use_gather_object)
        self._scores = torch.zeros(2, device=self.args.device)
        # Each process's loss is to be the mean over its own targets.
        averages = self.args.average_tokens_across_devices and self.args.world_size == 1
        with (
            patch.object(self.args, "average_tokens_across_devices", averages),
            patch.multiple(self, _evaluation=dataloader, gather_function=gather),
            patch.object(self.args, "per_device_eval_batch_size", dataloader.pipeline.batch_size),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        total, num_targets = self.accelerator.gather(self._scores[None]).sum(0).tolist()
        key = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if output.metrics is not None and num_targets:
            output.metrics[key] = total / num_targets
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        count = self._count_scored(inputs)  # First, as context parallelism cuts them up in place.
        loss, logits, labels = super().prediction_step(model, dict(inputs), *args, **kwargs)
        real_rows, num_rows = self._evaluation.counts, self._evaluation.batch_rows
        if scores_filler(inputs) and min(real_rows) < num_rows:
            # A process that has only filler keeps one row, since the others wait for its pass.
            stop = max(1, real_rows[self._evaluation.pipeline.rank])
            real = recursively_apply(lambda values: values[:stop], inputs)
            loss = super().prediction_step(model, real, *args, **kwargs)[0]
        if loss is not None and count is not None:
            self._scores += torch.stack([loss.float().where(count > 0, 0) * count, count.float()])
        if logits is None or "input_ids" not in inputs:
            return loss, logits, labels
        # Undo the two special layouts: rows joined into one, and rows without their last column.
        shape = inputs["input_ids"].shape

        def by_row(values: Tensor) -> Tensor:
            is_joined = shape[0] == 1 and values.shape[:2] == shape
            return values.reshape(num_rows, -1, *values.shape[2:]) if is_joined else values

        logits, labels = recursively_apply(by_row, (logits, labels))
        inputs.update(recursively_apply(by_row, inputs))
        if "shift_labels" in inputs and isinstance(logits, Tensor):
            labels = F.pad(inputs["shift_labels"], (1, 0), value=IGNORED_LABEL)
            logits = F.pad(logits, (0, 0, 0, labels.shape[1] - logits.shape[1]))
        return loss, logits, labels

    def _count_scored(self, inputs: dict[str, Any]) -> Tensor | None:
        """Return how many things a batch's loss is the mean of."""
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not isinstance(labels, Tensor):
            return None
        is_shifted_later = self._loss_shifts_labels and "shift_labels" not in inputs
        return ((labels[..., 1:] if is_shifted_later else labels) != IGNORED_LABEL).sum()

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is divided by this, so a step with no target would make it NaN."""
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if isinstance(count, Tensor) and self._evaluation is not None:
            # It was divided among the peers, but tensor-parallel ones each score the whole batch.
            count = count * self.get_tp_size()
        return count.where(count > 0, 1) if isinstance(count, Tensor) else count
