"""Segments: the runs of columns that belong to one document. NumPy, so no device ever waits."""

from dataclasses import dataclass

import numpy as np

from streamtok.batch import Annotation, Batch, Stage
from streamtok.limits import checked_int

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
    return Varlen(max_segments)


@dataclass(frozen=True)
class Varlen(Annotation):
    max_segments: int | None

    def extras(self, batch: Batch) -> Batch:
        rows = batch.get("segment_ids", batch.get("inputs")) if isinstance(batch, dict) else None
        if rows is None or rows.ndim != 2 or rows.size > _INT32_MAX:
            raise ValueError(
                'varlen needs a batch with "segment_ids" or "inputs" of shape [B, T], and under '
                "2**31 tokens. Put it before any stage that renames or reshapes them."
            )
        opens = np.zeros(rows.shape, np.bool_)
        opens[:, :1] = True
        if "segment_ids" in batch:
            np.not_equal(rows[:, 1:], rows[:, :-1], out=opens[:, 1:])
        starts = np.flatnonzero(opens)
        if len(starts) > (length := self.max_segments or len(starts)):
            raise ValueError(
                f"A batch has {len(starts):,} segments, more than max_segments={length}. Raise "
                "it, or leave it out to let the length of cu_seqlens vary."
            )
        offsets = np.full(length + 1, rows.size, np.int32)
        offsets[: len(starts)] = starts
        return {"cu_seqlens": offsets, "max_seqlen": int(np.diff(offsets).max(initial=0))}
