"""The order of a mixture that ends: an epoch holds an exact number of rows from each source.

An epoch is cut into equal rounds, and each source gets its quota of a round's rows. Those are laid
end to end and cut into one run for each lane, and neighbouring runs go to lanes that are far apart.
So every stretch of positions holds the blend, and a lane's rows lie together.

New counts start a *phase*, which blends what is left of the first epoch afresh.

Changing any result here changes the checkpoint format.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from streamtok.errors import CheckpointError
from streamtok.mixing.sequences import BlendedOrder, Phases, Progress, Sequences, quota
from streamtok.order.grouping import groups_of
from streamtok.order.orders import MAX_DEFAULT_BLOCK_ROWS
from streamtok.order.permutation import GOLDEN_RATIO, Indices, derive, key_from, scatter


@dataclass(frozen=True)
class _Blend:
    """Positions `start` to `stop`, which serve `counts` more rows of each source."""

    start: int
    stop: int
    rounds: int
    counts: tuple[int, ...]
    before: Progress = field(compare=False)

    def round_at(self, position: int) -> int:
        return ((position - self.start + 1) * self.rounds - 1) // (self.stop - self.start)

    def round_start(self, number: int) -> int:
        return self.start + number * (self.stop - self.start) // self.rounds

    def served_before(self, number: int) -> Indices:
        return self.before.served + quota(self.round_start(number) - self.start, self.counts)


class FiniteOrder(BlendedOrder):
    """A phase's weights are each source's rows in an epoch. Later epochs follow the last phase."""

    def __init__(self, sequences: Sequences, phases: Phases, lanes: int, block_rows: int) -> None:
        super().__init__(sequences, lanes, block_rows)
        self._turns = block_rows if block_rows > 1 else MAX_DEFAULT_BLOCK_ROWS
        self._key = key_from("finite mixture", sequences.seed or 0)
        self._counts = np.array(phases[max(phases)])
        self._num_rows = int(self._counts.sum())
        # Each epoch begins a new pass over every source, so that half a pass repeats no row.
        self._passes = -(-self._counts // sequences.sizes)
        self._blends: list[_Blend] = []
        for start, counts in [*phases.items()][sequences.plain is not None :]:
            before = Progress(sequences.plain_served, {})
            if self._blends:
                before = self._progress_in(self._blends[-1], start)
            for source in np.flatnonzero(before.served > counts).tolist():
                raise CheckpointError(
                    f"The run has drawn {before.served[source]:,} rows of "
                    f"{sequences.names[source]!r}. Give it passes for at least that many."
                )
            self._blends.append(self._blend(start, counts - before.served, before))

    def _round_stop(self, position: int) -> int:
        return self._round_at(position)[2]

    def served(self, position: int) -> Indices:
        epoch = max(0, position - 1) // self._num_rows
        unserved = epoch * (self._passes * self.sequences.sizes - self._counts)
        return self.progress(position).served - unserved

    def progress(self, position: int) -> Progress:
        """At an epoch's end, this is where that epoch got to, not where the next one starts."""
        if position == 0 or ((plain := self.sequences.plain) and position <= plain.stop):
            return Progress(np.minimum(self.sequences.plain_served, position), {})
        return self._progress_in(self._round_at(position - 1)[0], position)

    def _blend(self, start: int, counts: Indices, before: Progress) -> _Blend:
        size = int(counts.sum())
        rounds = -(-size // (self._lane_count * self._turns))
        return _Blend(start, start + size, rounds, tuple(counts.tolist()), before)

    def _round_at(self, position: int) -> tuple[_Blend, int, int]:
        """Return the blend at a position, the number of the round there, and where that stops."""
        if position >= self._num_rows:
            epoch, later = position // self._num_rows, []
            before = Progress(epoch * self._passes * self.sequences.sizes, {})
            blend = self._blend(epoch * self._num_rows, self._counts, before)
        else:
            index = bisect_right(self._blends, position, key=lambda blend: blend.start)
            blend, later = self._blends[index - 1], self._blends[index : index + 1]
        number = blend.round_at(position)
        stops = [blend.round_start(number + 1), *(successor.start for successor in later)]
        return blend, number, min(stops)

    def _blended_at(self, positions: Indices) -> tuple[Indices, Indices]:
        sources, places = np.empty_like(positions), np.empty_like(positions)
        left = np.argsort(positions, kind="stable")
        ascending, done = positions[left], 0
        while done < len(left):
            blend, number, stop = self._round_at(int(ascending[done]))
            first, done = done, int(np.searchsorted(ascending, stop))
            here = left[first:done]
            in_round = positions[here] - blend.round_start(number)
            sources[here], places[here] = _round_of(self, blend, number)[:, in_round]
        return sources, places

    def _progress_in(self, blend: _Blend, position: int) -> Progress:
        if position == blend.start:
            return blend.before
        number = blend.round_at(position - 1)
        after, unserved = blend.served_before(number + 1), np.empty((2, 0), np.int64)
        if position < blend.round_start(number + 1):
            unserved = _round_of(self, blend, number)[:, position - blend.round_start(number) :]
        sources, places = [unserved[0]], [unserved[1]]
        served = after - np.bincount(sources[0], minlength=len(after))
        for source, backlog in blend.before.backlog.items():
            places.append(backlog[after[source] - blend.before.served[source] :])
            sources.append(np.full_like(places[-1], source))
        return Progress.of(served, np.concatenate(sources), np.concatenate(places))

    def lay_out(self, blend: _Blend, number: int) -> Indices:
        """Return the source at each position of a round, and below it the place."""
        start, before = blend.round_start(number), blend.served_before(number)
        counts = blend.served_before(number + 1) - before
        slots = self._slots(start, int(counts.sum()))
        owners = np.repeat(np.arange(len(counts)), counts)
        sources = owners[slots]
        servings = np.arange(len(slots)) + (before - (np.cumsum(counts) - counts))[owners]
        places = np.empty_like(slots)
        places[np.argsort(sources.astype(np.int16), kind="stable")] = servings
        if self.sequences.seed is not None:
            # Each pass is shared among the lanes by itself, so none begins before the last ends.
            passes = places // self.sequences.sizes[sources]
            places[np.lexsort((slots, passes, sources))] = servings
        for source, here in groups_of(sources) if blend.before.backlog else ():
            backlog, taken = blend.before.backlog.get(source, places[:0]), places[here]
            nth = taken - blend.before.served[source]
            taken[nth < len(backlog)] = backlog[nth[nth < len(backlog)]]
            places[here] = taken
        return np.stack([sources, places])

    def _slots(self, start: int, size: int) -> Indices:
        """Return which of a round's rows, laid end to end, each of its positions takes."""
        key, lanes = derive(self._key, start), np.arange(min(size, self._lane_count))
        lengths = size // len(lanes) + (lanes < size % len(lanes))
        # Multiples of the golden ratio: any run of lanes, or every n-th one, is evenly spread.
        laid = np.argsort(lanes.astype(np.uint64) * np.uint64(GOLDEN_RATIO) + key)
        firsts = np.empty_like(lanes)
        firsts[laid] = np.cumsum(lengths[laid]) - lengths[laid]
        turns, lane = np.divmod(np.arange(size), len(lanes))
        return firsts[lane] + scatter(turns, lengths[lane], derive(key, lanes)[lane])


# Kept outside the order, which is pickled with its pipeline.
_round_of = lru_cache(4)(FiniteOrder.lay_out)
