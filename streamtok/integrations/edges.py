"""Joins rows into one, and says where its documents end. The host decides, so nothing waits."""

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
    """Join a model's arguments, and add the edges under the names that transformers has for them.

    FlashAttention reads those, and so do the kernels of recurrent and convolutional layers.
    """
    segments: Any = varlen()({"segment_ids": segment_ids})
    offsets, longest = segments["cu_seqlens"], segments["max_seqlen"]
    numbers = np.arange(len(offsets) - 1, dtype=np.int32).repeat(np.diff(offsets))
    device = arguments["input_ids"].device
    with torch.inference_mode(False):  # A mirror needs a tensor that counts its changes.
        edges = _upload(offsets, device)
    keep_mirror(edges, offsets)
    return {key: values.reshape(1, -1) for key, values in arguments.items()} | {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": _upload(numbers[None], device),
        "use_cache": False,
    }


def _upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":  # A copy from ordinary memory waits for the work before it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
