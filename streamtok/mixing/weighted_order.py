"""The order of a mixture: sources share the lanes, and each runs through epochs of its own.

In a round, a source with `m` lanes serves the next `m * block_rows` places of its sequence:
each lane takes a run of them and scatters it. Its `n`-th *serving*, counted in stream order, is
always from epoch `n // size`, because the places of each epoch are shared out separately.

New weights start a *phase*, which cuts a round short. The places that it left unserved come first
in the next phase, lane by lane. Nothing is stored but a few numbers per phase and source.

Changing any result here changes the checkpoint format.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from streamtok.mixing.sequences import BlendedOrder, Phases, Progress, Sequences, quota
from streamtok.order import Indices
from streamtok.order.grouping import distinct_pairs, groups_of
from streamtok.order.permutation import SWAP_ROUNDS, Keys, derive, key_from, permute_each, scatter

_IRREGULAR = -1
_SHUFFLED_TOGETHER = 8
_HALF = np.uint64(32)


class _Round(NamedTuple):
    """For each source: its servings before a round, and its lanes in it."""

    before: Indices
    lanes: Indices

    def of(self, sources: Indices) -> "_Round":
        return _Round(self.before[sources], self.lanes[sources])

    def nth_lanes(self, dealt: Indices) -> Indices:
        """Given the source of each lane, return how many lanes of that source come before it."""
        by_source = np.argsort(np.argsort(dealt, kind="stable"))
        return by_source - (np.cumsum(self.lanes) - self.lanes)[dealt]


class _Cut(NamedTuple):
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

    def __init__(self, sequences: Sequences, phases: Phases, lanes: int, block_rows: int) -> None:
        super().__init__(sequences, lanes, block_rows)
        self._turns = block_rows
        self._phases, self._starts = phases, list(phases)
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
        rows = np.full_like(positions, _IRREGULAR)
        if self._turns > 1:
            starts = np.array(self._starts)[np.searchsorted(self._starts, positions, "right") - 1]
            for start, here in groups_of(positions - (positions - starts) % self.round_rows):
                if len(since := positions[here] - start) >= self._lane_count:
                    rows[here] = self._regular_rows(start, since)
        rest = np.flatnonzero(rows == _IRREGULAR)
        rows[rest] = super().rows_at(positions[rest])
        return rows

    def served(self, position: int) -> Indices:
        return self._cut(self._phase_at(position), position).served

    def progress(self, position: int) -> Progress:
        phase = self._phase_at(position)
        cut = self._cut(phase, position)
        counts = cut.reach - cut.served
        sources = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(sources)) + (cut.reach - np.cumsum(counts))[sources]
        places = self._original([*self._cuts[1 : phase + 1], cut], sources, places)
        return Progress.of(cut.served, sources, places)

    def _blended_at(self, positions: Indices) -> tuple[Indices, Indices]:
        sources, places = np.empty_like(positions), np.empty_like(positions)
        for phase, here in groups_of(np.searchsorted(self._starts, positions, "right") - 1):
            sources[here], servings, rounds = self._servings_at(phase, positions[here])
            taken = self._places(sources[here], servings, rounds)
            places[here] = self._original(self._cuts[1 : phase + 1], sources[here], taken)
        return sources, places

    # Rounds: which source stands at a position, and for the how-manieth time

    def _phase_at(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def _round(self, phase: int, number: int) -> tuple[_Round, Indices]:
        """Return a round of a phase, and the source of each of its lanes."""
        start = self._starts[phase]
        # Counting on from `start` varies the rounding, so short phases don't starve rare sources.
        first, before, after = (
            np.array(quota(start + rounds * self._lane_count, self._phases[start]))
            for rounds in (0, number, number + 1)
        )
        round_ = _Round(self._cuts[phase].served + (before - first) * self._turns, after - before)
        key = derive(self._key, start + number * self._lane_count * self._turns)
        return round_, _deal(round_.lanes, self._keys, key)

    def _servings_at(self, phase: int, positions: Indices) -> tuple[Indices, Indices, _Round]:
        turns, lanes = np.divmod(positions - self._starts[phase], self._lane_count)
        numbers, turns = np.divmod(turns, self._turns)
        sources, before, counts, nth = (np.empty_like(positions) for _ in range(4))
        for number, here in groups_of(numbers):
            round_, dealt = self._round(phase, number)
            sources[here] = dealt[lanes[here]]
            before[here], counts[here] = round_.of(sources[here])
            nth[here] = round_.nth_lanes(dealt)[lanes[here]]
        servings = (before + turns * counts + nth).astype(np.int64, copy=False)
        return sources, servings, _Round(before, counts)

    def _cut(self, phase: int, position: int) -> _Cut:
        if phase == 0 and self.sequences.plain is not None:
            return _Cut.clean(np.minimum(self.sequences.plain_served, position))
        turn, lane = divmod(position - self._starts[phase], self._lane_count)
        number, turn = divmod(turn, self._turns)
        round_, dealt = self._round(phase, number)
        in_last_turn = np.bincount(dealt[:lane], minlength=len(round_.lanes))
        served = round_.before + turn * round_.lanes + in_last_turn
        start, stop = self._stretch(self._sizes, served, round_)
        stop = np.where((served > start) & (self._turns > 1), stop, served)
        return _Cut(round_, served, stop, np.maximum(stop, self._cuts[phase].reach))

    # Which place a serving takes

    def _stretch(
        self, sizes: Indices, servings: Indices, rounds: _Round
    ) -> tuple[Indices, Indices]:
        """Return the start and stop of the servings that share a round and an epoch with each."""
        epoch_starts = servings - servings % sizes
        stops = np.minimum(rounds.before + rounds.lanes * self._turns, epoch_starts + sizes)
        return np.maximum(rounds.before, epoch_starts), stops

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

    def _regular_rows(self, round_start: int, since: Indices) -> Indices:
        """Look positions of one round up by lane rather than by row, which is twice as fast.

        Most lanes serve one full run, from two blocks at most. Others give `_IRREGULAR`.
        """
        phase, size = self._phase_at(round_start), self._turns
        whole, sources = self._round(phase, (round_start - self._starts[phase]) // self.round_rows)
        rounds = whole.of(sources)
        start, stop = self._stretch(self._sizes[sources], rounds.before, rounds)
        is_full = stop - start == rounds.lanes * size
        has_full_blocks = self.sequences.block_rows[sources] == size
        untouched_from = np.maximum(self._cuts[phase].reach, self.sequences.plain_stops)[sources]
        is_regular = is_full & has_full_blocks & (start >= untouched_from)
        if not is_regular.any():
            return np.full_like(since, _IRREGULAR)
        starts, _, keys = self._runs(sources, start, stop, rounds.lanes, whole.nth_lanes(sources))
        ends = self.sequences.rows_in(np.tile(sources, 2), np.r_[starts, starts + size - 1])
        firsts, lasts = np.split(ends, 2)
        in_first_block = size - starts % self._sizes[sources] % size
        jumps = lasts - (size - 1) - firsts
        turns, lanes = np.divmod(since, self._lane_count)
        offsets = scatter(turns, np.full_like(turns, size), keys[lanes])
        rows = firsts[lanes] + offsets + jumps[lanes] * (offsets >= in_first_block[lanes])
        return np.where(is_regular[lanes], rows, _IRREGULAR)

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
                servings = served + turns * rounds.lanes + runs
                places[late] = self._places(sources[late], servings, rounds)
        return places


def _deal(counts: Indices, source_keys: Keys, key: Keys) -> Indices:
    """Return the source of each lane, giving `counts[s]` of them to source `s`.

    A source's lanes are spread evenly, so a run of lanes holds the blend. Neighbours are then
    shuffled, or the ranks, which take turns at the lanes, would each get a blend of their own.
    """
    sources = np.repeat(np.arange(len(counts)), counts)
    lanes = np.arange(len(sources))
    nth = lanes - (np.cumsum(counts) - counts)[sources]
    jitter = (derive(source_keys[sources] ^ key, nth) >> _HALF).astype(np.int64)
    sources = sources[np.argsort(((nth << 32) + jitter) // counts[sources], kind="stable")]
    noise = (derive(key, lanes) >> _HALF).astype(np.int64)
    groups = lanes // _SHUFFLED_TOGETHER
    sources = sources[np.argsort((groups << 32) + noise, kind="stable")]
    return np.roll(sources, int(key[0]) % (int(groups[-1]) + 1) * _SHUFFLED_TOGETHER)
