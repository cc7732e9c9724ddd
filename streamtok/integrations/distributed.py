"""Data-parallel ranks, for jobs that are parallel in other ways too."""

from collections.abc import Iterable
from typing import Any, TypedDict

from streamtok.pipeline.parallelism import is_for_data, shares_rows


class DataRanks(TypedDict):
    rank: int
    world_size: int


def data_ranks(mesh_or_group: Any, *dims: str) -> DataRanks:
    """Return `rank` and `world_size` for a pipeline: `Pipeline(..., **data_ranks(mesh, "dp"))`.

    Processes that differ only along other dimensions, such as tensor-, pipeline- and
    context-parallel ones, get the same rank, and so the same batches. Nothing is communicated.

    Args:
        mesh_or_group: A torch `DeviceMesh`, or this process's data-parallel `ProcessGroup`.
        dims: The mesh's data-parallel dimensions, such as `"dp_replicate", "dp_shard"`. A mesh of
            one dimension needs none.
    """
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(mesh_or_group, DeviceMesh):
        return _mesh_ranks(mesh_or_group, dims)
    if not isinstance(mesh_or_group, dist.ProcessGroup) or dims:
        raise TypeError(
            "data_ranks takes a DeviceMesh and the names of its data-parallel dimensions, or a "
            f"ProcessGroup that this process belongs to, not {(mesh_or_group, *dims)!r}."
        )
    _refuse_shared_rows([mesh_or_group.group_desc])
    return DataRanks(rank=mesh_or_group.rank(), world_size=mesh_or_group.size())


def _mesh_ranks(mesh: Any, dims: tuple[str, ...]) -> DataRanks:
    names = mesh.mesh_dim_names or ()
    if not set(dims) <= set(names) or (not dims and mesh.ndim > 1):
        raise ValueError(
            f"Name the mesh's data-parallel dimensions, as in data_ranks(mesh, 'dp'). It has "
            f"{list(names) or 'no mesh_dim_names'}, and was given {list(dims)}."
        )
    _refuse_shared_rows(dims or names)
    for axis, name in enumerate(names if dims else ()):
        if name not in dims and mesh.size(axis) > 1 and is_for_data(name):
            raise ValueError(
                f"The mesh's dimension {name!r} is data-parallel too, by its name. Left out, its "
                "processes would all train on the same rows. Name it as well, or if they should, "
                f"pass a slice of the mesh: data_ranks(mesh[{dims[0]!r}])."
            )
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError("This process is not in the mesh, so it has no data-parallel rank.")
    rank, world_size = 0, 1
    for axis in sorted(set(map(names.index, dims))) or [0]:
        rank = rank * mesh.size(axis) + coordinate[axis]
        world_size *= mesh.size(axis)
    return DataRanks(rank=rank, world_size=world_size)


def _refuse_shared_rows(names: Iterable[str]) -> None:
    for name in filter(shares_rows, names):
        raise ValueError(
            f"Processes along {name!r} work on the same rows, so it is not data-parallel. Give "
            "data_ranks only the dimensions or the group whose processes need different rows, as "
            "in data_ranks(mesh, 'dp')."
        )
