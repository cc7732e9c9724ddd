"""Puts a run where a state says, keeping the skips and batch sizes of both."""

from dataclasses import replace

from streamtok.errors import CheckpointError, name_some
from streamtok.order import Timeline
from streamtok.pipeline import moves
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.pipeline.run import Run
from streamtok.pipeline.state import State
from streamtok.rows.muting import unmuted


def resume(run: Run, saved: State, *, forget_skips: bool, takes_seed: bool) -> None:
    """A state that is refused leaves the run as it was."""
    rows, saved, differences = run.new_rows.continuing(saved, run.shuffle)
    if saved.seed != run.seed and not takes_seed:
        differences.append(f"seed was {saved.seed} and is now {run.seed}")
    if differences:
        raise CheckpointError(
            f"The state is from another run: {'; '.join(differences)}. Resuming would repeat "
            "or lose rows. Build the pipeline as it was, or start without the state."
        )
    if not run.forgets_muted and (documents := unmuted(rows, saved)):
        raise CheckpointError(
            f"The run had muted documents that these rows would train on, such as "
            f"{name_some(documents)}. Mute them as it did, or build the pipeline with "
            "forget_muted=True."
        )
    is_alike = rows is run.rows and saved.seed == run.seed
    order = run.order if is_alike else run.order_of(rows, saved.seed)
    loaded = _before_change(saved.timeline, rows.first_change(saved.rows), forget_skips)
    earlier = run.timeline
    if earlier.skips and run.unsettled_skips is None:
        earlier = _before_change(earlier, rows.first_change(run.rows.identity()), forget_skips)
    step = 0 if run.evaluation else saved.step
    timeline, counted_batches = loaded, run.has_whole_steps and not saved.whole_steps
    if counted_batches and loaded.pace_of(step)[0].step_rows != run.step_rows(step):
        timeline, step = loaded.recounted(step, run.new_timeline().paces)
    sizes = _sizes_after(run, saved, step, is_recounted=timeline is not loaded)
    skipped = run.unsettled_skips
    if skipped and run.skipped_batches and saved.whole_steps:
        _require_skipped(loaded, run)
        skipped = []

    # With global_batch_size, numbers never mean the batches that an older state counted.
    is_named = timeline is loaded or run.global_sizes is None
    may_be_told = is_named and run.has_told_steps
    if skipped and may_be_told and loaded.skipping(skipped) != loaded.without(earlier.skips):
        raise CheckpointError(moves.UNCLEAR_SKIP)

    run.note_move()
    run.sizes, run.rows, run.order, run.seed = sizes, rows, order, saved.seed
    timeline = run.resized(timeline, step)
    if skipped is None:
        timeline = _with_skips_of(earlier, timeline, step)
    else:
        timeline = timeline.without((loaded if is_named else timeline).skipping(skipped).skips)
    is_new_job = skipped is not None or run.loaded is not None
    run.loaded = loaded if is_new_job and is_named else None
    run.placed_step, run.unsettled_skips = step, None
    run.move(timeline, step)


def _sizes_after(run: Run, saved: State, step: int, *, is_recounted: bool) -> BatchSizes:
    sizes = moves.sizes_from(run, step)
    if saved.batch_sizes is not None and run.global_sizes is None:
        saved_sizes, world_size = saved.batch_sizes
        if is_recounted:
            saved_sizes = saved_sizes.regrouped(1, run.accumulation)
        sizes = sizes.resuming(saved_sizes, world_size, run.ranks.world_size, step)
    if sizes.schedule != run.sizes.schedule:
        run.check_fit(sizes, run.ranks)
    return sizes


def _require_skipped(loaded: Timeline, run: Run) -> None:
    """Let the program that made a checkpoint repeat its skips, which counted batches."""
    if loaded.without(run.timeline.skips) != loaded:
        raise CheckpointError(
            "skip() was called while a step was one batch, and the checkpoint counts optimizer "
            "steps, so it is unclear which are meant. Build the pipeline with "
            f"global_batch_size={run.step_rows(run.cursor)}, and give skip() optimizer steps."
        )


def _before_change(timeline: Timeline, changed: int | None, forget: bool) -> Timeline:
    """Return a saved timeline for rows that are in another order from position `changed` on."""
    if changed is None or not timeline.skips or timeline.skips[-1][1] <= changed:
        return timeline
    if not forget:
        raise CheckpointError(
            f"The run skips steps up to position {timeline.skips[-1][1]}, and the mixture now "
            f"differs from position {changed} on, so the skipped rows would come back in other "
            f"steps. Start the new weights at position {timeline.skips[-1][1]} or later. Or load "
            "with forget_skips=True, then find those rows again and skip their new steps."
        )
    kept = [(start, min(stop, changed)) for start, stop in timeline.skips]
    return replace(timeline, skips=()).without(kept)


def _with_skips_of(earlier: Timeline, loaded: Timeline, step: int) -> Timeline:
    """Leave the rows that one timeline skips out of another, which is to go on from `step`."""
    position = loaded.position(step)
    ahead = loaded.without((max(start, position), stop) for start, stop in earlier.skips)
    every = loaded.without(earlier.skips)
    # Skips behind the cursor matter only after a seek. Made at another step size, they might move
    # the cursor, and lose rows.
    return every if every.position(step) == ahead.position(step) else ahead
