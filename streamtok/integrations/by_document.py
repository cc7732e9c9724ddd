"""Makes a transformers model that uses `sdpa` attend by document when it is given their edges.

Our functions are registered under `sdpa`'s own name, so the model's config stays as it is and
nothing of ours is saved with it. They leave every call to transformers unless its mask is a
`Documents`, which only a model that passed `install` is handed, by a hook. As the edges travel in
the layers' arguments, a layer that is computed again for its gradients gets them again.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from streamtok.integrations import probes
from streamtok.integrations.hooks import Unsaved
from streamtok.integrations.kernels import Documents, attend, require_close

# A compiler would trace these again for each new set of lengths.
_attend = torch.compiler.disable(attend)  # type: ignore[no-untyped-call]
_documents = torch.compiler.disable(partial(Documents))  # type: ignore[no-untyped-call]


def install(model: nn.Module, device: torch.device) -> None:
    """Switch the model over if its results on a few tokens stay the same. If not, raise why not."""
    attention, hand_over = ALL_ATTENTION_FUNCTIONS["sdpa"], Unsaved(_hand_over_edges)
    usual_outputs: list[Tensor] = []

    def comparing(*args: Any, **options: Any) -> Any:
        """Each layer goes on from its usual output, or the next ones would magnify the rounding."""
        output, weights = attention(*args, **options)
        if not any(isinstance(given, Documents) for given in (*args, *options.values())):
            usual_outputs.append(output.clone())
            return output, weights
        require_close(output, usual_outputs[0], "its attention would change")
        return usual_outputs.pop(0), weights

    with ExitStack() as hooks, patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=comparing):
        expected, num_layers = probes.packed_logits(model, device), len(usual_outputs)
        for module in model.modules():
            # Not the model's head, which may read the mask too, for the loss of its router.
            if isinstance(module, PreTrainedModel) and not isinstance(module, GenerationMixin):
                hooks.enter_context(module.register_forward_pre_hook(hand_over, with_kwargs=True))
        require_close(probes.packed_logits(model, device), expected, "its logits would change")
        if usual_outputs or not num_layers:
            raise NotImplementedError("the edges do not reach its attention")
        hooks.pop_all()


def _hand_over_edges(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With any mask given, transformers does not wait for the device to look for restarts."""
    edges = kwargs.get("cu_seq_lens_q")
    others = [kwargs.get(name) for name in ("attention_mask", "cache", "past_key_values")]
    if edges is None or kwargs.get("use_cache") or any(other is not None for other in others):
        return None
    if model.config.get_text_config()._attn_implementation != "sdpa":
        return None
    return args, kwargs | {"attention_mask": _documents(edges)}


def _mask(usual: Any, *args: Any, **options: Any) -> Any:
    """The window is taken from here, since not every model tells its attention function."""
    mask = options.get("attention_mask")
    if not isinstance(mask, Documents):
        return usual(*args, **options)
    if mask.is_prepared:
        return mask
    if not options.get("allow_is_causal_skip"):
        raise NotImplementedError("its mask is more than causal")
    return _documents(mask.edges, options.get("local_size"), is_prepared=True)


def _attention(
    usual: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> Any:
    if not isinstance(attention_mask, Documents):
        return usual(module, query, key, value, attention_mask, *args, **options)
    if not attention_mask.is_prepared:
        raise NotImplementedError("it makes its masks in a way of its own")
    if args or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("it changes the scores of its attention")
    (num_tokens,), rows, width = attention_mask.shape, len(query), query.shape[2]
    if (rows * width, key.shape[2]) != (num_tokens, width):
        raise ValueError(
            f"cu_seq_lens_q is for {num_tokens:,} tokens, but the model got {rows} x {width:,}. "
            "Cut up or extend the batch before model_inputs, and not its result."
        )
    heads = [part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)]
    output = _attend(heads, attention_mask, options.get("scaling"), options.get("dropout", 0.0))
    return output.unflatten(0, (rows, width)), None


ALL_ATTENTION_FUNCTIONS.register("sdpa", partial(_attention, ALL_ATTENTION_FUNCTIONS["sdpa"]))
ALL_MASK_ATTENTION_FUNCTIONS.register("sdpa", partial(_mask, ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]))
