"""Our batches, with the masks and positions that Megatron's `GPTDataset` would give them."""

import logging
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtok.batch import Batch
from streamtok.rows import Rows

_PER_TOKEN = "inputs", "targets", "loss_mask", "segment_ids"


class Converter:
    def __init__(self, args: Any, tokenizer: Any) -> None:
        self._args, self._tokenizer, self._pad_id = args, tokenizer, _pad(args, tokenizer)

    def warn_of_unmasked_documents(self, rows: Rows) -> None:
        if rows.layout.has_segments and not self._args.reset_attention_mask:
            logging.getLogger("streamtok").warning(
                "Without --reset-attention-mask, the documents in a row attend to each other."
            )

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        args, pad_id = self._args, self._pad_id
        if missing := args.seq_length - batch["inputs"].shape[1]:  # Megatron's shapes are fixed.
            batch = {key: F.pad(batch[key], (0, missing)) for key in _PER_TOKEN if key in batch}
        tokens, labels = batch["inputs"], batch["targets"]
        counts = batch.get("loss_mask", torch.ones_like(tokens, dtype=torch.bool))
        columns = torch.arange(tokens.shape[1]).expand_as(tokens)
        starts = torch.zeros_like(tokens)  # For each token, where its document starts in the row.
        if args.eod_mask_loss or args.reset_position_ids or args.reset_attention_mask:
            is_end = tokens == self._tokenizer.eod
            counts = counts & ~is_end if args.eod_mask_loss else counts
            if "segment_ids" in batch:  # A packed document has no end token among the inputs.
                is_end[:, :-1] = batch["segment_ids"].diff() != 0
            starts[:, 1:] = ((columns + 1) * is_end).cummax(1).values[:, :-1]
        if pad_id is not None:
            counts = counts & (labels != pad_id)
            tokens, labels = tokens * (tokens != pad_id), labels * (labels != pad_id)
        converted = {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": counts.float(),
            "position_ids": columns - starts if args.reset_position_ids else columns.contiguous(),
        }
        if args.create_attention_mask_in_dataloader:
            is_hidden = _causal_mask(*tokens.shape)
            if args.reset_attention_mask:
                is_hidden = is_hidden | (columns[:, None, None, :] < starts[:, None, :, None])
            converted["attention_mask"] = is_hidden
        return converted


@lru_cache(maxsize=2)  # Evaluation may have a batch size of its own.
def _causal_mask(batch_size: int, length: int) -> Tensor:
    shape = batch_size, 1, length, length
    return torch.ones(shape, dtype=torch.bool, pin_memory=torch.cuda.is_available()).triu_(1)


def _pad(args: Any, tokenizer: Any) -> int | None:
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
