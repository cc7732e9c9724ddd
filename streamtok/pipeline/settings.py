"""What a pipeline was built with: checked once, and never changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from streamtok.batch import Stage
from streamtok.engine import Buffering
from streamtok.errors import DataError
from streamtok.limits import checked_int
from streamtok.order import EpochEnd, Lanes, Ranks, Shuffle
from streamtok.outputs import check_output, check_output_ranks, check_short_batches
from streamtok.pipeline.loops import Extent
from streamtok.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Pipeline` describes the fields."""

    rows: Rows
    shuffle: Shuffle
    seed: int
    repeat: bool
    evaluation: bool
    last_batch: Literal["drop", "keep", "pad"]
    ranks: Ranks | None
    """None if they are to be detected."""
    output: Literal["torch", "numpy", "jax"]
    device: Any
    stages: tuple[Stage, ...]
    buffering: Buffering

    def __post_init__(self) -> None:
        if not isinstance(self.rows, Rows):
            raise TypeError(
                f"A Pipeline takes rows, not {type(self.rows).__name__}. Wrap a corpus in "
                "st.windows(corpus, seq_len), or a dataset in st.records(dataset)."
            )
        if self.last_batch not in ("drop", "keep", "pad"):
            raise ValueError(
                f'last_batch must be "drop", "keep" or "pad", not {self.last_batch!r}.'
            )
        for name, flag in ("repeat", self.repeat), ("evaluation", self.evaluation):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}.")
        if self.evaluation and self.repeat:
            raise ValueError(
                "evaluation=True gives each row once, in stored order. Leave out repeat."
            )
        if len(self.rows) == 0:
            raise DataError("There are no rows, so an epoch would be empty. Check the slice.")
        check_output(self.output, self.device)
        if self.last_batch == "keep" and self.extent != "endless":
            check_short_batches(self.output, self.device)
        if self.ranks is not None:
            check_output_ranks(self.output, self.device, self.ranks.rank, self.ranks.world_size)

    @property
    def extent(self) -> Extent:
        if self.evaluation:
            return "whole epoch"
        return "endless" if self.repeat or self.rows.endless else "rest of epoch"

    @property
    def epoch_end(self) -> EpochEnd:
        if self.extent == "endless":
            return "cross"
        return "drop" if self.last_batch == "drop" else "keep"


def checked_buffering(
    prefetch: int | None, device_prefetch: int, memory_bytes: int | None, stage_workers: int
) -> Buffering:
    return Buffering(
        None if prefetch is None else checked_int("prefetch", prefetch, 1),
        checked_int("device_prefetch", device_prefetch, 0),
        None if memory_bytes is None else checked_int("memory_bytes", memory_bytes, 0),
        checked_int("stage_workers", stage_workers, 1, 1024),
    )


def checked_shuffle(shuffle: object) -> Shuffle:
    if shuffle is True:
        return Lanes()
    if shuffle is False or isinstance(shuffle, Lanes) or shuffle in ("exact", "shards"):
        return shuffle
    raise ValueError(f'shuffle must be True, False, "exact", "shards" or Lanes, not {shuffle!r}.')


def checked_stages(stages: Iterable[Stage]) -> tuple[Stage, ...]:
    listed = tuple(stages) if isinstance(stages, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"stages must be a list of functions from batch to batch, not {stages!r}.")
    return listed
