"""A pipeline as Accelerate's data loader, which is also what the Hugging Face `Trainer` uses.

Both shard and skip through a `DataLoader`. A pipeline is sharded already and resumes by itself, so
they are given a plain iterable instead.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import compress
from typing import Any
from unittest.mock import patch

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
    deepspeed = deepspeed_config(accelerator)
    if deepspeed.get("train_micro_batch_size_per_gpu") == "auto":
        deepspeed["train_micro_batch_size_per_gpu"] = pipeline.batch_size
    convert = partial(model_inputs, model=model)
    if evaluation or pipeline.evaluation:
        return EvaluationLoader(pipeline, accelerator, model, partial(convert, keep_rows=True))
    for earlier in accelerator._custom_objects:
        if isinstance(earlier, TrainingLoader) and earlier.pipeline is pipeline:
            earlier.convert = convert
            return earlier  # The same run, which goes on.
    loader = TrainingLoader(pipeline, accelerator, model, convert)
    cursor.begin_run(pipeline)
    # Without that, an optimizer step runs on into the next epoch, as a pipeline's cannot.
    if loader.is_endless or accelerator.gradient_state.sync_with_dataloader:
        asked = accelerator.gradient_accumulation_steps
        accelerator.gradient_accumulation_steps = cursor.agree_on_accumulation(pipeline, asked)
    accelerator.register_for_checkpointing(loader)
    return loader


def ranks_of(accelerator: Accelerator, model: nn.Module) -> tuple[int, int]:
    """Return this process's data-parallel rank, and how many there are."""
    config, deepspeed = accelerator.parallelism_config, deepspeed_config(accelerator)
    if max(config.sp_size if config else 1, deepspeed.get("sequence_parallel_size", 1)) > 1:
        raise UsageError(
            "DeepSpeed's sequence parallelism has a loader of its own, which cannot be resumed. "
            "For long rows, use context parallelism instead: ParallelismConfig(cp_size=...)."
        )
    tensor_peers = (
        getattr(probes.unwrapped(model), "_tp_size", None)
        or deepspeed.get("tensor_parallel", {}).get("autotp_size")
        or (config.tp_size if config else 1)
    )
    peers = tensor_peers * (config.cp_size if config else 1)  # Neighbours that share each batch.
    return accelerator.process_index // peers, accelerator.num_processes // peers


def deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = accelerator.state.deepspeed_plugin
    return plugin.deepspeed_config if plugin else {}


class Loader(DataLoaderStateMixin):  # type: ignore[misc]
    """A pipeline's batches, as a model's arguments. It fetches none of `_batches` ahead."""

    def __init__(
        self,
        pipeline: Pipeline,
        accelerator: Accelerator,
        model: nn.Module,
        convert: Callable[[Batch], dict[str, Any]],
    ) -> None:
        cursor.check_ranks(pipeline, *ranks_of(accelerator, model))
        pipeline._deliver_on(accelerator.device)
        self.pipeline, self.convert, self.dataset = pipeline, convert, pipeline.rows
        self.gradient_state = accelerator.gradient_state
        self.is_endless = cursor.is_endless(pipeline)
        self._accelerator = accelerator
        self.peers = accelerator.num_processes // pipeline.world_size

    def __len__(self) -> int:
        if self.is_endless:
            raise TypeError("An endless pipeline has no length.")
        return len(self.pipeline)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.begin()
        try:
            for batch in self._batches():
                yield self.convert(send_to_device(batch, self._accelerator.device))
        finally:
            self.end()


class TrainingLoader(Loader):
    def _batches(self) -> Iterator[Batch]:
        pipeline, epoch = self.pipeline, self.pipeline.epoch
        last_batch = None if self.is_endless else pipeline.last_batch
        if last_batch == "keep" and pipeline.world_size > 1:
            raise ValueError('Several processes need equal batches. Use last_batch="pad".')
        leftover = len(pipeline.rows) % (pipeline.batch_size * pipeline.world_size)
        for batch in pipeline:
            if last_batch == "pad" and leftover and scores_filler(batch):
                raise ValueError(
                    "The labels are real numbers, so the model would learn the -100 of filler "
                    'rows. Use last_batch="drop", or "keep" on one process.'
                )
            self.end_of_dataloader = not self.is_endless and pipeline.epoch != epoch
            yield batch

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
        cursor.resume(self.pipeline, state)
        self._accelerator.step = 0  # Its count of batches towards the next optimizer step.


class EvaluationLoader(Loader):
    """Each row once, in stored order, from a copy of the pipeline."""

    def __init__(self, pipeline: Pipeline, *others: Any) -> None:
        super().__init__(
            pipeline.for_evaluation("pad" if pipeline.world_size > 1 else "keep"), *others
        )
        self.counts: list[int] = []
        """How many real rows each rank has in the latest batch."""
        self.batch_rows = 0
        """How many rows the latest batch has, filler included."""

    def _batches(self) -> Iterator[Batch]:
        pipeline = self.pipeline
        self.remainder, last_step = 0, len(pipeline) - 1
        # Accelerate cuts off a last batch's tail, but each rank has filler of its own.
        with patch.object(self._accelerator, "gather_for_metrics", self.gather):
            for step, batch in enumerate(pipeline):
                self.counts = cursor.evaluation_counts(pipeline, step)
                self.batch_rows = pipeline.batch_size if pipeline.world_size > 1 else self.counts[0]
                self.end_of_dataloader = step == last_step
                yield batch

    def gather(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather as Accelerate does, and leave out filler rows and the copies of peers."""
        counts = [count * (peer == 0) for count in self.counts for peer in range(self.peers)]
        is_real = [row < count for count in counts for row in range(self.batch_rows)]

        def real_rows(gathered: Any) -> Any:
            if all(is_real) or not getattr(gathered, "ndim", 1) or len(gathered) != len(is_real):
                return gathered
            is_list = isinstance(gathered, list)
            return list(compress(gathered, is_real)) if is_list else gathered[is_real]

        gathered = Accelerator.gather_for_metrics(self._accelerator, input_data, use_gather_object)
        is_objects = isinstance(gathered, list) and (
            use_gather_object or not any(hasattr(item, "device") for item in gathered)
        )
        return real_rows(gathered) if is_objects else recursively_apply(real_rows, gathered)
