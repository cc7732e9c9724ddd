"""Turns a batch into the arguments of a Hugging Face causal language model."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtok.integrations import edges, probes, routers
from streamtok.integrations.hooks import Unsaved
from streamtok.integrations.routers import REAL_TOKENS
from streamtok.outputs.mirrors import on_host
from streamtok.rows.collate import IGNORED_LABEL

_log = logging.getLogger("streamtok")
_ROW_KEYS = {"inputs", "targets", "loss_mask", "segment_ids", "position_ids", REAL_TOKENS}
_PIPELINE_KEYS = _ROW_KEYS | {"source", "cu_seqlens", "max_seqlen"}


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
        own_loss: Pass true if you work out the loss from the logits and `labels`. The rows then
            stay, and always get the extra column, at a position inside the context.
        keep_rows: Pass true for results by row, or false to lose the padding of `st.documents` too.
            Rows always stay beside arrays that a stage added, which would no longer line up.

    Raises:
        ValueError: If a row holds several documents, and the model lets them see each other.
    """
    if "loss_mask" in batch or "labels" in batch:
        _keep_loss_finite(probes.unwrapped(model))
    if "inputs" not in batch or "targets" not in batch:
        return _record_inputs(batch)
    if batch["inputs"].ndim != 2:
        raise ValueError(
            "These rows are pairs, which a model's own loss cannot compare. Train on them with "
            "DPOTrainer from streamtok.integrations.trl, or with a loss of your own."
        )
    others = {key: value for key, value in batch.items() if key not in _PIPELINE_KEYS}
    if own_loss or any(getattr(value, "ndim", 0) for value in others.values()):
        keep_rows = True
    if "loss_mask" in batch and routers.install(model, counted_targets(batch).device):
        # No target follows a document's last token, but a router's loss counts it.
        has_room = batch["inputs"].shape[1] < probes.context_length(model)
        may_widen = keep_rows is False and has_room and not probes.is_compiled(model)
        if may_widen and "segment_ids" in batch and not _shares_rows(batch):
            batch = whole_documents(batch)
        batch = {**batch, REAL_TOKENS: routers.real_inputs(batch)}
    if "segment_ids" in batch:
        arguments = _with_documents_apart(batch, model, own_loss=own_loss, keep_rows=keep_rows)
    else:
        arguments = _with_labels(batch, model, own_loss=own_loss)
    # With an attention_mask, transformers lets the documents in a row see each other.
    reserved = {"shift_labels", "attention_mask"} if "use_cache" in arguments else {"shift_labels"}
    if clashes := sorted(others.keys() & {*arguments, *reserved}):
        raise ValueError(
            f"The batch's {clashes[0]!r} would replace the model's own, which is made from the "
            "rows. Leave it out of columns= or the stages, or give it another name."
        )
    return arguments | others


def _with_documents_apart(
    batch: Mapping[str, Any], model: nn.Module, *, own_loss: bool, keep_rows: bool | None
) -> dict[str, Any]:
    """Tell the model of the documents by their edges, or else by positions, or else not at all."""
    # Every probe comes before a look at the batch, since under FSDP all ranks must run it at once.
    device = batch["segment_ids"].device
    heeds_positions = probes.heeds_positions(model, device)
    # The number of edges varies, which a compiler minds, and DataParallel would deal them out.
    is_fixed = probes.is_compiled(model) or isinstance(model, nn.DataParallel)
    heeds_edges = not is_fixed and _heeds_edges(model, device)
    if not own_loss and not probes.takes_shifted_labels(model, device):
        keep_rows = True

    if heeds_edges and (keep_rows is False or _shares_rows(batch)):
        segment_ids = on_host(batch["segment_ids"])
        if not keep_rows:
            rows = {key: batch[key] for key in _ROW_KEYS if key in batch}
            batch, segment_ids = edges.without_padding(rows, segment_ids)
        arguments = _with_labels(batch, model, own_loss=own_loss, is_tight=not keep_rows)
        return probes.as_packed(edges.with_edges(arguments, segment_ids), model)
    if heeds_positions:
        arguments = _with_labels(batch, model, own_loss=own_loss, is_tight=keep_rows is False)
        return probes.as_packed(arguments, model)
    if _shares_rows(batch):
        raise ValueError(
            f"{type(probes.unwrapped(model)).__name__} lets the documents in a row see each other, "
            "even when position_ids restart. Use st.documents, which gives each its own row. For "
            "running text, st.windows without document_masks allows it."
        )
    plain = {key: value for key, value in batch.items() if key != "segment_ids"}
    return _with_labels(plain, model, own_loss=own_loss)


