"""What a trainer's glue must know of a pipeline's cursor, beyond what the pipeline shows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from streamtok.errors import UsageError
from streamtok.order import Timeline
from streamtok.pipeline import Pipeline, lengths, state


def begin_run(pipeline: Pipeline) -> None:
    """Go to step 0, or to where the user last put the cursor, whatever was looped over since."""
    if pipeline.evaluation:
        raise UsageError(
            "A pipeline with evaluation=True is never shuffled, and starts again in every loop, so "
            "it cannot be trained on or resumed. Leave that out of the training pipeline."
        )
    if pipeline._run.has_told_steps and has_skips(pipeline):
        pipeline._given |= {"seed"}  # At another, the steps that `find` gave would hold other rows.
    pipeline.seek(pipeline._run.placed_step)


def adopt(pipeline: Pipeline, **offered: Any) -> dict[str, Any]:
    """Set `accumulation`, `seed`, `last_batch` or `balance`, unless the user has. Say which.

    From then on a step is `accumulation` batches. Steps that were named before keep their rows.
    """
    run = pipeline._run
    present = {name: getattr(pipeline if name == "last_batch" else run, name) for name in offered}
    run.has_trainer |= "accumulation" in offered
    if run.global_sizes is not None:
        offered.pop("accumulation", None)
    taken = {
        name: value
        for name, value in offered.items()
        if value != present[name] and not was_given(pipeline, name)
    }
    settings = dict(taken)
    if last_batch := settings.pop("last_batch", None):
        settings["pads"] = last_batch == "pad"
        if not is_endless(pipeline):
            settings["epoch_end"] = "drop" if last_batch == "drop" else "keep"
    if taken:
        run.adopt(**settings)
        pipeline._last_batch = last_batch or pipeline.last_batch
    return taken


def agree_on_accumulation(pipeline: Pipeline, accumulation: int) -> int:
    """Make the pipeline's steps a trainer's, and return their batches: `global_batch_size` wins."""
    run = pipeline._run
    if run.global_sizes is None:
        adopt(pipeline, accumulation=accumulation)
        return accumulation
    changes = {*run.sizes.schedule, *run.global_sizes.schedule}
    if len({run.step_rows(step) // run.sizes.at(step) for step in changes}) > 1:
        raise ValueError(
            "The pipeline's steps change their number of batches, and a trainer's cannot. Let "
            "batch_size change along with global_batch_size, or loop over pipeline.steps()."
        )
    if accumulation not in (1, pipeline.accumulation):
        raise ValueError(
            f"The trainer accumulates {accumulation} batches, but the pipeline's "
            f"global_batch_size={pipeline.global_batch_size} makes {pipeline.accumulation}. "
            "Leave one of the two out."
        )
    return pipeline.accumulation


def end_after_one_pass(pipeline: Pipeline) -> None:
    """Give epochs to a mixture with no weights, unless it repeats or has begun."""
    rows, run = pipeline.rows.in_one_pass(), pipeline._run
    if pipeline._is_one_epoch and not rows.endless and pipeline.step == 0:
        pipeline._rows = run.rows = rows
        pipeline._is_one_epoch = False
        run.adopt(new_rows=rows, epoch_end="drop" if pipeline.last_batch == "drop" else "keep")


def was_given(pipeline: Pipeline, option: str) -> bool:
    """Whether the user passed an option. Loading a state counts as passing its seed."""
    return option in pipeline._given


def seed_of(saved: Mapping[str, Any]) -> int:
    return state.decode(saved).seed


def drops_last(saved: Mapping[str, Any]) -> bool:
    decoded = state.decode(saved)
    return decoded.timeline.pace_of(decoded.step)[0].epoch_end == "drop"


def is_inside_step(pipeline: Pipeline) -> bool:
    return pipeline._run.taken > 0


@contextmanager
def moved_by_trainer(pipeline: Pipeline) -> Iterator[None]:
    """Keep a trainer's own seeks and loads from deciding where a later run begins."""
    placed_step, given = pipeline._run.placed_step, pipeline._given
    try:
        yield
    finally:
        pipeline._run.placed_step, pipeline._given = placed_step, given


def state_at(pipeline: Pipeline, step: int) -> dict[str, str]:
    """Return the state from before `step`, for a trainer that has fetched more than it trained."""
    return state.encode(replace(pipeline._run.state(), step=step))


def is_endless(pipeline: Pipeline) -> bool:
    return _timeline(pipeline).paces[-1].epoch_end == "cross"


def steps_left(pipeline: Pipeline) -> int | None:
    """Return how many steps a recipe's run still has, or None for any other pipeline."""
    run = pipeline._run
    if (stop_step := run.stop_step()) is None:
        return None
    return lengths.totals(run, stop_step)[0] - lengths.totals(run, min(run.step, stop_step))[0]


def check_max_steps(pipeline: Pipeline, max_steps: int, steps_done: int) -> None:
    """A trainer that outlasts its recipe would stop before its learning rate has come down."""
    left = steps_left(pipeline)
    if left is not None and not 0 < max_steps <= steps_done + left:
        raise ValueError(
            f"The recipe ends after {steps_done + left} of the trainer's steps, and max_steps is "
            f"{max_steps}. Set max_steps={steps_done + left}, or change the recipe's phases."
        )


def keeps_short_batches(pipeline: Pipeline) -> bool:
    return pipeline.last_batch == "keep" and not is_endless(pipeline)


def has_skips(pipeline: Pipeline) -> bool:
    return bool(_timeline(pipeline).skips)


def steps_done_in_epoch(pipeline: Pipeline) -> int:
    """The epoch's length less the steps left. After a change of size, that is not those taken."""
    timeline, epoch_start = _timeline(pipeline), pipeline.epoch * len(pipeline.rows)
    if any(start <= epoch_start and pipeline.position <= stop for start, stop in timeline.skips):
        return 0
    return max(0, len(pipeline.steps()) - (timeline.epoch_stop(pipeline.step) - pipeline.step))


def batches_done_in_epoch(pipeline: Pipeline) -> int:
    """In whole steps, and few enough that a trainer which counts on from there loses no batch."""
    timeline, steps_done = _timeline(pipeline), steps_done_in_epoch(pipeline)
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


def check_epochs_alike(pipeline: Pipeline) -> None:
    if not is_endless(pipeline) and _timeline(pipeline).paces[-1].step > pipeline.step:
        raise ValueError(
            "The pipeline's batch size changes as it goes, but the trainer plans its steps from "
            "the length of one epoch. Build the pipeline with repeat=True, and set max_steps."
        )


def _timeline(pipeline: Pipeline) -> Timeline:
    return pipeline._run.timeline
