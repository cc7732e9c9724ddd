"""A mixture's weights over time: checked, reduced to one spelling, and compared with a run's."""

import math
import textwrap
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any, TypeAlias

from streamtok.errors import name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.mixing.quotas import whole_weights

Weights: TypeAlias = Mapping[str, float]
Schedule: TypeAlias = dict[int, dict[str, int]]
"""The positive whole weights in force from each position on. Neighbours differ."""

MAX_PHASES = 10_000
MAX_WEIGHTS = 1_000_000


def checked_schedule(weights: Weights | Mapping[int, Weights], names: Collection[str]) -> Schedule:
    """Read either form of `weights`.

    >>> checked_schedule({0: {"a": 0.7, "b": 0.3}, 5: {"b": 3, "a": 7}, 9: {"a": 2}}, "ab")
    {0: {'a': 7, 'b': 3}, 9: {'a': 1}}
    """
    is_schedule = isinstance(weights, Mapping) and any(
        isinstance(value, Mapping) for value in weights.values()
    )
    phases: Mapping[Any, Any] = weights if is_schedule else {0: weights}
    if len(phases) > MAX_PHASES or len(phases) * len(names) > MAX_WEIGHTS:
        raise ValueError(
            f"A schedule is limited to {MAX_PHASES:,} changes and {MAX_WEIGHTS:,} weights in all, "
            "as each checkpoint holds it. Change them less often."
        )
    phases = {checked_int("A position in weights", start, 0): phases[start] for start in phases}
    if 0 not in phases:
        raise ValueError(f"The schedule starts at {min(phases):,}. Give the weights at 0 as well.")
    schedule: Schedule = {}
    for position in sorted(phases):
        what = f"weights at position {position:,}" if is_schedule else "weights"
        exact = _positive(phases[position], names, what)
        whole = dict(zip(exact, whole_weights(list(exact.values())), strict=True))
        if whole != next(reversed(schedule.values()), None):
            schedule[position] = whole
    _require_all(names, phases.values(), "weights")
    return schedule


def checked_passes(passes: float | Weights, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return how many rows an epoch has of each source that is used.

    >>> checked_passes({"a": 2, "b": 0.5, "c": 0}, {"a": 10, "b": 7, "c": 5})
    {'a': 20, 'b': 3}
    """
    each = passes if isinstance(passes, Mapping) else dict.fromkeys(sizes, passes)
    exact = _positive(each, sizes, "passes")
    _require_all(sizes, [each], "passes")
    counts = {name: int(number * sizes[name]) for name, number in exact.items()}
    checked_int("The number of rows in these passes", sum(counts.values()), 1, MAX_POSITION // 16)
    return {name: count for name, count in counts.items() if count}


def _require_all(names: Collection[str], given: Iterable[Weights], what: str) -> None:
    if unnamed := sorted(set(names).difference(*given)):
        raise ValueError(f"{what} has no entry for {name_some(unnamed)}. Give each one, even 0.")


def _positive(numbers: Any, names: Collection[str], what: str) -> dict[str, Fraction]:
    """Check numbers by source, and return the positive ones in order of name."""
    if not isinstance(numbers, Mapping):
        raise TypeError(f'The {what} must be a dict such as {{"web": 7}}, not {numbers!r}.')
    for name, number in numbers.items():
        if name not in names:
            known = name_some(list(names), most=20)
            raise ValueError(f"The {what} name {name!r}, but the sources are {known}.")
        if isinstance(number, bool) or not isinstance(number, Real | Decimal):
            raise TypeError(f"In the {what}, {name!r} must be a number, not {number!r}.")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"In the {what}, {name!r} must be finite and not negative: {number}.")
    used = sorted(name for name, number in numbers.items() if number)
    if not used:
        raise ValueError(f"The {what} are all zero. At least one must be positive.")
    # Through text, so that a float32 0.7 is seven tenths too.
    return {name: Fraction(str(numbers[name])) for name in used}


def before(schedule: Schedule, position: int) -> Schedule:
    return {start: weights for start, weights in schedule.items() if start < position}


def first_difference(one: Schedule, other: Schedule) -> int | None:
    return min((start for start in one | other if one.get(start) != other.get(start)), default=None)


def past_differences(
    saved: Schedule, current: Schedule, position: int, sources: Collection[str]
) -> list[str]:
    """Say how two schedules differ before a position, and how to write the change from there."""
    was, now = before(saved, position), before(current, position)
    if (first := first_difference(was, now)) is None:
        return []
    old, new = (phases[max(before(phases, first + 1))] for phases in (was, now))
    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    ahead = {start: weights for start, weights in current.items() if start >= position}
    meant = was | {position: now[max(now)]} | ahead
    meant[position] = meant[position] | dict.fromkeys(
        sorted(set(sources).difference(*meant.values())), 0
    )
    return [
        f"the weights of {name_some(names)} differ from position {first} on, and the run is "
        f"already at {position} (to change them from there, keep every source and pass "
        f"weights={textwrap.shorten(repr(meant), 10_000)})"
    ]
