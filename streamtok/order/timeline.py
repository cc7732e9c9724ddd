"""The timeline: which positions each step holds, through epoch ends, resizes and skips.

It is a short list of changes, so finding a step costs the same on day 20 as on day 1.

Each pace lays a grid of steps over the positions. Skipped positions are closed up, and a step takes
the next `step_rows` of those that remain. It bears the number of the grid cell it starts in, so
skipping whole steps changes no other, and a skip made at one step size holds at any other.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from streamtok.order.permutation import Indices
from streamtok.order.sharing import NO_POSITION, Ranks, share

EpochEnd: TypeAlias = Literal["cross", "drop", "keep"]
"""What a step does at an epoch's end: run on into the next, vanish if short, or stay short."""

_NEVER = 1 << 62
_MOST_TAILS = 64


class Pace(NamedTuple):
    """From `step`, which starts at `position`, each step holds `step_rows` rows over all ranks."""

    step: int
    position: int
    step_rows: int
    epoch_end: EpochEnd
    parts: int = 1
    """Above 1, a step is so many batches, and `"drop"` leaves out only the one that is short."""

    @property
    def grain(self) -> int:
        """Every step holds a multiple of so many rows."""
        return 1 if self.epoch_end == "keep" else self.step_rows // self.parts

    def steps_in(self, num_rows: int) -> int:
        """Return how many steps it takes to serve the last `num_rows` rows of an epoch."""
        whole, rest = divmod(num_rows, self.step_rows)
        return whole + (rest >= self.grain)


