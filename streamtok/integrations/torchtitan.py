"""A data loader and a validator for a torchtitan job's config."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.validator import Validator

from streamtok.batch import Batch
from streamtok.errors import DataError, UsageError
from streamtok.integrations import cursor, recipes
from streamtok.pipeline import Pipeline
from streamtok.recipes.building import validation_rows
from streamtok.recipes.schema import read_recipe
from streamtok.rows import Rows

__all__ = ["PipelineLoader", "PipelineValidator"]


class PipelineLoader(BaseDataLoader):  # type: ignore[misc]
    """Feeds rows to torchtitan. Its state loads at any data-parallel size and microbatch size."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        recipe: str | None = None
        """The path of a recipe, in place of `rows`, `seed` and `repeat`."""
        rows: Callable[[int], Rows] | None = None
        """Given `training.max_context_length`, returns windows, packed rows or a mixture."""
        seed: int = 0
        repeat: bool = True
        """If false, the data ends after one epoch, on every rank at the same step."""
        num_tokens_per_train_step: int | None = None
        """That of `training`, which a loader is not told. Steps are then the optimizer's."""
        options: dict[str, Any] = field(default_factory=dict)
        """Other arguments of `Pipeline`, such as `shuffle`, `stages` and `memory_bytes`."""
        group_size: int = 1
        """Empty microbatches bring an epoch up to a multiple of this. The validator sets it."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        tokenizer: Any = None,
        **_: Any,
    ) -> None:
        self.max_num_documents, self._config = config.max_num_documents, config
        options = dict(**config.options, rank=dp_rank, world_size=dp_world_size, output="numpy")
        if bool(config.recipe) == bool(config.rows):
            raise ValueError("PipelineLoader.Config takes either a recipe or rows.")
        rows = config.rows(max_context_length) if config.rows else None
        row_tokens = max_context_length if rows is None else rows.layout.columns
        batch_size, spare_tokens = divmod(num_tokens_per_microbatch, row_tokens)
        if spare_tokens or row_tokens > max_context_length:
            raise ValueError(
                f"The rows have {row_tokens:,} tokens. That must divide a microbatch of "
                f"{num_tokens_per_microbatch:,}, and fit max_context_length={max_context_length}."
            )
        step_rows = max(config.num_tokens_per_train_step or 0, 0) // row_tokens or None
        if rows is None:
            options["seed"] = config.seed or None
            sizes = batch_size, max_context_length, step_rows
            self.pipeline = recipes.recipe_pipeline(str(config.recipe), *sizes, **options)
        else:
            options = {"global_batch_size": step_rows, "seed": config.seed} | options
            options |= {"repeat": True} if config.repeat else {"last_batch": "pad"}
            self.pipeline = Pipeline(rows, batch_size, **options)
        if cursor.is_endless(self.pipeline) and not config.repeat:
            raise ValueError(
                "repeat=False asks for one epoch, which a recipe or an endless mixture does not "
                "have. Give st.mix passes=1, or to validate on it use PipelineValidator."
            )
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator[Any]:
        if self._config.repeat or not self.pipeline.epoch:
            yield from map(self._microbatch, self.pipeline)
            nothing = np.zeros((0, 1), np.int64)
            for _ in range(-len(self.pipeline) % self._config.group_size):
                yield self._microbatch({"inputs": nothing, "targets": nothing})

    def state_dict(self) -> dict[str, Any]:
        if cursor.is_inside_step(self.pipeline):
            raise UsageError(
                "torchtitan's step ended inside the loader's, so resuming would repeat rows. Give "
                "the loader the same num_tokens_per_train_step as training has."
            )
        return self.pipeline.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.pipeline.load_state_dict(state_dict)

    def close(self) -> None:
        self.pipeline.close()

    def _microbatch(self, batch: Batch) -> Any:
        """Put the rows end to end without their padding. torchtitan pads once, at the end."""
        inputs = batch["inputs"]
        is_real = batch["segment_ids"] > 0 if "segment_ids" in batch else np.ones_like(inputs, bool)
        columns = np.broadcast_to(np.arange(inputs.shape[1]), inputs.shape)
        positions = batch.get("position_ids", columns)[is_real]
        labels = np.where(batch.get("loss_mask", True), batch["targets"], IGNORE_INDEX)[is_real]
        limit, count = self.max_num_documents, np.count_nonzero(positions == 0)
        if limit is not None and count > limit:
            raise DataError(f"A microbatch has {count:,} documents. Raise max_num_documents.")
        joined = TextSequence(input_ids=inputs[is_real], labels=labels, positions=positions)
        return self._collate([joined])


class PipelineValidator(Validator):  # type: ignore[misc]
    """With `steps=-1`, scores each row once. torchtitan's own can do that only on one rank."""

    @dataclass(kw_only=True, slots=True)
    class Config(Validator.Config):  # type: ignore[misc]
        dataloader: PipelineLoader.Config = field()

    def __init__(self, config: Config, **runtime: Any) -> None:
        super().__init__(replace(config, steps=1), **runtime)  # type: ignore[call-arg]
        self.config = config
        loader = config.dataloader
        if loader.recipe:
            options = dict(loader.options)
            rows = validation_rows(read_recipe(loader.recipe), options.pop("storage_options", None))
            loader = replace(loader, recipe=None, rows=lambda _: rows, options=options)
        # The loader is built anew for each validation, and its corpus need not be.
        loader = replace(loader, rows=loader.rows and cache(loader.rows), repeat=True)
        if config.steps == -1:
            # Under pipeline parallelism, a validation drops a last group that is not full.
            is_staged = self.parallelism_context.pp_enabled
            group_size = self.parallelism.num_pp_microbatches if is_staged else 1
            options = loader.options | {"evaluation": True, "shuffle": False}
            loader = replace(loader, repeat=False, options=options, group_size=group_size)
        self.dl_config = loader
