"""Puts a run where a state says, keeping the skips and batch sizes of both."""

from dataclasses import replace

from streamtok.errors import CheckpointError, UsageError, name_some
from streamtok.order import Timeline
from streamtok.pipeline import moves
from streamtok.pipeline.run import Run
from streamtok.pipeline.state import State
from streamtok.rows.checks import unmuted


def resume(run: Run, saved: State, *, forget_skips: bool, takes_seed: bool) -> None:
    """A state that is refused leaves the run as it was."""
    rows, saved, differences = run.new_rows().continuing(saved, run.shuffle)
    if saved.seed != run.seed and not takes_seed:
        differences.append(f"seed was {saved.seed} and is now {run.seed}")
    if differences:
        raise CheckpointError(
            f"The state is from another run: {'; '.join(differences)}. Resuming would repeat "
            "or lose rows. Build the pipeline as it was, or start without the state."
        )
    if not run.forget_muted and (documents := unmuted(rows, saved)):
        raise CheckpointError(
            f"The run had muted documents that these rows would train on, such as "
            f"{name_some(documents)}. Mute them as it did, or build the pipeline with "
            "forget_muted=True."
        )
    loaded = as_saved = _before_change(saved.timeline, rows.first_change(saved.rows), forget_skips)
    step = 0 if run.evaluation else saved.step
    counted_batches = run.has_whole_steps and not saved.whole_steps
    if counted_batches and loaded.pace_of(step)[0].step_rows != run.step_rows(step):
        loaded, step = loaded.recounted(step, run.new_timeline().paces)
    sizes = moves.sizes_from(run, step)
    if saved.batch_sizes is not None and run.global_sizes is None:
        saved_sizes, world_size = saved.batch_sizes
        saved_sizes = saved_sizes.regrouped(1, run.accumulation if counted_batches else 1)
        sizes = sizes.resuming(saved_sizes, world_size, run.ranks.world_size, step)
    timeline = run.checked_with(sizes=sizes).resized(loaded, step)

    if run.early_skips is not None and run.accumulation == 1:
        timeline = moves.skipping(timeline, loaded, run.early_skips)
    elif run.timeline.skips:
        earlier = _before_change(run.timeline, rows.first_change(run.rows.identity()), forget_skips)
        # Under a trainer, early skips may have counted batches, and the state optimizer steps.
        clear = as_saved, as_saved.skipping(run.early_skips or ())
        if run.early_skips and as_saved.without(earlier.skips) not in clear:
            raise UsageError(moves.UNCLEAR_SKIP)
        timeline = _with_skips_of(earlier, timeline, step)

    if rows is not run.rows or saved.seed != run.seed:
        run.rows, run.order, run.seed = rows, run.order_of(rows, saved.seed), saved.seed
    run.sizes, run.placed_step = sizes, step
    run.early_skips, run.loaded = None, None if run.are_ranks_fixed else loaded
    run.move(timeline, step)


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
