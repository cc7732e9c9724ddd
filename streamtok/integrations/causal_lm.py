"""Turns a batch into the arguments of a Hugging Face causal language model."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtok.integrations import probes
from streamtok.rows.collate import IGNORED_LABEL

_OWN_KEYS = {"inputs", "targets", "loss_mask", "segment_ids", "position_ids", "source"}
_OWN_KEYS |= {"cu_seqlens", "max_seqlen"}
_findings: WeakKeyDictionary[nn.Module, dict[object, bool]] = WeakKeyDictionary()


def model_inputs(
    batch: Mapping[str, Any], model: nn.Module, *, own_loss: bool = False
) -> dict[str, Any]:
    """Convert a torch batch for `model(**model_inputs(batch, model)).loss`.

    Such models shift `labels` themselves, and so never score their last column. The rows therefore
    get one more: `input_ids` and `labels` are `[B, T + 1]`, and `labels[:, 1:]` holds the targets,
    with -100 where they do not count. Rows that fill the model's context stay `[B, T]`, and their
    targets are in `shift_labels`. So do those for a model that does not shift, such as Bart's
    decoder, whose `labels` are the targets too. A batch with no target gives a loss of 0.

    Documents that share a row are kept apart by `position_ids`, which not every model heeds. The
    first batch with `segment_ids` tries that out on a few tokens, so call this on every rank alike.

    Args:
        batch: A batch of a pipeline. One of `records` needs its own `labels`.
        model: The model that will be called.
        own_loss: Pass true if you work out the loss from the logits and `labels`. The rows then
            always get the extra column, at a position inside the context.

    Raises:
        ValueError: If a row holds several documents, and the model lets them see each other.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"A model's inputs must be a dict, not {type(batch).__name__}.")
    if "loss_mask" in batch or "labels" in batch:
        _keep_loss_finite(probes.unwrapped(model))
    if "inputs" not in batch or "targets" not in batch:
        return _record_inputs(batch)
    inputs, targets = batch["inputs"], counted_targets(batch)
    if inputs.ndim != 2:
        raise ValueError(
            "These rows are pairs, which a model's own loss cannot compare. Train on them with "
            "DPOTrainer from streamtok.integrations.trl, or with a loss of your own."
        )
    width, context = inputs.shape[1], probes.context_length(model)
    fills_context = width >= context
    arguments = {
        "input_ids": torch.cat([inputs, batch["targets"][:, -1:].clamp(min=0)], dim=1),
        "labels": F.pad(targets, (1, 0), value=IGNORED_LABEL),
    }
    is_packed = "segment_ids" in batch and _can_pack(batch["segment_ids"], model)
    if is_packed:
        arguments["position_ids"] = _positions(batch, context)
    shifts = own_loss or _found(probes.shifts_labels, model, inputs)
    if not shifts or (
        fills_context and not own_loss and _found(probes.takes_shifted_labels, model, inputs)
    ):
        arguments = {key: value[:, :-1].contiguous() for key, value in arguments.items()}
        arguments |= {"shift_labels": targets} | ({} if shifts else {"labels": targets})
    elif fills_context and not is_packed:
        # Nothing is scored on the extra column, so any position will do for it.
        positions = F.pad(torch.arange(width, device=inputs.device), (0, 1))
        arguments["position_ids"] = positions.repeat(len(inputs), 1)
    others = {key: value for key, value in batch.items() if key not in _OWN_KEYS}
    if is_packed and "attention_mask" in others:
        raise ValueError(
            "With an attention_mask, transformers lets the documents in a row see each other. "
            "Take it out of the batch: position_ids already keep them and the padding apart."
        )
    return (probes.as_packed(arguments, model) if is_packed else arguments) | others


def counted_targets(batch: Mapping[str, Any]) -> Tensor:
    """Return the targets, with -100 where they do not count."""
    targets = batch["targets"]
    if not isinstance(targets, Tensor):
        raise TypeError("The trainer takes tensors. Build the pipeline with output='torch'.")
    return targets.where(batch["loss_mask"], IGNORED_LABEL) if "loss_mask" in batch else targets


def scores_filler(batch: Mapping[str, Any]) -> bool:
    """Whether the labels are real numbers, as in regression, where -100 counts like any other."""
    labels = batch.get("labels")
    return isinstance(labels, Tensor) and labels.is_floating_point()


def _record_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(batch)
    mask, labels = arguments.pop("loss_mask", None), arguments.get("labels")
    # A mask with one entry a row only marks the filler, whose labels are -100 already.
    if isinstance(mask, Tensor) and mask.ndim > 1 and isinstance(labels, Tensor):
        if mask.shape != labels.shape:
            raise ValueError(
                f"The records' loss_mask has the shape {list(mask.shape)} and their labels "
                f"{list(labels.shape)}. Give it one entry for each label."
            )
        arguments["labels"] = labels.where(mask.bool(), IGNORED_LABEL)
    return arguments


def _positions(batch: Mapping[str, Any], context: int) -> Tensor:
    """Count through each row's padding too, since FlashAttention starts a sequence at every 0."""
    is_padding = F.pad(batch["segment_ids"], (0, 1)) == 0
    counted = (is_padding.cumsum(1) - 1) % context
    return counted.where(is_padding, F.pad(batch["position_ids"], (0, 1)))


def _can_pack(segment_ids: Tensor, model: nn.Module) -> bool:
    if _found(probes.separates_documents, model, segment_ids):
        return True
    if (segment_ids > 1).any():
        raise ValueError(
            f"{type(probes.unwrapped(model)).__name__} lets the documents in a row see each other, "
            "even when position_ids restart. Use st.documents, which gives each its own row, "
            "or st.windows without document_masks to allow it."
        )
    return False


def _found(
    probe: Callable[[nn.Module, torch.device], bool], model: nn.Module, like: Tensor
) -> bool:
    findings = _findings.setdefault(probes.unwrapped(model), {})
    key = probe, probes.setting(model, "_attn_implementation")
    if key not in findings:
        findings[key] = probe(model, like.device)
    return findings[key]


def _keep_loss_finite(model: nn.Module) -> None:
    """A hook, since asking here whether a batch has targets would wait for the GPU each time."""
    if _zero_if_no_target not in model._forward_hooks.values():
        model.register_forward_hook(_zero_if_no_target, with_kwargs=True)


def _zero_if_no_target(_: nn.Module, __: Any, arguments: dict[str, Any], output: Any) -> None:
    """The mean over no targets is NaN, although its gradient is zero."""
    targets = arguments.get("shift_labels", arguments.get("labels"))
    if isinstance(targets, Tensor) and isinstance(output, dict) and "loss" in output:
        if "shift_labels" not in arguments and targets.ndim > 1:
            targets = targets[:, 1:]
        loss = output["loss"]
        has_targets = (targets != IGNORED_LABEL).any().to(loss.device)
        output["loss"] = loss.where(has_targets | ~loss.isnan(), 0)
