"""What a trainer's glue must know of a pipeline's cursor, beyond what the pipeline shows."""

from dataclasses import replace

from streamtok.errors import UsageError
from streamtok.order import Timeline
from streamtok.pipeline import Pipeline, state


def state_at(pipeline: Pipeline, step: int) -> dict[str, str]:
    """Return the state from before `step`, for a trainer that has fetched more than it trained."""
    return state.encode(replace(state.decode(pipeline.state_dict()), step=step))


def is_endless(pipeline: Pipeline) -> bool:
    return _timeline(pipeline).paces[-1].epoch_end == "cross"


def keeps_short_batches(pipeline: Pipeline) -> bool:
    return pipeline.last_batch == "keep" and not is_endless(pipeline)


def has_skips(pipeline: Pipeline) -> bool:
    return bool(_timeline(pipeline).skips)


def steps_done_in_epoch(pipeline: Pipeline) -> int:
    """The epoch's length less the steps left. After a change of size, that is not those taken."""
    whole_epoch = len(pipeline)  # First, since it also notices a new process group.
    timeline, epoch_start = _timeline(pipeline), pipeline.epoch * len(pipeline.rows)
    if any(start <= epoch_start and pipeline.position <= stop for start, stop in timeline.skips):
        return 0
    return max(0, whole_epoch - (timeline.epoch_stop(pipeline.step) - pipeline.step))


def check_ranks(pipeline: Pipeline, world_size: int, rank: int | None = None) -> None:
    """Refuse a pipeline that is not shared out as the trainer's data-parallel processes are."""
    if pipeline.world_size != world_size or rank not in (None, pipeline.rank):
        raise UsageError(
            f"The pipeline is rank {pipeline.rank} of {pipeline.world_size}, which does not fit "
            f"this process's place among the trainer's {world_size} data-parallel ones, so rows "
            "would be repeated or lost. Leave out rank and world_size, or with tensor or context "
            "parallelism pass **st.data_ranks(mesh, ...)."
        )


def check_evaluation(pipeline: Pipeline, training: object = None) -> None:
    if pipeline is training:
        raise UsageError(
            "Evaluating on the training pipeline would move its cursor, so rows would be repeated "
            "or lost. Evaluate on a second one, such as st.Pipeline(pipeline.rows[:1000], ...)."
        )
    if is_endless(pipeline):
        raise ValueError(
            "An evaluation pipeline must end, and one that repeats or mixes sources never does. "
            "Leave out repeat=True, and evaluate on each source with a pipeline of its own."
        )


def _timeline(pipeline: Pipeline) -> Timeline:
    return state.decode(pipeline.state_dict()).timeline
