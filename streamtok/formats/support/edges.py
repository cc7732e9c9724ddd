"""The ways in which a table says where, inside a packed row, one document ends and the next begins.

Each way takes a column and the rows' edges: where each row starts, then where the last one ends.
It returns the other offsets at which documents start, or None if the column does not fit the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Offsets: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]


class Lists(NamedTuple):
    """Some rows of a column of lists."""

    values: NDArray[Any]
    lengths: Offsets

    @property
    def edges(self) -> Offsets:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def is_like(self, other: "Lists") -> bool:
        return np.array_equal(self.lengths, other.lengths)

    def only(self, kept: Flags | None) -> "Lists":
        """Leave out the padding. None says that there is none."""
        if kept is None:
            return self
        dropped = np.diff(np.flatnonzero(~kept).searchsorted(self.edges))
        return Lists(self.values[kept], self.lengths - dropped)


Way: TypeAlias = Callable[[Lists, Offsets], Offsets | None]


def by_positions(column: Lists, row_edges: Offsets) -> Offsets | None:
    """
    >>> by_positions(Lists(np.array([7, 8, 0, 1, 0]), np.array([5])), np.array([0, 5]))
    array([2, 4])
    """
    positions = column.values.astype(np.int64)
    starts = np.setdiff1d(np.flatnonzero(np.diff(positions) != 1) + 1, row_edges)
    is_restart = positions[starts] <= 2  # RoBERTa counts from 2.
    return starts if np.array_equal(column.edges, row_edges) and is_restart.all() else None


def by_numbers(column: Lists, row_edges: Offsets) -> Offsets | None:
    """Each token has the number of its document, and those rise along a row.

    >>> by_numbers(Lists(np.array([1, 1, 2, 2, 3]), np.array([5])), np.array([0, 5]))
    array([2, 4])
    """
    numbers = column.values
    starts = np.setdiff1d(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1, row_edges)
    return starts if (numbers[starts] > numbers[starts - 1]).all() else None


def by_lengths(column: Lists, row_edges: Offsets) -> Offsets | None:
    """
    >>> by_lengths(Lists(np.array([2, 2, 1]), np.array([3])), np.array([0, 5]))
    array([2, 4])
    """
    ends = np.r_[0, np.cumsum(np.maximum(0, column.values.astype(np.int64)))]  # Less is filling.
    return np.setdiff1d(ends, row_edges) if np.array_equal(ends[column.edges], row_edges) else None
