"""The seam between row types and the engine, which never asks which type it has.

Rows turn row numbers into token spans, and fetched spans into batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from streamtok.batch import CompactBatch, HostBatch
from streamtok.corpus import Channel, Corpus, data_differences
from streamtok.order import (
    ExactOrder,
    FileOrder,
    Indices,
    LaneOrder,
    Lanes,
    Order,
    ShardOrder,
    Shuffle,
)
from streamtok.rows.spans import Fetched, Spans
from streamtok.storage import Session


@dataclass(frozen=True)
class Cuts:
    """How fetched rows divide into batches."""

    edges: list[int]
    """Batch `i` holds rows `edges[i]` to `edges[i + 1]`, which may be none at all."""
    pad_to: int | None = None
    """Under `last_batch="pad"`, how many rows to fill each batch up to."""

    def apply(self, whole: CompactBatch, *, pad_id: int = 0) -> list[HostBatch]:
        """Cut a batch that holds all the rows."""
        arrays = whole.compact.items()
        return [
            self.pad(CompactBatch({key: array[start:stop] for key, array in arrays}), pad_id)
            for start, stop in pairwise(self.edges)
        ]

    def pad(self, batch: CompactBatch, pad_id: int) -> CompactBatch:
        return batch if self.pad_to is None else batch.padded(self.pad_to, pad_id=pad_id)


class Rows(ABC):
    """Training examples, numbered from 0, for a `Pipeline` to deliver.

    All rows have `len()`, pickle, and can be sliced: `rows[a:b]` is rows too.
    """

    endless: ClassVar[bool] = False
    """Whether a pipeline runs on for ever, whatever its `repeat`."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> "Rows":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("Rows take a slice with no step, such as rows[:100].")
        kept = range(len(self))[rows]
        return self if len(kept) == len(self) else self._slice(kept.start, kept.start + len(kept))

    def _slice(self, start: int, stop: int) -> "Rows":
        return RowSlice(self, start, stop)

    # What to fetch

    @property
    @abstractmethod
    def corpora(self) -> Sequence[Corpus]:
        """The corpora that spans point into."""

    @property
    def channels(self) -> Sequence[Channel]:
        """What to fetch for each span."""
        masked = any(corpus.has_mask for corpus in self.corpora)
        return ("tokens", "mask") if masked else ("tokens",)

    @property
    @abstractmethod
    def max_row_tokens(self) -> int:
        """The most tokens that the spans of one row hold together."""

    @property
    def mean_row_tokens(self) -> int:
        """About how many tokens each row adds to a block of its neighbours."""
        return self.max_row_tokens

    @property
    def row_bytes(self) -> int:
        """The most memory that one row of a compact batch takes."""
        token_bytes = max((corpus.dtype.itemsize for corpus in self.corpora), default=0)
        return self.max_row_tokens * (token_bytes + len(self.channels) - 1)

    @abstractmethod
    async def spans(self, session: Session, rows: Indices) -> Spans:
        """Say where these rows lie. This may consult an index, but reads no tokens."""

    # How to make batches

    @property
    def workers(self) -> int:
        """How many threads may run `assemble` at once."""
        return 1

    @property
    def fails_by_batch(self) -> bool:
        """Whether `assemble` runs user code, and so must be given one batch at a time."""
        return False

    @abstractmethod
    def assemble(self, fetched: Fetched, cuts: Cuts) -> list[HostBatch]:
        """Make batches, on a worker thread. They must not be views of the fetched arrays."""

    # In which order

    @property
    @abstractmethod
    def block_rows(self) -> int:
        """How many consecutive rows make a block by default. Checkpoints depend on it."""

    def shard_edges(self) -> Indices:
        """Return the first row that starts in each shard, then the number of rows."""
        raise ValueError(f'shuffle="shards" does not apply to {type(self).__name__.lower()}.')

    def order(self, shuffle: Shuffle, seed: int) -> Order:
        if isinstance(shuffle, Lanes):
            block_rows = shuffle.block_rows or self.block_rows
            if block_rows > 1:
                return LaneOrder(len(self), seed, lanes=shuffle.count, block_rows=block_rows)
        if shuffle == "shards":
            return ShardOrder(self.shard_edges(), seed)
        return ExactOrder(len(self), seed) if shuffle else FileOrder(len(self))

    # What a checkpoint records

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return, as small plain JSON, all that decides which tokens each row holds.

        A corpus's fingerprint goes under `"data"`.
        """

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        """Say why a run on rows with the `saved` identity cannot go on here from `position`."""
        return identity_differences(saved, self.identity())

    def first_change(self, saved: dict[str, Any]) -> int | None:
        """Return the position from which a run that may go on here is given other rows."""
        return None


def identity_differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    keys = ["rows"] if saved["rows"] != current["rows"] else [*(current | saved)]
    found = []
    for key in keys:
        was, now = saved.get(key), current.get(key)
        if key == "data":
            found += data_differences(saved[key], current[key])
        elif was != now:
            found.append(f"{key} was {was!r} and is now {now!r}")
    return found


@dataclass(frozen=True, eq=False)
class RowSlice(Rows):
    """Some consecutive rows of other rows."""

    whole: Rows
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def _slice(self, start: int, stop: int) -> Rows:
        return RowSlice(self.whole, self.start + start, self.start + stop)

    @property
    def corpora(self) -> Sequence[Corpus]:
        return self.whole.corpora

    @property
    def channels(self) -> Sequence[Channel]:
        return self.whole.channels

    @property
    def max_row_tokens(self) -> int:
        return self.whole.max_row_tokens

    @property
    def mean_row_tokens(self) -> int:
        return self.whole.mean_row_tokens

    @property
    def row_bytes(self) -> int:
        return self.whole.row_bytes

    @property
    def workers(self) -> int:
        return self.whole.workers

    @property
    def fails_by_batch(self) -> bool:
        return self.whole.fails_by_batch

    @property
    def block_rows(self) -> int:
        return self.whole.block_rows

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.whole.spans(session, rows + self.start)

    def assemble(self, fetched: Fetched, cuts: Cuts) -> list[HostBatch]:
        return self.whole.assemble(fetched.renumbered(fetched.rows + self.start), cuts)

    def shard_edges(self) -> Indices:
        return np.clip(self.whole.shard_edges(), self.start, self.stop) - self.start

    def identity(self) -> dict[str, Any]:
        return self.whole.identity() | {"row_slice": [self.start, self.stop]}

    def differences(self, saved: dict[str, Any], position: int) -> list[str]:
        saved = dict(saved)
        was, now = saved.pop("row_slice", None), [self.start, self.stop]
        moved = [] if was == now else [f"row_slice was {was} and is now {now}"]
        return self.whole.differences(saved, position) + moved