def whole_documents(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Give rows of one document another column, so that its last token is an input too."""
    inputs, segment_ids = batch["inputs"], batch["segment_ids"]
    tokens = torch.cat([inputs[..., :1], batch["targets"].clamp(min=0)], dim=-1)
    widened = {key: F.pad(batch[key], (0, 1)) for key in _ROW_KEYS if key in batch}
    return widened | {
        "inputs": widened["inputs"].where(widened["segment_ids"] > 0, tokens),
        "segment_ids": torch.cat([segment_ids[..., :1], segment_ids], dim=-1),
        "position_ids": torch.cat([batch["position_ids"][..., :1], batch["position_ids"] + 1], -1),
    }


def _shares_rows(batch: Mapping[str, Any]) -> bool:
    return bool(on_host(batch["segment_ids"]).max(initial=0) > 1)


def _with_labels(
    batch: Mapping[str, Any], model: nn.Module, *, own_loss: bool, is_tight: bool = False
) -> dict[str, Tensor]:
    """Score every target, by an extra column or `shift_labels`. `is_tight` picks the latter."""
    inputs, targets = batch["inputs"], counted_targets(batch)
    width, context, device = inputs.shape[1], probes.context_length(model), inputs.device
    fills_context = width >= context
    arguments = {
        "input_ids": torch.cat([inputs, batch["targets"][:, -1:].clamp(min=0)], dim=1),
        "labels": F.pad(targets, (1, 0), value=IGNORED_LABEL),
    }
    if "segment_ids" in batch:
        arguments["position_ids"] = _positions(batch, context)
    if REAL_TOKENS in batch:
        arguments[REAL_TOKENS] = F.pad(batch[REAL_TOKENS], (0, 1))
    if not own_loss and not probes.shifts_labels(model, device):
        arguments["labels"], is_tight = F.pad(targets, (0, 1)), True  # It scores them as they lie.
    if is_tight or (fills_context and not own_loss and probes.takes_shifted_labels(model, device)):
        narrow = {key: value[:, :-1].contiguous() for key, value in arguments.items()}
        return narrow | {"shift_labels": targets}
    if fills_context and "position_ids" not in arguments:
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
    if isinstance(mask, Tensor) and isinstance(seen := arguments.get("attention_mask"), Tensor):
        # A router's loss is the mean over this, which in a batch of filler would be NaN.
        arguments["attention_mask"] = seen.where(seen.any(), torch.ones_like(seen))
    # A mask with one entry a row only marks the filler, whose labels are -100 already.
    if isinstance(mask, Tensor) and mask.ndim > 1 and isinstance(labels, Tensor):
        arguments["labels"] = labels.masked_fill(mask.view_as(labels) == 0, IGNORED_LABEL)
    return arguments


def _positions(batch: Mapping[str, Any], context: int) -> Tensor:
    """Count through each row's padding too, since FlashAttention starts a sequence at every 0."""
    is_padding = F.pad(batch["segment_ids"], (0, 1)) == 0
    counted = (is_padding.cumsum(1) - 1) % context
    return counted.where(is_padding, F.pad(batch["position_ids"], (0, 1)))


@probes.remembered
def _heeds_edges(model: nn.Module, device: torch.device) -> bool:
    """Whether edges keep documents apart, in an attention that costs no more for a longer row."""
    if probes.setting(model, "_attn_implementation") == "sdpa":
        # Here, since Lightning's users need not have transformers.
        from streamtok.integrations import by_document

        try:
            by_document.install(model, device)
        except torch.OutOfMemoryError:
            raise  # That says nothing of the model, and may have struck this rank alone.
        except Exception as error:
            if probes.heeds_positions(model, device):
                name = type(probes.unwrapped(model)).__name__
                _log.warning("%s cannot attend by document, so its rows cost more: %s", name, error)
            return False
    elif not probes.uses_flash(model):
        return False
    return probes.separates_documents(model, device, with_edges=True)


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
