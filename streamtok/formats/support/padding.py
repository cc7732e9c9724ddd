"""Padding in rows of one length that have no mask: runs of one id at a row's start or end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_ROWS = 2
"""One row has no other to be as long as."""
_LEAST_REPEATS = 8


def runs_at_ends(
    rows: NDArray[Any], pad_id: int | NDArray[Any]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mark the run of `pad_id` that starts each row, and the run that ends it."""
    is_pad = rows == pad_id
    leading = np.logical_and.accumulate(is_pad, axis=1)
    trailing = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
    return leading, trailing


def padding_id(rows: NDArray[Any]) -> int | None:
    """Return the id that these rows look padded with. Text repeats an id anywhere in a row.

    >>> padding_id(np.array([[5, 6] + [0] * 9, range(11)]))
    0
    >>> padding_id(np.array([[5, 0, 0, 0, 0, 6] + [0] * 9, range(15)])) is None
    True
    """
    # Padding lies on one side of some text, so a row that ends as it starts shows none.
    ends = np.hstack([rows[:, :2], rows[:, -2:]])
    rows = rows[(ends != rows[:, :1]).any(axis=1)]
    repeats = rows[:, 1:] == rows[:, :-1]
    at_ends = runs_at_ends(rows, rows[:, :1])[0] | runs_at_ends(rows, rows[:, -1:])[1]
    ids, counts = np.unique(rows[:, 1:][repeats & at_ends[:, 1:]], return_counts=True)
    if len(ids) == 0 or counts.max() < _LEAST_REPEATS:
        return None
    commonest = ids[counts.argmax()]
    inside = np.count_nonzero(repeats & ~at_ends[:, 1:] & (rows[:, 1:] == commonest))
    return int(commonest) if counts.max() > 4 * inside else None
