"""Our `Trainer`'s loops over pipelines: where training resumes, and what an evaluation scores."""

import json
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from streamtok.errors import CheckpointError
from streamtok.integrations import cursor
from streamtok.integrations.accelerator import EvaluationLoader, TrainingLoader
from streamtok.integrations.causal_lm import scores_filler
from streamtok.pipeline import Pipeline
from streamtok.rows.collate import IGNORED_LABEL

_STATE_FILE = "streamtok.json"
# Were one of these renamed, our override would go unused and resuming would silently go wrong.
_RESUME_HOOKS = "_init_training_state", "get_batch_samples", "get_resumed_dataloader"


class LoopingTrainer(transformers.Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [name for name in _RESUME_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, "
                "which resuming a pipeline needs. Upgrade streamtok, or install a version of "
                "transformers that has it."
            )
        super().__init__(*args, **kwargs)
        self._loader: TrainingLoader | None = None
        self._first_epoch = self._first_step = 0
        self._schedule: dict[str, Any] = {}
        """The sizes that `max_steps` was worked out for, and what was added to it."""
        self._fetched_at: dict[int, int] = {}
        """The pipeline's step before the latest fetch, under the trainer's step at that time."""
        self._evaluation: EvaluationLoader | None = None
        self._scores = torch.zeros(2)
        """An evaluation's summed loss, and how many targets that is over."""

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._fetched_at = {self.state.global_step: self._loader.pipeline.step}
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._loader is not None and self.args.should_save:
            pipeline, global_step = self._loader.pipeline, self.state.global_step
            # A signal, or a callback that stops training, can save between fetching and stepping.
            step = self._fetched_at.get(global_step, pipeline.step)
            progress = {"first_epoch": self._first_epoch, "schedule": self._schedule}
            saved = cursor.state_at(pipeline, step) | progress
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            # Before the trainer's own files, so that a checkpoint which has those has this.
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _saved_state(self, checkpoint: Path | None) -> dict[str, Any] | None:
        if checkpoint is None or self.args.ignore_data_skip:
            return None
        try:
            return json.loads((checkpoint / _STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{checkpoint} has no readable {_STATE_FILE}, so which rows were trained on is "
                "unknown. Pass ignore_data_skip=True to go on from where the pipeline stands."
            ) from error

    def _position(self, pipeline: Pipeline, checkpoint: Path | None, saved: Any) -> None:
        self._first_epoch, self._first_step, self._fetched_at = pipeline.epoch, 0, {}
        self._schedule = {}
        if checkpoint is not None:
            trainer_state = checkpoint / transformers.trainer.TRAINER_STATE_NAME
            self._first_step = json.loads(trainer_state.read_bytes())["global_step"]
        if saved is not None:
            cursor.resume(pipeline, saved)
            self._first_epoch, self._schedule = saved["first_epoch"], saved["schedule"]

    # The trainer works out its epoch from its step, which is wrong once the global batch size has
    # changed. These two ask the pipeline instead.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, TrainingLoader):
            return values
        num_epochs, epoch_steps, *others, max_steps = values
        if not dataloader.is_endless:
            self._fit_schedule(dataloader.pipeline, epoch_steps)
            if args.max_steps < 0:
                max_steps += self._schedule["added"]
            num_epochs = math.ceil((max_steps - self._schedule["surplus"]) / epoch_steps)
        if args.max_steps > 0 and dataloader.pipeline._run.timeline.skips:
            num_epochs = sys.maxsize  # Some are short, so leave the stopping to max_steps.
        if self._first_step >= max_steps:
            num_epochs = 0  # The trainer would take one more step before it noticed.
        return (num_epochs, epoch_steps, *others, max_steps)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        by_step = super()._init_training_state(*args, **kwargs)
        if self._loader is None or self._loader.is_endless:
            return by_step
        pipeline = self._loader.pipeline
        return pipeline.epoch - self._first_epoch, cursor.batches_done_in_epoch(pipeline)

    def _fit_schedule(self, pipeline: Pipeline, epoch_steps: int) -> None:
        """Work out how many more steps the run has taken than today's sizes would have needed."""
        sizes = [pipeline.batch_size * pipeline.world_size, self.args.gradient_accumulation_steps]
        # Only at new sizes, or resuming after skipped steps would shorten the schedule.
        if self._schedule.get("sizes") != sizes:
            steps_before = (pipeline.epoch - self._first_epoch) * epoch_steps
            surplus = self._first_step - steps_before - cursor.steps_done_in_epoch(pipeline)
            added = 0 if self._first_step and self.args.ignore_data_skip else surplus
            self._schedule = {"sizes": sizes, "surplus": surplus, "added": added}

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
            patch.object(self, "_evaluation", dataloader),
            patch.object(self, "gather_function", gather),
            patch.object(self.args, "per_device_eval_batch_size", dataloader.pipeline.batch_size),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        total, num_targets = self._scores.tolist()
        key = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if output.metrics is not None and num_targets:
            output.metrics[key] = total / num_targets
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        loss, logits, labels = super().prediction_step(model, dict(inputs), *args, **kwargs)
        real_rows, num_rows = self._evaluation.counts, self._evaluation.batch_rows
        if scores_filler(inputs) and min(real_rows) < num_rows:
            # A process that has only filler keeps one row, since the others wait for its pass.
            stop = max(1, real_rows[self._evaluation.pipeline.rank])
            real = recursively_apply(lambda values: values[:stop], inputs)
            loss = super().prediction_step(model, real, *args, **kwargs)[0]
        if loss is not None and (count := self._count_scored(inputs)) is not None:
            score = torch.stack([loss.float(), count.float()])
            losses, counts = self.accelerator.gather(score[None]).unbind(1)
            total = (losses * counts).where(counts > 0, 0).sum()
            self._scores += torch.stack([total, counts.sum()])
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
        if labels is None:
            return None
        is_shifted_later = self._loss_shifts_labels and "shift_labels" not in inputs
        return ((labels[..., 1:] if is_shifted_later else labels) != IGNORED_LABEL).sum()

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is divided by this, so a step with no target would make it NaN."""
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if isinstance(count, Tensor) and self._evaluation is not None:
            count = count * self._evaluation.peers  # It was divided, as if gathered from them all.
        return count.where(count > 0, 1) if isinstance(count, Tensor) else count
