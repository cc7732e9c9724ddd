"""Data-parallel ranks, for jobs that are parallel in other ways too."""

from typing import Any, TypedDict

from streamtok.pipeline.parallelism import FOR_DATA, shares_rows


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

    if isinstance(mesh_or_group, dist.ProcessGroup) and not dims:
        _check_names([mesh_or_group.group_desc], left_out=[])
        return DataRanks(rank=mesh_or_group.rank(), world_size=mesh_or_group.size())
    mesh, names = mesh_or_group, getattr(mesh_or_group, "mesh_dim_names", None) or ()
    if not isinstance(mesh, DeviceMesh) or (coordinate := mesh.get_coordinate()) is None:
        raise TypeError(
            "data_ranks takes a DeviceMesh and the names of its data-parallel dimensions, or a "
            f"ProcessGroup, that this process belongs to. It was given {(mesh, *dims)!r}."
        )
    if not set(dims) <= set(names) or (not dims and mesh.ndim > 1):
        raise ValueError(
            f"Name the mesh's data-parallel dimensions, as in data_ranks(mesh, 'dp'). It has "
            f"{list(names) or 'no mesh_dim_names'}, and was given {list(dims)}."
        )
    chosen = list(dims or names)
    spread = [name for axis, name in enumerate(names) if mesh.size(axis) > 1]
    _check_names(chosen, left_out=[name for name in spread if name not in chosen])
    rank, world_size = 0, 1
    for axis in sorted(set(map(names.index, dims))) or [0]:
        rank = rank * mesh.size(axis) + coordinate[axis]
        world_size *= mesh.size(axis)
    return DataRanks(rank=rank, world_size=world_size)


def _check_names(chosen: list[str], left_out: list[str]) -> None:
    faults = [f"{name!r} is not data-parallel" for name in filter(shares_rows, chosen)]
    faults += [f"{name!r} is data-parallel too" for name in filter(FOR_DATA.fullmatch, left_out)]
    if faults:
        raise ValueError(
            f"By its name, {faults[0]}. Give data_ranks every dimension whose processes need "
            "different rows, and none whose processes need the same rows. To have it ignore a "
            "dimension, pass a slice of the mesh: data_ranks(mesh['dp'])."
        )
