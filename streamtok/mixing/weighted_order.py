"""The order of a mixture: sources share the lanes, and each runs through epochs of its own.

In a round, a source with `m` lanes serves the next `m * block_rows` places of its sequence:
each lane takes a run of them and scatters it. Its `n`-th *serving*, counted in stream order, is
always from epoch `n // size`, because the places of each epoch are shared out separately.

New weights start a *phase*, which cuts a round short. The places that it left unserved come first
in the next phase, lane by lane. Nothing is stored but a few numbers per phase and source.

Changing any result here changes the checkpoint format.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamtok.limits import MAX_POSITION
from streamtok.mixing.quotas import deal, quota
from streamtok.mixing.sequences import BlendedOrder, Progress, Sequences
from streamtok.order.pairs import distinct_pairs, groups_of
from streamtok.order.permutation import (
    SWAP_ROUNDS,
    Indices,
    Keys,
    derive,
    key_from,
    permute_each,
    scatter,
)

_IRREGULAR = -1


class Phase(NamedTuple):
    """From position `start` on, the sources have these whole weights."""

    start: int
    weights: tuple[int, ...]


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

    @classmethod
    def clean(cls, served: Indices) -> "_Cut":
        return cls(_Round(served, np.zeros_like(served)), served, served, served)


class MixtureOrder(BlendedOrder):
    """An endless blend. If the run began on plain rows, those are the first phase."""

    def __init__(
        self, sequences: Sequences, phases: Sequence[Phase], *, lanes: int, block_rows: int
    ) -> None:
        super().__init__(sequences, lanes, block_rows)
        self._turns = block_rows
        self._phases = phases
        self._starts = [phase.start for phase in phases]
        self._sizes, self._keys = sequences.sizes, sequences.keys
        self._key = key_from("mixture", sequences.seed or 0)
        self._cuts = [_Cut.clean(np.zeros_like(self._sizes))]
        for phase, start in enumerate(self._starts[1:]):
            self._cuts.append(self._cut(phase, start))

    def _round_stop(self, position: int) -> int:
        phase = self._phase_at(position)
        stop = position + self.round_rows - (position - self._starts[phase]) % self.round_rows
        return min([stop, *self._starts[phase + 1 : phase + 2]])

    def rows_at(self, positions: Indices) -> Indices:
        rows = np.empty_like(positions)
        for phase, here in self._by_phase(positions):
            rows[here] = self._rows_in_phase(phase, positions[here])
        return rows

    def served(self, position: int) -> Indices:
        return self._cut(self._phase_at(position), position).served

    def _position_of(self, source: int, place: int) -> int | None:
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

    def progress(self, position: int) -> Progress:
        phase = self._phase_at(position)
        cut = self._cut(phase, position)
        counts = cut.reach - cut.served
        sources = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(sources)) + (cut.reach - np.cumsum(counts))[sources]
        places = self._original([*self._cuts[1 : phase + 1], cut], sources, places)
        return Progress.of(cut.served, sources, places)

    def _rows_in_phase(self, phase: int, positions: Indices) -> Indices:
        rows = np.full_like(positions, _IRREGULAR)
        if self._turns > 1:
            for number, here in groups_of((positions - self._starts[phase]) // self.round_rows):
                if len(positions[here]) >= self._lane_count:
                    rows[here] = self._regular_rows(phase, number, positions[here])
        rest = np.flatnonzero(rows == _IRREGULAR)
        rows[rest] = super().rows_at(positions[rest])
        return rows

    def _blended_at(self, positions: Indices) -> tuple[Indices, Indices]:
        sources, places = np.empty_like(positions), np.empty_like(positions)
        for phase, here in self._by_phase(positions):
            sources[here], servings, rounds = self._servings_at(phase, positions[here])
            taken = self._places(sources[here], servings, rounds)
            places[here] = self._original(self._cuts[1 : phase + 1], sources[here], taken)
        return sources, places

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
            round_, dealt = self._round(phase, number)
            sources[here] = source = dealt[lanes[here]]
            before[here], counts[here] = round_.before[source], round_.lanes[source]
            nth[here] = round_.nth_lanes(dealt)[lanes[here]]
        servings = (before + turns * counts + nth).astype(np.int64, copy=False)
        return sources, servings, _Round(before, counts)

    def _cut(self, phase: int, position: int) -> _Cut:
        if phase == 0 and self.sequences.plain is not None:
            return _Cut.clean(np.minimum(self.sequences.plain_served, position))
        turn, lane = divmod(position - self._starts[phase], self._lane_count)
        number, turn = divmod(turn, self._turns)
        round_, dealt = self._round(phase, number)
        served = (
            round_.before
            + turn * round_.lanes
            + np.bincount(dealt[:lane], minlength=len(round_.lanes))
        )
        start, stop = self._stretch(self._sizes, served, round_)
        stop = np.where((served > start) & (self._turns > 1), stop, served)
        return _Cut(round_, served, stop, np.maximum(stop, self._cuts[phase].reach))

    def _find(self, phase: int, source: int, place: int) -> tuple[int, int]:
        """Return the serving that takes a place, and its position, were the phase not cut short."""
        slot = (place - int(self._cuts[phase].served[source])) // self._turns
        slot += int(self._slots(phase, 0)[source])
        most = 1
        while self._slots(phase, most)[source] <= slot:
            most *= 2
        number = bisect_right(range(most), slot, key=lambda n: self._slots(phase, n)[source]) - 1
        round_, dealt = self._round(phase, number)
        sources = np.array([source])
        start, stop = self._stretch(self._sizes[sources], np.array([place]), round_.of(sources))
        servings = np.arange(start[0], stop[0])
        sources = np.full(len(servings), source)
        places = self._places(sources, servings, round_.of(sources))
        serving = int(servings[places == place][0]) if self._turns > 1 else place
        turn, nth = divmod(serving - int(round_.before[source]), int(round_.lanes[source]))
        lane = int(np.flatnonzero(dealt == source)[nth])
        return serving, self._starts[phase] + (number * self._turns + turn) * len(dealt) + lane

    # Which place a serving takes

    def _stretch(
        self, sizes: Indices, servings: Indices, rounds: _Round
    ) -> tuple[Indices, Indices]:
        """Return the start and stop of the servings that share a round and an epoch with each."""
        epoch_starts = servings - servings % sizes
        round_stops = rounds.before + rounds.lanes * self._turns
        return np.maximum(rounds.before, epoch_starts), np.minimum(
            round_stops, epoch_starts + sizes
        )

    def _places(self, sources: Indices, servings: Indices, rounds: _Round) -> Indices:
        if self._turns == 1:
            return servings
        start, stop = self._stretch(self._sizes[sources], servings, rounds)
        turns, runs = np.divmod(servings - start, rounds.lanes)
        # Each run is looked up once, however many rows it serves.
        one, of_serving = distinct_pairs(sources, start + runs)
        found = self._runs(sources[one], start[one], stop[one], rounds.lanes[one], runs[one])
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
        return starts, lengths, derive(keys, SWAP_ROUNDS + runs)

    def _regular_rows(self, phase: int, number: int, positions: Indices) -> Indices:
        """A short cut for positions of one round, which works by lane rather than by row.

        Most lanes serve one full run, from two blocks at most. Others give `_IRREGULAR`.
        """
        whole, sources = self._round(phase, number)
        rounds, size = whole.of(sources), self._turns
        start, stop = self._stretch(self._sizes[sources], rounds.before, rounds)
        is_full = stop - start == rounds.lanes * size
        has_full_blocks = self.sequences.block_rows[sources] == size
        untouched_from = np.maximum(self._cuts[phase].reach, self.sequences.plain_stops)[sources]
        is_regular = is_full & has_full_blocks & (start >= untouched_from)
        if not is_regular.any():
            return np.full_like(positions, _IRREGULAR)
        starts, _, keys = self._runs(sources, start, stop, rounds.lanes, whole.nth_lanes(sources))
        ends = self.sequences.rows_in(np.tile(sources, 2), np.r_[starts, starts + size - 1])
        firsts, lasts = np.split(ends, 2)
        in_first_block = size - starts % self._sizes[sources] % size
        jumps = lasts - (size - 1) - firsts

        since = positions - (self._starts[phase] + number * self.round_rows)
        turns = since // self._lane_count
        lanes = since - turns * self._lane_count
        offsets = scatter(turns, np.full_like(turns, size), keys[lanes])
        rows = firsts[lanes] + offsets + jumps[lanes] * (offsets >= in_first_block[lanes])
        return rows if is_regular.all() else np.where(is_regular[lanes], rows, _IRREGULAR)

    def _original(self, cuts: list[_Cut], sources: Indices, places: Indices) -> Indices:
        """Follow places in a backlog back to where they were before any round was cut."""
        for cut in reversed(cuts):
            if (places >= cut.reach[sources]).all():
                break
            late = np.flatnonzero(places < cut.backlog_stop[sources])
            if len(late):
                rounds, served = cut.round.of(sources[late]), cut.served[sources[late]]
                each, extra = np.divmod(cut.backlog_stop[sources[late]] - served, rounds.lanes)
                nth = places[late] - served
                runs = np.maximum(nth // (each + 1), (nth - extra) // np.maximum(each, 1))
                turns = nth - runs * each - np.minimum(runs, extra)
                places[late] = self._places(
                    sources[late], served + turns * rounds.lanes + runs, rounds
                )
        return places
