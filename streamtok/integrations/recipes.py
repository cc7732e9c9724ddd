"""Fits a recipe's run to a trainer that has sizes and a length of its own."""

from typing import Any

from streamtok.pipeline import Pipeline, loops
from streamtok.recipes.schema import read_recipe


def recipe_pipeline(
    path: str, batch_size: int, seq_len: int, step_rows: int | None, **options: Any
) -> Pipeline:
    """Build a recipe's run. `step_rows` is the trainer's step, if it has one known size."""
    recipe = read_recipe(path)
    if recipe.seq_len != seq_len:
        raise ValueError(f"{path}: seq_len is {recipe.seq_len}, and the trainer's is {seq_len}.")
    if step_rows and not recipe.global_batch_size:
        options["global_batch_size"] = step_rows
    elif step_rows and recipe.global_batch_size != {0: step_rows}:
        raise ValueError(f"{path}: global_batch_size must be the trainer's, {step_rows}.")
    elif recipe.skip and not recipe.global_batch_size:
        raise ValueError(f"{path}: skip counts steps, so give the trainer's global_batch_size too.")
    return Pipeline.from_recipe(path, batch_size, **options)


def check_max_steps(pipeline: Pipeline, max_steps: int, steps_done: int) -> None:
    """A trainer that outlasts its recipe would stop before its learning rate has come down."""
    run = pipeline._run
    if (stop_step := run.stop_step()) is None:
        return
    most = steps_done + len(pipeline.steps()) - loops.length(run, min(run.step, stop_step))[0]
    if not 0 < max_steps <= most:
        raise ValueError(f"The recipe lasts {most} of the trainer's steps. Set max_steps={most}.")
