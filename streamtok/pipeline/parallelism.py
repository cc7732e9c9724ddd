"""Tells by the names of a job's meshes and groups whether some processes need the same rows.

Nothing else says what they are for. A plain name decides, and for any other the user is asked.
"""

import gc
import re
import sys
from collections.abc import Iterator
from typing import Any

from streamtok.errors import UsageError

# Whole names only: peers in "dp_cp" or "expert_tensor_parallel_group" hold different rows.
_SHARES_ROWS = re.compile(
    r"(mesh_)?(tp|cp|sp|pp|mp|tensor|context|seq|sequence|pipe|pipeline|model)"
    r"([-_ ]?model)?([-_ ]?parallel(ism)?)?([-_ ]?group)?",
    re.IGNORECASE,
)
# These peers plainly need different rows. The first word decides, as in "dp_shard".
FOR_DATA = re.compile(
    r"(e?dp|ddp|e?fsdp|hsdp|data|batch|replica[a-z]*|shard[a-z]*)([-_ ].*)?", re.IGNORECASE
)
# These peers mostly have rows of their own too, but need not.
_FOR_EXPERTS = re.compile(r"(ep|experts?)([-_ ].*)?", re.IGNORECASE)


def shares_rows(name: str) -> bool:
    """Whether some peers in a dimension or group of this name plainly need the same rows.

    They do in one that was flattened from several, as "dp_cp" is, unless "cp" has one process.
    """
    if _SHARES_ROWS.fullmatch(name):
        return True
    words = set(filter(_SHARES_ROWS.fullmatch, name.split("_")))
    return bool(words) and any(size > 1 and dim in words for dim, size in _named_groups())


def refuse_model_parallelism() -> None:
    """For ranks that were taken from the whole group, which suits data parallelism alone."""
    for name, size in _named_groups():
        if size > 1 and _SHARES_ROWS.fullmatch(name):
            raise _needs_ranks(f"a group of {size} processes named {name!r}")
    for mesh in _meshes():
        names = mesh.mesh_dim_names or [""] * mesh.ndim
        spread = [name for name, size in zip(names, mesh.shape, strict=True) if size > 1]
        unclear = [name for name in spread if not FOR_DATA.fullmatch(name)]
        if mesh.ndim > 1 and not all(map(_FOR_EXPERTS.fullmatch, unclear)):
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
