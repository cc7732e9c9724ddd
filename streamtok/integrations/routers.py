"""Keeps padding out of the loss of a mixture of experts' router."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from streamtok.integrations import probes
from streamtok.integrations.hooks import Unsaved

REAL_TOKENS = "real_tokens"


@probes.remembered
def install(model: nn.Module, device: torch.device) -> bool:
    """Hook the model if it has a router and passes further arguments on. Say whether it does.

    Its head would go by `attention_mask`, with which packed documents see each other. So the real
    tokens are marked in an argument of our own, and the others taken out of the router's logits.
    """
    has_router = probes.setting(model, "output_router_logits") is not None
    if not has_router or not probes.takes_shifted_labels(model, device):
        return False
    for module in model.modules():
        if hasattr(module, "base_model_prefix") and not hasattr(module, "generate"):
            module.register_forward_hook(Unsaved(_leave_out_padding), with_kwargs=True)
    return True


def real_inputs(batch: Mapping[str, Tensor]) -> Tensor:
    """Say which inputs are not padding. Of plain windows, only those with no target are filler."""
    if "segment_ids" in batch:
        return batch["segment_ids"] > 0
    has_target = batch.get("loss_mask", batch["targets"] >= 0).any(1, keepdim=True)
    return has_target.expand_as(batch["inputs"])


def _leave_out_padding(_: nn.Module, __: Any, arguments: dict[str, Any], output: Any) -> None:
    is_real, layers = arguments.get(REAL_TOKENS), getattr(output, "router_logits", None)
    if is_real is None or not layers or isinstance(arguments.get("attention_mask"), Tensor):
        return
    if layers[0].shape[:-1].numel() != is_real.numel():  # As with prompt tuning's added tokens.
        return
    kept = is_real.flatten().nonzero()[:, 0]
    # The mean over no tokens would be NaN, so a batch of filler keeps its own, with no gradient.
    output["router_logits"] = tuple(
        logits.flatten(0, -2)[kept.to(logits.device)] if len(kept) else logits.detach()
        for logits in layers
    )
