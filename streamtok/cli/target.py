"""The pipeline that a command looks at: rows of a corpus, or what the user's function builds."""

import dataclasses
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from streamtok.cli.options import CorpusOptions
from streamtok.corpus import Corpus
from streamtok.errors import CheckpointError
from streamtok.pipeline import Pipeline
from streamtok.rows import Rows, windows
from streamtok.rows.documents import documents
from streamtok.rows.packed import packed
from streamtok.rows.pairs import pairs

Target = Annotated[
    list[str],
    Argument(help="A corpus, or train.py:make_pipeline, a function that returns your Pipeline."),
]


_MAKERS: dict[str, Callable[..., Rows]] = {
    "windows": windows,
    "packed": packed,
    "documents": documents,
    "pairs": pairs,
}


class ShuffleName(StrEnum):
    lanes = "lanes"
    exact = "exact"
    shards = "shards"
    none = "none"


class RowsName(StrEnum):
    windows = "windows"
    packed = "packed"
    documents = "documents"
    pairs = "pairs"


class OverflowName(StrEnum):
    pieces = "split"
    truncate = "truncate"
    drop = "drop"
    error = "error"


class LastBatch(StrEnum):
    drop = "drop"
    keep = "keep"
    pad = "pad"


@dataclass(frozen=True)
class RowOptions:
    """How a corpus becomes a pipeline."""

    rows: Annotated[
        RowsName | None,
        Option(help="For a corpus. By default windows, or pairs if it holds those."),
    ] = None
    seq_len: Annotated[
        int | None,
        Option("--seq-len", "--max-len", help="For a corpus: the most columns of a batch."),
    ] = None
    batch_size: Annotated[int | None, Option(help="For a corpus: rows on each rank.")] = None
    stride: Annotated[int | None, Option(help="For windows: tokens between rows.")] = None
    document_masks: Annotated[
        bool, Option("--document-masks", help="For windows: keep documents apart.")
    ] = False
    shift_each_epoch: Annotated[
        bool, Option("--shift-each-epoch", help="For windows: move their edges in each epoch.")
    ] = False
    pad_id: Annotated[int | None, Option(help="For other rows. By default 0.")] = None
    overflow: Annotated[
        OverflowName | None, Option(help="For other rows: what becomes of a long document.")
    ] = None
    max_document_len: Annotated[int | None, Option(help="For packed rows.")] = None
    multiple_of: Annotated[int | None, Option(help="For documents and pairs.")] = None
    seed: Annotated[int, Option(help="For a corpus: the run's seed.")] = 0
    shuffle: Annotated[ShuffleName, Option(help="For a corpus.")] = ShuffleName.lanes
    repeat: Annotated[bool, Option("--repeat", help="For a corpus: cross epoch ends.")] = False
    last_batch: Annotated[LastBatch, Option(help="For a corpus.")] = LastBatch.drop


@dataclass(frozen=True)
class RunOptions:
    world_size: Annotated[int | None, Option(min=1, help="Data-parallel ranks.")] = None
    state: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="The run's state_dict(), saved as JSON."),
    ] = None


def named_function(target: list[str]) -> re.Match[str] | None:
    """Match the file and the function of a target such as train.py:make_pipeline."""
    return re.fullmatch(r"(.+\.py)(?::(\w*))?", target[0]) if len(target) == 1 else None


def open_target(
    target: list[str], corpus: CorpusOptions, rows: RowOptions, run: RunOptions
) -> Pipeline:
    named = named_function(target)
    if named is None:
        pipeline = _over_corpus(target, corpus, rows, run.world_size or 1)
    else:
        _refuse_options(corpus, rows)
        pipeline = _from_function(Path(named[1]), named[2], run.world_size)
    if run.state is not None:
        try:
            state = json.loads(run.state.read_bytes())
        except ValueError as error:
            raise CheckpointError(
                f"{run.state} is not JSON. Write it with json.dump(pipeline.state_dict(), file)."
            ) from error
        pipeline.load_state_dict(state)
    return pipeline


def _over_corpus(
    sources: list[str], corpus: CorpusOptions, rows: RowOptions, world_size: int
) -> Pipeline:
    if rows.seq_len is None or rows.batch_size is None:
        raise ValueError("A corpus needs --seq-len and --batch-size, as the run has them.")
    shuffle: Any = {"lanes": True, "none": False}.get(rows.shuffle, rows.shuffle.value)
    return Pipeline(
        _rows_of(corpus.open(sources), rows),
        rows.batch_size,
        shuffle=shuffle,
        seed=rows.seed,
        repeat=rows.repeat,
        last_batch=rows.last_batch.value,
        rank=0,
        world_size=world_size,
        output="numpy",
    )


def _rows_of(corpus: Corpus, options: RowOptions) -> Rows:
    are_pairs = all(shard.pairs for shard in corpus.shards)
    kind = options.rows or (RowsName.pairs if are_pairs else RowsName.windows)
    make = _MAKERS[kind]
    takes = inspect.signature(make).parameters
    given = {}
    for name in (
        "stride",
        "document_masks",
        "shift_each_epoch",
        "pad_id",
        "overflow",
        "max_document_len",
        "multiple_of",
    ):
        if (value := getattr(options, name)) is not getattr(RowOptions, name):
            if name not in takes:
                raise ValueError(f"--{name.replace('_', '-')} is not for --rows {kind}.")
            given[name] = getattr(value, "value", value)
    return make(corpus, options.seq_len, **given)


def _refuse_options(*groups: Any) -> None:
    for group in groups:
        for field in dataclasses.fields(group):
            if getattr(group, field.name) != field.default:
                option = field.name.replace("_", "-")
                raise ValueError(f"--{option} is for a corpus. With a function, set it there.")


def _from_function(path: Path, name: str | None, world_size: int | None) -> Pipeline:
    if not name:
        raise ValueError(f"Name the function that returns the Pipeline: {path}:make_pipeline.")
    spec = importlib.util.spec_from_file_location("_streamtok_target", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"There is no file {path}.")
    with _as_a_script(path, world_size):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            raise ValueError(f"{path} has no function {name}.")
        pipeline = function()
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"{name} must return a Pipeline, not {type(pipeline).__name__}.")
    if world_size not in (None, pipeline.world_size):
        raise ValueError(f"{name} sets world_size={pipeline.world_size}. Leave out --world-size.")
    return pipeline


@contextmanager
def _as_a_script(path: Path, world_size: int | None) -> Iterator[None]:
    """Give the user's code what a launcher would, and keep what it prints out of the results."""
    arguments, folders, environment = sys.argv, sys.path, dict(os.environ)
    sys.argv, sys.path = [str(path)], [str(path.resolve().parent), *sys.path]
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size)} if world_size else {}
    os.environ.update(ranks)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv, sys.path = arguments, folders
        for name in ranks:
            os.environ.pop(name, None)
        os.environ.update({name: environment[name] for name in ranks if name in environment})
