"""`streamtok plan` and `show`: what a run will need, and the rows of one of its steps.

The run's pipeline is a recipe's, a corpus's, or one that a function builds.
"""

import json
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest.mock import patch

import numpy as np
from typer import Argument, Option

from streamtok.cli.options import CorpusOptions, Keywords, TokenizerName, flag_of, flags_for, option
from streamtok.cli.output import Result
from streamtok.concurrency import map_concurrently
from streamtok.errors import CheckpointError
from streamtok.pipeline import Pipeline
from streamtok.prepare.tokenizing.tokenizers import Tokenizer
from streamtok.provenance import Origin
from streamtok.recipes import schema
from streamtok.recipes.building import plain_rows
from streamtok.rows import text
from streamtok.rows.windows import shift_of
from streamtok.storage import Session, with_session

Target = Annotated[list[str], Argument(help="A .yaml recipe, a corpus, or train.py:make_pipeline.")]

_FOR_THE_PIPELINE = ("batch_size", "global_batch_size", "balance", "seed", "repeat", "last_batch")
_BESIDE_A_RECIPE = {"batch_size", "global_batch_size", "balance", "storage_options"}
_count = partial(Option, metavar="COUNT", parser=schema.count_of)
_ROWS_AT_ONCE = 32
_MOST_SCANNED_TOKENS = 1 << 32  # For the numbers of documents that no index records.


class RowOptions(Keywords):
    """How a corpus becomes a pipeline. The defaults are the library's."""

    __signature__ = flags_for(
        rows=option(Literal[tuple(schema.MAKERS)], "By default windows, or a corpus's pairs."),
        seq_len=option(int, "For a corpus: the most columns of a batch.", "--seq-len", "--max-len"),
        batch_size=option(int, "Rows on each rank. A recipe may do without."),
        global_batch_size=option(int, "For a corpus: rows in an optimizer step, over all ranks."),
        balance=option(bool, "For a corpus: deal a step's rows by their cost.", "--balance"),
        stride=option(int, "For windows: tokens between rows."),
        document_masks=option(bool, "For windows: keep documents apart.", "--document-masks"),
        shift_each_epoch=option(bool, "For windows: move their edges.", "--shift-each-epoch"),
        pad_id=option(int, "For other rows. By default 0."),
        overflow=option(Literal["split", "truncate", "drop", "error"], "For a long document."),
        max_document_len=option(int, "For packed rows."),
        multiple_of=option(int, "For documents and pairs."),
        seed=option(int, "For a corpus: the run's seed. By default 0."),
        shuffle=option(Literal["lanes", "exact", "shards", "none"], "By default lanes."),
        repeat=option(bool, "For a corpus: cross epoch ends.", "--repeat"),
        last_batch=option(Literal["drop", "keep", "pad"], "For a corpus. By default drop."),
    )


class RunOptions(Keywords):
    __signature__ = flags_for(
        world_size=option(int, "Data-parallel ranks.", min=1),
        state=option(Path, "The run's state_dict(), saved as JSON.", exists=True, dir_okay=False),
    )


def plan(
    target: Target,
    view: RowOptions,
    run: RunOptions,
    corpus: CorpusOptions,
    tokens: Annotated[int | None, _count(help="The budget, such as 300B, or a recipe's.")] = None,
    tokens_per_s: Annotated[int | None, _count(help="All ranks' speed, for the bandwidth.")] = None,
) -> Result:
    """Show what a token budget takes from each source, and what a rank needs for it."""
    found = _open_target(target, corpus, view, run).plan(tokens, tokens_per_s=tokens_per_s)
    return asdict(found), str(found).split("\n")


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
    pipeline = _open_target(target, corpus, view, run)
    decoder = text.tokenizer_for(pipeline.rows.corpora, tokenizer)
    ranks = range(pipeline.world_size) if rank is None else [rank]
    found = [row for number in ranks for row in _rows_of(pipeline, step, number, decoder)]
    runs = [run for row in found for span in row["spans"] for run in span["runs"]]
    num_tokens = sum(len(run["ids"]) for run in runs)
    num_trained = sum(len(run["ids"]) for run in runs if run["trained"])
    lines = [f"step {step}, at world size {pipeline.world_size}"]
    if num_tokens:
        lines.append(f"learnt: {text.share(num_trained, num_tokens)}")
    lines += [line for row in found for line in _describe(row)]
    counts = {"num_tokens": num_tokens, "num_trained": num_trained}
    return {"step": step, "world_size": pipeline.world_size, **counts, "rows": found}, lines


