"""What both orders of a mixture share: each source's own order, its quota, and its progress.

A source's *sequence* is its epochs end to end, each with its blocks permuted and its short block
last. An index into it is a *place*. Consecutive places mostly hold rows that lie together.

Changing any result here changes the checkpoint format.
"""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from streamtok.limits import MAX_POSITION
from streamtok.order import Timeline
from streamtok.order.grouping import distinct_pairs, groups_of
from streamtok.order.orders import Blocks, LaneOrder, Order, SingleOrder
from streamtok.order.permutation import Indices, derive, key_from, permute_each
from streamtok.order.remainder import RowSet, not_served_again, outside, whole_rounds

Phases: TypeAlias = Mapping[int, Sequence[int]]
"""From each position on, the whole weight of each source."""

_LEAST_BLOCKS = 16
_NO_PLACES = np.empty(0, np.int64)


class PlainStart(NamedTuple):
    """A run that was on one source's plain rows, in their own order, up to position `stop`.

    That source's sequence is the plain order until the end of the epoch under way. From `stop` on,
    each round's rows are put block by block, so that they can still be read together.
    """

    source: int
    order: SingleOrder
    stop: int

    def rows_in(self, places: Indices) -> Indices:
        is_regrouped = (places >= self.stop) & isinstance(self.order, LaneOrder)
        rows, left = np.empty_like(places), np.flatnonzero(is_regrouped)
        rows[~is_regrouped] = self.order.rows_at(places[~is_regrouped])
        while len(left):
            start = max(self.stop, self.order.round_start(int(places[left].min())))
            table = _block_by_block(self.order, start)
            is_here = places[left] < start + len(table)
            rows[left[is_here]] = table[places[left[is_here]] - start]
            left = left[~is_here]
        return rows

    def place_of(self, row: int, epoch: int) -> int:
        position = cast(int, self.order.position_of(row, epoch))
        places = np.arange(self.order.round_start(position), self.order.round_stop(position))
        return places[self.rows_in(places) == row].item()


@lru_cache(4)
def _block_by_block(order: SingleOrder, start: int) -> Indices:
    positions = np.arange(start, order.round_stop(start))
    rows = order.rows_at(positions)
    return rows[np.lexsort((rows, (positions - start) % order.lanes))]


class Progress(NamedTuple):
    """How far each source has come through its sequence at some position."""

    served: Indices
    backlog: dict[int, Indices]
    """By source, the places that were passed over, ascending. All others are served in turn."""

    def reach(self, source: int) -> int:
        """Return the place from which none has been served."""
        return int(self.served[source]) + len(self.backlog.get(source, ()))

    @classmethod
    def of(cls, served: Indices, sources: Indices, places: Indices) -> "Progress":
        return cls(served, {source: np.sort(places[here]) for source, here in groups_of(sources)})


