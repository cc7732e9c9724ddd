"""Finds out what a causal language model does with its arguments, by trying it on a few tokens."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from streamtok.integrations import edges
from streamtok.rows.collate import IGNORED_LABEL

_DOCUMENT_TOKENS = 4
_Probe: TypeAlias = Callable[[nn.Module, torch.device], bool]
_findings: WeakKeyDictionary[nn.Module, dict[object, bool]] = WeakKeyDictionary()


def remembered(probe: _Probe) -> _Probe:
    """Run a probe once for each model, and for each kind of attention that it is set to."""

    def once(model: nn.Module, device: torch.device) -> bool:
        findings = _findings.setdefault(unwrapped(model), {})
        key = probe, setting(model, "_attn_implementation")
        if key not in findings:
            findings[key] = probe(model, device)
        return findings[key]

    return once


def separates_documents(model: nn.Module, device: torch.device, with_edges: bool = False) -> bool:
    """Whether a document's logits have a gradient of exactly zero in the tokens before it.

    A leak too small to move a fresh model's logits still has a gradient, and grows in training.
    """
    embeddings: list[Tensor] = []
    tables: set[nn.Module] = {part for part in model.modules() if isinstance(part, nn.Embedding)}
    with suppress(AttributeError, NotImplementedError):  # An adapter may never call its table.
        tables.add(cast(Any, unwrapped(model)).get_input_embeddings())

    def as_leaf(_: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not given or given[0].shape != arguments["input_ids"].shape:
            return output
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()  # Some models scale it in place.

    with _trying_out(model) as callable_model, torch.enable_grad(), ExitStack() as hooks:
        arguments = _four_documents(model, device, with_edges)
        for table in tables:
            hooks.enter_context(table.register_forward_hook(as_leaf))
        try:
            logits = _logits_in(callable_model(**arguments))
        except (TypeError, ValueError):  # It takes no position_ids, or lacks kernels for edges.
            return False
        if not embeddings:
            return False
        last_document = logits.flatten(0, 1)[-_DOCUMENT_TOKENS:]
        torch.autograd.backward(last_document[:, :8].float().sum(), inputs=embeddings)
    gradients = [leaf.grad.flatten(0, 1) for leaf in embeddings if leaf.grad is not None]
    return not any(gradient[:-_DOCUMENT_TOKENS].any() for gradient in gradients)


heeds_positions = remembered(separates_documents)


def packed_logits(model: nn.Module, device: torch.device) -> Tensor:
    """Return the logits of a few packed documents, given with their edges."""
    with _trying_out(model) as callable_model, torch.no_grad():
        return _logits_in(callable_model(**_four_documents(model, device, with_edges=True))).float()


def _logits_in(output: Any) -> Tensor:
    """They come first, but for losses."""
    return next(value for value in tree_leaves(output) if getattr(value, "ndim", 0))


def _four_documents(model: nn.Module, device: torch.device, with_edges: bool) -> dict[str, Any]:
    tokens = torch.arange(2, 2 + 4 * _DOCUMENT_TOKENS, device=device).view(2, -1)
    positions = torch.arange(_DOCUMENT_TOKENS, device=device).repeat(2, 2)
    arguments = {"input_ids": tokens, "position_ids": positions}
    if with_edges:
        segment_ids = np.array([[1, 2], [1, 2]]).repeat(_DOCUMENT_TOKENS, 1)
        arguments = edges.with_edges(arguments, segment_ids)
    return as_packed(arguments, model)


@remembered
def takes_shifted_labels(model: nn.Module, device: torch.device) -> bool:
    """Whether the loss comes from `shift_labels`. Some models accept them and ignore them."""
    labels = torch.full((1, _DOCUMENT_TOKENS), IGNORED_LABEL, device=device)
    try:
        return _has_loss(model, labels=labels, shift_labels=torch.full_like(labels, 2))
    except (TypeError, ValueError):  # It does not know them, or adds tokens of its own.
        return False


@remembered
def shifts_labels(model: nn.Module, device: torch.device) -> bool:
    """Whether the first label goes unscored. A decoder cut from a model like Bart scores it."""
    labels = torch.tensor([[2, IGNORED_LABEL]], device=device)
    return not (setting(model, "decoder_layers") and _has_loss(model, labels=labels))


def _has_loss(model: nn.Module, labels: Tensor, **others: Tensor) -> bool:
    with _trying_out(model) as callable_model, torch.no_grad():
        output = callable_model(input_ids=torch.full_like(labels, 3), labels=labels, **others)
    return bool(next((one for one in tree_leaves(output) if getattr(one, "ndim", 1) == 0), 0) > 0)


def as_packed(arguments: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Transformers looks for restarts only if given no cache and no attention mask."""
    device = arguments["input_ids"].device
    # FlashAttention does so only in a batch of one row, which the kernels of hybrids need too.
    if uses_flash(model) or ("seq_idx" in arguments and not heeds_positions(model, device)):
        arguments = {
            key: value.reshape(1, -1) if getattr(value, "ndim", 0) == 2 else value
            for key, value in arguments.items()
        }
    return {**arguments, "use_cache": False}


def uses_flash(model: nn.Module) -> bool:
    return "flash" in str(setting(model, "_attn_implementation"))


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of the model is, by `torch.compile` on it or its `forward`, or in place."""
    return torch.compiler.is_compiling() or any(
        module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def context_length(model: nn.Module) -> int:
    """Return how many positions the model has, which for some is no limit."""
    stated = setting(model, "max_position_embeddings") or setting(model, "max_seq_len") or 0
    return stated if stated > 0 else sys.maxsize


def setting(model: nn.Module, name: str) -> Any:
    """Return an entry of the language model's config, or None."""
    config: Any = getattr(unwrapped(model), "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return getattr(config, name, None)


def unwrapped(model: nn.Module) -> nn.Module:
    """Look inside `torch.compile`, DistributedDataParallel and their like."""
    inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
    return unwrapped(inner) if isinstance(inner, nn.Module) else model


@contextmanager
def _trying_out(model: nn.Module) -> Iterator[nn.Module]:
    """Yield a module to call that leaves no trace in dropout, compiled graphs or DDP's buckets."""
    modes = {module: module.training for module in model.modules()}
    # The first FSDP's wrapper gathers the weights, so that one cannot be bypassed.
    is_sharded = hasattr(model, "_fsdp_wrapped_module")
    model.eval()
    try:
        with torch.compiler.set_stance("force_eager"), torch.inference_mode(False):
            yield model if is_sharded else unwrapped(model)
    finally:
        for module, training in modes.items():
            module.training = training
        # Weights that autocast has cached here would get no gradient in the next pass.
        torch.clear_autocast_cache()
