"""What a user does to a run's steps: seeking, skipping, and setting the batch size."""

from streamtok.errors import UsageError
from streamtok.limits import checked_int
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.pipeline.run import Run

UNCLEAR_SKIP = (
    "The state has steps of another size, so skip() may mean its steps or those of find() and "
    "locate(). Look and skip on a pipeline of the old size, and load its state_dict() here. Or "
    "pass global_batch_size, and keep it."
)


def seek_step(run: Run, step: int) -> None:
    run.note_move()
    step = run.timeline.next_step(step)
    run.sizes, run.placed_step = sizes_from(run, step), step
    run.move(run.timeline, step)


def seek_position(run: Run, position: int) -> None:
    timeline, step = run.ahead().starting_at(position)
    step = timeline.next_step(checked_int("step", step, 0, run.last_step))
    run.note_move()
    run.sizes, run.placed_step, run.unsettled_skips = sizes_from(run, step), step, None
    run.move(run.resized(timeline, step), step)


def skip(run: Run, ranges: list[range]) -> None:
    timeline = run.ahead().skipping(ranges)
    if run.loaded is not None:
        as_loaded = run.ahead().without(run.loaded.skipping(ranges).skips)
        if run.has_told_steps and as_loaded != timeline:
            raise UsageError(UNCLEAR_SKIP)
        timeline = as_loaded
    if run.unsettled_skips is not None:
        run.unsettled_skips += ranges
    run.retime(timeline)


def resize(run: Run, batch_size: int) -> None:
    if run.taken:
        raise UsageError(
            "batch_size cannot change inside a step. Set it after a step's last batch, or "
            "first go back to the start of this one with pipeline.seek(pipeline.step)."
        )
    has_past = run.cursor and not run.evaluation
    sizes = run.sizes.assigning(run.next_step if has_past else 0, batch_size)
    run.check_fit(sizes, run.ranks)
    run.sizes = sizes
    run.retime(run.ahead())


def sizes_from(run: Run, step: int) -> BatchSizes:
    """A size that has just been set is meant for the next batch, wherever the cursor goes."""
    just_set = run.sizes.assigned.get(run.next_step)
    if just_set is None or step >= run.cursor:
        return run.sizes
    return run.sizes.assigning(step, just_set)
