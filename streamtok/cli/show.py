"""`streamtok show`: the rows of a step, and where they come from."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from streamtok.cli.options import CorpusOptions, TokenizerName
from streamtok.cli.output import Result, lines_of
from streamtok.cli.target import RowOptions, RunOptions, Target, open_target
from streamtok.concurrency import map_concurrently
from streamtok.pipeline import Pipeline
from streamtok.prepare.tokenizing.tokenizers import Tokenizer
from streamtok.provenance import Origin
from streamtok.rows import text
from streamtok.rows.windows import shift_of
from streamtok.storage import Session, with_session

_ROWS_AT_ONCE = 32
_MOST_SCANNED_TOKENS = 1 << 32  # For the numbers of documents that no index records.


def show(
    target: Target,
    step: Annotated[int, Option(min=0, help="Counted from 0, across epochs.")],
    view: RowOptions,
    run: RunOptions,
    corpus: CorpusOptions,
    rank: Annotated[int | None, Option(min=0, help="Show one rank's rows, not all.")] = None,
    tokenizer: TokenizerName = None,
) -> Result:
    """Show the rows of a step as they are stored, before any stage, and what is learnt."""
    pipeline = open_target(target, corpus, view, run)
    decoder = text.tokenizer_for(pipeline.rows.corpora, tokenizer)
    ranks = range(pipeline.world_size) if rank is None else [rank]
    found = [row for number in ranks for row in _rows_of(pipeline, step, number, decoder)]
    runs = [run for row in found for span in row["spans"] for run in span["runs"]]
    num_tokens = sum(len(run["ids"]) for run in runs)
    num_trained = sum(len(run["ids"]) for run in runs if run["trained"])
    learnt = {"learnt": text.share(num_trained, num_tokens), "rows": found}
    report = {"step": step, "world_size": pipeline.world_size}
    counts = {"num_tokens": num_tokens, "num_trained": num_trained}
    return report | counts | learnt, lines_of(report | learnt)


def _rows_of(
    pipeline: Pipeline, step: int, rank: int, tokenizer: Tokenizer | None
) -> Iterator[dict[str, Any]]:
    origins = pipeline.locate(step, rank=rank)
    sources = {part.name: part.rows for part in pipeline.rows.parts}

    async def spans_of(session: Session, origin: Origin) -> list[dict[str, Any]]:
        rows = sources[origin.source]
        if not rows.corpora:  # Records have no tokens to show.
            return []
        spans = await rows.spans(session, np.array([origin.source_row]))
        corpus, labelling = rows.corpora[0], rows.layout.labellings[0]
        ids, trained = [], []
        starts = spans.starts + shift_of(rows, pipeline.seed, origin.epoch)
        for start, length in zip(starts.tolist(), spans.lengths.tolist(), strict=True):
            more_ids, marks = await text.read_span(corpus, labelling, start, length, session)
            ids += more_ids
            trained += marks
        found, done = [], 0
        for number, span in enumerate(origin.spans):
            part = slice(done, done := done + span.num_tokens)
            shown = text.describe_tokens(ids[part], trained[part], corpus, tokenizer)
            side = {"side": text.SIDES[number]} if rows.identity()["rows"] == "pairs" else {}
            found.append(span._asdict() | side | shown)
        return found

    read = with_session(
        lambda session: map_concurrently(partial(spans_of, session), origins, at_once=_ROWS_AT_ONCE)
    )
    for row, (origin, spans) in enumerate(zip(origins, read, strict=True)):
        corpora = sources[origin.source].corpora[:1]
        is_quick = all(
            corpus.has_index or corpus.num_tokens <= _MOST_SCANNED_TOKENS for corpus in corpora
        )
        yield {
            "rank": rank,
            "row": row,
            "source": origin.source,
            "source_row": origin.source_row,
            "epoch": origin.epoch,
            "shard": origin.shard,
            "token_offset": origin.token_offset,
            "documents": origin.documents if is_quick else [],
            "columns": origin.columns if is_quick else {},
            "spans": spans,
        }
