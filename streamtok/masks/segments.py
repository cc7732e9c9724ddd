"""Segments: the runs of columns that belong to one document. NumPy, so no device ever waits."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import Batch, Stage
from streamtok.limits import checked_int
from streamtok.masks.runs import find_true
from streamtok.order import Indices

_INT32_MAX = (1 << 31) - 1


def varlen(max_segments: int | None = None) -> Stage:
    """Make a stage that adds what variable-length attention takes.

    `cu_seqlens` (int32) holds where each segment starts in the flattened batch, then the batch's
    size. `max_seqlen` is the longest segment, as an `int`. A row's padding is a segment of its
    own, and a row without `segment_ids` is one segment.

    Args:
        max_segments: Gives `cu_seqlens` the fixed length `max_segments + 1`, by repeating its last
            entry. A batch with more segments is an error.

    Examples:
        >>> batch = varlen()({"segment_ids": np.array([[1, 1, 2, 0], [1, 1, 1, 1]])})
        >>> batch["cu_seqlens"].tolist(), batch["max_seqlen"]
        ([0, 2, 3, 4, 8], 4)
    """
    if max_segments is not None:
        max_segments = checked_int("max_segments", max_segments, 1, _INT32_MAX)
    return partial(_varlen, max_segments=max_segments)


def _varlen(batch: Batch, *, max_segments: int | None) -> Batch:
    rows = batch.get("segment_ids", batch.get("inputs")) if isinstance(batch, dict) else None
    if rows is None or rows.ndim != 2:
        raise ValueError(
            'varlen needs a batch with "segment_ids" or "inputs" of shape [B, T]. Put it before '
            "any stage that renames or reshapes them."
        )
    if rows.size > _INT32_MAX:
        raise ValueError(f"A batch of {rows.size:,} tokens is too large for int32 cu_seqlens.")
    opens = np.zeros(rows.shape, np.bool_)
    opens[:, :1] = True
    if "segment_ids" in batch:
        np.not_equal(rows[:, 1:], rows[:, :-1], out=opens[:, 1:])
    starts = np.flatnonzero(opens)
    if max_segments is not None and len(starts) > max_segments:
        raise ValueError(
            f"A batch has {len(starts):,} segments, more than max_segments={max_segments}. Raise "
            "it, or leave it out to let the length of cu_seqlens vary."
        )
    offsets = np.full((max_segments or len(starts)) + 1, rows.size, np.int32)
    offsets[: len(starts)] = starts
    return batch | {"cu_seqlens": offsets, "max_seqlen": int(np.diff(offsets).max(initial=0))}


def label_windows(crosses: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return segment and position ids for rows, given which of their targets begin a document.

    >>> segments, positions = label_windows(np.array([[0, 1, 0, 0, 1]], bool))
    >>> segments.tolist(), positions.tolist()
    ([[1, 1, 2, 2, 2]], [[0, 1, 0, 1, 2]])
    """
    num_rows, width = crosses.shape
    row_starts = np.arange(num_rows) * width
    after_crossings = find_true(crosses) + 1
    starts = np.sort(np.r_[row_starts, after_crossings[after_crossings % width > 0]])
    ids = np.arange(1, len(starts) + 1) - starts.searchsorted(row_starts)[starts // width]
    segments, positions = label_runs(ids, np.diff(starts, append=crosses.size))
    return segments.reshape(crosses.shape), positions.reshape(crosses.shape)


def label_runs(ids: Indices, lengths: Indices) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return, in narrow dtypes, each column's run id and its position in its run.

    >>> [labels.tolist() for labels in label_runs(np.array([1, 2]), np.array([2, 3]))]
    [[1, 1, 2, 2, 2], [0, 1, 0, 1, 2]]
    """
    segments = np.repeat(ids.astype(np.min_scalar_type(ids.max(initial=0))), lengths)
    dtype = np.min_scalar_type(lengths.max(initial=0))
    # A column and its run's start both wrap around in so narrow a type, but their difference fits.
    positions = np.repeat((lengths - np.cumsum(lengths)).astype(dtype), lengths)
    columns = np.arange(max(1, min(len(positions), np.iinfo(dtype).max + 1)), dtype=dtype)
    laps, rest = np.split(positions, [len(positions) - len(positions) % len(columns)])
    laps = laps.reshape(-1, len(columns))
    laps += columns
    rest += columns[: len(rest)]
    return segments, positions
