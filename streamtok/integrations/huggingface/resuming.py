"""The part of our `Trainer` that keeps a pipeline's state in checkpoints, and resumes from it."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from streamtok.errors import CheckpointError
from streamtok.integrations import cursor
from streamtok.integrations.accelerator import TrainingLoader
from streamtok.pipeline import Pipeline

_STATE_FILE = "streamtok.json"
# Were one of these renamed, our override would go unused and resuming would silently go wrong.
_RESUME_HOOKS = "_init_training_state", "get_batch_samples", "get_resumed_dataloader"


class ResumingTrainer(transformers.Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [name for name in _RESUME_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, "
                "which resuming needs. Upgrade streamtok, or use another version of transformers."
            )
        super().__init__(*args, **kwargs)
        self._loader: TrainingLoader | None = None
        self._first_epoch = self._first_step = 0
        self._schedule: dict[str, Any] = {}
        """The sizes that `max_steps` was worked out for, and what was added to it."""
        self._fetched_at: dict[int, int] = {}
        """The pipeline's step before the latest fetch, under the trainer's step at that time."""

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
