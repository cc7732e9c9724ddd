"""The pipeline that a command looks at: a recipe's, a corpus's, or one that a function builds."""

import json
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest.mock import patch

from typer import Argument

from streamtok.cli.options import CorpusOptions, Keywords, flag_of, flags_for, option
from streamtok.errors import CheckpointError
from streamtok.pipeline import Pipeline
from streamtok.recipes import schema
from streamtok.recipes.building import plain_rows

Target = Annotated[
    list[str],
    Argument(help="A .yaml recipe, a corpus, or train.py:make, which returns your Pipeline."),
]

_FOR_THE_PIPELINE = ("batch_size", "global_batch_size", "balance", "seed", "repeat", "last_batch")
_BESIDE_A_RECIPE = {"batch_size", "global_batch_size", "balance", "storage_options"}


class RowOptions(Keywords):
    """How a corpus becomes a pipeline. The defaults are the library's."""

    __signature__ = flags_for(
        rows=option(
            Literal[tuple(schema.MAKERS)], "By default windows, or pairs for a corpus of those."
        ),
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


def named_function(target: list[str]) -> re.Match[str] | None:
    """Match the file and the function of a target such as train.py:make_pipeline."""
    return re.fullmatch(r"(.+\.py)(?::(\w*))?", target[0]) if len(target) == 1 else None


def is_recipe(target: list[str]) -> bool:
    return len(target) == 1 and target[0].lower().endswith((".yaml", ".yml"))


def open_target(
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
