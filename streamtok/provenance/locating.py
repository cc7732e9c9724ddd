"""From a step to the tokens in it."""

from dataclasses import InitVar, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamtok.corpus.naming import RowDocuments
from streamtok.engine import Job
from streamtok.engine.dealing import dealt
from streamtok.order import NO_POSITION
from streamtok.rows import Rows, Spans
from streamtok.rows.base import unsliced
from streamtok.rows.windows import Windows, shifted
from streamtok.space.tokens import stored_corpus
from streamtok.storage import with_session
from streamtok.subsets.stitched import stored_spans


class Span(NamedTuple):
    """Tokens that lie together in one shard."""

    shard: str
    token_offset: int
    num_tokens: int


@dataclass(frozen=True)
class Origin:
    """Where a row of a batch comes from.

    Attributes:
        source: Its source's name in a mixture, and otherwise None.
        source_row: Its number among the rows of that source.
        epoch: Which pass over those rows this is, as `find` takes it.
        shard: The path or URL of the shard that it starts in. None for records.
        token_offset: Where it starts in that shard, in tokens. None for records.
        spans: All its tokens, in order: several if it is packed, or crosses a shard's edge.
    """

    source: str | None
    source_row: int
    epoch: int
    shard: str | None
    token_offset: int | None
    spans: tuple[Span, ...]
    lookup: InitVar[tuple[RowDocuments, int] | None] = None

    def __post_init__(self, lookup: tuple[RowDocuments, int] | None) -> None:
        vars(self)["_lookup"] = lookup or (RowDocuments(()), 0)

    @property
    def documents(self) -> list[int]:
        """The numbers of its documents in the corpus as it was before any `select` or `unseen`.

        They are looked up when asked for, which for files with no index takes one cached scan.
        """
        documents, row = vars(self)["_lookup"]
        return documents.numbers.get(row, [])

    @property
    def columns(self) -> dict[str, list[Any]]:
        """Each stored column's value for each of `documents`."""
        documents, row = vars(self)["_lookup"]
        return documents.columns(row)


def locate(job: Job) -> list[Origin]:
    step = job.first_step
    if job.timeline.next_step(step) != step:
        raise ValueError(
            f"Step {step} is skipped, so it holds no rows. To see what it would have held, locate "
            "it on a pipeline without that skip."
        )
    positions = with_session(partial(dealt, job, step=step, most_steps=1))[1]
    positions = positions[positions != NO_POSITION]
    rows = job.order.rows_at(positions)
    spans = with_session(partial(job.rows.spans, rows=rows))
    spans = shifted(spans, job.rows, job.order, job.seed, positions)
    stored, documents = _as_stored(job.rows, spans)
    epochs = job.order.epochs_at(positions).tolist()
    origins = []
    for nth, (source, row) in enumerate(job.rows.in_parts(rows)):
        shard, offset, _ = stored[nth][0] if stored[nth] else (None, None, 0)
        origins.append(
            Origin(source, row, epochs[nth], shard, offset, tuple(stored[nth]), (documents, nth))
        )
    return origins


def _as_stored(rows: Rows, spans: Spans) -> tuple[list[list[Span]], RowDocuments]:
    """Return where each row's tokens lie in shards, and a way to look up its documents."""
    corpora, parts = rows.corpora, rows.parts
    stored: list[list[Span]] = [[] for _ in spans.edges[1:]]
    documents = RowDocuments(corpora)
    table = np.stack([spans.owners, spans.corpus, spans.starts, spans.starts + spans.lengths], 1)
    for owner, number, start, stop in table.tolist():
        corpus = corpora[number]
        for first, end in stored_spans(corpus, start, stop):
            shard, offset = stored_corpus(corpus).origin(first)
            stored[owner].append(Span(shard.url, offset, end - first))
        # A piece may run on to the BOS of a document that it holds nothing else of.
        is_piece = not isinstance(unsliced(parts[number].rows)[0], Windows)
        documents.add(owner, number, start, stop - is_piece)
    return stored, documents
