"""What a user does to a run's steps: seeking, skipping, and setting the batch size."""

from collections.abc import Iterable
from itertools import islice

from streamtok.errors import UsageError
from streamtok.limits import checked_int
from streamtok.order import Timeline
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.pipeline.run import Run

_MAX_LISTED_STEPS = 1_000_000
_MAX_RANGES = 10_000
UNCLEAR_SKIP = (
    "The state has steps of another size, so it is unclear which rows skip() means. Skip on a "
    "pipeline of the old size, and load its state_dict() here. With global_batch_size, steps are "
    "the optimizer's, and the same on any hardware and under any trainer."
)


def seek(run: Run, timeline: Timeline, step: int) -> None:
    step = timeline.next_step(step)
    run.sizes, run.placed_step = sizes_from(run, step), step
    run.move(timeline, step)


def seek_position(run: Run, position: int) -> None:
    timeline, step = run.ahead().starting_at(position)
    seek(run, timeline, checked_int("step", step, 0, run.last_step))
    run.timeline, run.early_skips = run.ahead(), None


def skip(run: Run, ranges: list[range]) -> None:
    run.retime(skipping(run.ahead(), run.loaded, ranges))
    if run.early_skips is not None:
        run.early_skips += ranges


def skipping(timeline: Timeline, loaded: Timeline | None, ranges: list[range]) -> Timeline:
    """Leave out some steps of the loaded run, if they are this one's too, or are out already."""
    if loaded is None:
        return timeline.skipping(ranges)
    as_loaded = timeline.without(loaded.skipping(ranges).skips)
    if as_loaded not in (timeline, timeline.skipping(ranges)):
        raise UsageError(UNCLEAR_SKIP)
    return as_loaded


def checked_ranges(steps: Iterable[int], last_step: int) -> list[range]:
    """Return steps as sorted ranges. A `range` is not walked, however long it is.

    >>> checked_ranges([7, 3, 4, 4], 100)
    [range(3, 5), range(7, 8)]
    """
    if isinstance(steps, range) and steps and steps.step == 1:
        first, last = (checked_int("step", steps[end], 0, last_step) for end in (0, -1))
        return [range(first, last + 1)]
    listed = [checked_int("step", step, 0, last_step) for step in islice(steps, _MAX_LISTED_STEPS)]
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
        raise UsageError(
            "batch_size cannot change inside a step. Set it after a step's last batch, or "
            "first go back to the start of this one with pipeline.seek(pipeline.step)."
        )
    step = run.next_step if run.cursor and not run.evaluation else 0
    run.sizes = run.checked_with(sizes=run.sizes.assigning(step, batch_size)).sizes
    run.retime(run.ahead())


def sizes_from(run: Run, step: int) -> BatchSizes:
    """A size that has just been set is meant for the next batch, wherever the cursor goes."""
    just_set = run.sizes.assigned.get(run.next_step)
    if just_set is None or step >= run.cursor:
        return run.sizes
    return run.sizes.assigning(step, just_set)
