"""Whether a saved run can go on with some rows, and what those must take over from its past."""

from dataclasses import replace
from typing import Any

from streamtok.order import Pace, Shuffle, Timeline
from streamtok.pipeline.state import State, shuffle_from, shuffle_record
from streamtok.rows import Rows
from streamtok.rows.mixture import FiniteMixture, Mixture, PlainRun, saved_schedule
from streamtok.rows.schedule import before


def continued(rows: Rows, shuffle: Shuffle, saved: State) -> tuple[Rows, State, list[str]]:
    """Return the rows with the run's past, the state in their terms, and what stands in the way."""
    own_shuffle = shuffle_record(rows, shuffle)
    if isinstance(rows, Mixture) and saved.rows["rows"] not in ("mix", "records"):
        saved = _as_mixture(rows, shuffle, saved)
    differences = rows.differences(saved.rows, saved.position)
    if saved.shuffle != own_shuffle:
        differences.append(f"shuffle was {saved.shuffle} and is now {own_shuffle}")
    if differences or not isinstance(rows, Mixture):
        return rows, saved, differences

    past = saved_schedule(saved.rows)
    is_changed = isinstance(rows, FiniteMixture) and past[max(past)] != rows.schedule[0]
    began = saved.rows.get("began")
    if began and (saved.position or not (is_changed or past[0] != rows.schedule[0])):
        name, record = began
        rows = replace(rows, began=PlainRun(name, shuffle_from(record), record))
        if record != shuffle_record(dict(rows.sources.items())[name], shuffle_from(record)):
            differences.append(f"the source {name!r} is cut into other shards")
    timeline = saved.timeline
    if isinstance(rows, FiniteMixture):
        if is_changed:
            past = before(past, saved.position) | {saved.position: rows.schedule[0]}
            differences += _epoch_differences(saved)
            timeline = _with_a_new_end(saved, len(rows))
        rows = replace(rows, schedule=past)
    elif all(pace.epoch_end == "cross" for pace in timeline.paces):
        timeline = replace(timeline, num_rows=len(rows))
    return rows, replace(saved, timeline=timeline), differences


def _as_mixture(rows: Mixture, shuffle: Shuffle, saved: State) -> State:
    """Restate a run on plain rows as one on a mixture that has had only them."""
    sources = dict(rows.sources.items())
    names = sorted(sources, key=lambda name: name not in rows.schedule[0])
    same = (name for name in names if not sources[name].differences(saved.rows, saved.position))
    name = next(same, names[0])
    # A mixture has blocks of its own size, and cannot shuffle shards.
    is_alike = saved.shuffle == shuffle_record(sources[name], shuffle)
    is_alike |= shuffle_from(saved.shuffle) == "shards"
    identity: dict[str, Any] = {
        "rows": "mix",
        "seq_len": rows.seq_len,
        "phases": [0],
        "shared": {},
        "sources": {name: [[1], saved.rows]},
        "began": [name, saved.shuffle],
    }
    if isinstance(rows, FiniteMixture):
        # No mixture has this many, so its own counts start a phase.
        identity |= {"passes": True, "sources": {name: [[-1], saved.rows]}}
    own_shuffle = shuffle_record(rows, shuffle) if is_alike else saved.shuffle
    return replace(saved, rows=identity, shuffle=own_shuffle)


def _epoch_differences(saved: State) -> list[str]:
    timeline = saved.timeline
    was_plain = "began" in saved.rows and len(saved.rows["phases"]) == 1
    is_one_stream = was_plain and all(pace.epoch_end == "cross" for pace in timeline.paces)
    if saved.position <= timeline.num_rows or is_one_stream:
        return []
    return [
        "the passes or sources have changed, which they may only in the first epoch (a mixture by "
        "weights can change at any time)"
    ]


def _with_a_new_end(saved: State, num_rows: int) -> Timeline:
    """The past stays as it was, although the epoch no longer ends where it did."""
    timeline, step = saved.timeline, saved.timeline.next_step(saved.step)
    past = [pace._replace(epoch_end="cross") for pace in timeline.paces if pace.step < step]
    now = Pace(step, saved.position, timeline.pace_of(step)[0].step_rows, "cross")
    return Timeline(
        num_rows, (*past, now) if past else (now._replace(step=0, position=0),), timeline.skips
    )
