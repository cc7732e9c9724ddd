"""Which rows a run has not been given: those of one epoch of each source that are still to come.

Rows of skipped steps are not among them. Rows that an epoch dropped at its end are.
"""

from dataclasses import dataclass, field

import numpy as np

from streamtok.order.orders import Blocks, Order, SingleOrder
from streamtok.order.permutation import Indices
from streamtok.order.timeline import Timeline

_BLOCKS_AT_ONCE = 1 << 16


@dataclass
class RowSet:
    """Some rows of one source: blocks that are computed, and runs that are listed."""

    blocks: list[Blocks] = field(default_factory=list)
    runs: list[Indices] = field(default_factory=list)
    """Arrays of `(start, stop)`."""
    epoch: int = 0

    def __bool__(self) -> bool:
        return bool(self.blocks or self.runs)

    def add(self, rows: Indices, blocks: list[Blocks] | None = None) -> None:
        if len(rows):
            self.runs.append(merged(np.stack([rows, rows + 1], axis=1)))
        self.blocks += [group for group in blocks or () if group.numbers and group.rows > 0]

    def listed(self, blocks: list[Blocks]) -> Indices:
        """Return its runs together with these blocks, in stored order."""
        runs = [np.empty((0, 2), np.int64), *self.runs]
        for group in blocks:
            for first in group.numbers[::_BLOCKS_AT_ONCE]:
                numbers = np.arange(first, min(first + _BLOCKS_AT_ONCE, group.numbers.stop))
                runs.append(group.first_rows(numbers)[:, None] + np.array([0, group.rows]))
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


def plain_remainder(
    order: SingleOrder, timeline: Timeline, position: int, epoch: int = 0
) -> RowSet:
    left = RowSet(epoch=epoch)
    for start, stop in timeline.unskipped(position, (epoch + 1) * timeline.num_rows):
        whole, blocks = whole_rounds(order, start, stop)
        left.add(order.rows_at(outside(whole, start, stop)), blocks)
    if epoch == 0:
        dropped = timeline.dropped_before(position)
        left.add(not_served_again(order, order.rows_at(dropped), position))
    return left


def whole_rounds(order: SingleOrder, start: int, stop: int) -> tuple[range, list[Blocks]]:
    """Return the blocks of the whole rounds between two positions, and the positions they fill."""
    if order.round_start(start) < start:
        start = order.round_stop(start)
    stop = order.round_start(stop)
    return range(start, stop), order.begun(start, stop) if start < stop else []


def outside(whole: range, start: int, stop: int) -> Indices:
    return np.r_[start : whole.start, whole.stop : stop] if whole else np.arange(start, stop)


def not_served_again(order: Order, rows: Indices, position: int) -> Indices:
    again = [order.position_of(row, epoch=1) for row in rows.tolist()]
    return rows[np.array([second is None or second >= position for second in again], bool)]
