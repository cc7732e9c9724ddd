"""Makes rows of a corpus, as a trainer's `max_length` and `packing` ask."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.rows import Rows
from streamtok.rows.document_plan import Overflow
from streamtok.rows.documents import documents
from streamtok.rows.packed import packed
from streamtok.rows.pairs import pairs
from streamtok.storage import Session, with_session

_log = logging.getLogger("streamtok")


def rows_of(
    corpus: Corpus,
    args: Any,
    *,
    packs: bool,
    context: int,
    cut: Literal["truncate", "drop"] = "truncate",
    columns: Sequence[str] = (),
) -> Rows:
    """Lose tokens only to a `max_length` that was set. Otherwise text is split, and chats refused.

    `context` is the model's, and `cut` is what TRL's trainer does with a document that is too long.
    """
    if packs:
        _check_packing(args)
    lengths, max_length = corpus.document_lengths(), getattr(args, "max_length", None)
    longest = int(lengths.max(initial=2))
    is_paired = any(shard.pairs for shard in corpus.shards)
    is_chat = is_paired or corpus.stores_mask or bool(chat_templates([corpus]))
    overflow: Overflow = cut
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
    elif getattr(args, "truncation_mode", "keep_start") != "keep_start":
        raise ValueError("A corpus's documents are cut at their end. Leave out truncation_mode.")
    max_len = max_length - 1  # A document's last token is only a target.
    if is_paired:
        return pairs(corpus, max_len, overflow=cut, columns=columns)
    if overflow == "truncate" and corpus.stores_mask:
        corpus = _with_answers(corpus, lengths, max_length)
    return (packed if packs else documents)(corpus, max_len, overflow=overflow)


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
    found: list[Any] = []
    for shard in (shard for corpus in corpora for shard in corpus.shards):
        if (template := (shard.tokenizer or {}).get("chat_template")) and template not in found:
            found.append(template)
    return found


def _check_packing(args: Any) -> None:
    if args.packing_strategy not in ("bfd", "bfd_split"):
        raise ValueError(
            f"A corpus is packed in whole documents, so packing_strategy={args.packing_strategy!r} "
            "does not apply. For rows that cut across them, pass st.windows(corpus, seq_len)."
        )
    if args.shuffle_dataset:
        raise ValueError(
            "Documents are packed with those stored near them, and the rows are then shuffled. "
            "Leave out shuffle_dataset. To mix each row too, shuffle the records and tokenize them."
        )


def _with_answers(corpus: Corpus, lengths: NDArray[np.int64], max_length: int) -> Corpus:
    """Leave out the conversations that have no target once they are cut, as TRL does."""
    starts, is_kept = np.cumsum(lengths) - lengths, lengths <= max_length

    async def read_masks(session: Session) -> None:
        for number in np.flatnonzero(~is_kept):
            start = int(starts[number])
            mask = await corpus.fetch(session, start + 1, start + max_length, "mask")
            is_kept[number] = mask.any()

    with_session(read_masks)
    if is_kept.all() or not is_kept.any():  # With none left, the rows say what is wrong.
        return corpus
    _log.warning(
        "%d conversations are left out, as max_length=%d cuts off all their answers.",
        (~is_kept).sum(),
        max_length,
    )
    return corpus.select(is_kept)
