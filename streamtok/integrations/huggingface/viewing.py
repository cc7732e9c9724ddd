"""Makes rows of a corpus, as a trainer's `max_length` and `packing` ask."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.rows import Rows, documents, packed, pairs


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
    lengths, max_length = corpus.document_lengths(), getattr(args, "max_length", None)
    longest = int(lengths.max(initial=2))
    is_paired = any(shard.pairs for shard in corpus.shards)
    is_chat = is_paired or corpus.stores_mask or bool(chat_templates([corpus]))
    overflow: Any = cut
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
        return pairs(corpus, max_len, overflow=cut, columns=columns)
    return (packed if packs else documents)(corpus, max_len, overflow=overflow)


def sets_max_length(args: Any) -> bool:
    """Only its identity tells the default from a 1024 that was written out."""
    limit = getattr(args, "max_length", None)
    return limit is not None and limit is not getattr(type(args), "max_length", None)


def chat_templates(corpora: Iterable[Corpus]) -> list[Any]:
    """Return each template that the corpora were tokenized with, once."""
    found: list[Any] = []
    for shard in (shard for corpus in corpora for shard in corpus.shards):
        if (template := (shard.tokenizer or {}).get("chat_template")) and template not in found:
            found.append(template)
    return found
