"""Finds this process's data-parallel rank when the user has not given one."""

import logging
import os
import sys
from typing import Any

from streamtok.errors import UsageError
from streamtok.limits import MAX_WORLD_SIZE, checked_int
from streamtok.order import Ranks
from streamtok.outputs import sharding_ranks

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
    if checked_int("rank", rank, 0) >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")
    return Ranks(int(rank), world_size)


def first_ranks(
    rank: int | None, world_size: int | None, output: str, device: Any, *, has_short_batches: bool
) -> tuple[Ranks, bool]:
    """Return a new pipeline's ranks, and whether a process group's would take their place."""
    given = None if rank is None and world_size is None else checked_ranks(rank, world_size)
    implied = sharding_ranks(output, device, given, has_short_batches=has_short_batches)
    if told := given or implied:
        return Ranks(*told), False
    return group_ranks() or _environment_ranks(), True


def _environment_ranks() -> Ranks:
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
    # A program that has not imported torch.distributed has not initialised it.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return None


def default_group() -> object | None:
    """Return torch's default process group, if there is one. Much quicker than `group_ranks`."""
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
