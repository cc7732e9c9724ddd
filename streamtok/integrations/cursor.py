"""Keeps a pipeline's cursor, steps and ranks in line with a trainer's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamtok.errors import UsageError
from streamtok.pipeline import Pipeline, loops, state
from streamtok.recipes.schema import read_recipe


def begin_run(pipeline: Pipeline) -> None:
    """Go to step 0, or to where the user last put the cursor, whatever was looped over since."""
    if pipeline.evaluation:
        raise UsageError(
            "A pipeline with evaluation=True is never shuffled, and starts again in every loop, so "
            "it cannot be trained on or resumed. Leave that out of the training pipeline."
        )
    if pipeline._run.has_told_steps and pipeline._run.timeline.skips:
        pipeline._given |= {"seed"}  # At another, the steps that `find` gave would hold other rows.
    pipeline.seek(pipeline._run.placed_step)


def resume(pipeline: Pipeline, saved: Mapping[str, Any]) -> None:
    """Load a trainer's state. Unlike one of the user's, it does not decide where a run begins."""
    placed_step, given = pipeline._run.placed_step, pipeline._given
    pipeline.load_state_dict(saved)
    pipeline._run.placed_step, pipeline._given = placed_step, given


def state_at(pipeline: Pipeline, step: int) -> dict[str, str]:
    """Return the state from before `step`, for a trainer that has fetched more than it trained."""
    return state.encode(replace(pipeline._run.state(), step=step))


def adopt(pipeline: Pipeline, **offered: Any) -> dict[str, Any]:
    """Set those of a pipeline's options that the user did not pass. Return the ones that change."""
    run = pipeline._run
    before = {name: getattr(run, name) for name in offered if name not in pipeline._given}
    run.adopt(**{name: offered[name] for name in before})
    return {name: offered[name] for name in before if getattr(run, name) != before[name]}


def agree_on_accumulation(pipeline: Pipeline, accumulation: int) -> int:
    """Make the pipeline's steps a trainer's, and return their batches: `global_batch_size` wins."""
    run = pipeline._run
    run.adopt(accumulation=accumulation)
    later = [pace.step for pace in run.ahead().paces if pace.step > pipeline.step]
    counts = {
        run.step_sizes.at(step) // run.sizes.at(step) for step in (0, *run.sizes.schedule, *later)
    }
    if len(counts) > 1 or (later and not is_endless(pipeline)):
        raise ValueError(
            "A trainer cannot change the number of batches in a step or an epoch. For a schedule "
            "of sizes, pass repeat=True and let batch_size change along with global_batch_size."
        )
    if accumulation not in (1, pipeline.accumulation):
        raise ValueError(
            f"The trainer accumulates {accumulation} batches, but the pipeline's "
            f"global_batch_size={pipeline.global_batch_size} makes {pipeline.accumulation}. "
            "Leave one of the two out."
        )
    return pipeline.accumulation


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
        raise ValueError(
            f"The recipe ends after {most} of the trainer's steps, and max_steps is {max_steps}. "
            f"Set max_steps={most}, or change the recipe's phases."
        )


def is_endless(pipeline: Pipeline) -> bool:
    return pipeline._run.epoch_end == "cross"


def is_inside_step(pipeline: Pipeline) -> bool:
    return pipeline._run.taken > 0


def steps_done_in_epoch(pipeline: Pipeline) -> int:
    """The epoch's length less the steps left. After a change of size, that is not those taken."""
    timeline, epoch_start = pipeline._run.timeline, pipeline.epoch * len(pipeline.rows)
    if any(start <= epoch_start and pipeline.position <= stop for start, stop in timeline.skips):
        return 0
    return max(0, len(pipeline.steps()) - (timeline.epoch_stop(pipeline.step) - pipeline.step))


def batches_done_in_epoch(pipeline: Pipeline) -> int:
    """In whole steps, and few enough that a trainer which counts on from there loses no batch."""
    timeline, steps_done = pipeline._run.timeline, steps_done_in_epoch(pipeline)
    last_rows = timeline.size(timeline.epoch_stop(pipeline.step) - 1)
    last_batches = -(-last_rows // (pipeline.batch_size * pipeline.world_size))
    # After a change of size, the last step may be longer than that of a whole epoch.
    is_longer = last_batches > (len(pipeline) % pipeline.accumulation or pipeline.accumulation)
    return max(0, steps_done - is_longer) * pipeline.accumulation


def evaluation_counts(pipeline: Pipeline, step: int) -> list[int]:
    """Return how many real rows each rank has in a step of an evaluation. They come in order."""
    step_rows = pipeline.batch_size * pipeline.world_size
    num_rows = min(step_rows, len(pipeline.rows) - step * step_rows)
    each, extra = divmod(num_rows, pipeline.world_size)
    return [each + (rank < extra) for rank in range(pipeline.world_size)]


def check_ranks(pipeline: Pipeline, rank: int, world_size: int) -> None:
    """Refuse a pipeline that is not shared out as the trainer's data-parallel processes are."""
    # The trainer may have begun its process group after the user looked at some batches.
    pipeline._run.are_ranks_fixed = False
    if (pipeline.rank, pipeline.world_size) != (rank, world_size):
        raise UsageError(
            f"The pipeline is rank {pipeline.rank} of {pipeline.world_size}, but this process is "
            f"the trainer's data-parallel rank {rank} of {world_size}, so rows would be repeated "
            f"or lost. Build it with rank={rank}, world_size={world_size} here. Without tensor or "
            "context parallelism, leaving both out does that."
        )
