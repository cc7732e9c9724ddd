"""Turns a batch into the arguments of a Hugging Face causal language model."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtok.integrations import edges, probes
from streamtok.integrations.hooks import Unsaved
from streamtok.outputs.mirrors import on_host
from streamtok.rows.collate import IGNORED_LABEL

_log = logging.getLogger("streamtok")
_ROW_KEYS = "inputs", "targets", "segment_ids", "position_ids"
_PIPELINE_KEYS = {*_ROW_KEYS, "loss_mask", "source", "cu_seqlens", "max_seqlen"}
_findings: WeakKeyDictionary[nn.Module, dict[object, bool]] = WeakKeyDictionary()


def model_inputs(
    batch: Mapping[str, Any],
    model: nn.Module,
    *,
    own_loss: bool = False,
    keep_rows: bool | None = None,
) -> dict[str, Any]:
    """Convert a torch batch for `model(**model_inputs(batch, model)).loss`.

    Packed rows become one row of their documents, `[1, N]`, with no padding. The targets are in
    `shift_labels`, with -100 where they do not count, and the documents' edges in `cu_seq_lens_q`.
    A model that uses `sdpa` or FlashAttention then attends to one document at a time. Other models,
    and compiled ones, keep the rows, in which `position_ids` keep the documents apart.

    Other rows get one more column, since a model shifts `labels` itself and never scores the last:
    `input_ids` and `labels` are `[B, T + 1]`, and `labels[:, 1:]` holds the targets. Rows that fill
    the model's context stay `[B, T]`, with `shift_labels`. So do those for a model that does not
    shift, such as Bart's decoder, whose `labels` are the targets too. A batch with no target gives
    a loss of 0.

    The first batch with `segment_ids` tries the model out on a few tokens, so call this on every
    rank alike.

    Args:
        batch: A batch of a pipeline. One of `records` needs its own `labels`.
        model: The model that will be called.
        own_loss: Pass true if you work out the loss from the logits and `labels`. There is then
            always an extra column, at a position inside the context.
        keep_rows: Pass true for results by row, or false to lose the padding of `st.documents` too.
            By default, rows are kept if none holds several documents, or if the batch has arrays
            that a stage added, which would no longer line up.

    Raises:
        ValueError: If a row holds several documents, and the model lets them see each other.
    """
    return arguments_for(batch, model, own_loss=own_loss, keep_rows=keep_rows)


def arguments_for(
    batch: Mapping[str, Any],
    model: nn.Module,
    *,
    own_loss: bool,
    keep_rows: bool | None,
    keep_padding: bool = False,
) -> dict[str, Any]:
    """As `model_inputs`. With `keep_padding`, a reshape takes joined rows apart again."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"A model's inputs must be a dict, not {type(batch).__name__}.")
    if "loss_mask" in batch or "labels" in batch:
        _keep_loss_finite(probes.unwrapped(model))
    if "inputs" not in batch or "targets" not in batch:
        return _record_inputs(batch)
    rows = {key: batch[key] for key in _ROW_KEYS if key in batch}
    rows["counted"] = counted_targets(batch)
    if rows["inputs"].ndim != 2:
        raise ValueError(
            "These rows are pairs, which a model's own loss cannot compare. Train on them with "
            "DPOTrainer from streamtok.integrations.trl, or with a loss of your own."
        )
    others = {key: value for key, value in batch.items() if key not in _PIPELINE_KEYS}
    layout = (
        _choose_layout(batch, model, keep_rows, keep_padding) if "segment_ids" in batch else None
    )
    if layout is None:
        rows.pop("segment_ids", None)
        return _with_labels(rows, model, own_loss=own_loss) | others
    if "attention_mask" in others:
        raise ValueError(
            "With an attention_mask, transformers lets the documents in a row see each other. "
            "Take it out of the batch: position_ids already keep them and the padding apart."
        )
    if not layout.has_edges:
        arguments = _with_labels(rows, model, own_loss=own_loss, is_tight=layout.is_tight)
        return probes.as_packed(arguments, model) | others
    segment_ids = on_host(batch["segment_ids"])
    if layout.is_tight:
        rows, segment_ids = edges.without_padding(rows, segment_ids)
    arguments = _with_labels(rows, model, own_loss=own_loss, is_tight=layout.is_tight)
    extra_columns = arguments["input_ids"].shape[1] - segment_ids.shape[1]
    return edges.with_edges(arguments, np.pad(segment_ids, ((0, 0), (0, extra_columns)))) | others


class _Layout(NamedTuple):
    has_edges: bool
    """Whether the rows are joined into one, with the documents' edges beside it."""
    is_tight: bool
    """Whether to leave out the extra column, and in a joined row the padding."""