@dataclass(frozen=True)
class Timeline:
    """Steps over epochs of `num_rows` rows.

    >>> timeline = Timeline(10, (Pace(0, 0, 4, "drop"),))
    >>> [timeline.position(step) for step in range(4)]
    [0, 4, 10, 14]
    >>> timeline.skipping([range(1, 3)]).next_step(1)
    3
    """

    num_rows: int
    paces: tuple[Pace, ...]
    skips: tuple[tuple[int, int], ...] = ()
    """Sorted ranges of positions that are left out. No two touch."""
    recounted_at: int = 0
    dropped_earlier: tuple[int, ...] = ()
    """What the first epoch really dropped before `recounted_at`, when steps had other sizes."""

    def next_step(self, step: int) -> int:
        """Return `step`, or if it is skipped, the first later one that is not."""
        return self._find(step)[0] if self.skips else step

    def position(self, step: int) -> int:
        """Return the first position of `next_step(step)`."""
        return self._find(step)[1]

    def size(self, step: int) -> int:
        """Return how many rows `next_step(step)` holds over all ranks."""
        step = self.next_step(step)
        return int(self._resolve(self.pace_of(step)[0], np.array([step]))[1][0])

    def epoch(self, step: int) -> int:
        return self.position(step) // self.num_rows

    def step_at(self, position: int) -> int | None:
        """Return the step that holds a position, or None if it is skipped or dropped."""
        step = self._first_step_from(position + 1) - 1
        stop = self.advanced(self.position(step), self.size(step)) if step >= 0 else 0
        return step if self.unskipped(position, position + 1) and position < stop else None

    def epoch_stop(self, step: int) -> int:
        """Return the first step that starts in a later epoch than `step`."""
        return self.next_step(self._first_step_from((self.epoch(step) + 1) * self.num_rows))

    def pace_of(self, step: int) -> tuple[Pace, int]:
        """Return the pace that `step` follows, and the step at which the next takes over."""
        index = bisect_right(self.paces, step, key=lambda pace: pace.step)
        stop_step = self.paces[index].step if index < len(self.paces) else _NEVER
        return self.paces[index - 1], stop_step

    def resized(self, step: int, step_rows: int, epoch_end: EpochEnd, parts: int = 1) -> "Timeline":
        """Return a timeline with the same past, whose steps from `step` on have a new size."""
        step, position = self._find(step)
        paces = [pace for pace in self.paces if pace.step <= step]
        if paces[-1].step == step:  # A size at which nothing was delivered leaves no trace.
            position = paces.pop().position
        resized = replace(self, paces=(*paces, Pace(step, position, step_rows, epoch_end, parts)))
        if paces and paces[-1][2:] == (step_rows, epoch_end, parts):
            unchanged = replace(self, paces=tuple(paces))
            if unchanged.position(step) == resized.position(step):
                return unchanged
        return resized

    def following(
        self, step: int, sizes: Mapping[int, int], epoch_end: EpochEnd, parts: int = 1
    ) -> "Timeline":
        """Like `resized`, for sizes that are listed in order, each by the first step to have it.

        >>> Timeline(99, (Pace(0, 0, 4, "drop"),)).following(0, {0: 4, 5: 6}, "drop").position(6)
        26
        """
        step = self.next_step(step)
        size = next(size for first, size in reversed(list(sizes.items())) if first <= step)
        later = [(first, size, epoch_end, parts) for first, size in sizes.items() if first > step]
        laid_out = [(pace.step, *pace[2:]) for pace in self.paces if pace.step > step]
        fits = self.pace_of(step)[0][2:] == (size, epoch_end, parts) and laid_out == later
        if fits and self._last_jump <= step:
            return self
        paces = list(self.resized(step, size, epoch_end, parts).paces)
        for first, size, *_ in later:
            paces.append(Pace(first, self._handover(paces[-1], first), size, epoch_end, parts))
        return replace(self, paces=tuple(paces))

    def starting_at(self, position: int) -> tuple["Timeline", int]:
        """Return a timeline in which a step starts at `position`, and that step."""
        step = self._first_step_from(position)
        if np.ptp(self._close_up(np.array([position, self.position(step)]))) == 0:
            return self, step
        paces = [pace for pace in self.paces if pace.step < step]
        return replace(self, paces=(*paces, Pace(step, position, *paces[-1][2:]))), step

    def recounted(self, step: int, paces: tuple[Pace, ...]) -> tuple["Timeline", int]:
        """Return the same place and skips, as if the run had always had these paces."""
        position = self.position(step)
        timeline, step = replace(self, paces=paces).starting_at(position)
        dropped = self.dropped_before(position)
        if not np.array_equal(dropped, timeline.dropped_before(position)):
            earlier = tuple(dropped.tolist())
            timeline = replace(timeline, recounted_at=position, dropped_earlier=earlier)
        return timeline, step

    def advanced(self, position: int, num_rows: int) -> int:
        """Return the position that is `num_rows` further on, not counting those skipped."""
        return int(self._reopen(self._close_up(np.array([position])) + num_rows)[0])

    def skipping(self, ranges: Iterable[range]) -> "Timeline":
        """Return a timeline without the steps in `ranges`, and every other step unchanged."""
        return self.without(held for steps in ranges for held in self._held_by(steps))

    def dropped_before(self, position: int) -> Indices:
        """Return the positions that the first epoch dropped, even if it has grown since."""
        found = [self._dropped_at(self.num_rows)]
        for earlier, pace in pairwise(self.paces):
            if earlier.epoch_end == "cross":
                edges = np.array([self._handover(earlier, pace.step), pace.position])
                found.append(self._reopen(np.arange(*self._close_up(edges))))
        later = np.concatenate(found)
        dropped = np.r_[np.array(self.dropped_earlier, np.int64), later[later >= self.recounted_at]]
        return dropped[dropped < position]

    def without(self, added: Iterable[tuple[int, int]]) -> "Timeline":
        """Return a timeline that also leaves out these ranges of positions."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted([*self.skips, *added]):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
            elif start < stop:
                merged.append((start, stop))
        return replace(self, skips=tuple(merged))

    def restoring(self, ranges: Iterable[tuple[int, int]]) -> "Timeline":
        """Undo `without`."""
        kept = replace(self, skips=self.unskipped()).without(ranges)
        return replace(self, skips=kept.unskipped())

    def unskipped(self, start: int = 0, stop: int = _NEVER) -> tuple[tuple[int, int], ...]:
        """Return the ranges of positions between these two that are not skipped."""
        gaps = pairwise([(0, 0), *self.skips, (stop, stop)])
        clipped = ((max(first, start), min(end, stop)) for (_, first), (end, _) in gaps)
        return tuple((first, end) for first, end in clipped if first < end)

    def rows_between(self, start: int, stop: int) -> int:
        """Count the positions from one step to another that are not skipped."""
        return int(np.ptp(self._close_up(np.array([self.position(start), self.position(stop)]))))

    def steps_before(self, position: int) -> int:
        """Return the first step that does not lie wholly before a position."""
        step = self.step_at(position)
        return self._first_step_from(position) if step is None else step

    def share(
        self,
        step: int,
        most_steps: int,
        ranks: Ranks,
        lanes: int,
        batch_size: int,
        every_rank: bool = False,
    ) -> tuple[Indices, Indices]:
        """Return the step and the positions of a rank's batches, from `next_step(step)` on.

        Each batch is shared out and laid out as `sharing.share` does with a step of its size.
        """
        step = self.next_step(step)
        pace, stop_step = self.pace_of(step)
        steps = np.arange(step, min(step + most_steps, stop_step))
        starts, sizes, exists = self._resolve(pace, steps)
        steps, starts, sizes = steps[exists], starts[exists], sizes[exists]
        offsets = np.arange(0, pace.step_rows, batch_size * ranks.world_size)
        batch_starts = np.add.outer(starts, offsets).ravel()
        batch_rows = np.subtract.outer(sizes, offsets).clip(0, batch_size * ranks.world_size)
        positions = share(batch_starts, batch_rows.ravel(), batch_size, ranks, lanes, every_rank)
        if self.skips:
            closed_up = positions + (self._close_up(starts) - starts).repeat(len(offsets))[:, None]
            positions = np.where(positions == NO_POSITION, NO_POSITION, self._reopen(closed_up))
        return steps.repeat(len(offsets)), positions

    def _first_step_from(self, position: int) -> int:
        stop = 1
        while self.position(stop) < position:
            stop *= 2
        return bisect_left(range(stop), position, key=self.position)

    @cached_property
    def _last_jump(self) -> int:
        """The last step that `starting_at` made begin inside the one before it, or 0."""
        for earlier, pace in reversed(list(pairwise(self.paces))):
            edges = self._close_up(np.array([pace.position, self._handover(earlier, pace.step)]))
            if edges[0] < edges[1]:
                return pace.step
        return 0

    def _held_by(self, steps: range) -> Iterator[tuple[int, int]]:
        """Yield the positions of some steps. Dropped rows are in none, but may be at another size.

        So that a range costs the same whatever its length, only the first epochs are told apart.
        """
        start, stop = self.position(steps.start), self.position(steps.stop)
        ends = range(start - start % self.num_rows + self.num_rows, stop + 1, self.num_rows)
        for end in ends[:_MOST_TAILS]:
            if len(dropped := self._dropped_at(end)):
                yield start, int(dropped[0])
                start = end
        yield start, stop

    def _dropped_at(self, end: int) -> Indices:
        pace = next(pace for pace in reversed(self.paces) if pace.position < end)
        first, stop = self._close_up(np.array([max(pace.position, end - self.num_rows), end]))
        count = (stop - first) % pace.grain if pace.epoch_end == "drop" else 0
        return self._reopen(np.arange(stop - count, stop))

    def _handover(self, pace: Pace, step: int) -> int:
        """Return where a pace leaves off if another takes over at `step`, skipped or not."""
        steps = np.array([step])
        cell, start = int(self._cell_starts(pace, steps)[0]), int(self._resolve(pace, steps)[0][0])
        if np.ptp(self._close_up(np.array([cell, start]))) == 0:
            return cell
        epoch_end = cell - cell % self.num_rows + self.num_rows
        return start if pace.epoch_end == "cross" else min(start, epoch_end)

    def _find(self, step: int) -> tuple[int, int]:
        while True:
            pace, stop_step = self.pace_of(step)
            starts, _, exists = self._resolve(pace, np.array([step]))
            if exists[0]:
                return step, int(starts[0])
            later = int(starts[0])
            if pace.epoch_end != "cross":
                # An epoch's steps count from its start, so enter a later epoch from there.
                cell_start = int(self._cell_starts(pace, np.array([step]))[0])
                if later // self.num_rows > cell_start // self.num_rows:
                    past_skip = int(self._reopen(self._close_up(np.array([cell_start])))[0])
                    later = max(past_skip // self.num_rows, cell_start // self.num_rows + 1)
                    later *= self.num_rows
            step = min(max(step + 1, self._cell_at(pace, later)), stop_step)

    def _resolve(self, pace: Pace, steps: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each step's first position and size, and whether there is such a step."""
        cells = self._cell_starts(pace, steps)
        origins, ends = np.full_like(cells, pace.position), np.full_like(cells, _NEVER)
        if pace.epoch_end != "cross":
            epoch_starts = cells - cells % self.num_rows
            origins, ends = np.maximum(origins, epoch_starts), epoch_starts + self.num_rows
        closed_up = self._close_up(cells)
        closed_up = closed_up + (self._close_up(origins) - closed_up) % pace.step_rows
        starts = self._reopen(closed_up)
        sizes = np.minimum(self._close_up(ends) - closed_up, pace.step_rows)
        sizes -= sizes % pace.grain
        return starts, sizes, (starts < cells + pace.step_rows) & (sizes > 0)

    def _cell_starts(self, pace: Pace, steps: Indices) -> Indices:
        cells = steps - pace.step
        starts = pace.position + cells * pace.step_rows
        if pace.epoch_end == "cross":
            return starts
        epoch, offset = divmod(pace.position, self.num_rows)
        later = cells - pace.steps_in(self.num_rows - offset)
        epochs, cells = np.divmod(later, pace.steps_in(self.num_rows))
        later_starts = (epoch + 1 + epochs) * self.num_rows + cells * pace.step_rows
        return np.where(later < 0, starts, later_starts)

    def _cell_at(self, pace: Pace, position: int) -> int:
        """Return the grid cell holding `position`, or the next if it is in a dropped tail."""
        first_epoch, first_offset = divmod(pace.position, self.num_rows)
        epoch, offset = divmod(position, self.num_rows)
        if pace.epoch_end == "cross" or epoch == first_epoch:
            return pace.step + (position - pace.position) // pace.step_rows
        whole_epochs = (epoch - first_epoch - 1) * pace.steps_in(self.num_rows)
        before = pace.steps_in(self.num_rows - first_offset) + whole_epochs
        return pace.step + before + offset // pace.step_rows

    @cached_property
    def _gaps(self) -> tuple[Indices, Indices, Indices]:
        """Each skip's start and stop, and how many positions are skipped before it."""
        starts, stops = np.array([*self.skips, (_NEVER, _NEVER)]).T
        return starts, stops, np.cumsum(stops - starts) - (stops - starts)

    def _close_up(self, positions: Indices) -> Indices:
        """Count the positions before each that are not skipped."""
        starts, stops, skipped = self._gaps
        nearest = np.searchsorted(stops, positions)
        return np.minimum(positions, starts[nearest]) - skipped[nearest]

    def _reopen(self, counts: Indices) -> Indices:
        """Undo `_close_up`."""
        starts, _, skipped = self._gaps
        return counts + skipped[np.searchsorted(starts - skipped, counts, side="right")]
