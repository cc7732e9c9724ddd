"""Ready-made stages: pure functions from a NumPy batch to a batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import Stage, map_leaves
from streamtok.limits import MAX_BATCH_ROWS, checked_int


def split_batch(parts: int) -> Stage:
    """Make a stage that reshapes arrays from `[B, ...]` to `[parts, B / parts, ...]`.

    That is the layout `jax.pmap` takes, and one that gradient accumulation can loop over.

    Put it last. After `varlen`, each part gets a row of `cu_seqlens` that starts at 0 and repeats
    its last entry to fill the width, and `max_seqlen` remains the longest of the whole batch.

    Examples:
        >>> split_batch(2)({"inputs": np.arange(8).reshape(4, 2)})["inputs"][1]
        array([[4, 5],
               [6, 7]])
    """
    return partial(_split_batch, parts=checked_int("parts", parts, 1, MAX_BATCH_ROWS))


def _split_batch(batch: Any, *, parts: int) -> Any:
    if isinstance(batch, Mapping) and "cu_seqlens" in batch:
        rest = {key: value for key, value in batch.items() if key != "cu_seqlens"}
        split = _split_batch(rest, parts=parts)
        part_tokens = int(batch["cu_seqlens"][-1]) // parts
        return split | {"cu_seqlens": _split_offsets(batch["cu_seqlens"], parts, part_tokens)}

    row_counts = set()

    def split_rows(leaf: Any) -> Any:
        if getattr(leaf, "ndim", 0) == 0:
            return leaf
        row_counts.add(len(leaf))
        if len(row_counts) > 1 or len(leaf) % parts:
            raise ValueError(
                f"split_batch({parts}) got arrays of {sorted(row_counts)} rows. Use a batch_size "
                f"that is a multiple of {parts}, with last_batch='drop' or 'pad', and add any "
                "array whose first axis is not rows after this stage."
            )
        return leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:])

    return map_leaves(split_rows, batch)


def _split_offsets(offsets: NDArray[Any], parts: int, part_tokens: int) -> NDArray[Any]:
    """Restart segment offsets at each part.

    >>> _split_offsets(np.array([0, 1, 4, 8]), parts=2, part_tokens=4)
    array([[0, 1, 4, 4],
           [0, 4, 4, 4]])
    """
    starts = np.arange(parts)[:, None] * part_tokens
    first = np.searchsorted(offsets, starts, side="right") - 1
    shifted = offsets.take(first + np.arange(len(offsets)), mode="clip") - starts
    restarted: NDArray[Any] = shifted.clip(0, part_tokens).astype(offsets.dtype)
    return restarted