class Sequences:
    """Rows are numbered through the sources in the order given, which must be by name.

    With a `seed` of None, each source's rows come as they lie. `block_rows` is for each source.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        seed: int | None,
        block_rows: Sequence[int],
        plain: PlainStart | None = None,
    ) -> None:
        self.seed, self.plain = seed, plain
        self.names, self.sizes = list(sizes), np.array([*sizes.values()])
        self.first_rows = np.cumsum(self.sizes) - self.sizes
        # A small source gets small blocks, or its epochs would all be much alike.
        self.block_rows = np.clip(self.sizes // _LEAST_BLOCKS, 1, block_rows)
        names = [name.encode(errors="surrogatepass").hex() for name in self.names]
        self.keys = np.concatenate([key_from("source", seed or 0, name) for name in names])
        self.plain_served = np.zeros_like(self.sizes)
        if plain is not None:
            self.plain_served[plain.source] = plain.stop
        self.plain_stops = -(-self.plain_served // self.sizes) * self.sizes
        """For each source, the place up to which it follows a plain order."""

    def rows_in(self, sources: Indices, places: Indices) -> Indices:
        epochs, offsets = np.divmod(places, self.sizes[sources])
        block_rows = self.block_rows[sources]
        blocks, offsets = np.divmod(offsets, block_rows)
        one, of_place = distinct_pairs(sources, places - offsets)
        blocks = self._blocks(sources[one], epochs[one], blocks[one])
        rows = (self.first_rows[sources[one]] + blocks * block_rows[one])[of_place] + offsets
        if self.plain is not None:
            is_plain = places < self.plain_stops[sources]
            in_source = self.plain.rows_in(places[is_plain])
            rows[is_plain] = self.first_rows[self.plain.source] + in_source
        return rows

    def place_of(self, row: int, epoch: int) -> tuple[int, int]:
        """Return a row's source, and its place in one of that source's epochs."""
        source = int(np.searchsorted(self.first_rows, row, side="right")) - 1
        size, block_rows = int(self.sizes[source]), int(self.block_rows[source])
        row -= int(self.first_rows[source])
        if self.plain is not None and epoch * size < self.plain_stops[source]:
            return source, self.plain.place_of(row, epoch)
        block, offset = divmod(row, block_rows)
        block = int(self._blocks(*np.array([[source], [epoch], [block]]), inverse=True)[0])
        return source, epoch * size + block * block_rows + offset

    def blocks_in(
        self, source: int, start: int, stop: int, epoch: int = 0
    ) -> tuple[range, list[Blocks]]:
        """Return the whole blocks among some places of one epoch, and the places they fill."""
        first = epoch * int(self.sizes[source])
        if self.plain is not None and first < self.plain_stops[source]:
            return whole_rounds(self.plain.order, start, stop)
        if self.seed is None:
            return range(start, stop), [Blocks.run(start - first, stop - first)]
        rows = int(self.block_rows[source])
        numbers = range(-((first - start) // rows), (stop - first) // rows)
        blocks = Blocks(numbers, rows, partial(self._block_starts, source, epoch))
        return range(first + numbers.start * rows, first + numbers.stop * rows), [blocks]

    def add_between(
        self, left: RowSet, source: int, first: Progress, then: Progress | None
    ) -> None:
        """Add what a source serves of an epoch between two points, or from the first on."""
        end = (left.epoch + 1) * int(self.sizes[source])
        start = min(first.reach(source), end)
        stop = end if then is None else min(then.reach(source), end)
        owed = first.backlog.get(source, _NO_PLACES)
        still_owed = _NO_PLACES if then is None else then.backlog.get(source, _NO_PLACES)
        first_owed = int(still_owed.min(initial=stop))
        in_blocks, blocks = self.blocks_in(source, start, first_owed, left.epoch)
        places = np.setdiff1d(np.r_[owed, outside(in_blocks, start, stop)], still_owed)
        places = places[places < end]
        rows = self.rows_in(np.full_like(places, source), places) if len(places) else places
        left.add(rows - self.first_rows[source], blocks)

    def _blocks(
        self, sources: Indices, epochs: Indices, nth: Indices, *, inverse: bool = False
    ) -> Indices:
        """Return the block that comes `nth` in an epoch."""
        if self.seed is None:
            return nth
        whole = self.sizes[sources] // self.block_rows[sources]
        keys = derive(self.keys[sources], 2 * epochs)
        return np.where(nth < whole, permute_each(nth, whole, keys, inverse=inverse), nth)

    def _block_starts(self, source: int, epoch: int, nth: Indices) -> Indices:
        return self._blocks(np.array([source]), np.array([epoch]), nth) * self.block_rows[source]


def quota(slots: int, weights: Sequence[int]) -> list[int]:
    """Divide slots among sources, such that one more slot takes none away from any of them.

    The sources are halved by weight, again and again, and each half takes its rounded share. Were
    they to take their shares in turn, the rounding of many small ones would add up in the last.

    >>> quota(9, [7, 0, 3]), quota(10, [7, 0, 3])
    ([6, 0, 3], [7, 0, 3])
    """
    used = [source for source, weight in enumerate(weights) if weight]
    edges = [0, *accumulate(weights[source] for source in used)]
    counts, groups = [0] * len(weights), [(0, len(used), slots)]
    for first, stop, share in groups:
        if stop - first == 1:
            counts[used[first]] = share
        else:
            total = edges[stop] - edges[first]
            middle = bisect_left(edges, edges[first] + total // 2, first + 1, stop - 1)
            left = (2 * share * (edges[middle] - edges[first]) + total) // (2 * total)
            groups += (first, middle, left), (middle, stop, share - left)
    return counts


class BlendedOrder(Order):
    """An order that serves places of the sequences, after the plain start if the run had one."""

    def __init__(self, sequences: Sequences, lanes: int, block_rows: int) -> None:
        self.sequences, self._lane_count = sequences, lanes
        self.lanes = 0 if sequences.seed is None else lanes if block_rows > 1 else 1
        self.round_rows = lanes * block_rows if block_rows > 1 else 1

    def rows_at(self, positions: Indices) -> Indices:
        if len(positions) == 0:
            return positions.copy()
        return self.sequences.rows_in(*self._places_at(positions))

    def epochs_at(self, positions: Indices) -> Indices:
        sources, places = self._places_at(positions)
        return places // self.sequences.sizes[sources]

    def round_stop(self, position: int) -> int:
        if (plain := self.sequences.plain) is not None and position < plain.stop:
            return min(plain.order.round_stop(position), plain.stop)
        return position + 1 if self.round_rows == 1 else self._round_stop(position)

    def position_of(self, row: int, epoch: int) -> int | None:
        source, place = self.sequences.place_of(row, epoch)
        if place < self.sequences.plain_served[source]:
            return place

        def has_served(position: int) -> bool:
            """By the end of the round at that position."""
            progress = _progress_at(self, self._round_stop(position))
            return place < progress.reach(source) and place not in progress.backlog.get(source, ())

        start = stop = int(self.sequences.plain_served.sum())
        while stop < MAX_POSITION and not has_served(stop):
            start, stop = stop, 2 * stop + 1
        if stop >= MAX_POSITION:
            return None
        start = bisect_left(range(stop), True, start, key=has_served)
        sources, places = _round_from(self, start)
        # An epoch of part of a pass ends before some places, and the next one starts after them.
        found = np.flatnonzero((sources == source) & (places == place))
        return start + int(found[0]) if len(found) else None

    def rest_of_round(self, start: int) -> tuple[Indices, Indices]:
        return self._blended_at(np.arange(start, self._round_stop(start)))

    def remainders(
        self, timeline: Timeline, position: int, end: int, *, current: bool
    ) -> list[RowSet]:
        """Return the rows that each source has not served. The blend's epoch stops at `end`."""
        sequences = self.sequences
        stretches: list[tuple[Progress, Progress | None]] = [
            (self.progress(start), self.progress(stop))
            for start, stop in timeline.unskipped(position, end)
            if stop < end
        ]
        # The last runs on, through the rows that the mixture was never going to reach.
        last = max([position, *(stop for start, stop in timeline.skips if start < end)])
        stretches.append((self.progress(min(last, end)), None))
        epochs = self.progress(position if current else 0).served // sequences.sizes
        remainders = [RowSet(epoch=epoch) for epoch in epochs.tolist()]
        for first, then in stretches:
            for source, left in enumerate(remainders):
                sequences.add_between(left, source, first, then)

        if len(dropped := timeline.dropped_before(position)):
            rows = self.rows_at(dropped[self.epochs_at(dropped) == 0])
            rows = not_served_again(self, rows, position)
            for source, left in enumerate(remainders):
                in_source = rows - sequences.first_rows[source]
                if left.epoch == 0:
                    left.add(in_source[(in_source >= 0) & (in_source < sequences.sizes[source])])
        return remainders

    def _places_at(self, positions: Indices) -> tuple[Indices, Indices]:
        if (plain := self.sequences.plain) is None:
            return self._blended_at(positions)
        sources, places = np.full_like(positions, plain.source), positions.copy()
        is_later = positions >= plain.stop
        sources[is_later], places[is_later] = self._blended_at(positions[is_later])
        return sources, places

    @abstractmethod
    def served(self, position: int) -> Indices:
        """Return how many rows each source has served before a position."""

    @abstractmethod
    def progress(self, position: int) -> Progress: ...

    # These are asked only about what follows the plain start.

    @abstractmethod
    def _blended_at(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the source and the place at each position."""

    @abstractmethod
    def _round_stop(self, position: int) -> int: ...


# A search asks about the same rounds again and again, and so does the next one.
_progress_at = lru_cache(128)(lambda order, position: order.progress(position))
_round_from = lru_cache(2)(BlendedOrder.rest_of_round)
