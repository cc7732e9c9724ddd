"""Checks this process against the others of its torch process group, without waiting for any."""

import gc
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from streamtok.errors import UsageError
from streamtok.order import Ranks
from streamtok.pipeline.ranks import group_ranks
from streamtok.pipeline.state import State
from streamtok.rows.saved_run import checksum

# Whole names only: peers in "dp_cp" or "expert_tensor_parallel_group" hold different rows.
_SHARES_ROWS = re.compile(
    r"(mesh_)?(tp|cp|sp|pp|tensor|context|seq|sequence|pipe|pipeline)"
    r"([-_ ]?model)?([-_ ]?parallel(ism)?)?([-_ ]?group)?",
    re.IGNORECASE,
)


def refuse_model_parallelism() -> None:
    """For ranks that were taken from the whole group, which suits data parallelism alone."""
    if (group := group_ranks()) is None or group.world_size == 1:
        return
    for name, size in _named_groups():
        if size > 1 and _SHARES_ROWS.fullmatch(name):
            raise UsageError(
                f"This job has a group of {size} processes named {name!r}. They need the same "
                "rows, but the pipeline was given no ranks, so each would get its own. Pass "
                '**st.data_ranks(mesh, "dp"), or with Megatron '
                "**st.data_ranks(mpu.get_data_parallel_group()). If every process really needs "
                "its own rows, pass rank=dist.get_rank() and world_size=dist.get_world_size()."
            )


def _named_groups() -> Iterator[tuple[str, int]]:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.distributed_c10d import _world

    # Torch keeps no list of meshes, and a dimension that spans the job gets no group of its own.
    for mesh in gc.get_referrers(DeviceMesh):
        if type(mesh) is DeviceMesh and mesh.mesh_dim_names:
            yield from zip(mesh.mesh_dim_names, mesh.shape, strict=True)
    for group in list(_world.pg_map):
        yield group.group_desc, group.size()
    # Older versions of Megatron give their groups no description.
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is not None and megatron.model_parallel_is_initialized():
        yield "tensor_model_parallel", megatron.get_tensor_model_parallel_world_size()
        yield "pipeline_model_parallel", megatron.get_pipeline_model_parallel_world_size()
        yield "context_parallel", megatron.get_context_parallel_world_size()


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
    scope = _digest([restart, group.world_size, ranks.world_size, rows])
    own = json.dumps(_settings(state, ranks))
    try:
        store = PrefixStore(f"streamtok/{scope}", _get_default_store())
        # Counted in the store, which may outlive a process and the restart count.
        nth = store.add(f"count/{group.rank}/{ranks.rank}", 1)
        store = PrefixStore(str(nth), store)
        if (other := store.compare_set("first", "", own).decode()) != own:
            store.set("another", own)
        copy = store.add(f"{_digest(own)}/rank/{ranks.rank}", 1)
        runs = store.add("runs", int(store.add(f"{_digest(own)}/copy/{copy}", 1) == 1))
        if runs <= group.world_size // ranks.world_size or not store.check(["another"]):
            return None
        theirs = json.loads(store.get("another") if other == own else other)
    except DistError:  # The process that held the store has finished.
        return None
    found = [
        f"{name} is {value} here and {theirs.get(name)} there"
        for name, value in json.loads(own).items()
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


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()
