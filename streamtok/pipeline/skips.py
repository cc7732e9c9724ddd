"""Skipped steps: reading the user's list, and keeping it through a `load_state_dict`."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from streamtok.errors import CheckpointError
from streamtok.limits import checked_int
from streamtok.order import Timeline

MAX_LISTED_STEPS = 1_000_000
MAX_RANGES = 10_000


def checked_ranges(steps: Iterable[int], last_step: int) -> list[range]:
    """Return steps as sorted ranges. A `range` is not walked, however long it is.

    >>> checked_ranges([7, 3, 4, 4], 100)
    [range(3, 5), range(7, 8)]
    """
    if not isinstance(steps, Iterable) or isinstance(steps, str | bytes):
        raise TypeError(f"skip takes step numbers, such as [7] or range(7, 20), not {steps!r}.")
    if isinstance(steps, range) and steps and abs(steps.step) == 1:
        first, last = sorted(checked_int("step", steps[end], 0, last_step) for end in (0, -1))
        return [range(first, last + 1)]
    listed = list(islice(steps, MAX_LISTED_STEPS + 1))
    if len(listed) > MAX_LISTED_STEPS:
        raise ValueError(f"skip takes up to {MAX_LISTED_STEPS:,} listed steps. Pass a range.")
    ranges: list[range] = []
    for step in sorted({checked_int("step", step, 0, last_step) for step in listed}):
        start = ranges.pop().start if ranges and ranges[-1].stop == step else step
        ranges.append(range(start, step + 1))
    if len(ranges) > MAX_RANGES:
        raise ValueError(
            f"These steps make {len(ranges):,} separate ranges, each a line of every checkpoint. "
            f"The limit is {MAX_RANGES:,}."
        )
    return ranges


def before_change(timeline: Timeline, changed: int | None, forget: bool) -> Timeline:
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


def with_skips_of(earlier: Timeline, loaded: Timeline, step: int) -> Timeline:
    """Leave the rows that one timeline skips out of another, which is to go on from `step`."""
    position = loaded.position(step)
    ahead = loaded.without((max(start, position), stop) for start, stop in earlier.skips)
    every = loaded.without(earlier.skips)
    # Skips behind the cursor matter only after a seek. Made at another step size, they might move
    # the cursor, and lose rows.
    return every if every.position(step) == ahead.position(step) else ahead
