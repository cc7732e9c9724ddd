"""Pipelines for the Hugging Face `Trainer`, and `prepare_pipeline` for Accelerate."""

import json
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from streamtok.batch import Batch
from streamtok.corpus import Corpus
from streamtok.corpus.vocabulary import describe_vocabulary, require_one_vocabulary
from streamtok.errors import CheckpointError
from streamtok.integrations import cursor
from streamtok.integrations.accelerator import (
    EvaluationLoader,
    TrainingLoader,
    count_peers,
    deepspeed_config,
    prepare_pipeline,
)
from streamtok.integrations.causal_lm import model_inputs, scores_filler
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows
from streamtok.rows.collate import IGNORED_LABEL

__all__ = ["Trainer", "model_inputs", "prepare_pipeline"]

_STATE_FILE = "streamtok.json"
# Were one of these renamed, our override would go unused and resuming would silently go wrong.
_RESUME_HOOKS = (
    "_get_num_items_in_batch",
    "_init_training_state",
    "_save_checkpoint",
    "get_batch_samples",
    "get_resumed_dataloader",
    "set_initial_training_values",
)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    A pipeline decides its own batch size, order and sharding. Each checkpoint holds its state, and
    resuming reads none of the batches before it. An endless pipeline needs `max_steps`. Evaluation
    and prediction take each row of a pipeline once, in stored order, and leave its cursor alone.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if missing := [name for name in _RESUME_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(
                f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, "
                "which resuming a pipeline needs. Upgrade streamtok, or install a version of "
                "transformers that has it."
            )
        super().__init__(*args, **kwargs)
        self._loader: TrainingLoader | None = None
        self._evaluation: EvaluationLoader | None = None
        self._first_epoch = self._first_step = 0
        self._keeps_schedule = False
        self._schedule: dict[str, Any] = {}
        """The sizes that `max_steps` was worked out for, and what was added to it."""
        self._first_batch: dict[int, int] = {}
        """The pipeline's step before the latest fetch, under the trainer's step at that time."""
        self._scores = torch.zeros(2)
        """An evaluation's summed loss, and how many targets that is over."""

    def _arguments(self, batch: Batch) -> dict[str, Any]:
        own_loss = self.label_smoother is not None or self.compute_loss_func is not None
        return model_inputs(batch, self.model_wrapped, own_loss=own_loss)

    def _wiring(self) -> tuple[Any, ...]:
        return self.accelerator, self._arguments, count_peers(self.accelerator, self.model_wrapped)

    # Training

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        pipeline = self.train_dataset
        if isinstance(pipeline, Pipeline):
            cursor.begin_run(pipeline)
            self._check_arguments(pipeline)
            self._check_tokenizer(pipeline)
            self._adopt_batch_size(pipeline)
            self._check_evaluations()
            checkpoint = resume_from_checkpoint
            if checkpoint is True:
                checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
            self._position(pipeline, Path(checkpoint) if checkpoint else None)
            cursor.check_epochs_alike(pipeline)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Pipeline):
            self._refuse_unbatched(self.train_dataset)
            self._loader = None
            return super().get_train_dataloader()
        self._loader = TrainingLoader(self.train_dataset, *self._wiring())
        return self._loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._first_batch = {self.state.global_step: self._loader.pipeline.step}
        return super().get_batch_samples(*args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is divided by this, so a step with no target would make it NaN."""
        count = super()._get_num_items_in_batch(*args, **kwargs)
        return count.where(count > 0, 1) if isinstance(count, Tensor) else count

    def _check_arguments(self, pipeline: Pipeline) -> None:
        """Refuse the arguments that ask for other data than the pipeline gives."""
        args = self.args
        if args.data_seed not in (None, pipeline.seed):
            raise ValueError(
                f"data_seed is {args.data_seed}, but the order comes from the pipeline's seed, "
                f"{pipeline.seed}. Build the pipeline with seed={args.data_seed}."
            )
        if args.train_sampling_strategy != "random":
            raise ValueError(
                "The pipeline decides the order, so leave out train_sampling_strategy. For the "
                "stored order build it with shuffle=False, and to save padding use st.packed."
            )
        others = [own for own in self._evaluations() if not isinstance(own, Pipeline)]
        if not others and not self._only_pads(self.data_collator):
            raise ValueError(
                "A pipeline's batches do not go through data_collator, so what it does to them "
                "would be left undone. Leave it out, and give the pipeline stages=[...], or pass "
                "it to st.records(dataset, collate=...)."
            )

    def _check_tokenizer(self, pipeline: Pipeline) -> None:
        recorded = [own for corpus in pipeline.rows.corpora for own in corpus.tokenizers]
        tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
        recorded = [(where, record) for where, record in recorded if "vocabulary" in record]
        if recorded and hasattr(tokenizer, "backend_tokenizer"):
            vocabulary = describe_vocabulary(tokenizer.backend_tokenizer.to_str())
            own = {"name": tokenizer.name_or_path, "vocabulary": vocabulary}
            require_one_vocabulary([*recorded, ("the model's text", own)])

    def _only_pads(self, collator: Any) -> bool:
        kind = type(collator)
        if kind is transformers.DataCollatorForLanguageModeling:
            return not collator.mlm
        return collator is transformers.default_data_collator or kind in (
            transformers.DefaultDataCollator,
            transformers.DataCollatorWithPadding,
            transformers.DataCollatorForSeq2Seq,
        )

    def _adopt_batch_size(self, pipeline: Pipeline) -> None:
        args, size = self.args, pipeline.batch_size
        default = transformers.TrainingArguments.per_device_train_batch_size
        if args.auto_find_batch_size or args.per_device_train_batch_size not in (default, size):
            raise ValueError(
                f"The pipeline's batch_size, {size}, is the one that counts. Leave "
                "per_device_train_batch_size and auto_find_batch_size out of the arguments."
            )
        args.per_device_train_batch_size = self._train_batch_size = size
        if deepspeed := deepspeed_config(self.accelerator):
            # Its "auto" sizes were filled in from the arguments, before the pipeline was known.
            deepspeed["train_micro_batch_size_per_gpu"] = size
            deepspeed["train_batch_size"] = (
                size * args.gradient_accumulation_steps * args.world_size
            )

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
        with cursor.moved_by_trainer(pipeline):
            pipeline.load_state_dict(saved)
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

    def _evaluations(self) -> list[Any]:
        given: Any = self.eval_dataset
        return [] if given is None else list(given.values()) if isinstance(given, dict) else [given]

    def _check_evaluations(self) -> None:
        """Fail now, and not hours into the run."""
        for dataset in self._evaluations() if self.args.eval_strategy != "no" else []:
            self._refuse_unbatched(dataset)
            if isinstance(dataset, Pipeline):
                EvaluationLoader(dataset, *self._wiring())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]  # type: ignore[index]
        if isinstance(chosen, Pipeline):
            return EvaluationLoader(chosen, *self._wiring())
        self._refuse_unbatched(chosen)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Pipeline):
            return EvaluationLoader(test_dataset, *self._wiring())
        self._refuse_unbatched(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Report the mean loss per target. The mean over batches would vary with their size."""
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        own = self.args
        usual = self.gather_function, own.per_device_eval_batch_size
        gather = partial(dataloader.gather, use_gather_object=own.eval_use_gather_object)
        self.gather_function = gather
        own.per_device_eval_batch_size = dataloader.pipeline.batch_size
        self._evaluation, self._scores = dataloader, torch.zeros(2, device=own.device)
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._evaluation = None
            self.gather_function, own.per_device_eval_batch_size = usual
        total, num_targets = self._scores.tolist()
        key = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if output.metrics is not None and num_targets:
            output.metrics[key] = total / num_targets
        return output

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        loss, logits, labels = super().prediction_step(model, dict(inputs), *args, **kwargs)
        if scores_filler(inputs) and (real := self._evaluation.without_filler(inputs)):
            loss = super().prediction_step(model, real, *args, **kwargs)[0]
        if loss is not None and (count := self._count_scored(inputs)) is not None:
            own = torch.stack([loss.float(), count.float()])
            losses, counts = self.accelerator.gather(own[None]).unbind(1)
            weights = counts.mean().expand_as(counts) if self._divides_by_all() else counts
            total = (losses * weights).where(weights > 0, 0).sum()
            self._scores += torch.stack([total, counts.sum()])
        if logits is None or "input_ids" not in inputs:
            return loss, logits, labels
        # Undo the two special layouts: rows joined into one, and rows without their last column.
        shape, num_rows = inputs["input_ids"].shape, self._evaluation.batch_rows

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

    def _divides_by_all(self) -> bool:
        """Whether an evaluation step divides its loss by the mean count of all processes."""
        takes_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        return bool(takes_count and self.args.average_tokens_across_devices)

    @staticmethod
    def _refuse_unbatched(dataset: object) -> None:
        if isinstance(dataset, Rows | Corpus):
            raise TypeError(
                f"The Trainer takes a Pipeline, not {type(dataset).__name__}. Pass "
                "st.Pipeline(rows, batch_size), with rows such as st.windows(corpus, seq_len)."
            )
