"""Causal attention within each document of one long row, at the cost of the documents alone."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_log = logging.getLogger("streamtok")
# cuDNN builds a plan for each new length, which takes far longer than the call.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Documents:
    """Where a row's documents start and end, on the device and on the host, and how far they see.

    Not a dataclass or a tuple, which the wrappers around a model would take apart and rebuild.
    """

    def __init__(self, edges: Tensor, lengths: NDArray[np.integer], window: int | None = None):
        self.edges, self.lengths, self.longest = edges, lengths, int(lengths.max())
        self.window = window if window is not None and window < self.longest else None
        """How many tokens a query sees, its own included. None if that cuts nothing off."""


class _Call(NamedTuple):
    """What decides whether `varlen_attn` can take a call."""

    device: torch.device
    dtype: torch.dtype
    sizes: tuple[int, int]
    scale: float | None
    has_window: bool
    groups: int = 1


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
    dtype, sizes = working_dtype(query), (query.shape[2], value.shape[2])
    call = _Call(query.device, dtype, sizes, scale, documents.window is not None)
    is_one_call, groups = not dropout and _varlen_works(call), query.shape[1] // key.shape[1]
    if groups > 1 and not (is_one_call and _varlen_works(call._replace(groups=groups))):
        # Not left to sdpa, since some of its kernels lack grouped heads and the last is quadratic.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if is_one_call:
        # Autocast does not know this kernel, and rotary embeddings leave their results in float32.
        return _in_one_call(query.to(dtype), key.to(dtype), value.to(dtype), documents, scale)
    return _one_by_one(query, key, value, documents, scale, dropout)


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
                queries,
                keys,
                values,
                attn_mask=band,
                dropout_p=dropout,
                is_causal=band is None,
                scale=scale,
                enable_gqa=key.shape[1] < query.shape[1],
            )
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _in_one_call(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None
) -> Tensor:
    varlen_attn = import_module("torch.nn.attention.varlen").varlen_attn  # Older torch has none.
    edges, longest = documents.edges.to(query.device), documents.longest
    look_back = -1 if documents.window is None else documents.window - 1
    output: Tensor = varlen_attn(
        *(heads.contiguous() for heads in (query, key, value)),
        edges,
        edges,
        longest,
        longest,
        window_size=(look_back, 0),
        scale=scale,
        **({"enable_gqa": True} if key.shape[1] < query.shape[1] else {}),
    )
    return output


@cache
def _varlen_works(call: _Call) -> bool:
    """Whether `varlen_attn` runs on such heads, and agrees with a call for each document."""
    # A new thread is outside the caller's autocast, inference mode and activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        failure = thread.submit(_compare, call).exception()
    if isinstance(failure, torch.OutOfMemoryError):
        raise failure  # That says nothing of the next attempt.
    if failure is not None:
        _log.info("varlen_attn is not used for %s: %s", call, str(failure))
    return failure is None


def _compare(call: _Call) -> None:
    device, dtype, (key_size, value_size), scale, has_window, groups = call
    edges = np.array([0, 5, 6, 24], np.int32)
    window = 3 if has_window else None
    documents = Documents(torch.from_numpy(edges).to(device), np.diff(edges), window)
    random = torch.Generator().manual_seed(0)
    shapes = (2 * groups, key_size), (2, key_size), (2, value_size), (2 * groups, value_size)
    *heads, gradient = (
        torch.randn(edges[-1], *shape, generator=random, device="cpu").to(device, dtype)
        for shape in shapes
    )
    if scale is not None:
        heads[0] /= scale * key_size**0.5  # Large scores would magnify the rounding.
    results = []
    for kernel, precision in (_in_one_call, dtype), (_one_by_one, torch.float32):
        query, key, value = (part.detach().to(precision).requires_grad_() for part in heads)
        output = kernel(query, key, value, documents, scale)
        gradients = torch.autograd.grad(output, (query, key, value), gradient.to(precision))
        results.append([output.detach(), *gradients])
    for found, expected in zip(*results, strict=True):
        if not (found - expected).norm() <= 0.03 * expected.norm():
            raise ArithmeticError("its results are wrong")
