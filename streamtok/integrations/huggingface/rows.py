"""Makes rows of a corpus, as a trainer's `max_length` and `packing` ask."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.rows import Rows, documents, packed
from streamtok.storage import Session, with_session

_log = logging.getLogger("streamtok")


def rows_of(
    corpus: Corpus, args: Any, context: int, pairs: Callable[[Corpus, int], Rows], *, packs: bool
) -> Rows:
    """Lose tokens only to a `max_length` that was set. Otherwise text is split, and chats refused.

    `context` is the model's, and `pairs` is the trainer's way to make rows of preference pairs.
    """
    lengths, max_length = corpus.document_lengths(), getattr(args, "max_length", None)
    longest = int(lengths.max(initial=2))
    is_paired = any(shard.pairs for shard in corpus.shards)
    is_chat = is_paired or corpus.stores_mask or bool(chat_templates([corpus]))
    overflow: Any = "truncate"
    if max_length is None:
        max_length, overflow = longest if is_chat else min(longest, context + 1), "split"
    elif packs and args.packing_strategy == "bfd_split":
        overflow = "split"
    elif not sets_max_length(args):
        if is_chat and longest > max_length:
            raise DataError(
                f"{int((lengths > max_length).sum()):,} of {len(lengths):,} conversations are "
                f"longer than the default max_length of {max_length}. Set max_length={longest} to "
                "train on all of them whole, or a lower one to cut as TRL does."
            )
        overflow = "split"
    max_len = max_length - 1  # A document's last token is only a target.
    if is_paired:
        return pairs(corpus, max_len)
    if overflow == "truncate" and corpus.stores_mask:
        corpus = _with_answers(corpus, lengths, max_length)
    return (packed if packs else documents)(corpus, max_len, overflow=overflow)


def _with_answers(corpus: Corpus, lengths: NDArray[np.int64], max_length: int) -> Corpus:
    """Leave out the conversations that have no target once they are cut, as TRL does."""
    starts, is_kept = np.cumsum(lengths) - lengths, lengths <= max_length

    async def read_masks(session: Session) -> None:
        for number in np.flatnonzero(~is_kept):
            start = int(starts[number])
            mask = await corpus.fetch(session, start + 1, start + max_length, "mask")
            is_kept[number] = mask.any()

    with_session(read_masks)
    num_left_out = np.count_nonzero(~is_kept)
    if num_left_out in (0, len(is_kept)):  # With none left, the rows say what is wrong.
        return corpus
    _log.warning("%d conversations are left out: max_length cuts off their answers.", num_left_out)
    return corpus.select(is_kept)


def sets_max_length(args: Any) -> bool:
    """Whether the arguments surely ask for a limit, and do not just have the default one.

    Only identity tells the default from a 1024 that was written out. Pickle and JSON make every
    number anew, so it counts only while some float is still its own default.
    """
    limit, default = getattr(args, "max_length", None), getattr(type(args), "max_length", None)
    if limit is None or limit != default:
        return limit is not None
    floats = [field for field in fields(args) if isinstance(field.default, float)]
    is_original = any(getattr(args, field.name) is field.default for field in floats)
    return is_original and limit is not default


def chat_templates(corpora: Iterable[Corpus]) -> list[Any]:
    """Return each template that the corpora were tokenized with, once."""
    records = [shard.tokenizer or {} for corpus in corpora for shard in corpus.shards]
    templates = [record["chat_template"] for record in records if record.get("chat_template")]
    return list({str(template): template for template in templates}.values())
