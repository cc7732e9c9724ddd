"""Orders: which row stands at each position of an endless run of epochs.

Position `p` is in epoch `p // num_rows`. An order is a function of its settings alone and holds
no table of rows. Changing any result here changes the checkpoint format.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from streamtok.limits import checked_int
from streamtok.order.permutation import Indices, Keys, derive, key_from, permute, scatter

BLOCK_TOKENS = 128 * 1024
MAX_DEFAULT_BLOCK_ROWS = 64
_MAX_ROUND_ROWS = 1 << 24


@dataclass(frozen=True)
class Lanes:
    """Settings of the default shuffle, to pass as `Pipeline(shuffle=...)`.

    The rows are cut into blocks, and `count` randomly chosen blocks are served at a time, a row
    from each in turn. More lanes mix better; larger blocks need fewer requests. The ranks together
    hold `count * block_rows` rows in memory.

    Attributes:
        count: How many blocks are open at once, over all ranks.
        block_rows: The most rows in a block. By default about 128Ki tokens' worth, up to 64.
    """

    count: int = 768
    block_rows: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", checked_int("count", self.count, 1, 1 << 16))
        if self.block_rows is not None:
            most = _MAX_ROUND_ROWS // self.count
            rows = checked_int("block_rows", self.block_rows, 1, most)
            object.__setattr__(self, "block_rows", rows)


Shuffle: TypeAlias = Lanes | Literal["exact", "shards", False]


def default_block_rows(row_tokens: int) -> int:
    """Return how many rows, starting `row_tokens` apart, make a block worth one request."""
    return max(1, min(BLOCK_TOKENS // max(1, row_tokens), MAX_DEFAULT_BLOCK_ROWS))


@dataclass(frozen=True)
class Blocks:
    """Runs of `rows` consecutive rows, computed rather than listed."""

    numbers: range
    rows: int
    first_rows: Callable[[Indices], Indices]
    """Says where the runs with some of those numbers start."""

    @classmethod
    def run(cls, start: int, stop: int) -> "Blocks":
        return cls(range(start, start + 1), stop - start, np.asarray)


class Order(ABC):
    lanes = 0
    """Positions this far apart hold rows that lie together; 0 if consecutive positions do."""
    round_rows = 1
    """The most positions over which the rows of one block are spread."""

    @abstractmethod
    def rows_at(self, positions: Indices) -> Indices:
        """Return the row at each position."""

    @abstractmethod
    def epochs_at(self, positions: Indices) -> Indices:
        """Return which pass over its source the row at each position is from."""

    @abstractmethod
    def position_of(self, row: int, epoch: int) -> int | None:
        """Return where a row stands in an epoch, or None if that epoch never reaches it."""

    def round_stop(self, position: int) -> int:
        """Return the first position after this one at which no block is partly served."""
        return position + 1


class SingleOrder(Order):
    """The order of rows that are not a mixture."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows

    def epochs_at(self, positions: Indices) -> Indices:
        return positions // self._num_rows

    def round_start(self, position: int) -> int:
        """Return the last position up to this one at which no block is partly served."""
        return position

    def begun(self, start: int, stop: int) -> list[Blocks]:
        """Return the blocks begun between two positions of one epoch: by default, single rows."""
        return [Blocks(range(start, stop), 1, self.rows_at)]


class FileOrder(SingleOrder):
    """Rows as they lie."""

    def rows_at(self, positions: Indices) -> Indices:
        return positions % self._num_rows

    def position_of(self, row: int, epoch: int) -> int:
        return epoch * self._num_rows + row

    def begun(self, start: int, stop: int) -> list[Blocks]:
        first = start % self._num_rows
        return [Blocks.run(first, first + stop - start)]


class ExactOrder(SingleOrder):
    """A full permutation of the rows in each epoch."""

    lanes = 1

    def __init__(self, num_rows: int, seed: int) -> None:
        self._num_rows = num_rows
        self._key = key_from("exact", seed)

    def rows_at(self, positions: Indices) -> Indices:
        epochs, offsets = np.divmod(positions, self._num_rows)
        if len(epochs) and epochs.min() == epochs.max():
            epochs = epochs[:1]
        return permute(offsets, self._num_rows, derive(self._key, epochs))

    def position_of(self, row: int, epoch: int) -> int:
        offset = permute(np.array([row]), self._num_rows, derive(self._key, epoch), inverse=True)
        return epoch * self._num_rows + int(offset[0])


