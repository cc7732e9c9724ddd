"""Turns `segment_ids` into the masks and offsets that keep attention inside documents.

A token sees itself and the earlier tokens of its document. Padding sees only itself, so that no
row of a softmax is empty. A mask is made wherever the ids lie, and in the same kind of array.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamtok.batch import Annotation, Batch, Stage
from streamtok.limits import checked_int

_FLEX_BLOCK = 128
_INT32_MAX = (1 << 31) - 1


def attention_mask(segment_ids: Any, *, dtype: Any = None) -> Any:
    """Return a causal, per-document `[B, 1, T, T]` mask, for a torch, NumPy or JAX array.

    Args:
        segment_ids: A batch's, of shape `[B, T]`.
        dtype: By default the mask is boolean, and true where a token may look. A floating-point
            type gives a mask to add to the scores: 0 there, and the type's lowest value elsewhere.

    Examples:
        >>> attention_mask(np.array([[1, 1, 2, 0]]))[0, 0].astype(int)
        array([[1, 0, 0, 0],
               [1, 1, 0, 0],
               [0, 0, 1, 0],
               [0, 0, 0, 1]])
    """
    library = _library_of(segment_ids)
    place = {"device": segment_ids.device} if library.__name__ == "torch" else {}
    columns = library.arange(segment_ids.shape[1], **place)
    queries, keys = segment_ids[:, None, :, None], segment_ids[:, None, None, :]
    allowed = _may_attend(queries, keys, columns[:, None], columns)
    if dtype is None or (zero := library.zeros((), dtype=dtype, **place)).dtype == allowed.dtype:
        return allowed
    return library.where(allowed, zero, library.full_like(zero, library.finfo(zero.dtype).min))


def flex_mask(segment_ids: Any) -> Callable[[Any, Any, Any, Any], Any]:
    """Return `attention_mask` as a `mask_mod`, for FlexAttention's `create_block_mask`."""
    _library_of(segment_ids)

    def within_document(row: Any, head: Any, query: Any, key: Any) -> Any:
        return _may_attend(segment_ids[row, query], segment_ids[row, key], query, key)

    return within_document


def flex_block_mask(segment_ids: Any) -> Any:
    """Return `attention_mask` as FlexAttention's `block_mask`, for a torch tensor.

    It goes by blocks of 128 tokens, where `create_block_mask` first fills a `[B, T, T]` mask.
    """
    torch = _library_of(segment_ids)
    if torch.__name__ != "torch":
        raise TypeError("FlexAttention takes tensors. Build the pipeline with output='torch'.")
    from torch.nn.attention.flex_attention import BlockMask

    width = segment_ids.shape[1]
    ids = torch.nn.functional.pad(segment_ids, (0, -width % _FLEX_BLOCK))
    columns = torch.arange(ids.shape[1], device=ids.device)
    opens = (ids != ids.roll(1, 1)) | (ids == 0)
    # The earliest key that each query sees, as [B, 1, blocks of queries, queries in a block].
    earliest = (columns * opens).cummax(1).values.view(len(ids), 1, -1, _FLEX_BLOCK)
    starts = columns[::_FLEX_BLOCK]
    is_touched = (starts <= starts[:, None]) & (starts + _FLEX_BLOCK > earliest[..., :1])
    is_full = (starts < starts[:, None]) & (starts >= earliest[..., -1:])
    return BlockMask.from_kv_blocks(
        *_listed(is_touched & ~is_full),
        *_listed(is_full),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=flex_mask(segment_ids),
        seq_lengths=(width, width),
    )


def _listed(is_chosen: Any) -> tuple[Any, Any]:
    """Return how many blocks of keys are chosen, and the blocks' numbers with those first."""
    chosen = is_chosen.int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()


def _may_attend(query_segment: Any, key_segment: Any, query: Any, key: Any) -> Any:
    return ((query_segment == key_segment) & (query_segment != 0) & (key < query)) | (key == query)


def _library_of(segment_ids: Any) -> Any:
    """Return NumPy, torch or `jax.numpy`, without importing any that the caller has not."""
    if getattr(segment_ids, "ndim", None) != 2:
        raise ValueError('Pass batch["segment_ids"], an array of shape [B, T].')
    if isinstance(segment_ids, np.ndarray):
        return np
    if isinstance(segment_ids, getattr(sys.modules.get("torch"), "Tensor", ())):
        return sys.modules["torch"]
    return segment_ids.__array_namespace__()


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
    """It works in NumPy, so that no device ever waits."""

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
