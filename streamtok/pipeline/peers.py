"""Checks this process against the others of its torch process group, without waiting for any."""

import json
import os
from typing import Any

from streamtok.order import Ranks
from streamtok.pipeline.ranks import group_ranks
from streamtok.pipeline.state import State
from streamtok.rows.saved_run import checksum


def disagreement(rows: object, ranks: Ranks, state: State) -> str | None:
    """Leave a state's gist in the group's store, and say if it cannot fit those already there.

    Each process's n-th pipeline on these rows is compared with the others' n-th. A group with
    several processes for each data rank may hold that many separate runs, but no more.
    """
    group = group_ranks()
    if group is None or not 1 < ranks.world_size <= group.world_size:
        return None
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed import DistError
    from torch.distributed.distributed_c10d import _get_default_store

    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    scope = checksum([restart, group.world_size, ranks.world_size, rows])
    ours = json.dumps(_settings(state, ranks))
    try:
        store = PrefixStore(f"streamtok/{scope}", _get_default_store())
        # Counted in the store, which may outlive a process and the restart count.
        nth = store.add(f"count/{group.rank}/{ranks.rank}", 1)
        store = PrefixStore(str(nth), store)
        if (other := store.compare_set("first", "", ours).decode()) != ours:
            store.set("another", ours)
        copy = store.add(f"{checksum(ours)}/rank/{ranks.rank}", 1)
        runs = store.add("runs", int(store.add(f"{checksum(ours)}/copy/{copy}", 1) == 1))
        if runs <= group.world_size // ranks.world_size or not store.check(["another"]):
            return None
        theirs = json.loads(store.get("another") if other == ours else other)
    except DistError:  # The process that held the store has finished.
        return None
    found = [
        f"{name} is {value} here and {theirs.get(name)} there"
        for name, value in json.loads(ours).items()
        if value != theirs.get(name)
    ]
    return (
        f"Rank {ranks.rank} and another rank disagree about the data: {'; '.join(found)}. "
        "Rows would be repeated and lost. Give every rank the same seed and settings, and call "
        "load_state_dict, seek and skip on all of them. For a pipeline that one process uses by "
        "itself, pass rank=0, world_size=1. To look at a batch on one rank, call peek()."
    )


def _settings(state: State, ranks: Ranks) -> dict[str, Any]:
    timeline = state.timeline
    paces = timeline.paces[
        timeline.paces.index(timeline.pace_of(timeline.next_step(state.step))[0]) :
    ]
    return {
        "seed": state.seed,
        "shuffle": state.shuffle,
        "position": state.position,
        "batch_size": [pace.step_rows // ranks.world_size for pace in paces],
        "what a step does at an epoch's end": paces[0].epoch_end,
        "the checksum of the skips": checksum(timeline.skips),
    }
