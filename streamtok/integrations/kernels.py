"""Causal attention inside each document of a row, which costs what the documents do alone."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from streamtok.outputs.mirrors import on_host

_log = logging.getLogger("streamtok")
# cuDNN builds a plan for each new length, which takes far longer than the call.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_Heads: TypeAlias = list[Tensor]
"""Queries, keys and values, each `[tokens, heads, head size]`."""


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


def attend(heads: _Heads, documents: Documents, scale: float | None, dropout: float) -> Tensor:
    """The result is laid out like the queries. Keys and values may have fewer heads."""
    query, key, value = heads
    # Not left to the kernels, since some lack grouped heads and sdpa's last resort is quadratic.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        heads = [query, key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)]
    kind, sizes = query.device.type, (key.shape[2], value.shape[2])
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    if dropout or not _varlen_works(query.device, dtype, *sizes, documents.window is not None):
        return _one_by_one(heads, documents, scale, dropout)
    # Autocast does not know this kernel, and rotary embeddings leave their results in float32.
    return _in_one_call([part.to(dtype).contiguous() for part in heads], documents, scale)


def require_close(found: Tensor, expected: Tensor, fault: str) -> None:
    """Allow for one call's rounding in half precision."""
    if not (found.float() - expected).norm() <= 0.03 * expected.float().norm():
        raise ArithmeticError(fault)


def _one_by_one(heads: _Heads, documents: Documents, scale: float | None, dropout: float) -> Tensor:
    lengths, window, outputs = documents.lengths.tolist(), documents.window, []
    pieces = [torch.split(part.transpose(0, 1)[None], lengths, 2) for part in heads]
    with sdpa_kernel(_ANY_LENGTH) if heads[0].is_cuda else nullcontext():
        for length, queries, keys, values in zip(lengths, *pieces, strict=True):
            band = None
            if window is not None and length > window:
                band = keys.new_ones((length, length), dtype=torch.bool).tril_().triu_(1 - window)
            output = F.scaled_dot_product_attention(
                queries, keys, values, band, dropout, is_causal=band is None, scale=scale
            )
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _in_one_call(heads: _Heads, documents: Documents, scale: float | None) -> Tensor:
    varlen_attn = import_module("torch.nn.attention.varlen").varlen_attn  # Older torch has none.
    edges, longest = documents.edges.to(heads[0].device), documents.longest
    window = (-1 if documents.window is None else documents.window - 1, 0)
    return varlen_attn(*heads, edges, edges, longest, longest, window_size=window, scale=scale)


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
    results, plain = [], partial(_one_by_one, dropout=0)
    for kernel, precision in (_in_one_call, dtype), (plain, torch.float32):
        leaves = [part.detach().to(precision).requires_grad_() for part in heads]
        output = kernel(leaves, documents, 0.5 / key_size**0.5)  # Not the default scale.
        gradients = torch.autograd.grad(output, leaves, gradient.to(precision))
        results.append([output.detach(), *gradients])
    for found, expected in zip(*results, strict=True):
        require_close(found, expected, "its results are wrong")
