"""Checks this process against the others of its torch process group, without waiting for any."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamtok.limits import MAX_POSITION
from streamtok.order import Ranks
from streamtok.pipeline.ranks import group_ranks
from streamtok.pipeline.state import State
from streamtok.rows import Rows
from streamtok.rows.saved_run import checksum


@dataclass
class Meetings:
    """What a run remembers of comparing itself with the other ranks."""

    count: int = 0
    disagreement: str | None = None
    moved_from: tuple[int, int] | None = None
    """The step and position at which the user moved the cursor, until the ranks have compared."""
    places: set[int] = field(default_factory=set)
    """The positions at which it has compared."""
    since: int = 0
    """The position of its first batch, or of the first after its last jump."""
    board: str | None = None
    """Where in the group's store its ranks post their jumps."""
    looked_at: float = 0.0


class Jump(NamedTuple):
    """A load or a seek `at` one position `to` another, by a rank that had begun at `since`."""

    since: int
    at: int
    to: int


def new_board(occasion: object, ranks: Ranks) -> str | None:
    """Name a key for each process's n-th pipeline. None if the group may hold several runs."""
    group = group_ranks()
    if group is not None and 1 < ranks.world_size == group.world_size:
        with _store("jumps") as store:
            scope = checksum(occasion)
            return f"{scope}/{store.add(f'{scope}/count/{group.rank}', 1)}"
    return None


def post_jump(board: str, jump: Jump) -> None:
    with _store("jumps") as store:
        store.set(board, json.dumps(jump))


def last_jump(board: str) -> Jump | None:
    if group_ranks() is not None:
        with _store("jumps") as store:
            return Jump(*json.loads(store.get(board))) if store.check([board]) else None
    return None


def disagreement(
    occasion: object, ranks: Ranks, state: State, dealing: dict[str, Any]
) -> str | None:
    """Say how another rank's place and settings differ, among pipelines on the same rows."""
    ours = _settings(state) | dealing
    if (theirs := _misfit(occasion, ranks, ours)) is None:
        return None
    found = [
        f"{name} is {value} here and {theirs.get(name)} there"
        for name, value in ours.items()
        if value != theirs.get(name)
    ]
    return message(ranks, "; ".join(found))


def other_rows(rows: Rows, evaluation: bool, ranks: Ranks, built: Iterable[Rows]) -> str | None:
    """Say how another rank's rows differ, unless this process has a pipeline on those too."""
    theirs = _misfit(["rows", evaluation], ranks, rows.identity())
    # Ranks may begin several pipelines in any order, and hold the same tokens in other files.
    if theirs is None or not all(_differences(known, theirs) for known in [rows, *built]):
        return None
    return message(ranks, f"from its rows to these, {'; '.join(_differences(rows, theirs))}")


def _differences(rows: Rows, identity: dict[str, Any]) -> list[str]:
    found = rows.differences(identity, MAX_POSITION)
    return found or ([] if rows.first_change(identity) is None else ["the mixture differs"])


def message(ranks: Ranks, found: str) -> str:
    return (
        f"Rank {ranks.rank} and another rank disagree about the data: {found}. Rows would be "
        "repeated and lost. Give every rank the same rows, seed and settings, and call "
        "load_state_dict, seek and skip on all of them. For a pipeline that one process uses by "
        "itself, pass rank=0, world_size=1. To look at a batch on one rank, call peek()."
    )


def _misfit(occasion: object, ranks: Ranks, facts: dict[str, Any]) -> dict[str, Any] | None:
    """Leave some facts in the group's store, and return another's that cannot fit with them.

    Each process's n-th on one occasion are compared with the others' n-th. A group with several
    processes for each data rank may hold that many separate runs, but no more.
    """
    group = group_ranks()
    if group is None or not 1 < ranks.world_size <= group.world_size:
        return None
    ours = json.dumps(facts)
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


def _settings(state: State) -> dict[str, Any]:
    timeline = state.timeline
    pace, _ = timeline.pace_of(timeline.next_step(state.step))
    later = [change for change in timeline.paces if change.step > pace.step]
    return {
        "seed": state.seed,
        "shuffle": state.shuffle,
        "position": state.position,
        "global_batch_size": pace.step_rows,
        "the checksum of its later changes": checksum(later),
        "what a step does at an epoch's end": pace.epoch_end,
        "the checksum of the skips": checksum(timeline.skips),
        "the checksum of the muted documents": checksum(state.muted),
        "the checksum of the rows' past": checksum(state.rows),
    }
