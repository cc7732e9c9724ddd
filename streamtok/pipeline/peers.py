"""Checks a run against the other processes of its torch process group, without waiting for any."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from streamtok.errors import UsageError
from streamtok.limits import MAX_POSITION
from streamtok.order import Ranks
from streamtok.pipeline.parallelism import refuse_model_parallelism
from streamtok.pipeline.ranks import group_ranks
from streamtok.pipeline.run import RUNS, Run
from streamtok.rows import Rows
from streamtok.rows.base import checksum

LOOK_EVERY_S = 5.0
_MOST_MEETINGS = 64
_LATE_STEPS = 8
"""How far a rank may go past the place where another jumped or skipped, and still do likewise."""


def check_ranks(run: Run) -> None:
    """Refuse ranks that were detected, if they do not suit the process group as it is now."""
    run.follow_group()
    if run.given_ranks or (ranks := group_ranks()) is None:
        return
    if ranks != run.ranks:
        raise UsageError(
            f"This pipeline began as rank {run.ranks.rank} of {run.ranks.world_size}, and a later "
            f"process group makes it rank {ranks.rank} of {ranks.world_size}, so rows would be "
            "repeated. Call init_process_group before the first loop; peek() shows a batch without "
            "one. Or build a new pipeline, and load this one's state_dict() into it."
        )
    if ranks.world_size > 1 and not run.meetings:
        refuse_model_parallelism()


def compare(run: Run) -> None:
    """Compare with the other ranks at the first batch, after a move, and in early loops."""
    # Early loops, so that a rank which was not moved is found out. Each meeting stays in the store.
    is_early = run.disagreement is None and len(run.meetings) < _MOST_MEETINGS
    is_due = not run.meetings or (not run.evaluation and (is_early or run.moved_from is not None))
    if is_due and (group := group_ranks()) and 1 < run.ranks.world_size <= group.world_size:
        other_settings = _other_settings(run, group)
        other_rows = None if run.meetings else _other_rows(run, group)
        run.disagreement, position = other_settings or other_rows, run.timeline.position(run.cursor)
        if run.ranks.world_size == group.world_size and not run.evaluation:  # It holds one run.
            _post_move(run, group, position)
        run.meetings.append(position)
    run.moved_from = run.jumped_from = None
    if run.disagreement is not None:
        raise UsageError(
            f"Rank {run.ranks.rank} and another rank disagree about the data: {run.disagreement}. "
            "Rows would be repeated and lost. Give every rank the same rows, seed and settings, "
            "and call load_state_dict, seek and skip on all of them. To use a pipeline in one "
            "process alone, pass rank=0, world_size=1. To look at a batch on one rank, call peek()."
        )


def has_missed_a_move(run: Run) -> bool:
    """A rank that stays in its loop meets nobody, so now and then it looks for another's move."""
    if run.board is None or time.monotonic() < run.looked_at_s + LOOK_EVERY_S or not group_ranks():
        return False
    run.looked_at_s = time.monotonic()
    with _store("moves") as store:
        if store.check([run.board]):
            since, left, to, skips = json.loads(store.get(run.board))
            late = run.timeline.advanced(left, _LATE_STEPS * run.step_sizes.at(run.cursor))
            is_late = since in run.meetings and run.timeline.position(run.cursor) >= late
            # Going back to where this rank has begun too may only undo a look at some batches.
            if is_late and to not in run.meetings:
                run.disagreement = f"only the other was moved from position {left} to {to}"
            elif is_late and run.timeline.without(map(tuple, skips)) != run.timeline:
                run.disagreement = f"only the other skipped steps, when it was at position {left}"
    return run.disagreement is not None


def _post_move(run: Run, group: Ranks, position: int) -> None:
    with _store("moves") as store:
        if not run.meetings:  # Each process's n-th pipeline on these rows has the same board.
            rows = checksum(run.given_rows.identity())
            run.board, run.landed_at = f"{rows}/{store.add(f'{rows}/of/{group.rank}', 1)}", position
        elif run.moved_from is not None:
            since, left = run.landed_at, run.jumped_from
            if left in (None, position):  # No jump, but it may have skipped the very next steps.
                left = replace(run.timeline, skips=()).position(run.moved_from)
            else:
                run.landed_at = position
            store.set(run.board, json.dumps([since, left, run.landed_at, run.timeline.skips]))


