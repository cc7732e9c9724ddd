"""Attention masks from `segment_ids`, made wherever those lie and in the same kind of array.

A token sees itself and the earlier tokens of its document. Padding sees only itself, so that no
row of a softmax is empty.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_FLEX_BLOCK = 128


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
    is_torch = library.__name__ == "torch"
    place = {"device": segment_ids.device} if is_torch else {}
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
