"""A recipe under a trainer that has a sequence length and a step size of its own."""

from collections.abc import Iterator
from typing import Any

from streamtok.batch import Batch
from streamtok.errors import UsageError
from streamtok.pipeline import Pipeline
from streamtok.recipes import read_recipe


def recipe_pipeline(
    path: str, batch_size: int, seq_len: int, step_rows: int | None, **options: Any
) -> Pipeline:
    """Build a recipe's run. `step_rows` is the trainer's step, if it has one known size."""
    recipe = read_recipe(path)
    if recipe.seq_len != seq_len:
        raise ValueError(f"{path}: seq_len is {recipe.seq_len}, and the trainer's is {seq_len}.")
    if step_rows and not recipe.global_batch_size:
        options["global_batch_size"] = step_rows
    elif recipe.skip and not recipe.global_batch_size:
        raise ValueError(f"{path}: skip counts steps, so give the trainer's global_batch_size too.")
    return Pipeline.from_recipe(path, batch_size, **options)


def in_steps_of(step_rows: int | None, pipeline: Pipeline) -> Iterator[Batch]:
    """Yield batches while the pipeline's steps are the trainer's, or a skip would miss its rows."""
    batches = iter(pipeline)
    while step_rows in (None, pipeline.global_batch_size):
        if (batch := next(batches, None)) is None:
            return
        yield batch
    raise UsageError(
        f"At step {pipeline.step} the recipe's global_batch_size is {pipeline.global_batch_size}, "
        f"and the trainer's step has {step_rows} rows. Make them equal."
    )