def _describe(row: dict[str, Any]) -> Iterator[str]:
    source = "" if row["source"] is None else f" of {row['source']}"
    origin = f"number {row['source_row']}{source}, in epoch {row['epoch']}"
    yield f"rank {row['rank']}, row {row['row']}: {origin}"
    for nth, number in enumerate(row["documents"]):
        values = "".join(f", {name}={column[nth]!r}" for name, column in row["columns"].items())
        yield f"  document {number}{values}"
    for span in row["spans"]:
        side = f"{span['side']}: " if "side" in span else ""
        yield f"  {side}{span['num_tokens']:,} tokens at {span['token_offset']} in {span['shard']}"
        yield from (f"    {line}" for line in text.marked_lines(span["runs"]))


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
        scanned = sum(corpus.num_tokens for corpus in corpora if not corpus.has_index)
        is_quick = scanned <= _MOST_SCANNED_TOKENS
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


def named_function(target: list[str]) -> re.Match[str] | None:
    """Match the file and the function of a target such as train.py:make_pipeline."""
    return re.fullmatch(r"(.+\.py)(?::(\w*))?", target[0]) if len(target) == 1 else None


def is_recipe(target: list[str]) -> bool:
    return len(target) == 1 and target[0].lower().endswith((".yaml", ".yml"))


def _open_target(
    target: list[str], corpus: CorpusOptions, rows: RowOptions, run: RunOptions
) -> Pipeline:
    named, world_size = named_function(target), run["world_size"] or 1
    if not is_recipe(target) and not named:
        pipeline = _over_corpus(target, corpus, rows.given(), world_size)
    elif given := {*corpus.given(), *rows.given()} - (set() if named else _BESIDE_A_RECIPE):
        raise ValueError(f"{flag_of(min(given))} is for a corpus. Set it in {target[0]}.")
    elif named:
        pipeline = _from_function(Path(named[1]), named[2], run["world_size"])
    else:
        pipeline = _from_recipe(target[0], corpus.given() | rows.given(), world_size)
    if path := run["state"]:
        try:
            state = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(
                f"{path} is not JSON. Write it with json.dump(pipeline.state_dict(), file)."
            ) from error
        pipeline.load_state_dict(state)
    return pipeline


def _over_corpus(
    sources: list[str], options: CorpusOptions, given: dict[str, Any], world_size: int
) -> Pipeline:
    if not {"seq_len", "batch_size"} <= given.keys():
        raise ValueError("A corpus needs --seq-len and --batch-size, as the run has them.")
    settings = {name: given.pop(name) for name in _FOR_THE_PIPELINE if name in given}
    shuffle = given.pop("shuffle", "lanes")
    settings["shuffle"] = {"lanes": True, "none": False}.get(shuffle, shuffle)
    # The flags have checked the types, and these options are no file's, so may hold secrets.
    recipe = schema.Recipe.model_construct(
        seq_len=given.pop("seq_len"),
        rows=given.pop("rows", None),
        row_options=schema.RowOptions.model_construct(**given),
        sources={"corpus": schema.Source.model_construct(path=sources, **options.keywords())},
    )
    try:
        rows = plain_rows(recipe)
    except ValueError as error:
        error.args = (re.sub(r"^row_options\.(\w+)", lambda key: flag_of(key[1]), str(error)),)
        raise
    return Pipeline(rows, rank=0, world_size=world_size, output="numpy", **settings)


def _from_recipe(path: str, given: dict[str, Any], world_size: int) -> Pipeline:
    if "batch_size" not in given:
        sizes = schema.read_recipe(path).global_batch_size or {0: given.get("global_batch_size", 0)}
        if not any(sizes.values()):
            raise ValueError(f"{path} has no global_batch_size, so it needs --batch-size.")
        given["batch_size"] = {step: max(1, size // world_size) for step, size in sizes.items()}
    return Pipeline.from_recipe(path, rank=0, world_size=world_size, output="numpy", **given)


def _from_function(path: Path, name: str | None, world_size: int | None) -> Pipeline:
    if not name:
        raise ValueError(f"Name the function that returns the Pipeline: {path}:make_pipeline.")
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size)} if world_size else {}
    # The user's code gets what a launcher would give it, and its prints stay out of the results.
    with (
        patch.dict(os.environ, ranks),
        patch.multiple(sys, argv=[str(path)], path=[str(path.resolve().parent), *sys.path]),
        redirect_stdout(sys.stderr),
    ):
        if not callable(function := runpy.run_path(str(path)).get(name)):
            raise ValueError(f"{path} has no function {name}.")
        pipeline = function()
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"{name} must return a Pipeline, not {type(pipeline).__name__}.")
    if world_size not in (None, pipeline.world_size):
        raise ValueError(f"{name} sets world_size={pipeline.world_size}. Leave out --world-size.")
    return pipeline
