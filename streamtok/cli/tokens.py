"""Shows tokens, as text where there is a tokenizer, and marks those that are learnt."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from streamtok.cli.output import note, print_text
from streamtok.corpus import Corpus
from streamtok.errors import StreamtokError
from streamtok.prepare.tokenizing.tokenizers import Tokenizer, load_tokenizer, recorded_tokenizer


def tokenizer_for(corpora: Iterable[Corpus], given: str | None) -> Tokenizer | None:
    """Load the tokenizer that was given, or else the one that made all these corpora."""
    if given:
        return load_tokenizer(given)
    records = [shard.tokenizer for corpus in corpora for shard in corpus.shards]
    if not records or not records[0] or any(record != records[0] for record in records):
        return None
    try:
        return recorded_tokenizer(records[0])
    except StreamtokError as error:
        note(f"Showing ids. For text, pass --tokenizer. {error}")
        return None


def describe_tokens(
    ids: list[int], trained: list[bool] | None, corpus: Corpus, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Describe some tokens, and each run of them that is or is not `trained` on."""

    def part(start: int, stop: int) -> dict[str, Any]:
        some_ids = ids[start:stop]
        return {
            "ids": some_ids,
            "text": tokenizer and tokenizer.text_of(some_ids, corpus.eos_id, corpus.bos_id),
        }

    runs, stop = [], 0
    for is_trained, run in groupby(trained or []):
        start, stop = stop, stop + len([*run])
        runs.append({"trained": is_trained} | part(start, stop))
    return part(0, len(ids)) | {"runs": runs if trained is not None else None}


def print_runs(runs: list[dict[str, Any]], indent: str) -> None:
    # The mark is in the margin, where the text itself cannot imitate it.
    for run in runs:
        print_text(f"{indent}{'learnt' if run['trained'] else '':6} | {as_text(run)}")


def as_text(tokens: dict[str, Any], most_ids: int | None = None) -> str:
    ids = tokens["ids"][:most_ids]
    return " ".join(map(str, ids)) if tokens["text"] is None else tokens["text"]


def share(num_trained: int, num_tokens: int) -> str:
    """
    >>> share(250, 1000)
    '250 of 1,000 tokens (25.0%)'
    """
    return f"{num_trained:,} of {num_tokens:,} tokens ({num_trained / max(1, num_tokens):.1%})"
