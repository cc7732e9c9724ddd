"""Which rows a run has not been given: those of each source's first epoch that are still to come.

Rows of skipped steps are not among them. Rows that an epoch dropped at its end are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from streamtok.limits import MAX_POSITION
from streamtok.order.finite import FiniteOrder
from streamtok.order.mixture import MixtureOrder
from streamtok.order.orders import Blocks, SingleOrder
from streamtok.order.permutation import Indices
from streamtok.order.sequences import Progress, whole_rounds
from streamtok.order.timeline import Timeline

_BLOCKS_AT_ONCE = 1 << 16


@dataclass
class RowSet:
    """Some rows of one source: blocks that are computed, and runs that are listed."""

    blocks: list[Blocks] = field(default_factory=list)
    runs: list[Indices] = field(default_factory=list)
    """Arrays of `(start, stop)`."""

    def __bool__(self) -> bool:
        return bool(self.blocks or self.runs)

    def add(self, rows: Indices, blocks: list[Blocks] | None = None) -> None:
        if len(rows):
            self.runs.append(merged(np.stack([rows, rows + 1], axis=1)))
        self.blocks += [own for own in blocks or () if own.numbers and own.rows > 0]

    def listed(self, blocks: list[Blocks]) -> Indices:
        """Return its runs together with these blocks, in stored order."""
        runs = [np.empty((0, 2), np.int64), *self.runs]
        for own in blocks:
            for first in own.numbers[::_BLOCKS_AT_ONCE]:
                numbers = np.arange(first, min(first + _BLOCKS_AT_ONCE, own.numbers.stop))
                runs.append(own.first_rows(numbers)[:, None] + np.array([0, own.rows]))
        return merged(np.concatenate(runs))


def merged(runs: Indices, *, overlap: int = 0) -> Indices:
    """Sort runs, and join each to the next if they share exactly `overlap` numbers.

    >>> merged(np.array([[7, 9], [0, 2], [2, 5]])).tolist()
    [[0, 5], [7, 9]]
    """
    if len(runs) == 0:
        return runs
    runs = runs[np.argsort(runs[:, 0])]
    splits = runs[1:, 0] != runs[:-1, 1] - overlap
    return np.stack([runs[np.r_[True, splits], 0], runs[np.r_[splits, True], 1]], axis=1)


def plain_remainder(order: SingleOrder, timeline: Timeline, position: int) -> RowSet:
    left = RowSet()
    for start, stop in _ahead(timeline, position, timeline.num_rows):
        whole, blocks = whole_rounds(order, start, stop)
        left.add(order.rows_at(_outside(whole, start, stop)), blocks)
    dropped = timeline.dropped_before(position)
    left.add(_not_served_again(order, order.rows_at(dropped), position))
    return left


def mixed_remainder(
    order: MixtureOrder | FiniteOrder, timeline: Timeline, position: int
) -> list[RowSet]:
    sequences = order.sequences
    end = timeline.num_rows if isinstance(order, FiniteOrder) else MAX_POSITION
    found = [RowSet() for _ in sequences.sizes]
    spans: list[tuple[Progress, Progress | None]] = [
        (order.progress(start), order.progress(stop))
        for start, stop in _ahead(timeline, position, end)
        if stop < end
    ]
    # The last runs on, through the rows that the mixture was never going to reach.
    last = max([position, *(stop for start, stop in timeline.skips if start < end)])
    for first, then in [*spans, (order.progress(min(last, end)), None)]:
        for source, size in enumerate(sequences.sizes.tolist()):
            start = min(first.reach(source), size)
            stop = size if then is None else min(then.reach(source), size)
            places = first.backlog.get(source, np.empty(0, np.int64))
            unserved = places[:0] if then is None else then.backlog.get(source, places[:0])
            whole, blocks = sequences.blocks_in(source, start, int(unserved.min(initial=stop)))
            places = np.setdiff1d(np.r_[places, _outside(whole, start, stop)], unserved)
            places = places[places < size]
            rows = (
                sequences.rows_in(np.full_like(places, source), places) if len(places) else places
            )
            found[source].add(rows - sequences.first_rows[source], blocks)
    dropped = timeline.dropped_before(position)
    if len(dropped):
        rows = order.rows_at(dropped[order.epochs_at(dropped) == 0])
        rows = _not_served_again(order, rows, position)
        for left, first_row, size in zip(found, sequences.first_rows, sequences.sizes, strict=True):
            left.add(rows[(rows >= first_row) & (rows < first_row + size)] - first_row)
    return found


def _ahead(timeline: Timeline, position: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of positions between these two that are not skipped."""
    for (_, start), (stop, _) in pairwise([(0, 0), *timeline.skips, (end, end)]):
        if max(start, position) < min(stop, end):
            yield max(start, position), min(stop, end)


def _outside(whole: range, start: int, stop: int) -> Indices:
    return np.r_[start : whole.start, whole.stop : stop] if whole else np.arange(start, stop)


def _not_served_again(
    order: SingleOrder | MixtureOrder | FiniteOrder, rows: Indices, position: int
) -> Indices:
    again = map(partial(order.position_of, epoch=1), rows.tolist())
    return rows[np.array([own is None or own >= position for own in again], bool)]
