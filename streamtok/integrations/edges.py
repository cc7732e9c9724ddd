"""Documents end to end in one row: their edges, and causal attention between those.

The host finds the edges, so nothing waits for the device. A row costs what its documents do alone.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from streamtok.masks import varlen
from streamtok.outputs.mirrors import keep_mirror, on_host

_log = logging.getLogger("streamtok")
# cuDNN builds a plan for each new length, which takes far longer than the call.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


class Documents:
    """Where a row's documents start and end, on the device and on the host, and how far they see.

    It stands in for a model's `attention_mask`. It is no tensor, so a model that uses it as one
    fails, and no dataclass or tuple, which a model's wrappers would take apart and rebuild.
    """

    ndim = 4  # As a finished mask has, so that no model reshapes it or takes it for padding.

    def __init__(self, edges: Tensor, window: int | None = None, *, is_prepared: bool = False):
        self.edges, self.lengths = edges, np.diff(on_host(edges))
        self.shape, self.longest = (int(self.lengths.sum()),), int(self.lengths.max())
        self.window = window if window is not None and window < self.longest else None
        """How many tokens a query sees, its own included. None if that cuts nothing off."""
        self.is_prepared = is_prepared
        """Whether the model has made it into a layer's mask, and so has said what its window is."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Take and return `[tokens, heads, head size]`. Keys and values may have fewer heads."""
    # Not left to the kernels, since some lack grouped heads and sdpa's last resort is quadratic.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    dtype, sizes = working_dtype(query), (key.shape[2], value.shape[2])
    if dropout or not _varlen_works(query.device, dtype, *sizes, documents.window is not None):
        return _one_by_one(query, key, value, documents, scale, dropout)
    # Autocast does not know this kernel, and rotary embeddings leave their results in float32.
    return _in_one_call(query.to(dtype), key.to(dtype), value.to(dtype), documents, scale)


def working_dtype(query: Tensor) -> torch.dtype:
    """Return the precision that attention runs in."""
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    lengths, window, outputs = documents.lengths.tolist(), documents.window, []
    pieces = [torch.split(part.transpose(0, 1)[None], lengths, 2) for part in (query, key, value)]
    with sdpa_kernel(_ANY_LENGTH) if query.is_cuda else nullcontext():
        for length, queries, keys, values in zip(lengths, *pieces, strict=True):
            band = None
            if window is not None and length > window:
                band = query.new_ones((length, length), dtype=torch.bool).tril_().triu_(1 - window)
            output = F.scaled_dot_product_attention(
                queries, keys, values, band, dropout, is_causal=band is None, scale=scale
            )
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None
) -> Tensor:
    varlen_attn = import_module("torch.nn.attention.varlen").varlen_attn  # Older torch has none.
    heads = [part.contiguous() for part in (query, key, value)]
    edges, longest = documents.edges.to(query.device), documents.longest
    look_back = -1 if documents.window is None else documents.window - 1
    output: Tensor = varlen_attn(
        *heads, edges, edges, longest, longest, window_size=(look_back, 0), scale=scale
    )
    return output


@cache
def _varlen_works(*kind: Any) -> bool:
    """Whether `varlen_attn` runs on such heads, and agrees with a call for each document."""
    # A new thread is outside the caller's autocast, inference mode and activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        failure = thread.submit(_compare, *kind).exception()
    if isinstance(failure, torch.OutOfMemoryError):
        raise failure  # That says nothing of the next attempt.
    if failure is not None:
        _log.info("varlen_attn is not used for %s: %s", kind, str(failure))
    return failure is None


def _compare(
    device: torch.device, dtype: torch.dtype, key_size: int, value_size: int, has_window: bool
) -> None:
    edges = torch.tensor([0, 5, 6, 24], dtype=torch.int32, device=device)
    documents = Documents(edges, 3 if has_window else None)
    random = torch.Generator().manual_seed(0)
    *heads, gradient = (
        torch.randn(*documents.shape, 2, size, generator=random, device="cpu").to(device, dtype)
        for size in (key_size, key_size, value_size, value_size)
    )
    results = []
    for kernel, precision in (_in_one_call, dtype), (_one_by_one, torch.float32):
        query, key, value = (part.detach().to(precision).requires_grad_() for part in heads)
        output = kernel(query, key, value, documents, 0.5 / key_size**0.5)  # Not the default scale.
        gradients = torch.autograd.grad(output, (query, key, value), gradient.to(precision))
        results.append([output.detach(), *gradients])
    for found, expected in zip(*results, strict=True):
        if not (found - expected).norm() <= 0.03 * expected.norm():
            raise ArithmeticError("its results are wrong")
