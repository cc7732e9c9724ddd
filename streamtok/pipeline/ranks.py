"""Finds this process's data-parallel rank: from a torch process group, or from its launcher."""

import logging
import os
import sys
from typing import Any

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


def checked_ranks(rank: int | None, world_size: int | None) -> Ranks:
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        raise ValueError("Pass both rank and world_size, or neither to have them detected.")
    world_size = checked_int("world_size", world_size, 1, MAX_WORLD_SIZE)
    rank = checked_int(f"With world_size={world_size}, rank", rank, 0, world_size - 1)
    return Ranks(rank, world_size)


def environment_ranks() -> Ranks:
    rank, world_size = _from_environment("RANK"), _from_environment("WORLD_SIZE")
    if None in (rank, world_size) and (launched := _launcher_ranks()) is not None:
        task, launcher = launched
        agrees = rank in (None, task.rank) and world_size in (None, task.world_size)
        if task.world_size > 1 and agrees:
            _log.warning(
                f"{launcher} makes this rank {task.rank} of {task.world_size}, with only its share "
                "of the rows. For separate runs, as in a sweep, pass rank=0, world_size=1."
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


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"The environment variable {name} is {text!r}, not a number.") from None