class ShardOrder(SingleOrder):
    """Shards permuted in each epoch, and the rows that start in each as they lie."""

    def __init__(self, edges: Indices, seed: int) -> None:
        """`edges` holds the first row of each shard, then the number of rows."""
        self._edges = np.unique(edges)
        self._num_rows = int(self._edges[-1])
        self._key = key_from("shards", seed)

    def rows_at(self, positions: Indices) -> Indices:
        epochs, offsets = np.divmod(positions, self._num_rows)
        rows = np.empty_like(offsets)
        for epoch in np.unique(epochs):
            shards, stops = self._epoch(epoch)
            here = epochs == epoch
            turn = np.searchsorted(stops, offsets[here], side="right")
            rows[here] = self._edges[shards[turn] + 1] - (stops[turn] - offsets[here])
        return rows

    def position_of(self, row: int, epoch: int) -> int:
        shards, stops = self._epoch(epoch)
        shard = np.searchsorted(self._edges, row, side="right") - 1
        offset = stops[shards == shard][0] - (self._edges[shard + 1] - row)
        return epoch * self._num_rows + int(offset)

    def begun(self, start: int, stop: int) -> list[Blocks]:
        shards, stops = self._epoch(epoch := start // self._num_rows)
        stops += epoch * self._num_rows
        edges, shifts = np.clip(np.r_[0, stops], start, stop), self._edges[shards + 1] - stops
        runs = np.c_[edges[:-1] + shifts, edges[1:] + shifts][np.diff(edges) > 0]
        return [Blocks.run(*run) for run in runs.tolist()]

    def _epoch(self, epoch: int) -> tuple[Indices, Indices]:
        """Return the shards in the order served, and the offset at which each is used up."""
        count = len(self._edges) - 1
        shards = permute(np.arange(count), count, derive(self._key, epoch))
        return shards, np.cumsum(np.diff(self._edges)[shards])


class LaneOrder(SingleOrder):
    """The default shuffle: blocks of consecutive rows, permuted and dealt to lanes.

    An epoch is cut into equal rounds. In a round, the lanes take turns, and each serves the rows
    of one block in scattered order. Blocks differ in size by at most one row. A round's last,
    partial turn reaches only its first lanes, so those draw from the long blocks, which are spread
    evenly through the corpus, and the others from the short ones.
    """

    def __init__(self, num_rows: int, seed: int, *, lanes: int, block_rows: int) -> None:
        self.lanes = lanes
        self._num_rows = num_rows
        self._rounds = -(-num_rows // (lanes * block_rows))
        self.round_rows = -(-num_rows // self._rounds)
        self._blocks = self._rounds * lanes
        self._short_rows, self._long_blocks = divmod(num_rows, self._blocks)
        self._key = key_from("lanes", seed)

    def round_start(self, position: int) -> int:
        return self._round_start(self._round_of(position))

    def round_stop(self, position: int) -> int:
        return self._round_start(self._round_of(position) + 1)

    def rows_at(self, positions: Indices) -> Indices:
        if len(positions) == 0:
            return positions.copy()
        rounds = self._rounds_holding(positions)
        starts = np.array([self._round_start(number) for number in rounds])
        which = np.searchsorted(starts, positions, side="right") - 1
        turns, lanes = np.divmod(positions - starts[which], self.lanes)
        # A slot is one lane of one round. Each is looked up once, however many rows it serves.
        slots = which * self.lanes + lanes
        if len(rounds) * self.lanes <= len(positions):
            distinct = np.arange(len(rounds) * self.lanes)
        else:
            distinct, slots = np.unique(slots, return_inverse=True)
        first_rows, sizes, epochs = self._blocks_of(rounds, *np.divmod(distinct, self.lanes))
        keys = derive(derive(self._key, 3 * epochs), first_rows)
        return first_rows[slots] + scatter(turns, sizes[slots], keys[slots])

    def position_of(self, row: int, epoch: int) -> int:
        block = ((row + 1) * self._blocks - 1) // self._num_rows
        longs_before = block * self._long_blocks // self._blocks
        is_long = (block + 1) * self._long_blocks // self._blocks > longs_before
        nth = np.array([longs_before if is_long else block - longs_before])
        count, key = self._shuffle_of(is_long, epoch)
        slot = int(permute(nth, count, key, inverse=True)[0])
        # The block starts at the position after which more than `slot` of its kind have begun.
        stops, kind = range(1, self._num_rows), 0 if is_long else 1
        start = bisect_right(stops, slot, key=lambda stop: self._begun_before(stop)[kind])
        turns = epoch * self._num_rows + np.arange(start, self.round_stop(start), self.lanes)
        return int(turns[self.rows_at(turns) == row][0])

    def begun(self, start: int, stop: int) -> list[Blocks]:
        epoch = start // self._num_rows
        start, stop = start - epoch * self._num_rows, stop - epoch * self._num_rows
        longs, shorts = map(range, self._begun_before(start), self._begun_before(stop))
        return [
            Blocks(longs, self._short_rows + 1, partial(self._first_rows, True, epoch)),
            Blocks(shorts, self._short_rows, partial(self._first_rows, False, epoch)),
        ]

    def _begun_before(self, position: int) -> tuple[int, int]:
        """Count the long blocks and the short ones, before a position of the first epoch."""
        number = self._round_of(position)
        begun_lanes = min(position - self._round_start(number), self.lanes)
        before = self._long_blocks_before
        longs = min(before(number) + begun_lanes, before(number + 1))
        return longs, number * self.lanes + begun_lanes - longs

    def _round_of(self, position: int) -> int:
        """Rounds count on from epoch to epoch."""
        return ((position + 1) * self._rounds - 1) // self._num_rows

    def _round_start(self, number: int) -> int:
        return number * self._num_rows // self._rounds

    def _rounds_holding(self, positions: Indices) -> list[int]:
        first, last = self._round_of(int(positions.min())), self._round_of(int(positions.max()))
        if last - first < len(positions):
            return list(range(first, last + 1))
        return sorted({self._round_of(position) for position in positions.tolist()})

    def _long_blocks_before(self, round_in_epoch: int) -> int:
        return self._round_start(round_in_epoch) - round_in_epoch * self.lanes * self._short_rows

    def _shuffle_of(self, is_long: bool, epochs: Indices | int) -> tuple[int, Keys]:
        """Return how many long or short blocks there are, and the keys that permute them."""
        if is_long:
            return self._long_blocks, derive(self._key, 3 * epochs + 1)
        return self._blocks - self._long_blocks, derive(self._key, 3 * epochs + 2)

    def _first_rows(self, is_long: bool, epochs: Indices | int, slots: Indices) -> Indices:
        """Return where the long or short blocks start that an epoch serves in these slots."""
        count, keys = self._shuffle_of(is_long, epochs)
        # Python integers, as these products pass 64 bits on a large corpus of short rows.
        nth = permute(slots, count, keys).astype(object)
        blocks = ((nth + 1) * self._blocks - 1 if is_long else nth * self._blocks) // count
        return (blocks * self._num_rows // self._blocks).astype(np.int64)

    def _blocks_of(
        self, rounds: list[int], which: Indices, lanes: Indices
    ) -> tuple[Indices, Indices, Indices]:
        """Return the first row, size and epoch of the block in each lane of `rounds[which]`."""
        table = [
            (epoch, number, self._long_blocks_before(number), self._long_blocks_before(number + 1))
            for epoch, number in (divmod(overall, self._rounds) for overall in rounds)
        ]
        epochs, numbers, longs_before, longs_after = np.array(table)[which].T
        is_long = lanes < longs_after - longs_before
        longs, shorts = longs_before + lanes, numbers * self.lanes + lanes - longs_after
        first_rows = np.empty(len(lanes), np.int64)
        first_rows[is_long] = self._first_rows(True, epochs[is_long], longs[is_long])
        first_rows[~is_long] = self._first_rows(False, epochs[~is_long], shorts[~is_long])
        return first_rows, self._short_rows + is_long, epochs


def row_seeds(seed: int, positions: Indices) -> Indices:
    """Return a non-negative seed for the row at each position, for stages that are random."""
    return (derive(key_from("row seeds", seed), positions) >> np.uint64(1)).astype(np.int64)
