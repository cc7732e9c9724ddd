"""`streamtok show`: the rows of a step, and where they come from."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
from typer import Option

from streamtok.cli.options import AsJson, CorpusOptions, TokenizerName
from streamtok.cli.output import print_json, print_text
from streamtok.cli.target import RunOptions, Target, WindowOptions, open_target
from streamtok.concurrency import map_concurrently
from streamtok.pipeline import Pipeline
from streamtok.pipeline.provenance import Origin
from streamtok.rows import Rows
from streamtok.rows.mixture import Mixture, MixtureSlice
from streamtok.storage import Session, with_session
from streamtok.tokenizing.tokenizers import Tokenizer, load_tokenizer

_ROWS_AT_ONCE = 32


def show(
    target: Target,
    step: Annotated[int, Option(min=0, help="Counted from 0, across epochs.")],
    rows: WindowOptions,
    run: RunOptions,
    corpus: CorpusOptions,
    rank: Annotated[int | None, Option(min=0, help="Show one rank's rows, not all.")] = None,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Show the rows of a step as they are stored, before any stage, with their origins."""
    decoder = load_tokenizer(tokenizer) if tokenizer else None
    pipeline = open_target(target, corpus, rows, run)
    ranks = range(pipeline.world_size) if rank is None else [rank]
    found = [row for own in ranks for row in _rows_of(pipeline, step, own, decoder)]
    if as_json:
        print_json({"step": step, "world_size": pipeline.world_size, "rows": found})
        return
    print_text(f"step {step}, at world size {pipeline.world_size}")
    for row in found:
        source = "" if row["source"] is None else f" of {row['source']}"
        origin = f"number {row['source_row']}{source}, in epoch {row['epoch']}"
        print_text(f"rank {row['rank']}, row {row['row']}: {origin}")
        for span in row["spans"]:
            print_text("  {num_tokens:,} tokens at {token_offset} in {shard}".format_map(span))
            print_text(
                f"    {' '.join(map(str, span['ids'])) if decoder is None else span['text']}"
            )


def _rows_of(
    pipeline: Pipeline, step: int, rank: int, tokenizer: Tokenizer | None
) -> Iterator[dict[str, Any]]:
    origins = pipeline.locate(step, rank=rank)
    rows = pipeline.rows.whole if isinstance(pipeline.rows, MixtureSlice) else pipeline.rows
    sources: dict[str | None, Rows] = {None: rows}
    if isinstance(rows, Mixture):
        sources.update(rows.sources.items())

    async def spans_of(session: Session, origin: Origin) -> list[dict[str, Any]]:
        own, ids = sources[origin.source], []
        spans = await own.spans(session, np.array([origin.source_row]))
        for start, length in zip(spans.starts.tolist(), spans.lengths.tolist(), strict=True):
            ids += (await own.corpora[0].fetch(session, start, start + length)).tolist()
        found, done = [], 0
        for span in origin.spans:
            part = ids[done : (done := done + span.num_tokens)]
            text = tokenizer and tokenizer.text_of(
                part, own.corpora[0].eos_id, own.corpora[0].bos_id
            )
            found.append(span._asdict() | {"ids": part, "text": text})
        return found

    read = with_session(
        lambda session: map_concurrently(partial(spans_of, session), origins, at_once=_ROWS_AT_ONCE)
    )
    for row, (origin, spans) in enumerate(zip(origins, read, strict=True)):
        yield {
            "rank": rank,
            "row": row,
            "source": origin.source,
            "source_row": origin.source_row,
            "epoch": origin.epoch,
            "shard": origin.shard,
            "token_offset": origin.token_offset,
            "spans": spans,
        }
