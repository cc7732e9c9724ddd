"""What a state records of a mixture, and which changes a run can go on through."""

from dataclasses import replace
from typing import Any

from streamtok.errors import name_some
from streamtok.mixing.schedule import Schedule, before, past_differences
from streamtok.mixing.sources import Sources
from streamtok.order import Pace, Timeline
from streamtok.rows import Rows
from streamtok.rows.saved_run import SavedRun


def identity(sources: Sources, schedule: Schedule) -> dict[str, Any]:
    """A source's line has its weight in each phase, and what it does not share with all."""
    identities = {name: rows.identity() for name, rows in sources.items()}
    shared = {
        key: value
        for key, value in identities[sources.names[0]].items()
        if all(key in other and other[key] == value for other in identities.values())
    }
    lines = {
        name: [
            [weights.get(name, 0) for weights in schedule.values()],
            {key: value for key, value in fields.items() if key not in shared},
        ]
        for name, fields in identities.items()
    }
    return {
        "rows": "mix",
        "seq_len": sources.seq_len,
        "phases": list(schedule),
        "shared": shared,
        "sources": lines,
    }


def saved_schedule(saved: dict[str, Any]) -> Schedule:
    return {
        start: {name: line[0][phase] for name, line in saved["sources"].items() if line[0][phase]}
        for phase, start in enumerate(saved["phases"])
    }


def differences(
    saved: dict[str, Any], position: int, sources: Sources, schedule: Schedule, *, endless: bool
) -> list[str]:
    """Say why a run with the `saved` identity cannot go on with this blend from `position`."""
    if saved["rows"] != "mix":
        return [f"it was on {saved['rows']}, not a mixture"]
    if ("passes" in saved) == endless:
        was, now = ("passes", "weights") if endless else ("weights", "passes")
        return [f"the mixture had {was} and now has {now} (to change over, see st.unseen)"]
    if saved["seq_len"] != sources.seq_len:
        return [f"seq_len was {saved['seq_len']} and is now {sources.seq_len}"]
    past, current = saved_schedule(saved), dict(sources.items())
    used = set().union(*before(past, position).values())
    if gone := sorted(used - set(current)):
        advice = f", and to stop using a source give it weight 0 from position {position} on"
        return [
            f"the run drew on {name_some(gone)}, which the mixture now lacks (keep the same "
            f"names{advice if endless else ''})"
        ]
    found = past_differences(past, schedule, position, current) if endless else []
    for name in sorted(current.keys() & (used or past[0].keys())):
        changes = current[name].differences(saved["shared"] | saved["sources"][name][1], position)
        found += [f"in the source {name!r}, {change}" for change in changes]
    return found[:10]


# A run that began on plain rows


def source_of_plain_run(saved: SavedRun, sources: Sources, schedule: Schedule) -> tuple[str, Rows]:
    """Return the source that the run was on, or failing that, the one to compare it with."""
    likely_first = sorted(sources.items(), key=lambda item: item[0] not in schedule[0])
    for name, rows in likely_first:
        if not rows.differences(saved.rows, saved.position):
            return name, rows
    return likely_first[0]


def plain_identity(saved: SavedRun, name: str, seq_len: int, *, endless: bool) -> dict[str, Any]:
    """Return the identity of a mixture that has had only the run's rows, under `name`."""
    # No mixture by passes has -1 rows, so its own counts start a phase.
    weight = 1 if endless else -1
    return {
        "rows": "mix",
        "seq_len": seq_len,
        "phases": [0],
        "shared": {},
        "sources": {name: [[weight], saved.rows]},
        "began": [name, saved.shuffle],
    } | ({} if endless else {"passes": True})


# A mixture by passes whose counts have changed


def epoch_differences(saved: SavedRun) -> list[str]:
    timeline = saved.timeline
    was_plain = "began" in saved.rows and len(saved.rows["phases"]) == 1
    is_one_stream = was_plain and all(pace.epoch_end == "cross" for pace in timeline.paces)
    if saved.position <= timeline.num_rows or is_one_stream:
        return []
    return [
        "the passes or sources have changed, which they may only in the first epoch (a mixture by "
        "weights can change at any time)"
    ]


def with_a_new_end(saved: SavedRun, num_rows: int) -> Timeline:
    """The past stays as it was, although the epoch no longer ends where it did."""
    timeline, step = saved.timeline, saved.timeline.next_step(saved.step)
    past = [pace._replace(epoch_end="cross") for pace in timeline.paces if pace.step < step]
    now = Pace(step, saved.position, timeline.pace_of(step)[0].step_rows, "cross")
    paces = (*past, now) if past else (now._replace(step=0, position=0),)
    return replace(timeline, num_rows=num_rows, paces=paces)
