"""Shows tokens, as text where there is a tokenizer, and marks those that are learnt."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from streamtok.corpus import Corpus
from streamtok.errors import StreamtokError, printable
from streamtok.formats.layout import shared_record
from streamtok.prepare.tokenizing.tokenizers import Tokenizer, load_tokenizer, recorded_tokenizer
from streamtok.rows.layout import Labelling, Layout, Spans
from streamtok.space.boundaries import document_starts
from streamtok.storage import Session, with_session

SIDES = ("chosen", "rejected")
_log = logging.getLogger("streamtok")


def row_text(spans: Spans, corpora: Sequence[Corpus], layout: Layout, tokenizer: Any) -> str:
    corpus, labelling = corpora[spans.corpus[0]], layout.labellings[spans.corpus[0]]
    decoder, lines = tokenizer_for([corpus], tokenizer), []
    for nth, (start, length) in enumerate(np.c_[spans.starts, spans.lengths].tolist()):
        if layout.lines > 1:
            lines.append(f"{SIDES[nth]}:")
        ids, trained = with_session(partial(read_span, corpus, labelling, start, length))
        lines += marked_lines(describe_tokens(ids, trained, corpus, decoder)["runs"])
    return "\n".join(lines)


def tokenizer_for(corpora: Iterable[Corpus], given: Any) -> Tokenizer | None:
    """Load the tokenizer that was given, or else the one that made all these corpora."""
    if given:
        return load_tokenizer(given)
    record = shared_record(shard.tokenizer for corpus in corpora for shard in corpus.shards)
    try:
        return None if record is None else recorded_tokenizer(record)
    except StreamtokError as error:
        _log.warning("Showing ids. For text, pass tokenizer=. %s", error)
        return None


async def read_span(
    corpus: Corpus, labelling: Labelling, start: int, length: int, session: Session
) -> tuple[list[int], list[bool]]:
    """Return a span's ids, and whether each counts towards the loss."""
    tokens = await corpus.fetch(session, start, start + length)
    trained = await corpus.fetch(session, start, start + length, "mask") != 0
    trained[0] = False  # It is only an input.
    if labelling.finds_documents:
        starts = await document_starts(corpus, session, start, tokens)
        trained[starts[tokens[starts] != corpus.bos_id]] = False
    return tokens.tolist(), trained.tolist()


def describe_tokens(
    ids: list[int], trained: list[bool] | None, corpus: Corpus, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """Describe some tokens, and each run of them that is or is not `trained` on."""

    def part(start: int, stop: int) -> dict[str, Any]:
        text = tokenizer and tokenizer.text_of(ids[start:stop], corpus.eos_id, corpus.bos_id)
        return {"ids": ids[start:stop], "text": text}

    runs, stop = [], 0
    for is_trained, run in groupby(trained or []):
        start, stop = stop, stop + len([*run])
        runs.append({"trained": is_trained} | part(start, stop))
    return part(0, len(ids)) | {"runs": runs if trained is not None else None}


def marked_lines(runs: list[dict[str, Any]]) -> list[str]:
    # The mark is in the margin, where the text itself cannot imitate it.
    return [f"{'learnt' if run['trained'] else '':6} | {printable(as_text(run))}" for run in runs]


def as_text(tokens: dict[str, Any], most_ids: int | None = None) -> str:
    ids = tokens["ids"][:most_ids]
    return " ".join(map(str, ids)) if tokens["text"] is None else tokens["text"]


def share(num_trained: int, num_tokens: int) -> str:
    return f"{num_trained:,} of {num_tokens:,} tokens ({num_trained / max(1, num_tokens):.1%})"
