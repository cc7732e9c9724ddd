"""Pipelines for Lightning: a data module that keeps its checkpoints and its epochs in step."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeAlias

import lightning as L
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from streamtok.batch import Batch
from streamtok.errors import CheckpointError, UsageError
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

    trainer: Any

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
            named: Any = given if isinstance(given, Mapping) else {None: given}
            self._sources |= {(use, name): named[name] for name in named if given is not None}
        self._resume_data = resume_data
        self._training: _Training | None = None

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        self.teardown(stage)  # Lightning does not, after an exception.
        if stage == "fit":
            pipeline = self._built("train")
            if trainer.global_step == 0:
                cursor.begin_run(pipeline)
            _agree_on_steps(pipeline, trainer)
            self._training = _Training(pipeline, trainer, resumes=self._resume_data)
            # First, so that it has counted a batch by the time another callback saves.
            trainer.callbacks.insert(0, self._training)
        elif stage == "predict":
            # Last, so that a prediction writer still gets only its own process's results.
            trainer.callbacks.append(_JoinedPredictions())

    def teardown(self, stage: str) -> None:
        trainer, ours = self.trainer, _Training | _JoinedPredictions
        trainer.callbacks = [added for added in trainer.callbacks if not isinstance(added, ours)]
        for source in self._sources.values():
            if isinstance(source, Pipeline):
                source.close()

    def train_dataloader(self) -> Any:
        return self._training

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
        source = self._sources.get((use, name))
        if not isinstance(pipeline := source() if callable(source) else source, Pipeline):
            raise TypeError(f"{use} must be a Pipeline or return one, not {type(pipeline)}.")
        self._sources[use, name] = pipeline
        replicas = self.trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        cursor.check_ranks(pipeline, replicas["rank"], replicas["num_replicas"])
        pipeline._deliver_on(self.trainer.strategy.root_device)
        return pipeline


def _agree_on_steps(pipeline: Pipeline, trainer: Any) -> None:
    """Make the pipeline's steps the optimizer's, unless Lightning cuts those in its own way."""
    asked = trainer.accumulate_grad_batches
    accumulation = max(asked, pipeline.accumulation)
    limit, is_endless = trainer.limit_train_batches, cursor.is_endless(pipeline)
    is_even = limit % accumulation == 0 and (is_endless or len(pipeline) % accumulation == 0)
    fits = limit >= 1 if type(limit) is float else is_even
    varies = any(isinstance(added, GradientAccumulationScheduler) for added in trainer.callbacks)
    is_automatic = trainer.lightning_module.automatic_optimization
    if is_automatic and fits and not varies:
        trainer.accumulate_grad_batches = cursor.agree_on_accumulation(pipeline, asked)
    elif cursor.agree_on_accumulation(pipeline, 1) > 1 and is_automatic:
        raise ValueError(
            "limit_train_batches or a GradientAccumulationScheduler would end optimizer steps "
            "inside the pipeline's. Set accumulate_grad_batches in place of global_batch_size."
        )


class _Training(L.Callback):
    """Is Lightning's training loader, and follows which steps have reached the weights.

    A pipeline counts a step once its last batch is fetched, and Lightning may fail or save between
    that and the optimizer's step.
    """

    def __init__(self, pipeline: Pipeline, trainer: Any, *, resumes: bool) -> None:
        self.pipeline, self.trainer = pipeline, trainer
        self.is_endless = cursor.is_endless(pipeline)
        self._trained_step, self._global_step = pipeline.step, 0
        self._resumes, self._has_resumed = resumes, False
        self._held: list[bool] = []
        """For each batch that Lightning has not finished, whether it ends the pipeline's epoch."""

    def __len__(self) -> int:
        if self.is_endless:
            raise TypeError("An endless pipeline has no length.")
        return len(self.pipeline)

    def __iter__(self) -> Iterator[Batch]:
        # With no length to go by, Lightning would fetch a batch ahead of the one that it trains on.
        if (fetcher := self.trainer.fit_loop._data_fetcher) is not None:
            fetcher.prefetch_batches = 0
        return self._batches()

    def _batches(self) -> Iterator[Batch]:
        pipeline, trainer = self.pipeline, self.trainer
        self._held.clear()
        if trainer.overfit_batches:
            cursor.begin_run(pipeline)
        while True:
            pipeline.close()  # Lightning may still hold the last epoch's iterator.
            epoch, recipe_stop = pipeline.epoch, pipeline._run.stop_step()
            for batch in pipeline:
                self._held.append(pipeline.epoch != epoch)
                trainer.should_stop |= pipeline.step == recipe_stop  # So that it validates first.
                yield batch
            trainer.should_stop |= self.is_endless  # Its recipe is over.
            if self.is_endless or self._shares_epochs():
                return

    def trained_state(self) -> dict[str, Any]:
        return cursor.state_at(self.pipeline, self._trained_step)

    def resume(self, state: Mapping[str, Any]) -> None:
        if self._resumes:
            cursor.resume(self.pipeline, state)
            self._trained_step, self._has_resumed = self.pipeline.step, True

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if len(self._held) > 1:
            raise UsageError(
                f"{type(trainer.strategy).__name__} fetches batches ahead, so resuming would lose "
                "them. Use another strategy, or a loop of your own."
            )
        self._global_step = trainer.global_step
        # Lightning steps and validates by its count of batches, which skips leave short.
        if any(self._held) and self._shares_epochs():
            progress = trainer.fit_loop.epoch_loop.batch_progress
            missing = int(trainer.num_training_batches) - progress.current.ready
            for name, count in vars(progress.current).items():
                setattr(progress.current, name, count + missing)
            progress.is_last_batch = True

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._held.clear()
        if trainer.global_step != self._global_step:
            self._trained_step = self.pipeline.step

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Take back what did not reach the weights, for a `fit` that follows."""
        cursor.resume(self.pipeline, self.trained_state())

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

    def _shares_epochs(self) -> bool:
        limit = self.trainer.limit_train_batches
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
            lost = 0 if ended else counts["processed"] % self.trainer.accumulate_grad_batches
            done = counts["processed"] - lost
        elif ended := ended and cursor.steps_done_in_epoch(self.pipeline) == 0:
            done = len(self.pipeline)
        else:
            done = cursor.batches_done_in_epoch(self.pipeline)
            done -= done % self.trainer.accumulate_grad_batches
        for tracker in epochs.values():
            if not ended and counts["ready"] and tracker["processed"] == tracker["started"]:
                tracker["processed"] = tracker["completed"] = tracker["started"] - 1
        shift = done - counts["processed"]
        batches["current"] = {name: count + shift for name, count in counts.items()}
        batches["is_last_batch"] = ended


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
