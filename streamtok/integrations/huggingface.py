"""Pipelines for the Hugging Face `Trainer` and for Accelerate.

Both shard and skip through a `DataLoader`. A pipeline is sharded already and resumes by itself, so
they are given a plain iterable instead.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streamtok.corpus import Corpus
from streamtok.errors import CheckpointError
from streamtok.integrations import cursor
from streamtok.integrations.causal_lm import model_inputs
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows
from streamtok.rows.collate import IGNORED_LABEL

__all__ = ["Trainer", "model_inputs", "prepare_pipeline"]

_STATE_FILE = "streamtok.json"
# Were one of these renamed, our override would go unused and resuming would silently go wrong.
_RESUME_HOOKS = (
    "_init_training_state",
    "_save_checkpoint",
    "get_batch_samples",
    "get_resumed_dataloader",
    "set_initial_training_values",
)


def prepare_pipeline(
    pipeline: Pipeline, accelerator: Accelerator, model: nn.Module, *, evaluation: bool = False
) -> "_Loader":
    """Do for a pipeline what `accelerator.prepare` does for a `DataLoader`.

    The result is an iterable, with a length if the pipeline ends. It yields `model_inputs` on the
    accelerator's device, tells `accelerator.accumulate` where an epoch ends, and is part of
    `accelerator.save_state` and `load_state`.

    Args:
        pipeline: The batches.
        accelerator: The accelerator that runs the loop.
        model: The model, as `accelerator.prepare` returned it.
        evaluation: If true, every loop gives the same batches, and no state is saved.
    """
    config = accelerator.parallelism_config
    peers = config.tp_size * config.cp_size if config else 1
    cursor.check_ranks(pipeline, accelerator.num_processes // peers)
    if not evaluation:
        accelerator.register_for_checkpointing(pipeline)
    return _Loader(pipeline, accelerator, model, evaluation=evaluation)


class _Loader(DataLoaderStateMixin):  # type: ignore[misc]
    """A pipeline's batches, as a model's arguments. It fetches none ahead."""

    def __init__(
        self, pipeline: Pipeline, accelerator: Accelerator, model: nn.Module, *, evaluation: bool
    ) -> None:
        if evaluation:
            cursor.check_evaluation(pipeline)
        if pipeline.world_size > 1 and cursor.keeps_short_batches(pipeline):
            raise ValueError(
                'With last_batch="keep" some ranks get short or empty batches, which cannot be '
                'gathered. Use last_batch="pad", which also counts every row once.'
            )
        self.pipeline, self.model, self.dataset = pipeline, model, pipeline.rows
        self.gradient_state = accelerator.gradient_state
        self.is_endless = cursor.is_endless(pipeline)
        self._device, self._evaluation = accelerator.device, evaluation

    def __len__(self) -> int:
        if self.is_endless:
            raise TypeError("An endless pipeline has no length.")
        return len(self.pipeline)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pipeline = self.pipeline
        # After a break, go on at the cursor. A new loop would leave the rest of the epoch behind.
        pipeline.seek(0 if self._evaluation else pipeline.step)
        self.begin()
        try:
            epoch = pipeline.epoch
            for batch in pipeline:
                self.end_of_dataloader = not self.is_endless and pipeline.epoch != epoch
                yield model_inputs(send_to_device(batch, self._device), self.model)
        finally:
            self.end()


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    A pipeline decides its own batch size, order and sharding. Each checkpoint holds its state, and
    resuming reads none of the batches before it. An endless pipeline needs `max_steps`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [name for name in _RESUME_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, "
                "which resuming a pipeline needs. Upgrade streamtok, or install a version of "
                "transformers that has it."
            )
        super().__init__(*args, **kwargs)
        self._loader: _Loader | None = None
        self._first_epoch = self._first_step = 0
        self._keeps_schedule = False
        self._schedule: dict[str, Any] = {}
        """The sizes that `max_steps` was worked out for, and what was added to it."""
        self._first_batch: dict[int, int] = {}
        """The pipeline's step before the latest fetch, under the trainer's step at that time."""
        self._scores: Tensor | None = None

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        pipeline = self.train_dataset
        if isinstance(pipeline, Pipeline):
            self._adopt_batch_size(pipeline)
            self._check_evaluations()
            checkpoint = resume_from_checkpoint
            if checkpoint is True:
                checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
            self._position(pipeline, Path(checkpoint) if checkpoint else None)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Pipeline):
            _refuse_unbatched(self.train_dataset)
            self._loader = None
            return super().get_train_dataloader()
        self._loader = self._loader_of(self.train_dataset, evaluation=False)
        return self._loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Loader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._loader.model = self.model_wrapped
            self._first_batch = {self.state.global_step: self._loader.pipeline.step}
        return super().get_batch_samples(*args, **kwargs)

    def _adopt_batch_size(self, pipeline: Pipeline) -> None:
        args = self.args
        default = transformers.TrainingArguments.per_device_train_batch_size
        agrees = args.per_device_train_batch_size in (default, pipeline.batch_size)
        if args.auto_find_batch_size or not agrees:
            raise ValueError(
                f"The pipeline's batch_size, {pipeline.batch_size}, is the one that counts. Leave "
                "per_device_train_batch_size and auto_find_batch_size out of the arguments."
            )
        args.per_device_train_batch_size = self._train_batch_size = pipeline.batch_size

    def _loader_of(self, pipeline: Pipeline, *, evaluation: bool) -> _Loader:
        if evaluation:
            cursor.check_evaluation(pipeline, self.train_dataset)
        peers = self.get_tp_size() * self.get_cp_size()
        cursor.check_ranks(pipeline, self.args.world_size // peers)
        return _Loader(pipeline, self.accelerator, self.model_wrapped, evaluation=evaluation)

    # Checkpoints

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._loader is not None and self.args.should_save:
            pipeline, global_step = self._loader.pipeline, self.state.global_step
            # A signal, or a callback that stops training, can save between fetching and stepping.
            step = self._first_batch.get(global_step, pipeline.step)
            own = {"first_epoch": self._first_epoch, "schedule": self._schedule}
            saved = cursor.state_at(pipeline, step) | own
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            # Before the trainer's own files, so that a checkpoint which has those has this.
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _position(self, pipeline: Pipeline, checkpoint: Path | None) -> None:
        self._first_epoch, self._first_step, self._first_batch = pipeline.epoch, 0, {}
        self._schedule = {}
        self._keeps_schedule = checkpoint is not None and self.args.ignore_data_skip
        if checkpoint is None:
            return
        trainer_state = checkpoint / transformers.trainer.TRAINER_STATE_NAME
        self._first_step = json.loads(trainer_state.read_bytes())["global_step"]
        if self.args.ignore_data_skip:
            return
        try:
            saved = json.loads((checkpoint / _STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{checkpoint} has no readable {_STATE_FILE}, so which rows were trained on is "
                "unknown. Pass ignore_data_skip=True to go on from where the pipeline stands."
            ) from error
        pipeline.load_state_dict(saved)
        self._first_epoch, self._schedule = saved["first_epoch"], saved["schedule"]

    # The trainer works out its epoch from its step, which is wrong once the global batch size has
    # changed. These two ask the pipeline instead.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, _Loader):
            return values
        num_epochs, epoch_steps, *others, max_steps = values
        if not dataloader.is_endless:
            self._fit_schedule(dataloader.pipeline, epoch_steps)
            if args.max_steps < 0:
                max_steps += self._schedule["added"]
            num_epochs = math.ceil((max_steps - self._schedule["surplus"]) / epoch_steps)
        if args.max_steps > 0 and cursor.has_skips(dataloader.pipeline):
            num_epochs = sys.maxsize  # Some are short, so leave the stopping to max_steps.
        if self._first_step >= max_steps:
            num_epochs = 0  # The trainer would take one more step before it noticed.
        return (num_epochs, epoch_steps, *others, max_steps)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        by_step = super()._init_training_state(*args, **kwargs)
        if self._loader is None or self._loader.is_endless:
            return by_step
        epochs_done, steps_done = self._progress(self._loader.pipeline)
        return epochs_done, steps_done * self.args.gradient_accumulation_steps

    def _fit_schedule(self, pipeline: Pipeline, epoch_steps: int) -> None:
        """Work out how many more steps the run has taken than today's sizes would have needed."""
        sizes = [pipeline.batch_size * pipeline.world_size, self.args.gradient_accumulation_steps]
        # Only at new sizes, or resuming after skipped steps would shorten the schedule.
        if self._schedule.get("sizes") != sizes:
            epochs_done, steps_done = self._progress(pipeline)
            surplus = self._first_step - (epochs_done * epoch_steps + steps_done)
            added = 0 if self._keeps_schedule else surplus
            self._schedule = {"sizes": sizes, "surplus": surplus, "added": added}

    def _progress(self, pipeline: Pipeline) -> tuple[int, int]:
        """Return the epochs done, and the optimizer steps in this one, at today's batch size."""
        accumulated = self.args.gradient_accumulation_steps
        steps_done = cursor.steps_done_in_epoch(pipeline) // accumulated
        return pipeline.epoch - self._first_epoch, steps_done

    # Evaluation

    def _check_evaluations(self) -> None:
        """Fail now, and not hours into the run."""
        if self.args.eval_strategy != "no":
            given: Any = self.eval_dataset
            for dataset in given.values() if isinstance(given, dict) else [given]:
                _refuse_unbatched(dataset)
                if isinstance(dataset, Pipeline):
                    self._loader_of(dataset, evaluation=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]  # type: ignore[index]
        if isinstance(chosen, Pipeline):
            return self._loader_of(chosen, evaluation=True)
        _refuse_unbatched(chosen)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Pipeline):
            return self._loader_of(test_dataset, evaluation=True)
        _refuse_unbatched(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Report the mean loss per target. The mean over batches would vary with their size."""
        if not isinstance(dataloader, _Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._scores = scores = torch.zeros(2, device=self.args.device)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._scores = None
        total, num_targets = scores.tolist()
        if output.metrics is not None and num_targets:
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = total / num_targets
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        labels = inputs.get("labels")
        result = super().prediction_step(model, inputs, *args, **kwargs)
        if self._scores is not None and result[0] is not None and labels is not None:
            count = (labels[..., 1:] if self._loss_shifts_labels else labels) != IGNORED_LABEL
            own = torch.stack([result[0].float(), count.sum().float()])
            losses, counts = self.accelerator.gather(own[None]).unbind(1)
            divides_by_all = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
            shared = divides_by_all and self.args.average_tokens_across_devices
            weights = counts.mean().expand_as(counts) if shared else counts
            total = (losses * weights).where(weights > 0, 0).sum()
            self._scores += torch.stack([total, counts.sum()])
        return result


def _refuse_unbatched(dataset: object) -> None:
    if isinstance(dataset, Rows | Corpus):
        raise TypeError(
            f"The Trainer takes a Pipeline, not {type(dataset).__name__}. Pass "
            "st.Pipeline(rows, batch_size), with rows such as st.windows(corpus, seq_len)."
        )
