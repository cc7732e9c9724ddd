"""Puts documents end to end in one row, and marks their edges without waiting for the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamtok.masks import varlen
from streamtok.outputs.mirrors import keep_mirror


def without_padding(
    rows: Mapping[str, Tensor], segment_ids: NDArray[Any]
) -> tuple[dict[str, Tensor], NDArray[Any]]:
    """Return the documents of `[B, T]` arrays end to end in one row, and its segment ids."""
    is_kept = segment_ids != 0
    is_kept[0, 0] |= not is_kept.any()  # A model needs a token, even from a batch of filler.
    row_numbers = np.arange(len(segment_ids))[:, None]
    distinct_ids = segment_ids.astype(np.int64) * len(segment_ids) + row_numbers
    columns = _upload(np.flatnonzero(is_kept)[None], rows["inputs"].device)
    joined = {key: values.flatten()[columns] for key, values in rows.items()}
    return joined, distinct_ids[is_kept][None]


def with_edges(arguments: Mapping[str, Tensor], segment_ids: NDArray[Any]) -> dict[str, Any]:
    """Add the edges, counted along the rows end to end, under transformers' names for them.

    FlashAttention reads those, and so do the kernels of recurrent and convolutional layers.
    """
    tokens = arguments["input_ids"]
    extra_columns = tokens.shape[1] - segment_ids.shape[1]
    segments: Any = varlen()({"segment_ids": np.pad(segment_ids, ((0, 0), (0, extra_columns)))})
    offsets, longest = segments["cu_seqlens"], segments["max_seqlen"]
    numbers = np.arange(len(offsets) - 1, dtype=np.int32).repeat(np.diff(offsets))
    with torch.inference_mode(False):  # A mirror needs a tensor that counts its changes.
        edges = _upload(offsets, tokens.device)
    keep_mirror(edges, offsets)
    return {
        **arguments,
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": _upload(numbers.reshape(tokens.shape), tokens.device),
    }


def _upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":  # A copy from ordinary memory waits for the work before it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
