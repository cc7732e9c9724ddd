"""Pipelines for Lightning: a data module that keeps its checkpoints and its epochs in step."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

import lightning as L
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from streamtok.batch import Batch
from streamtok.errors import CheckpointError
from streamtok.integrations import cursor
from streamtok.integrations.causal_lm import model_inputs
from streamtok.pipeline import Pipeline
from streamtok.rows.collate import IGNORED_LABEL

__all__ = ["PipelineDataModule", "model_inputs"]

_Source: TypeAlias = Pipeline | Callable[[], Pipeline]


class PipelineDataModule(L.LightningDataModule):
    """Feeds pipelines to a Lightning `Trainer`, and keeps the training one in its checkpoints.

    A checkpoint points at the first batch that has not reached the weights. A trainer that has not
    trained yet starts at step 0, or where `seek` or `load_state_dict` last put the pipeline.
    Validation, testing and prediction take each row once, in stored order.

    Args:
        train: A pipeline, or a function of no arguments that builds one. A function is called once
            the processes have started, so it can use `data_ranks`.
        val: The same, for validation. Or a dict of those by name, such as one for each source.
        test: As `val`, for testing.
        predict: As `train`, for `trainer.predict`, which returns every process's results in order.
        resume_data: If false, training goes on from where `train` stands, whatever the checkpoint
            says. That is for moving a run to other data.
    """

    def __init__(
        self,
        train: _Source | None = None,
        *,
        val: _Source | Mapping[str, _Source] | None = None,
        test: _Source | Mapping[str, _Source] | None = None,
        predict: _Source | None = None,
        resume_data: bool = True,
    ) -> None:
        super().__init__()
        self._sources: dict[tuple[str, str | None], _Source] = {}
        for use, given in ("train", train), ("val", val), ("test", test), ("predict", predict):
            if given is None:
                continue
            has_names = isinstance(given, Mapping) and use in ("val", "test")
            named: Any = given if has_names else {None: given}
            for name, source in named.items():
                if not (isinstance(source, Pipeline) or callable(source)):
                    raise TypeError(f"{use} must be a Pipeline, not {type(source).__name__}.")
                self._sources[use, name] = source
        self._resume_data = resume_data
        self._training: _Training | None = None

    def setup(self, stage: str) -> None:
        trainer: Any = self.trainer
        self.teardown(stage)  # Lightning does not, after an exception.
        if stage == "fit":
            pipeline = self._built("train")
            if trainer.global_step == 0:
                cursor.begin_run(pipeline)
            _agree_on_steps(pipeline, trainer)
            cursor.check_epochs_alike(pipeline)
            self._training = _Training(pipeline, trainer, resumes=self._resume_data)
            # First, so that it has counted a batch by the time another callback saves.
            trainer.callbacks.insert(0, self._training)
        elif stage == "predict":
            # Last, so that a prediction writer still gets only its own process's results.
            trainer.callbacks.append(_JoinedPredictions())

    def teardown(self, stage: str) -> None:
        trainer: Any = self.trainer
        ours = _Training | _JoinedPredictions
        trainer.callbacks = [added for added in trainer.callbacks if not isinstance(added, ours)]
        for source in self._sources.values():
            if isinstance(source, Pipeline):
                source.close()

    def train_dataloader(self) -> Any:
        assert self._training is not None
        return _TrainingBatches(self._training)

    def val_dataloader(self) -> Any:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_batches("test")

    def predict_dataloader(self) -> Any:
        return _EvaluationBatches(self._built("predict"), pads=False)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._training is None else self._training.trained_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._training is not None and self.trainer and self.trainer.state.fn == "fit":
            self._training.resume(state_dict)

    def _evaluation_batches(self, use: str) -> Any:
        assert self.trainer is not None
        # Only these let a process run fewer batches than the others.
        may_skip = type(self.trainer.strategy) in (DDPStrategy, SingleDeviceStrategy)
        loaders: dict[str | None, Any] = {}
        for name in [key[1] for key in self._sources if key[0] == use]:
            pipeline = self._built(use, name)
            short = _EvaluationBatches(pipeline, pads=False)
            # A process with no batch at all would log nothing, and the others would wait for it.
            fits = short.is_even or (may_skip and len(pipeline.rows) >= pipeline.world_size)
            pads = pipeline.last_batch == "pad" or not fits
            loaders[name] = _EvaluationBatches(pipeline, pads=True) if pads else short
        return loaders.get(None, loaders or [])

    def _built(self, use: str, name: str | None = None) -> Pipeline:
        if (source := self._sources.get((use, name))) is None:
            raise ValueError(f"This PipelineDataModule was given no pipeline to {use} on.")
        pipeline = source if isinstance(source, Pipeline) else source()
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"{use} must return a Pipeline, not {type(pipeline).__name__}.")
        self._sources[use, name] = pipeline
        assert self.trainer is not None
        replicas = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        cursor.check_ranks(pipeline, replicas["rank"], replicas["num_replicas"])
        pipeline._deliver_on(self.trainer.strategy.root_device)
        return pipeline


def _agree_on_steps(pipeline: Pipeline, trainer: Any) -> None:
    """Make the pipeline's steps the optimizer's, unless Lightning cuts those in its own way."""
    if not trainer.lightning_module.automatic_optimization:
        return
    accumulation = max(trainer.accumulate_grad_batches, pipeline.accumulation)
    limit, is_endless = trainer.limit_train_batches, cursor.is_endless(pipeline)
    is_even = limit % accumulation == 0 and (is_endless or len(pipeline) % accumulation == 0)
    fits = limit >= 1 if type(limit) is float else is_even
    varies = any(isinstance(added, GradientAccumulationScheduler) for added in trainer.callbacks)
    if fits and not varies:
        trainer.accumulate_grad_batches = cursor.agree_on_accumulation(
            pipeline, trainer.accumulate_grad_batches
        )
    elif cursor.agree_on_accumulation(pipeline, 1) > 1:
        raise ValueError(
            "limit_train_batches or a GradientAccumulationScheduler would end optimizer steps "
            "inside the pipeline's. Set accumulate_grad_batches in place of global_batch_size."
        )


class _Training(L.Callback):
    """Follows which steps have reached the weights.

    A pipeline's own state points at its step's start only until the step's last batch is fetched.
    Lightning fetches that while it trains on the one before, and may fail or stop in between.
    """

    def __init__(self, pipeline: Pipeline, trainer: L.Trainer, *, resumes: bool) -> None:
        self.pipeline = pipeline
        self.is_endless = cursor.is_endless(pipeline)
        self._trained_step = self._next_step = pipeline.step
        self._resumes, self._has_resumed = resumes, False
        self._trainer = trainer
        self._global_step = 0
        self._epoch_has_ended = False
        step_arguments = inspect.signature(trainer.lightning_module.training_step).parameters
        self._takes_iterator = "dataloader_iter" in step_arguments
        self._fetched: deque[int] = deque()
        """For each batch that Lightning holds and has not finished, the step after it."""

    def batches(self) -> Iterator[Batch]:
        if self._trainer.overfit_batches:  # type: ignore[attr-defined]
            self._rewind(0)
        elif self._fetched:
            self._rewind(self._next_step)
        while True:
            self.pipeline.close()  # Lightning may still hold the last epoch's iterator.
            epoch = self.pipeline.epoch
            for batch in self.pipeline:
                self._epoch_has_ended = self.pipeline.epoch != epoch
                self._fetched.append(self.pipeline.step)
                yield batch
            if self._shares_epochs() or cursor.steps_left(self.pipeline) == 0:
                return

    def trained_state(self) -> dict[str, Any]:
        return cursor.state_at(self.pipeline, self._trained_step)

    def resume(self, state: Mapping[str, Any]) -> None:
        if self._resumes:
            with cursor.moved_by_trainer(self.pipeline):
                self.pipeline.load_state_dict(state)
            self._trained_step, self._has_resumed = self.pipeline.step, True
            self._rewind(self._trained_step)

    def _rewind(self, step: int) -> None:
        with cursor.moved_by_trainer(self.pipeline):
            self.pipeline.seek(step)
        self._next_step = step
        self._fetched.clear()

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._global_step = trainer.global_step

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        """Lightning steps and validates by its count of batches, which skips leave short."""
        if self._epoch_has_ended and self._shares_epochs() and not self._takes_iterator:
            progress = trainer.fit_loop.epoch_loop.batch_progress
            missing = int(trainer.num_training_batches) - progress.current.ready
            for name, count in vars(progress.current).items():
                setattr(progress.current, name, count + missing)
            progress.is_last_batch = True

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self._takes_iterator:
            self._fetched = deque([self.pipeline.step])
        self._next_step = self._fetched.popleft()
        if trainer.global_step != self._global_step:
            self._global_step, self._trained_step = trainer.global_step, self._next_step

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if cursor.steps_left(self.pipeline) == 0 and not self._fetched:
            trainer.should_stop = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Take back what was fetched and not trained on, for a `fit` that follows."""
        self._rewind(self._trained_step)

    on_exception = on_train_end

    def on_load_checkpoint(
        self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._resumes and not self._has_resumed:
            raise CheckpointError(
                f"The checkpoint has no state for a {type(trainer.datamodule).__qualname__}, so "  # type: ignore[attr-defined]
                "which rows were trained on is unknown. Pass resume_data=False to go on from "
                "where the pipeline stands."
            )
        if "loops" in checkpoint:
            self._align(checkpoint["loops"]["fit_loop"])
        # FSDP restores after configure_optimizers, where Lightning may have fetched a batch.
        if (fetcher := trainer.fit_loop._data_fetcher) is not None:
            iter(fetcher)

    def _shares_epochs(self) -> bool:
        limit = self._trainer.limit_train_batches
        return not self.is_endless and limit >= (1 if type(limit) is float else len(self.pipeline))

    def _align(self, loop: dict[str, Any]) -> None:
        """Make Lightning's saved counters say what the pipeline's cursor says.

        They differ after a change of batch or world size, after a stop within an epoch, which
        Lightning counts as its end, and when accumulated gradients were lost.
        """
        batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
        counts = batches["current"]
        ended = batches["is_last_batch"] and counts["processed"] == counts["ready"]
        if not self._shares_epochs():
            lost = 0 if ended else counts["processed"] % self._trainer.accumulate_grad_batches
            done = counts["processed"] - lost
        else:
            if ended := ended and cursor.steps_done_in_epoch(self.pipeline) == 0:
                done = len(self.pipeline)
            else:
                done = cursor.batches_done_in_epoch(self.pipeline)
                done -= done % self._trainer.accumulate_grad_batches
                for tracker in epochs.values():
                    if tracker["processed"] == tracker["started"] and counts["ready"]:
                        tracker["processed"] = tracker["completed"] = tracker["started"] - 1
        shift = done - counts["processed"]
        batches["current"] = {name: count + shift for name, count in counts.items()}
        batches["is_last_batch"] = ended


class _TrainingBatches:
    """Has `state_dict`, or Lightning would warn that it cannot resume within an epoch."""

    def __init__(self, training: _Training) -> None:
        self._training = training

    def __iter__(self) -> Iterator[Batch]:
        return self._training.batches()

    def __len__(self) -> int:
        if self._training.is_endless:
            raise TypeError("An endless pipeline has no length.")
        return len(self._training.pipeline)

    def state_dict(self) -> dict[str, Any]:
        return self._training.trained_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._training.resume(state_dict)


class _EvaluationBatches:
    """Each row once. Unless it `pads`, the last batch may be short, or missing on some ranks."""

    def __init__(self, pipeline: Pipeline, *, pads: bool) -> None:
        # A step that was not written for filler may not read loss_mask.
        self._blanks_filler = pads and pipeline.last_batch != "pad"
        self._pipeline = pipeline = pipeline.for_evaluation("pad" if pads else "keep")
        last_counts = cursor.evaluation_counts(pipeline, len(pipeline) - 1)
        self._length = len(pipeline) - (not pads and last_counts[pipeline.rank] == 0)
        self.is_even = all(last_counts)
        """Whether every rank has real rows in every batch."""

    def __iter__(self) -> Iterator[Batch]:
        self._pipeline.close()
        for step, batch in enumerate(islice(self._pipeline, self._length)):
            if self._blanks_filler and "targets" in batch:
                count = cursor.evaluation_counts(self._pipeline, step)[self._pipeline.rank]
                batch["targets"][count:] = IGNORED_LABEL
            yield batch

    def __len__(self) -> int:
        return self._length


class _JoinedPredictions(L.Callback):
    """Gives every process the results of all, in the order of the rows."""

    def on_predict_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.world_size == 1 or not trainer.predict_loop.return_predictions:
            return
        results, gathered = trainer.predict_loop.predictions, [None] * trainer.world_size
        replicas = trainer.distributed_sampler_kwargs or {"rank": 0}
        torch.distributed.all_gather_object(gathered, (replicas["rank"], results))
        by_rank: dict[int, list[Any]] = dict(gathered)  # type: ignore[arg-type]
        ranks = [by_rank[rank] for rank in sorted(by_rank)]
        steps = range(len(ranks[0]))
        results[:] = [rank[step] for step in steps for rank in ranks if step < len(rank)]
