"""Turns a batch into the arguments of a Hugging Face causal language model."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtok.rows.collate import IGNORED_LABEL

_OWN_KEYS = {"inputs", "targets", "loss_mask", "segment_ids", "position_ids", "source"}
_OWN_KEYS |= {"cu_seqlens", "max_seqlen"}
# Not zero, since a mixture of experts rounds differently when the other tokens change.
_TOLERATED_LEAK = 0.05
_separating: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def model_inputs(batch: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Convert a torch batch for `model(**model_inputs(batch, model)).loss`.

    Such models shift `labels` themselves, and so never score their last column. The rows therefore
    get one more: `input_ids` and `labels` are `[B, T + 1]`, and `labels[:, 1:]` holds the targets,
    with -100 where they do not count. Batches of `records` only lose their `loss_mask`.

    Documents that share a row are kept apart by `position_ids`, which not every model heeds. The
    first batch with `segment_ids` tries that out with three small forward passes, so call this on
    every rank alike.

    Raises:
        ValueError: If a row holds several documents, and the model lets them see each other.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"A model's inputs must be a dict, not {type(batch).__name__}.")
    if "inputs" not in batch or "targets" not in batch:
        return {key: value for key, value in batch.items() if key != "loss_mask"}
    inputs, targets = batch["inputs"], batch["targets"]
    if not isinstance(inputs, Tensor):
        raise TypeError("Hugging Face models take tensors. Build the pipeline with output='torch'.")
    labels = targets.where(batch["loss_mask"], IGNORED_LABEL) if "loss_mask" in batch else targets
    arguments: dict[str, Any] = {
        "input_ids": torch.cat([inputs, targets[:, -1:]], dim=1),
        "labels": F.pad(labels, (1, 0), value=IGNORED_LABEL),
    }
    if "segment_ids" in batch:
        if model not in _separating:
            _separating[model] = _separates_documents(model, inputs.device)
        if _separating[model]:
            arguments["position_ids"] = F.pad(batch["position_ids"], (0, 1))
            arguments = _as_packed(arguments, model)
        elif (batch["segment_ids"] > 1).any():
            raise ValueError(
                f"{type(_unwrapped(model)).__name__} lets the documents in a row see each other, "
                "even when position_ids restart. Use st.documents, which gives each its own row, "
                "or st.windows without document_masks to allow it."
            )
    return arguments | {key: value for key, value in batch.items() if key not in _OWN_KEYS}


def _as_packed(arguments: dict[str, Tensor], model: nn.Module) -> dict[str, Any]:
    """Transformers looks for restarts only if given no cache and no attention mask."""
    config = getattr(_unwrapped(model), "config", None)
    if "flash" in str(getattr(config, "_attn_implementation", "")):
        # With FlashAttention, also only in a batch of one row.
        arguments = {key: value.reshape(1, -1) for key, value in arguments.items()}
    return {**arguments, "use_cache": False}


def _separates_documents(model: nn.Module, device: torch.device) -> bool:
    """Whether changing one document leaves the next one's logits as they were."""

    def last_logits(first_document: range, *, restart: bool) -> Tensor:
        length = len(first_document)
        positions = [*range(length), *(range(2) if restart else range(length, length + 2))]
        arguments = {
            "input_ids": torch.tensor([[*first_document, 0, 1]] * 2, device=device),
            "position_ids": torch.tensor([positions] * 2, device=device),
        }
        return model(**_as_packed(arguments, model))[0].flatten(0, 1)[-2:].float()

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            apart = last_logits(range(2, 6), restart=True)
            leak = last_logits(range(6, 10), restart=True) - apart
            # What it would mean to see the first document, as a yardstick.
            seen = last_logits(range(6, 10), restart=False) - apart
    except TypeError:  # It takes no position_ids.
        return False
    finally:
        for module, training in modes.items():
            module.training = training
        # Weights that autocast has cached without gradients would get none in the next pass.
        torch.clear_autocast_cache()
    return bool(leak.norm() <= _TOLERATED_LEAK * seen.norm())


def _unwrapped(model: nn.Module) -> nn.Module:
    """Look inside DistributedDataParallel and its like."""
    return getattr(model, "module", model)
