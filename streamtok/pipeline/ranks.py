"""Finds this process's data-parallel rank, and refuses to in a job where some must share theirs.

Nothing but its name says what a mesh's dimension or a process group is for. Where the name is
plain it decides, and where it is not, the user is asked.
"""

import gc
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from streamtok.errors import UsageError
from streamtok.limits import MAX_WORLD_SIZE, checked_int
from streamtok.order import Ranks

_log = logging.getLogger("streamtok")
_LAUNCHERS = {
    "HOROVOD": "horovodrun",
    "OMPI_COMM_WORLD": "mpirun",
    "MV2_COMM_WORLD": "mpirun",
    "PMI": "mpirun",
}
"""By how their variables for the rank and the size begin."""
# From here up, Slurm's step ids mean a batch script or an interactive shell.
_SPECIAL_STEPS = 0xFFFFFFF0
# Whole names only: peers in "dp_cp" or "expert_tensor_parallel_group" hold different rows.
_SHARES_ROWS = re.compile(
    r"(mesh_)?(tp|cp|sp|pp|mp|tensor|context|seq|sequence|pipe|pipeline|model)"
    r"([-_ ]?model)?([-_ ]?parallel(ism)?)?([-_ ]?group)?",
    re.IGNORECASE,
)
# By its first word, as in "dp_shard".
_FOR_DATA = re.compile(
    r"(e?dp|ddp|e?fsdp|hsdp|data|batch|replica[a-z]*|shard[a-z]*)([-_ ].*)?", re.IGNORECASE
)
# These peers mostly have rows of their own too, but need not.
_FOR_EXPERTS = re.compile(r"(ep|experts?)([-_ ].*)?", re.IGNORECASE)


def checked_ranks(rank: int | None, world_size: int | None) -> Ranks:
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        raise ValueError("Pass both rank and world_size, or neither to have them detected.")
    world_size = checked_int("world_size", world_size, 1, MAX_WORLD_SIZE)
    if checked_int("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")
    return Ranks(int(rank), world_size)


def environment_ranks() -> Ranks:
    rank, world_size = _from_environment("RANK"), _from_environment("WORLD_SIZE")
    if None in (rank, world_size) and (launched := _launcher_ranks()) is not None:
        task, launcher = launched
        agrees = rank in (None, task.rank) and world_size in (None, task.world_size)
        if task.world_size > 1 and agrees:
            _log.warning(
                "This is rank %d of %d, as %s says, so it gets only its share of the rows. If the "
                "tasks are separate runs, as in a sweep, give the Pipeline rank=0, world_size=1.",
                *task,
                launcher,
            )
            return task
    if not rank and world_size in (None, 1):
        return Ranks(0, 1)
    # Lightning's launcher sets no RANK. On the first node, the local rank is the same thing.
    if rank is None and _from_environment("NODE_RANK") == 0:
        rank = _from_environment("LOCAL_RANK")
    if rank is None or world_size is None:
        raise ValueError(
            f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Set both, or pass "
            "rank and world_size, or build the pipeline after init_process_group. For Lightning, "
            "give PipelineDataModule a function that builds it."
        )
    return checked_ranks(rank, world_size)


def _launcher_ranks() -> tuple[Ranks, str] | None:
    # These first: one may use srun to start one helper on each node, whose variables its tasks get.
    for prefix, launcher in _LAUNCHERS.items():
        rank, size = _from_environment(f"{prefix}_RANK"), _from_environment(f"{prefix}_SIZE")
        if rank is not None and size is not None:
            return checked_ranks(rank, size), launcher
    rank, step = _from_environment("SLURM_PROCID"), _from_environment("SLURM_STEP_ID")
    size = _from_environment("SLURM_STEP_NUM_TASKS")
    # A batch script and a shell are task 0 of SLURM_NTASKS too, though no other task is running.
    is_task = (size is not None) if step is None else step < _SPECIAL_STEPS
    if rank is None or not (rank or is_task) or "SLURM_PTY_PORT" in os.environ:
        return None
    size = size or _from_environment("SLURM_NTASKS")
    return None if size is None else (checked_ranks(rank, size), "srun")


def group_ranks() -> Ranks | None:
    """Return the ranks of torch's default process group, if there is one."""
    group = default_group()
    return None if group is None else Ranks(group.rank(), group.size())


def default_group() -> Any:
    # A program that has not imported torch.distributed has not initialised it.
    groups = getattr(sys.modules.get("torch.distributed"), "group", None)
    return None if groups is None else groups.WORLD


def refuse_dataloader_workers() -> None:
    loading = sys.modules.get("torch.utils.data")
    if loading is not None and loading.get_worker_info() is not None:
        raise UsageError(
            "A Pipeline is being iterated in a DataLoader worker. Each worker would deliver the "
            "same rows, and the main process's state_dict() would not count them. A pipeline "
            "already prefetches: iterate it directly, or pass num_workers=0."
        )


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"The environment variable {name} is {text!r}, not a number.") from None


def shares_rows(name: str) -> bool:
    """Whether some peers in a dimension or group of this name plainly need the same rows.

    They do in one that was flattened from several, as "dp_cp" is, unless "cp" has one process.
    """
    if _SHARES_ROWS.fullmatch(name):
        return True
    words = set(filter(_SHARES_ROWS.fullmatch, name.split("_")))
    return bool(words) and any(size > 1 and dim in words for dim, size in _named_groups())


def is_for_data(name: str) -> bool:
    """Whether the peers in a dimension of this name plainly need different rows."""
    return _FOR_DATA.fullmatch(name) is not None


def refuse_model_parallelism() -> None:
    """For ranks that were taken from the whole group, which suits data parallelism alone."""
    for name, size in _named_groups():
        if size > 1 and _SHARES_ROWS.fullmatch(name):
            raise _needs_ranks(f"a group of {size} processes named {name!r}")
    for mesh in _meshes():
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        is_for_data_alone = all(
            size == 1 or is_for_data(name) or _FOR_EXPERTS.fullmatch(name)
            for name, size in zip(names, mesh.shape, strict=True)
        )
        if mesh.ndim > 1 and not is_for_data_alone:
            named = mesh.mesh_dim_names or "no mesh_dim_names"
            raise _needs_ranks(f"a mesh of shape {tuple(mesh.shape)} with {named}")


def _needs_ranks(found: str) -> UsageError:
    return UsageError(
        f"This job has {found}, so some processes may need the same rows, but the pipeline was "
        'given no ranks. Pass **st.data_ranks(mesh, "dp"), naming the data-parallel dimensions, '
        "or with Megatron **st.data_ranks(mpu.get_data_parallel_group()). If every process needs "
        "its own rows, pass rank=dist.get_rank() and world_size=dist.get_world_size()."
    )


def _named_groups() -> Iterator[tuple[str, int]]:
    from torch.distributed.distributed_c10d import _world

    # A dimension that spans the job gets no group of its own.
    for mesh in _meshes():
        yield from zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)
    for group in list(_world.pg_map):
        yield group.group_desc, group.size()
    # Older versions of Megatron give their groups no description.
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is not None and megatron.model_parallel_is_initialized():
        yield "tensor_model_parallel", megatron.get_tensor_model_parallel_world_size()
        yield "pipeline_model_parallel", megatron.get_pipeline_model_parallel_world_size()
        yield "context_parallel", megatron.get_context_parallel_world_size()


def _meshes() -> list[Any]:
    from torch.distributed.device_mesh import DeviceMesh

    # Torch keeps no list of them.
    return [found for found in gc.get_referrers(DeviceMesh) if type(found) is DeviceMesh]