def _other_settings(run: Run, group: Ranks) -> str | None:
    """Say how another rank's place and settings differ, among pipelines on the same rows."""
    state, timeline = run.state(), run.ahead()
    pace, _ = timeline.pace_of(timeline.next_step(run.cursor))
    ours = {
        "seed": run.seed if run.shuffle or run.rows.shift_limit or run.stages else 0,
        "shuffle": state.shuffle,
        "position": timeline.position(run.cursor),
        "batch_size": run.sizes.at(run.next_step),
        "global_batch_size": pace.step_rows,
        "balance": run.balance,
        "what a step does at an epoch's end": pace.epoch_end,
        "the checksum of later sizes": checksum(timeline.paces[timeline.paces.index(pace) + 1 :]),
        "the checksum of the skips": checksum(timeline.skips),
        "the checksum of the muted documents": checksum(state.muted),
        "the checksum of the rows' past": checksum(state.rows),
    }
    occasion: list[object] = [run.given_rows.identity(), run.evaluation]
    if run.meetings:  # Ranks may loop in their own ways, so only those at one step compare.
        step = run.cursor if run.moved_from is None else run.moved_from
        occasion += [step, ours["seed"], state.shuffle]
    if (theirs := _misfit(run, group, occasion, ours)) is None:
        return None
    differing = [name for name in ours if ours[name] != theirs[name]]
    return "; ".join(f"{name} is {ours[name]} here and {theirs[name]} there" for name in differing)


def _other_rows(run: Run, group: Ranks) -> str | None:
    """Say how another rank's rows differ, unless this process has a pipeline on those too."""
    theirs = _misfit(run, group, ["rows", run.evaluation], run.given_rows.identity())
    # Ranks may begin several pipelines in any order, and hold the same tokens in other files.
    if theirs is None or not all(_differences(known.given_rows, theirs) for known in [run, *RUNS]):
        return None
    return f"from its rows to these, {'; '.join(_differences(run.given_rows, theirs))}"


def _differences(rows: Rows, identity: dict[str, Any]) -> list[str]:
    found = rows.differences(identity, MAX_POSITION)
    return found or ([] if rows.first_change(identity) is None else ["the mixture differs"])


def _misfit(run: Run, group: Ranks, occasion: object, facts: object) -> dict[str, Any] | None:
    """Leave some facts in the group's store, and return another's that cannot fit with them.

    Each process's n-th on one occasion are compared with the others' n-th. A group with several
    processes for each data rank may hold that many separate runs, but no more.
    """
    ranks, ours = run.ranks, json.dumps(facts)
    with _store([group.world_size, ranks.world_size, occasion]) as store:
        # Counted in the store, which may outlive a process and the restart count.
        nth = store.add(f"count/{group.rank}/{ranks.rank}", 1)
        if (other := store.compare_set(f"{nth}/first", "", ours).decode()) != ours:
            store.set(f"{nth}/another", ours)
        alike = f"{nth}/{checksum(ours)}"
        copy = store.add(f"{alike}/rank/{ranks.rank}", 1)
        runs = store.add(f"{nth}/runs", int(store.add(f"{alike}/copy/{copy}", 1) == 1))
        if runs > group.world_size // ranks.world_size and store.check([f"{nth}/another"]):
            return dict(json.loads(store.get(f"{nth}/another") if other == ours else other))
    return None


@contextmanager
def _store(occasion: object) -> Iterator[Any]:
    """Give a part of the group's store. The block ends early if the store is gone."""
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed import DistError
    from torch.distributed.distributed_c10d import _get_default_store

    scope = checksum([os.environ.get("TORCHELASTIC_RESTART_COUNT"), occasion])
    with suppress(DistError):  # The process that held the store has finished.
        yield PrefixStore(f"streamtok/{scope}", _get_default_store())
