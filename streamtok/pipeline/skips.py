"""Reads the user's list of steps to skip."""

from collections.abc import Iterable
from itertools import islice

from streamtok.limits import checked_int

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
