"""The order of a mixture: sources share the lanes, and each runs through epochs of its own.

A source's *sequence* is its epochs end to end, each with its blocks permuted and its short block
last. In a round, a source with `m` lanes serves the next `m * block_rows` *places* of its sequence:
each lane takes a run of them and scatters it. Its `n`-th *serving*, counted in stream order, is
always from epoch `n // size`, because the places of each epoch are shared out separately.

New weights start a *phase*, which cuts a round short. The places that it left unserved come first
in the next phase, lane by lane. Nothing is stored but a few numbers per phase and source.

Changing any result here changes the checkpoint format.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamtok.limits import MAX_POSITION
from streamtok.order.orders import Blocks
from streamtok.order.pairs import argsort_pairs
from streamtok.order.permutation import Indices, Keys, derive, key_from, scatter
from streamtok.order.quotas import deal, quota

_LEAST_BLOCKS = 16
_SWAP_ROUNDS = 20
_NOT_PLAIN = -1


class Phase(NamedTuple):
    """From position `start` on, the sources have these whole weights."""

    start: int
    weights: tuple[int, ...]


class Source(NamedTuple):
    name: str
    size: int
    has_blocks: bool
    """False if neighbouring rows are too alike to be served close together."""


@dataclass(frozen=True)
class _Round:
    """For each source: its servings before a round, and its lanes in it."""

    before: Indices
    lanes: Indices

    def of(self, sources: Indices) -> "_Round":
        return _Round(self.before[sources], self.lanes[sources])

    def nth_lanes(self, dealt: Indices) -> Indices:
        """Given the source of each lane, return how many lanes of that source come before it."""
        nth = np.empty_like(dealt)
        nth[np.argsort(dealt, kind="stable")] = np.arange(len(dealt))
        return nth - (np.cumsum(self.lanes) - self.lanes)[dealt]


@dataclass(frozen=True)
class _Cut:
    """Where each source stands at some position, in the middle of `round`."""

    round: _Round
    served: Indices
    backlog_stop: Indices
    """Servings from `served` to here were due in this round, from runs that it has begun."""
    reach: Indices
    """No place from here on has been touched, in this phase or an earlier one."""


class MixtureOrder:
    """Rows are numbered through the sources in the order given, which must be by name.

    With a `seed` of None, each source's rows come as they lie.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        phases: Sequence[Phase],
        seed: int | None,
        *,
        lanes: int,
        block_rows: int,
    ) -> None:
        self.lanes = 0 if seed is None else lanes if block_rows > 1 else 1
        self.round_rows = lanes * block_rows if block_rows > 1 else 1
        self._is_shuffled = seed is not None
        self._lane_count, self._turns = lanes, block_rows
        self._phases = phases
        self._starts = [phase.start for phase in phases]
        self._sizes = np.array([source.size for source in sources])
        self._first_rows = np.cumsum(self._sizes) - self._sizes
        # A small source gets small blocks, or its epochs would all be much alike.
        most_rows = np.array([block_rows if source.has_blocks else 1 for source in sources])
        self._block_rows = np.clip(self._sizes // _LEAST_BLOCKS, 1, most_rows)
        self._key = key_from("mixture", seed or 0)
        names = [source.name.encode(errors="surrogatepass").hex() for source in sources]
        self._keys = np.concatenate([key_from("source", seed or 0, name) for name in names])
        zeros = np.zeros_like(self._sizes)
        self._cuts = [_Cut(_Round(zeros, zeros), zeros, zeros, zeros)]
        for phase, start in enumerate(self._starts[1:]):
            self._cuts.append(self._cut(phase, start))

    def round_stop(self, position: int) -> int:
        phase = self._phase_at(position)
        stop = position + self.round_rows - (position - self._starts[phase]) % self.round_rows
        return min([stop, *self._starts[phase + 1 : phase + 2]])

    def rows_at(self, positions: Indices) -> Indices:
        rows = np.full_like(positions, _NOT_PLAIN)
        for phase, here in self._by_phase(positions):
            own, found = positions[here], rows[here]
            if self._turns > 1:
                for number, some in groups_of((own - self._starts[phase]) // self.round_rows):
                    if len(own[some]) >= self._lane_count:
                        found[some] = self._plain_rows(phase, number, own[some])
            if len(rest := np.flatnonzero(found == _NOT_PLAIN)):
                sources, servings, rounds = self._servings_at(phase, own[rest])
                places = self._original(phase, sources, self._places(sources, servings, rounds))
                found[rest] = self._rows_in(sources, places)
            rows[here] = found
        return rows

    def epochs_at(self, positions: Indices) -> Indices:
        """Return which epoch of its own source the row at each position is from."""
        epochs = np.empty_like(positions)
        for phase, here in self._by_phase(positions):
            sources, servings, _ = self._servings_at(phase, positions[here])
            epochs[here] = servings // self._sizes[sources]
        return epochs

    def served(self, position: int) -> Indices:
        """Return how many rows each source has served before a position."""
        return self._cut(self._phase_at(position), position).served

    def position_of(self, row: int, epoch: int) -> int | None:
        """Return where a row stands in an epoch of its source, or None if that never comes."""
        source = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        size, block_rows = int(self._sizes[source]), int(self._block_rows[source])
        block, offset = divmod(row - int(self._first_rows[source]), block_rows)
        if block < size // block_rows:
            block = int(self._blocks(*np.array([[source], [epoch], [block]]), inverse=True)[0])
        place = epoch * size + block * block_rows + offset
        for phase, cut in enumerate(self._cuts[1:]):
            served, stop = int(cut.served[source]), int(cut.backlog_stop[source])
            if place < stop:
                serving, position = self._find(phase, source, place)
                if serving < served:
                    return position
                lanes = int(cut.round.lanes[source])
                turn, run = divmod(serving - served, lanes)
                each, extra = divmod(stop - served, lanes)
                place = served + run * each + min(run, extra) + turn
        weights = self._phases[-1].weights
        if (place + 1) * sum(weights) > weights[source] * MAX_POSITION:
            return None
        return self._find(len(self._phases) - 1, source, place)[1]

    def unbegun(self, position: int) -> list[list[Blocks]]:
        """Return, for each source, the blocks of its first epoch that are untouched so far."""
        reaches = self._cut(self._phase_at(position), position).reach.tolist()
        found: list[list[Blocks]] = [[] for _ in reaches]
        for source, reach in enumerate(reaches):
            size, block_rows = int(self._sizes[source]), int(self._block_rows[source])
            if reach == 0 or not self._is_shuffled:
                found[source] = [Blocks.run(min(reach, size), size)]
            elif (begun := -(-reach // block_rows)) <= size // block_rows:
                first_rows = partial(self._block_starts, source)
                whole = Blocks(range(begun, size // block_rows), block_rows, first_rows)
                found[source] = [whole, Blocks.run(size - size % block_rows, size)]
        return found

    # Rounds: which source stands at a position, and for the how-manieth time

    def _phase_at(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def _by_phase(self, positions: Indices) -> list[tuple[int, Indices | slice]]:
        return groups_of(np.searchsorted(self._starts, positions, side="right") - 1)

    def _slots(self, phase: int, rounds: int) -> Indices:
        # Counting on from `start` varies the rounding, so short phases don't starve rare sources.
        start, weights = self._phases[phase]
        return np.array(quota(start + rounds * self._lane_count, weights))

    def _round(self, phase: int, number: int) -> tuple[_Round, Indices]:
        """Return a round of a phase, and the source of each of its lanes."""
        slots = self._slots(phase, number)
        before = self._cuts[phase].served + (slots - self._slots(phase, 0)) * self._turns
        lanes = self._slots(phase, number + 1) - slots
        key = derive(self._key, self._starts[phase] + number * self._lane_count * self._turns)
        return _Round(before, lanes), deal(lanes, self._keys, key)

    def _servings_at(self, phase: int, positions: Indices) -> tuple[Indices, Indices, _Round]:
        turns, lanes = np.divmod(positions - self._starts[phase], self._lane_count)
        numbers, turns = np.divmod(turns, self._turns)
        sources, before, counts, nth = (np.empty_like(positions) for _ in range(4))
        for number, here in groups_of(numbers):
            own, dealt = self._round(phase, number)
            sources[here] = source = dealt[lanes[here]]
            before[here], counts[here] = own.before[source], own.lanes[source]
            nth[here] = own.nth_lanes(dealt)[lanes[here]]
        servings = (before + turns * counts + nth).astype(np.int64, copy=False)
        return sources, servings, _Round(before, counts)

    def _cut(self, phase: int, position: int) -> _Cut:
        turn, lane = divmod(position - self._starts[phase], self._lane_count)
        number, turn = divmod(turn, self._turns)
        own, dealt = self._round(phase, number)
        served = own.before + turn * own.lanes + np.bincount(dealt[:lane], minlength=len(own.lanes))
        start, stop = self._stretch(self._sizes, served, own)
        stop = np.where((served > start) & (self._turns > 1), stop, served)
        return _Cut(own, served, stop, np.maximum(stop, self._cuts[phase].reach))

    def _find(self, phase: int, source: int, place: int) -> tuple[int, int]:
        """Return the serving that takes a place, and its position, were the phase not cut short."""
        slot = (place - int(self._cuts[phase].served[source])) // self._turns
        slot += int(self._slots(phase, 0)[source])
        most = 1
        while self._slots(phase, most)[source] <= slot:
            most *= 2
        number = bisect_right(range(most), slot, key=lambda n: self._slots(phase, n)[source]) - 1
        own, dealt = self._round(phase, number)
        sources = np.array([source])
        start, stop = self._stretch(self._sizes[sources], np.array([place]), own.of(sources))
        servings = np.arange(start[0], stop[0])
        sources = np.full(len(servings), source)
        places = self._places(sources, servings, own.of(sources))
        serving = int(servings[places == place][0]) if self._turns > 1 else place
        turn, nth = divmod(serving - int(own.before[source]), int(own.lanes[source]))
        lane = int(np.flatnonzero(dealt == source)[nth])
        return serving, self._starts[phase] + (number * self._turns + turn) * len(dealt) + lane

    # Sequences: which place a serving takes, and which row is there

    def _stretch(self, sizes: Indices, servings: Indices, own: _Round) -> tuple[Indices, Indices]:
        """Return the start and stop of the servings that share a round and an epoch with each."""
        epoch_starts = servings - servings % sizes
        round_stops = own.before + own.lanes * self._turns
        return np.maximum(own.before, epoch_starts), np.minimum(round_stops, epoch_starts + sizes)

    def _places(self, sources: Indices, servings: Indices, own: _Round) -> Indices:
        if self._turns == 1:
            return servings
        start, stop = self._stretch(self._sizes[sources], servings, own)
        turns, runs = np.divmod(servings - start, own.lanes)
        # Each run is looked up once, however many rows it serves.
        one, of_serving = _distinct(sources, start + runs)
        found = self._runs(sources[one], start[one], stop[one], own.lanes[one], runs[one])
        starts, lengths, keys = found
        return starts[of_serving] + scatter(turns, lengths[of_serving], keys[of_serving])

    def _runs(
        self, sources: Indices, start: Indices, stop: Indices, lanes: Indices, runs: Indices
    ) -> tuple[Indices, Indices, Keys]:
        """Return the first place, length and key of some of the runs that a stretch is cut into."""
        each, extra = np.divmod(stop - start, lanes)
        is_long = runs < extra
        keys = derive(self._keys[sources], 2 * start + 1)
        # Runs that are neighbours in the sequence may share a block, so lanes get them shuffled.
        first, count = np.where(is_long, 0, extra), np.where(is_long, extra, lanes - extra)
        runs = first + permute_each(runs - first, count, keys)
        starts, lengths = start + runs * each + np.minimum(runs, extra), each + is_long
        return starts, lengths, derive(keys, _SWAP_ROUNDS + runs)

    def _plain_rows(self, phase: int, number: int, positions: Indices) -> Indices:
        """A short cut for positions of one round, which works by lane rather than by row.

        Most lanes serve one full run, from two blocks at most. Others give `_NOT_PLAIN`.
        """
        whole, sources = self._round(phase, number)
        own, size = whole.of(sources), self._turns
        start, stop = self._stretch(self._sizes[sources], own.before, own)
        is_plain = (stop - start == own.lanes * size) & (self._block_rows[sources] == size)
        is_plain &= start >= self._cuts[phase].reach[sources]
        if not is_plain.any():
            return np.full_like(positions, _NOT_PLAIN)
        starts, _, keys = self._runs(sources, start, stop, own.lanes, whole.nth_lanes(sources))
        ends = self._rows_in(np.tile(sources, 2), np.r_[starts, starts + size - 1])
        firsts, lasts = np.split(ends, 2)
        in_first_block = size - starts % self._sizes[sources] % size
        jumps = lasts - (size - 1) - firsts

        since = positions - (self._starts[phase] + number * self.round_rows)
        turns = since // self._lane_count
        lanes = since - turns * self._lane_count
        offsets = scatter(turns, np.full_like(turns, size), keys[lanes])
        rows = firsts[lanes] + offsets + jumps[lanes] * (offsets >= in_first_block[lanes])
        return rows if is_plain.all() else np.where(is_plain[lanes], rows, _NOT_PLAIN)

    def _original(self, phase: int, sources: Indices, places: Indices) -> Indices:
        """Follow places in a backlog back to where they were before any round was cut."""
        for cut in self._cuts[phase:0:-1]:
            if (places >= cut.reach[sources]).all():
                break
            late = np.flatnonzero(places < cut.backlog_stop[sources])
            if len(late):
                own, served = cut.round.of(sources[late]), cut.served[sources[late]]
                each, extra = np.divmod(cut.backlog_stop[sources[late]] - served, own.lanes)
                nth = places[late] - served
                runs = np.maximum(nth // (each + 1), (nth - extra) // np.maximum(each, 1))
                turns = nth - runs * each - np.minimum(runs, extra)
                places[late] = self._places(sources[late], served + turns * own.lanes + runs, own)
        return places

    def _rows_in(self, sources: Indices, places: Indices) -> Indices:
        epochs, offsets = np.divmod(places, self._sizes[sources])
        block_rows = self._block_rows[sources]
        blocks, offsets = np.divmod(offsets, block_rows)
        one, of_place = _distinct(sources, places - offsets)
        blocks = self._blocks(sources[one], epochs[one], blocks[one])
        return (self._first_rows[sources[one]] + blocks * block_rows[one])[of_place] + offsets

    def _blocks(
        self, sources: Indices, epochs: Indices, nth: Indices, *, inverse: bool = False
    ) -> Indices:
        """Return the block that comes `nth` in an epoch."""
        if not self._is_shuffled:
            return nth
        whole = self._sizes[sources] // self._block_rows[sources]
        keys = derive(self._keys[sources], 2 * epochs)
        return np.where(nth < whole, permute_each(nth, whole, keys, inverse=inverse), nth)

    def _block_starts(self, source: int, nth: Indices) -> Indices:
        blocks = self._blocks(np.array([source]), np.array([0]), nth)
        return blocks * self._block_rows[source]


def permute_each(indices: Indices, sizes: Indices, keys: Keys, *, inverse: bool = False) -> Indices:
    """Like `permute`, with a size for each index: the swap-or-not shuffle.

    Each round pairs every index with its mirror image about a keyed pivot, and swaps some pairs.

    >>> sorted(permute_each(np.arange(5), np.full(5, 5), key_from(0)).tolist())
    [0, 1, 2, 3, 4]
    """
    round_keys = derive(keys, np.arange(_SWAP_ROUNDS)[:, None])
    pivots = (round_keys >> np.uint64(1)).astype(np.int64) % sizes
    for number in reversed(range(_SWAP_ROUNDS)) if inverse else range(_SWAP_ROUNDS):
        partners = (pivots[number] - indices) % sizes
        swaps = derive(round_keys[number], np.maximum(indices, partners)).view(np.int64) < 0
        indices = np.where(swaps, partners, indices)
    return indices


def groups_of(labels: Indices) -> list[tuple[int, Indices | slice]]:
    """Return each distinct label, ascending, with where it occurs.

    >>> groups_of(np.array([5, 2, 5]))
    [(2, array([1])), (5, array([0, 2]))]
    """
    if len(labels) == 0 or labels.min() == labels.max():
        return [(label, slice(None)) for label in labels[:1].tolist()]
    order = np.argsort(labels, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return [(int(labels[part[0]]), part) for part in parts]


def _distinct(sources: Indices, values: Indices) -> tuple[Indices, Indices]:
    """Return one index for each distinct pair, and for each pair which of those it equals."""
    order = argsort_pairs(sources, values)
    opens = np.r_[True, (np.diff(sources[order]) != 0) | (np.diff(values[order]) != 0)]
    which = np.empty_like(order)
    which[order] = np.cumsum(opens) - 1
    return order[opens], which
