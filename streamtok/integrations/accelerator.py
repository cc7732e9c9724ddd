"""A pipeline as Accelerate's data loader, which is also what the Hugging Face `Trainer` uses.

Both shard and skip through a `DataLoader`. A pipeline is sharded already and resumes by itself, so
they are given a plain iterable instead.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import recursively_apply, send_to_device
from torch import nn

from streamtok.batch import Batch
from streamtok.errors import UsageError
from streamtok.integrations import cursor, probes
from streamtok.integrations.causal_lm import model_inputs, scores_filler
from streamtok.pipeline import Pipeline


def prepare_pipeline(
    pipeline: Pipeline, accelerator: Accelerator, model: nn.Module, *, evaluation: bool = False
) -> "TrainingLoader | EvaluationLoader":
    """Do for a pipeline what `accelerator.prepare` does for a `DataLoader`.

    The result is an iterable, with a length if the pipeline ends. It yields `model_inputs` on the
    accelerator's device, tells `accelerator.accumulate` where an epoch ends, and is part of
    `accelerator.save_state` and `load_state`. It starts at step 0, or where `seek` or
    `load_state_dict` last put the pipeline, whose steps are the optimizer's from then on.

    Args:
        pipeline: The batches.
        accelerator: The accelerator that runs the loop.
        model: The model, as `accelerator.prepare` returned it. With DeepSpeed, call this before
            `accelerator.prepare` instead, so that it can fill in a batch size of `"auto"`.
        evaluation: If true, or if the pipeline was built with that, every loop gives each row once,
            `accelerator.gather_for_metrics` returns one result a row, and no state is saved.
    """
    loader: TrainingLoader | EvaluationLoader
    convert = partial(model_inputs, model=model)
    if evaluation or pipeline.evaluation:
        loader = EvaluationLoader(pipeline, accelerator, model, partial(convert, keep_rows=True))
    else:
        for earlier in accelerator._custom_objects:
            if isinstance(earlier, TrainingLoader) and earlier.pipeline is pipeline:
                earlier.convert = convert
                return earlier  # The same run, which goes on.
        loader = TrainingLoader(pipeline, accelerator, model, convert)
        cursor.begin_run(pipeline)
        # Without that, an optimizer step runs on into the next epoch, as a pipeline's cannot.
        if loader.is_endless or accelerator.gradient_state.sync_with_dataloader:
            accelerator.gradient_accumulation_steps = cursor.agree_on_accumulation(
                pipeline, accelerator.gradient_accumulation_steps
            )
        accelerator.register_for_checkpointing(loader)
    deepspeed = deepspeed_config(accelerator)
    if deepspeed.get("train_micro_batch_size_per_gpu") == "auto":
        deepspeed["train_micro_batch_size_per_gpu"] = pipeline.batch_size
    return loader


def ranks_of(accelerator: Accelerator, model: nn.Module) -> tuple[int, int]:
    """Return this process's data-parallel rank, and how many there are."""
    peers = _count_peers(accelerator, model)
    return accelerator.process_index // peers, accelerator.num_processes // peers


def _count_peers(accelerator: Accelerator, model: nn.Module) -> int:
    """Return how many neighbouring processes work on each batch together."""
    config, deepspeed = accelerator.parallelism_config, deepspeed_config(accelerator)
    if max(config.sp_size if config else 1, deepspeed.get("sequence_parallel_size", 1)) > 1:
        raise UsageError(
            "DeepSpeed's sequence parallelism passes batches between processes in a loader of its "
            "own, so a checkpoint could not say which rows were trained on. For long rows, use "
            "context parallelism instead: ParallelismConfig(cp_size=...)."
        )
    tensor_peers = (
        getattr(probes.unwrapped(model), "_tp_size", None)
        or deepspeed.get("tensor_parallel", {}).get("autotp_size")
        or (config.tp_size if config else 1)
    )
    return tensor_peers * (config.cp_size if config else 1)


def deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = accelerator.state.deepspeed_plugin
    return plugin.deepspeed_config if plugin else {}


def _check_columns(pipeline: Pipeline, model: nn.Module) -> None:
    """Stored columns go along with the model's arguments, for a loss of one's own to take out."""
    if not pipeline.rows.corpora:
        return
    # A wrapper's forward may not name them.
    taken = {"input_ids", "attention_mask", "labels", "shift_labels"}
    taken.update(inspect.signature(probes.unwrapped(model).forward).parameters)
    if clashes := sorted(taken.intersection(pipeline.rows.layout.stored.dtypes)):
        raise ValueError(
            f"The stored column {clashes[0]!r} would replace the model's argument of that name. "
            "Leave it out of columns=, or store it by another name."
        )


