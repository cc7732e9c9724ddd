"""What a user does to a run's steps: seeking, skipping, resizing, and loading a state."""

from collections.abc import Iterable
from itertools import islice

from streamtok.errors import CheckpointError, UsageError, name_some
from streamtok.limits import checked_int
from streamtok.order import Timeline
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.pipeline.run import Run
from streamtok.pipeline.state import State
from streamtok.rows.checks import unmuted

_MAX_LISTED_STEPS = 1_000_000
_MAX_RANGES = 10_000
_UNCLEAR_SKIP = (
    "The state has steps of another size, so it is unclear which rows skip() means. Skip on a "
    "pipeline of the old size, and load its state_dict() here. With global_batch_size, steps are "
    "the optimizer's, and the same on any hardware and under any trainer."
)


def seek(run: Run, timeline: Timeline, step: int) -> None:
    step = timeline.next_step(checked_int("step", step, 0, run.last_step))
    run.jump(timeline, step, _sizes_from(run, step))


def seek_position(run: Run, position: int) -> None:
    seek(run, *run.ahead().starting_at(position))
    run.timeline, run.early_skips = run.ahead(), None


def skip(run: Run, ranges: list[range]) -> None:
    checked_int("step", max((steps.stop - 1 for steps in ranges), default=0), 0, run.last_step)
    run.retime(_skipping(run.ahead(), run.loaded, ranges))
    if run.early_skips is not None:
        run.early_skips += ranges


def _skipping(timeline: Timeline, loaded: Timeline | None, ranges: list[range]) -> Timeline:
    """Leave out some steps of the loaded run, if they are this one's too, or are out already."""
    if loaded is None:
        return timeline.skipping(ranges)
    as_loaded = timeline.without(loaded.skipping(ranges).skips)
    if as_loaded not in (timeline, timeline.skipping(ranges)):
        raise UsageError(_UNCLEAR_SKIP)
    return as_loaded


def as_ranges(steps: Iterable[int]) -> list[range]:
    """Return steps as sorted ranges. A `range` is not walked, however long it is.

    >>> as_ranges([7, 3, 4, 4])
    [range(3, 5), range(7, 8)]
    """
    if isinstance(steps, range) and 0 <= steps.start < steps.stop and steps.step == 1:
        return [steps]
    listed = [checked_int("step", step, 0) for step in islice(steps, _MAX_LISTED_STEPS)]
    ranges: list[range] = []
    for step in sorted(set(listed)):
        start = ranges.pop().start if ranges and ranges[-1].stop == step else step
        ranges.append(range(start, step + 1))
    if len(listed) == _MAX_LISTED_STEPS or len(ranges) > _MAX_RANGES:
        raise ValueError(
            f"skip takes a range of any length, or under {_MAX_LISTED_STEPS:,} steps that make at "
            f"most {_MAX_RANGES:,} ranges, since every checkpoint lists those."
        )
    return ranges


def resize(run: Run, batch_size: int) -> None:
    if run.taken:
        raise UsageError("batch_size cannot change inside a step. Set it after its last batch.")
    step = run.next_step if run.cursor and not run.evaluation else 0
    run.sizes = run.checked_with(sizes=run.sizes.assigning(step, batch_size)).sizes
    run.retime(run.ahead())


def resume(run: Run, saved: State, *, forget_skips: bool, takes_seed: bool) -> None:
    """Put a run where a state says, keeping the skips and sizes of both.

    A state that is refused leaves the run as it was.
    """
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
            f"These rows would train on documents that the run had muted: {name_some(documents)}. "
            "Mute them as it did, or build the pipeline with forget_muted=True."
        )
    loaded = as_saved = _before_change(saved.timeline, rows.first_change(saved.rows), forget_skips)
    step = 0 if run.evaluation else saved.step
    counted_batches = run.has_whole_steps and not saved.whole_steps
    if counted_batches and loaded.pace_of(step)[0].step_rows != run.step_sizes.at(step):
        loaded, step = loaded.recounted(step, run.new_timeline().paces)
    sizes = _sizes_from(run, step)
    if saved.batch_sizes is not None and run.global_sizes is None:
        saved_sizes, world_size = saved.batch_sizes
        saved_sizes = saved_sizes.regrouped(1, run.accumulation if counted_batches else 1)
        sizes = sizes.resuming(saved_sizes, world_size, run.ranks.world_size, step)
    timeline = run.checked_with(sizes=sizes).resized(loaded, step)

    if run.early_skips is not None and run.accumulation == 1:
        timeline = _skipping(timeline, loaded, run.early_skips)
    elif run.timeline.skips:
        earlier = _before_change(run.timeline, rows.first_change(run.rows.identity()), forget_skips)
        # Under a trainer, early skips may have counted batches, and the state optimizer steps.
        clear = as_saved, as_saved.skipping(run.early_skips or ())
        if run.early_skips and as_saved.without(earlier.skips) not in clear:
            raise UsageError(_UNCLEAR_SKIP)
        timeline = _with_skips_of(earlier, timeline, step)

    if rows is not run.rows or saved.seed != run.seed:
        run.rows, run.order, run.seed = rows, run.order_of(rows, saved.seed), saved.seed
    run.early_skips, run.loaded = None, None if run.are_ranks_fixed else loaded
    run.jump(timeline, step, sizes)


def _before_change(timeline: Timeline, changed: int | None, forget: bool) -> Timeline:
    """Return a saved timeline for rows that are in another order from position `changed` on."""
    stop = timeline.skips[-1][1] if timeline.skips else 0
    if changed is None or stop <= changed:
        return timeline
    if not forget:
        raise CheckpointError(
            f"The mixture now differs from position {changed} on, so skipped rows would come back "
            f"in other steps. Start the new weights at position {stop} or later. Or load with "
            "forget_skips=True, then find those rows again and skip their new steps."
        )
    return timeline.restoring([(changed, stop)])


def _with_skips_of(earlier: Timeline, loaded: Timeline, step: int) -> Timeline:
    """Leave the rows that one timeline skips out of another, which is to go on from `step`."""
    position = loaded.position(step)
    ahead = loaded.without((max(start, position), stop) for start, stop in earlier.skips)
    every = loaded.without(earlier.skips)
    # Skips behind the cursor matter only after a seek. Made at another step size, they might move
    # the cursor, and lose rows.
    return every if every.position(step) == ahead.position(step) else ahead


def _sizes_from(run: Run, step: int) -> BatchSizes:
    """A size that has just been set is meant for the next batch, wherever the cursor goes."""
    just_set = run.sizes.assigned.get(run.next_step)
    if just_set is None or step >= run.cursor:
        return run.sizes
    return run.sizes.assigning(step, just_set)
