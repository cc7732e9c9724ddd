"""Keeps a pipeline's cursor, steps and ranks in line with a trainer's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamtok.errors import UsageError
from streamtok.pipeline import Pipeline, state


def begin_run(pipeline: Pipeline) -> None:
    """Go to step 0, or to where the user last put the cursor, whatever was looped over since."""
    if pipeline.evaluation:
        raise UsageError("A pipeline with evaluation=True cannot be trained on. Leave that out.")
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
    changes = 0, *run.sizes.schedule, *later
    counts = {run.step_sizes.at(step) // run.sizes.at(step) for step in changes}
    if len(counts) > 1 or (later and not is_endless(pipeline)):
        raise ValueError(
            "A trainer cannot change the number of batches in a step or an epoch. For a schedule "
            "of sizes, pass repeat=True and let batch_size change along with global_batch_size."
        )
    if accumulation not in (1, pipeline.accumulation):
        raise ValueError(
            f"The trainer accumulates {accumulation} batches, but global_batch_size="
            f"{pipeline.global_batch_size} makes {pipeline.accumulation}. Leave one of the two out."
        )
    return pipeline.accumulation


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
            f"The pipeline is rank {pipeline.rank} of {pipeline.world_size}, so rows would be "
            f"repeated or lost. Give it the trainer's data-parallel {rank=} and {world_size=}. "
            "Without tensor or context parallelism, leaving both out does that."
        )
