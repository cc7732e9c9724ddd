"""Our batches, with the masks and positions that Megatron's `GPTDataset` would give them."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from streamtok.batch import Batch


def converted(args: Any, tokenizer: Any, pad_id: int | None, batch: Batch) -> dict[str, Tensor]:
    tokens, labels = batch["inputs"], batch["targets"]
    counts = batch.get("loss_mask", torch.ones_like(tokens, dtype=torch.bool))
    columns = torch.arange(tokens.shape[1]).expand_as(tokens)
    starts = torch.zeros_like(tokens)  # For each token, where its document starts in the row.
    if args.eod_mask_loss or args.reset_position_ids or args.reset_attention_mask:
        is_end = tokens == tokenizer.eod
        counts = counts & ~is_end if args.eod_mask_loss else counts
        starts[:, 1:] = ((columns + 1) * is_end).cummax(1).values[:, :-1]
    if pad_id is not None:
        counts = counts & (labels != pad_id)
        tokens, labels = tokens * (tokens != pad_id), labels * (labels != pad_id)
    result = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": counts.float(),
        "position_ids": columns - starts if args.reset_position_ids else columns.contiguous(),
    }
    if args.create_attention_mask_in_dataloader:
        is_hidden = _causal_mask(*tokens.shape)
        if args.reset_attention_mask:
            is_hidden = is_hidden | (columns[:, None, None, :] < starts[:, None, :, None])
        result["attention_mask"] = is_hidden
    return result


@lru_cache(maxsize=2)  # Evaluation may have a batch size of its own.
def _causal_mask(batch_size: int, length: int) -> Tensor:
    shape = batch_size, 1, length, length
    return torch.ones(shape, dtype=torch.bool, pin_memory=torch.cuda.is_available()).triu_(1)


def ignored_pad(args: Any, tokenizer: Any) -> int | None:
    """Return the id that Megatron leaves out of the loss: the pad, unless it has another use."""

    def known(name: str) -> Any:
        with suppress(AttributeError, NotImplementedError):
            return getattr(tokenizer, name)

    special = [
        token for key, token in (known("special_tokens_dict") or {}).items() if key != "pad_token"
    ]
    is_ambiguous = known("pad") in (*special, known("eos"), known("eod"))
    is_allowed = getattr(args, "allow_ambiguous_pad_tokens", False)
    return known("pad") if is_allowed or not is_ambiguous else None
