"""What a state records of a mixture, and which changes a run can go on through."""

import textwrap
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeAlias

from streamtok.errors import name_some
from streamtok.order import Pace, Shuffle, Timeline
from streamtok.rows import Rows
from streamtok.rows.base import Saved, SavedRun, shuffle_from

Schedule: TypeAlias = dict[int, dict[str, int]]
"""The positive whole weights in force from each position on. Neighbours differ."""


def identity(sources: dict[str, Rows], schedule: Schedule) -> dict[str, Any]:
    """A source's line has its weight in each phase, and what it does not share with all."""
    identities = {name: rows.identity() for name, rows in sources.items()}
    shared = {
        key: value
        for key, value in identities[min(sources)].items()
        if all(key in other and other[key] == value for other in identities.values())
    }
    lines = {
        name: [
            [weights.get(name, 0) for weights in schedule.values()],
            {key: value for key, value in fields.items() if key not in shared},
        ]
        for name, fields in identities.items()
    }
    return {"phases": list(schedule), "shared": shared, "sources": lines}


def saved_schedule(saved: dict[str, Any]) -> Schedule:
    return {
        start: {name: line[0][phase] for name, line in saved["sources"].items() if line[0][phase]}
        for phase, start in enumerate(saved["phases"])
    }


def differences(
    saved: dict[str, Any], position: int, mixture: Rows, schedule: Schedule, kept: list[int] | None
) -> list[str]:
    """Say why a run cannot go on from `position` with a mixture, or the `kept` slice of one."""
    if saved["rows"] != "mix":
        return [f"it was on {saved['rows']}, not a mixture"]
    if ("passes" in saved) == mixture.endless:
        was, now = ("passes", "weights") if mixture.endless else ("weights", "passes")
        return [f"the mixture had {was} and now has {now} (to change over, see st.unseen)"]
    if saved.get("row_slice") != kept:
        return [f"row_slice was {saved.get('row_slice')} and is now {kept}"]
    past, current = saved_schedule(saved), {part.label: part.rows for part in mixture.parts}
    used = set().union(*before(past, position).values())
    if gone := sorted(used - set(current)):
        advice = f", at weight 0 from position {position} on" if mixture.endless else ""
        return [f"the run drew on {name_some(gone)} (keep each under the same name{advice})"]
    found = _past_differences(past, schedule, position, current) if mixture.endless else []
    for name in sorted(current.keys() & (used or past[0].keys())):
        changes = current[name].differences(saved["shared"] | saved["sources"][name][1], position)
        found += [f"in the source {name!r}, {change}" for change in changes]
    return found[:10]


def restated(saved: Saved, mixture: Rows, schedule: Schedule, shuffle: Shuffle) -> Saved:
    """Restate a run on plain rows as one on a mixture that has had only them."""
    # The source that the run was on, or failing that, the one to compare it with.
    likely_first = sorted(mixture.parts, key=lambda part: part.name not in schedule[0])
    same = (part for part in likely_first if not part.rows.differences(saved.rows, saved.position))
    part = next(same, likely_first[0])
    # No mixture by passes has -1 rows, so its own counts start a phase.
    line = [[1 if mixture.endless else -1], saved.rows]
    past = {"phases": [0], "shared": {}, "sources": {part.name: line}}
    rows = mixture.identity() | past | {"began": [part.name, saved.shuffle]}
    # A mixture has blocks of its own size, and cannot shuffle shards.
    is_same_shuffle = saved.shuffle == part.rows.shuffle_record(shuffle)
    if is_same_shuffle or shuffle_from(saved.shuffle) == "shards":
        saved = replace(saved, shuffle=mixture.shuffle_record(shuffle))
    muted = {part.label: saved.muted[""]} if saved.muted else {}
    return replace(saved, rows=rows, muted=muted)


def with_a_new_end(saved: SavedRun, num_rows: int) -> Timeline | None:
    """Keep the past, although the epoch no longer ends where it did. None if it is too late."""
    was_plain = "began" in saved.rows and len(saved.rows["phases"]) == 1
    is_one_stream = all(pace.epoch_end == "cross" for pace in saved.timeline.paces)
    if saved.position > saved.timeline.num_rows and not (was_plain and is_one_stream):
        return None
    timeline, step = saved.timeline, saved.timeline.next_step(saved.step)
    past = [pace._replace(epoch_end="cross") for pace in timeline.paces if pace.step < step]
    now = Pace(step, saved.position, timeline.pace_of(step)[0].step_rows, "cross")
    paces = (*past, now) if past else (now._replace(step=0, position=0),)
    return replace(timeline, num_rows=num_rows, paces=paces)


def before(schedule: Schedule, position: int) -> Schedule:
    return {start: weights for start, weights in schedule.items() if start < position}


def first_difference(one: Schedule, other: Schedule) -> int | None:
    return min((start for start in one | other if one.get(start) != other.get(start)), default=None)


def _past_differences(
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
    unused = sorted(set(sources).difference(*meant.values()))
    meant[position] = meant[position] | dict.fromkeys(unused, 0)
    return [
        f"the weights of {name_some(names)} differ from position {first} on, and the run is "
        f"already at {position} (to change them from there, keep every source and pass "
        f"weights={textwrap.shorten(repr(meant), 10_000)})"
    ]