def _choose_layout(
    batch: Mapping[str, Any], model: nn.Module, keep_rows: bool | None, keep_padding: bool
) -> _Layout | None:
    """Return how to keep a batch's documents apart, or None to give its rows as plain ones."""
    # Every probe comes before a look at the batch, since under FSDP all ranks must run it at once.
    device = batch["segment_ids"].device
    heeds_positions = _found(probes.separates_documents, model, device)
    # The number of edges varies, which a compiler minds, and DataParallel would deal them out.
    is_fixed = probes.is_compiled(model) or isinstance(model, nn.DataParallel)
    if heeds_positions and is_fixed:
        return _Layout(has_edges=False, is_tight=keep_rows is False and not keep_padding)
    takes_edges = _found(_takes_edges, model, device)
    if heeds_positions or takes_edges:
        _found(probes.takes_shifted_labels, model, device)

    shares_rows = on_host(batch["segment_ids"]).max(initial=0) > 1
    if keep_rows is None:
        keep_rows = not shares_rows or has_added_arrays(batch)
    is_tight = not (keep_rows or keep_padding or is_fixed)
    if heeds_positions:
        # FlashAttention's rows are joined in any case.
        return _Layout(takes_edges and (not keep_rows or probes.uses_flash(model)), is_tight)
    if takes_edges and (shares_rows or is_tight):
        return _Layout(has_edges=True, is_tight=is_tight)
    if shares_rows:
        raise ValueError(
            f"{type(probes.unwrapped(model)).__name__} lets the documents in a row see each other, "
            "even when position_ids restart. Use st.documents, which gives each its own row. For "
            "running text, st.windows without document_masks allows it."
        )
    return None


def has_added_arrays(batch: Mapping[str, Any]) -> bool:
    """Whether the batch holds arrays that we pass on as they are, and that go by its rows."""
    added = batch.keys() - _PIPELINE_KEYS if isinstance(batch, Mapping) else ()
    return any(getattr(batch[key], "ndim", 0) for key in added)


def _with_labels(
    rows: Mapping[str, Tensor], model: nn.Module, *, own_loss: bool, is_tight: bool = False
) -> dict[str, Tensor]:
    """Lay rows out so that every target is scored. If `is_tight`, avoid the extra column."""
    inputs, targets = rows["inputs"], rows["counted"]
    width, context, device = inputs.shape[1], probes.context_length(model), inputs.device
    fills_context = width >= context
    arguments = {
        "input_ids": torch.cat([inputs, rows["targets"][:, -1:].clamp(min=0)], dim=1),
        "labels": F.pad(targets, (1, 0), value=IGNORED_LABEL),
    }
    if "segment_ids" in rows:
        arguments["position_ids"] = _positions(rows, context)
    shifts = own_loss or _found(probes.shifts_labels, model, device)
    may_drop_column = (fills_context or is_tight) and not own_loss
    if not shifts or (may_drop_column and _found(probes.takes_shifted_labels, model, device)):
        arguments = {key: value[:, :-1].contiguous() for key, value in arguments.items()}
        arguments |= {"shift_labels": targets} | ({} if shifts else {"labels": targets})
    elif fills_context and "position_ids" not in arguments:
        # Nothing is scored on the extra column, so any position will do for it.
        positions = F.pad(torch.arange(width, device=device), (0, 1))
        arguments["position_ids"] = positions.repeat(len(inputs), 1)
    return arguments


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


def _takes_edges(model: nn.Module, device: torch.device) -> bool:
    """Whether edges keep documents apart, in an attention that costs no more for a longer row."""
    if probes.setting(model, "_attn_implementation") == "sdpa":
        # Here, since Lightning's users need not have transformers.
        from streamtok.integrations import by_document

        try:
            by_document.install(model, device)
        except Exception as error:
            if _found(probes.separates_documents, model, device):
                name = type(probes.unwrapped(model)).__name__
                _log.warning("%s cannot attend by document, so its rows cost more: %s", name, error)
            return False
    elif not probes.uses_flash(model):
        return False
    return probes.separates_documents(model, device, with_edges=True)


def _found(
    probe: Callable[[nn.Module, torch.device], bool], model: nn.Module, device: torch.device
) -> bool:
    findings = _findings.setdefault(probes.unwrapped(model), {})
    key = probe, probes.setting(model, "_attn_implementation")
    if key not in findings:
        findings[key] = probe(model, device)
    return findings[key]


def _keep_loss_finite(model: nn.Module) -> None:
    """A hook, since asking here whether a batch has targets would wait for the GPU each time."""
    if (hook := Unsaved(_zero_if_no_target)) not in model._forward_hooks.values():
        model.register_forward_hook(hook, with_kwargs=True)


def _zero_if_no_target(_: nn.Module, __: Any, arguments: dict[str, Any], output: Any) -> None:
    """The mean over no targets is NaN, although its gradient is zero."""
    targets = arguments.get("shift_labels", arguments.get("labels"))
    if isinstance(targets, Tensor) and isinstance(output, dict) and "loss" in output:
        if "shift_labels" not in arguments and targets.ndim > 1:
            targets = targets[:, 1:]
        loss = output["loss"]
        has_targets = (targets != IGNORED_LABEL).any().to(loss.device)
        output["loss"] = loss.where(has_targets | ~loss.isnan(), 0)