class Loader(DataLoaderStateMixin):  # type: ignore[misc]
    """A pipeline's batches, as a model's arguments. It fetches none ahead."""

    def __init__(
        self,
        pipeline: Pipeline,
        accelerator: Accelerator,
        model: nn.Module,
        convert: Callable[[Batch], dict[str, Any]],
    ) -> None:
        cursor.check_ranks(pipeline, *ranks_of(accelerator, model))
        _check_columns(pipeline, model)
        pipeline._deliver_on(accelerator.device)
        self.pipeline, self.convert, self.dataset = pipeline, convert, pipeline.rows
        self.gradient_state = accelerator.gradient_state
        self.is_endless = cursor.is_endless(pipeline)
        self._accelerator, self._peers = accelerator, _count_peers(accelerator, model)

    def __len__(self) -> int:
        if self.is_endless:
            raise TypeError("An endless pipeline has no length.")
        return len(self.pipeline)

    def _arguments(self, batch: Batch) -> dict[str, Any]:
        return self.convert(send_to_device(batch, self._accelerator.device))


class TrainingLoader(Loader):
    def __init__(self, pipeline: Pipeline, *others: Any) -> None:
        super().__init__(pipeline, *others)
        if pipeline.world_size > 1 and cursor.keeps_short_batches(pipeline):
            raise ValueError(
                'With last_batch="keep" some ranks get short or empty batches, which cannot be '
                'gathered. Use last_batch="pad", which also counts every row once.'
            )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pipeline = self.pipeline
        self.begin()
        try:
            epoch = pipeline.epoch
            leftover = len(pipeline.rows) % (pipeline.batch_size * pipeline.world_size)
            has_filler = pipeline.last_batch == "pad" and leftover and not self.is_endless
            for batch in pipeline:
                if has_filler and isinstance(batch, Mapping) and scores_filler(batch):
                    raise ValueError(
                        "The labels are real numbers, so the model would learn the -100 of filler "
                        'rows. Use last_batch="drop", or "keep" on one process.'
                    )
                self.end_of_dataloader = not self.is_endless and pipeline.epoch != epoch
                yield self._arguments(batch)
        finally:
            self.end()

    def state_dict(self) -> dict[str, str]:
        """Gradients that are still being accumulated are not saved, so their batches come again."""
        is_accumulating = self._accelerator.step % self._accelerator.gradient_accumulation_steps
        if is_accumulating and not cursor.is_inside_step(self.pipeline):
            raise UsageError(
                "Gradients are being accumulated for batches that the pipeline counts as done, so "
                "resuming would lose them. Save when accelerator.sync_gradients is true."
            )
        return self.pipeline.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with cursor.moved_by_trainer(self.pipeline):
            self.pipeline.load_state_dict(state)
        self._accelerator.step = 0  # Its count of batches towards the next optimizer step.


class EvaluationLoader(Loader):
    """Each row once, in stored order, from a copy of the pipeline."""

    def __init__(self, pipeline: Pipeline, *others: Any) -> None:
        pads = pipeline.world_size > 1 or pipeline.last_batch == "pad"
        super().__init__(pipeline.for_evaluation("pad" if pads else "keep"), *others)
        self._counts: list[int] = []
        self.batch_rows = 0
        """How many rows the latest batch had, filler included."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pipeline, accelerator = self.pipeline, self._accelerator
        self.begin()
        self.remainder = 0
        # Accelerate cuts off a last batch's tail, but each rank has filler of its own.
        usual, accelerator.gather_for_metrics = accelerator.gather_for_metrics, self.gather
        try:
            last_step = len(pipeline) - 1
            for step, batch in enumerate(pipeline):
                self._counts = cursor.evaluation_counts(pipeline, step)
                is_padded = pipeline.last_batch == "pad"
                self.batch_rows = pipeline.batch_size if is_padded else self._counts[0]
                self.end_of_dataloader = step == last_step
                yield self._arguments(batch)
        finally:
            accelerator.gather_for_metrics = usual
            self.end()

    def without_filler(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """Return the latest batch's real rows, or None if no process has filler.

        A process that has only filler keeps one row, since the others wait for its pass.
        """
        if min(self._counts) == self.batch_rows:
            return None
        count = max(1, self._counts[self.pipeline.rank])
        return recursively_apply(lambda values: values[:count], arguments)

    def gather(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather as Accelerate does, and leave out filler rows and the copies of peers."""

        def real_rows(gathered: Any) -> Any:
            if not getattr(gathered, "ndim", 1):
                return gathered
            each = len(gathered) / self._accelerator.num_processes
            if each not in (self.batch_rows, self.pipeline.batch_size):
                return gathered
            firsts = range(0, len(gathered), int(each) * self._peers)
            kept = [a + i for a, n in zip(firsts, self._counts, strict=True) for i in range(n)]
            if len(kept) == len(gathered):
                return gathered
            return [gathered[i] for i in kept] if isinstance(gathered, list) else gathered[kept]

        gathered = Accelerator.gather_for_metrics(self._accelerator, input_data, use_gather_object)
        is_objects = isinstance(gathered, list) and (
            use_gather_object or not any(hasattr(item, "device") for item in gathered)
        )
        return real_rows(gathered) if is_objects else recursively_apply(real_rows, gathered)
