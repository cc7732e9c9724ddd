"""The ways in which a table says where, inside a packed row, one document ends and the next begins.

Each way takes a column and returns the offsets at which documents start, counted through all the
rows without their padding, or None if the column cannot be meant that way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Offsets: TypeAlias = NDArray[np.int64]


class Lists(NamedTuple):
    """Some rows of a column of lists."""

    values: NDArray[Any]
    lengths: Offsets


@dataclass(frozen=True)
class Padded:
    """The shape of some rows of tokens."""

    lengths: Offsets
    kept: NDArray[np.bool_] | None
    """Which tokens are not padding, unless that is all of them."""

    def fits(self, column: Lists) -> bool:
        return np.array_equal(column.lengths, self.lengths)

    def unpadded(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.kept is None else values[self.kept]

    def kept_before(self, offsets: Offsets) -> Offsets:
        if self.kept is None:
            return offsets
        return offsets - np.flatnonzero(~self.kept).searchsorted(offsets)

    @cached_property
    def edges(self) -> Offsets:
        """Where each row starts without the padding, then where the last one ends."""
        return self.kept_before(np.r_[0, np.cumsum(self.lengths)])

    def inside(self, starts: Offsets) -> Offsets:
        return np.setdiff1d(starts, self.edges)

    def after_first(self, counts: NDArray[Any]) -> NDArray[np.bool_] | None:
        """Mark the tokens after each row's first few, or return None if it has no such few.

        >>> Padded(np.array([3, 2]), None).after_first(np.array([2, 0]))
        array([False, False,  True,  True,  True])
        """
        firsts = np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)
        is_after = np.arange(len(firsts)) - firsts >= np.repeat(counts, self.lengths)
        is_whole = ((counts >= 0) & (counts % 1 == 0)).all()
        # A count could be meant with or without the padding that lies among those tokens.
        counts_padding = self.kept is not None and (~self.kept & ~is_after).any()
        if not is_whole or counts_padding or (counts > self.lengths).any():
            return None
        return self.unpadded(is_after)


Way: TypeAlias = Callable[[Lists, Padded], Offsets | None]


def by_positions(column: Lists, rows: Padded) -> Offsets | None:
    """
    >>> by_positions(Lists(np.array([7, 8, 0, 1, 0]), np.array([5])), Padded(np.array([5]), None))
    array([2, 4])
    """
    if not rows.fits(column):
        return None
    positions = rows.unpadded(column.values).astype(np.int64)
    starts = rows.inside(np.flatnonzero(np.diff(positions) != 1) + 1)
    return starts if (positions[starts] <= 2).all() else None  # RoBERTa counts from 2.


def by_numbers(column: Lists, rows: Padded) -> Offsets | None:
    """Each token has the number of its document.

    >>> by_numbers(Lists(np.array([1, 1, 2, 2, 3]), np.array([5])), Padded(np.array([5]), None))
    array([2, 4])
    """
    if not rows.fits(column):
        return None
    numbers = rows.unpadded(column.values)
    starts = rows.inside(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)
    firsts = np.union1d(starts, rows.edges)[:-1]
    runs = np.stack([rows.edges.searchsorted(firsts, side="right"), numbers[firsts]])
    return starts if np.unique(runs, axis=1).shape == runs.shape else None  # None comes back.


def by_lengths(column: Lists, rows: Padded) -> Offsets | None:
    """
    >>> by_lengths(Lists(np.array([2, 2, 1]), np.array([3])), Padded(np.array([5]), None))
    array([2, 4])
    """
    owners = _owners(column)
    ends = np.r_[0, np.cumsum(np.maximum(0, column.values.astype(np.int64)))]  # Less is filling.
    before = ends[np.r_[0, np.cumsum(column.lengths)]]
    totals = np.diff(before)
    if not ((totals == rows.lengths) | (totals == np.diff(rows.edges))).all():
        return None
    return _placed(ends[1:] - before[owners], owners, totals, rows)


def by_offsets(column: Lists, rows: Padded) -> Offsets | None:
    """Starts, ends or both.

    >>> by_offsets(Lists(np.array([0, 2, 4, 5]), np.array([4])), Padded(np.array([5]), None))
    array([2, 4])
    """
    is_real = column.values >= 0
    offsets, owners = column.values[is_real].astype(np.int64), _owners(column)[is_real]
    falls = (np.diff(offsets) < 0) & (np.diff(owners) == 0)
    if falls.any() or (offsets > rows.lengths[owners]).any():
        return None
    lasts = np.zeros(len(rows.lengths), np.int64)
    np.maximum.at(lasts, owners, offsets)
    return _placed(offsets, owners, lasts, rows)


def plainest_way(column: Lists, rows: Padded) -> Way:
    """Return how to read a column of unknown name: the way that makes the fewest documents."""

    def num_starts(way: Way) -> float:
        starts = way(column, rows)
        return np.inf if starts is None else len(starts)

    ways = (by_positions, by_numbers) if rows.fits(column) else (by_lengths, by_offsets)
    return min(ways, key=num_starts)


def could_divide(column: Lists, rows: Padded) -> bool:
    """Whether a column, read as edges, would put documents of several tokens inside the rows."""
    starts = plainest_way(column, rows)(column, rows)
    return starts is not None and 0 < 2 * len(starts) <= rows.edges[-1]


def without_unnumbered(column: Lists, rows: Padded, *, zero_is_padding: bool) -> Padded:
    """Count as padding the tokens to which a column of numbers gives no document."""
    kept = column.values >= 0
    if zero_is_padding:  # But not where a row's numbers start from 0.
        counts = np.r_[0, np.cumsum(column.values > 0)]
        firsts = np.repeat(np.cumsum(rows.lengths) - rows.lengths, rows.lengths)
        kept &= (column.values > 0) | (counts[1:] == counts[firsts])
    if rows.unpadded(kept).all():
        return rows
    return Padded(rows.lengths, kept if rows.kept is None else kept & rows.kept)


def _owners(column: Lists) -> Offsets:
    return np.repeat(np.arange(len(column.lengths)), column.lengths)


def _placed(offsets: Offsets, owners: Offsets, lasts: Offsets, rows: Padded) -> Offsets:
    """Offsets in a row count its padding, unless the last of them shows that they do not."""
    with_padding = rows.kept_before((np.cumsum(rows.lengths) - rows.lengths)[owners] + offsets)
    is_unpadded = (lasts == np.diff(rows.edges))[owners]
    return rows.inside(np.where(is_unpadded, rows.edges[owners] + offsets, with_padding))
