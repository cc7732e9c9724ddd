"""JAX arrays, on one device or laid out by a `Sharding`.

Across processes, each one supplies whole rows: the global batch is their batches joined along the
first axis. Processes that hold the same part of that axis share a data rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES, Group, is_tensor, map_leaves
from streamtok.errors import DataError
from streamtok.outputs.host import Output


class JaxOutput(Output):
    transfers = True

    def __init__(self, device: Any) -> None:
        if not (device is None or isinstance(device, jax.Device | Sharding)):
            raise TypeError(f"output='jax' takes a jax.Device or a Sharding, not {device!r}.")
        self._device = device
        self._world_size = _row_groups(device)[1] if isinstance(device, Sharding) else 1
        # `jax.default_device` holds for one thread only, and batches are put from another.
        self._default_device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def prepare_group(self, group: Group) -> Iterator[Any]:
        # JAX trusts all processes to state one global shape, and hangs later if they do not.
        if self._world_size > 1 and group.width_varies:
            raise ValueError(
                "documents pads each rank's batch to its own longest row, so the processes' "
                "batches cannot be joined into one JAX array. Set multiple_of to max_len."
            )
        sent = []
        try:
            for narrow in group.batches():
                sent.append(self._send(narrow, DELIVERED_DTYPES))
        except Exception as error:
            return _followed_by(sent, error)
        return iter(sent)

    def prepare_batch(self, batch: Any) -> Iterator[Any]:
        return iter([self._send(batch, {})])

    def _send(self, host: Any, dtypes: Mapping[str, np.dtype[Any]]) -> Any:
        with jax.default_device(self._default_device):
            if not isinstance(host, Mapping):
                return map_leaves(partial(self._put, None, None), host)
            return {
                key: map_leaves(partial(self._put, key, dtypes.get(key)), value)
                for key, value in host.items()
            }

    def _put(self, key: Any, dtype: np.dtype[Any] | None, leaf: Any) -> Any:
        if is_tensor(leaf):
            leaf = leaf.numpy(force=True)
        elif isinstance(leaf, jax.Array):
            leaf = np.asarray(leaf)
        if not _holds_numbers(leaf):
            return leaf
        leaf = _fresh(leaf, leaf.dtype.newbyteorder("=") if dtype is None else dtype)
        if not isinstance(self._device, Sharding):
            return jax.device_put(leaf, self._device)
        name = "An array" if key is None else f"batch[{key!r}]"
        # The last axis of cu_seqlens lists segments, which no mesh axis can share out.
        axes = leaf.ndim - 1 if key == "cu_seqlens" else leaf.ndim
        if axes == 0 and self._world_size > 1:
            raise ValueError(
                f"{name} has no axis of rows, so the processes' values cannot be joined into one "
                "JAX array. Give it one entry per row, or remove it in a stage."
            )
        sharding = _leading_axes(self._device, axes)
        # Stated, since JAX would take our whole rows for parts of longer ones if the sharding
        # also cuts the columns between processes.
        shape = (len(leaf) * self._world_size, *leaf.shape[1:]) if axes else leaf.shape
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise ValueError(
                f"{name} of global shape {shape} cannot be split evenly by {sharding}. Choose a "
                "batch_size and a length that the mesh divides, and last_batch='drop' or 'pad'."
            ) from error
        return jax.make_array_from_process_local_data(sharding, leaf, shape)  # type: ignore[no-untyped-call]


def data_ranks(
    device: Any, given: tuple[int, int] | None, *, has_short_batches: bool
) -> tuple[int, int] | None:
    """Return this process's data rank and the number of data ranks, if `device` decides them."""
    if not isinstance(device, Sharding) or device.is_fully_addressable:
        if given is None and jax.process_count() > 1:
            raise ValueError(
                f"JAX has {jax.process_count()} processes, and each would read the same rows. "
                "Pass a Sharding over all their devices as device=, or pass rank and world_size."
            )
        return (0, 1) if given is None and isinstance(device, Sharding) else None
    rank, world_size = _row_groups(device)
    # JAX trusts that processes with the same part of an array were given the same rows.
    if given not in (None, (rank, world_size)):
        advice = "Leave out rank and world_size."
        raise ValueError(f"The sharding makes this data rank {rank} of {world_size}. {advice}")
    if has_short_batches and world_size > 1:
        raise ValueError("JAX cannot join short last batches. Use last_batch='drop' or 'pad'.")
    return rank, world_size


def _row_groups(sharding: Sharding) -> tuple[int, int]:
    """Group the processes by the rows they hold. Return this one's group, and how many exist."""
    probe_shape = (len(sharding.device_set),)
    slices: Mapping[Any, Any] = _leading_axes(sharding, 1).devices_indices_map(probe_shape)
    starts: dict[int, set[int]] = defaultdict(set)
    for device, (rows,) in slices.items():
        starts[device.process_index].add(rows.start or 0)
    if jax.process_index() not in starts:
        raise ValueError(f"{sharding} has no device in process {jax.process_index()}.")
    groups = sorted({tuple(sorted(held)) for held in starts.values()})
    disjoint = sum(map(len, groups)) == len(set().union(*groups))
    if not disjoint or len(set(map(len, groups))) > 1:
        raise ValueError(
            f"{sharding} gives the processes unequal or partly overlapping sets of rows. Order the "
            "mesh so that any two processes hold either the same rows or equally many other ones."
        )
    return groups.index(tuple(sorted(starts[jax.process_index()]))), len(groups)


def _leading_axes(sharding: Sharding, count: int) -> Sharding:
    """Fit a sharding to an array of fewer axes, as `source` has beside `inputs`."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > count:
        spec = PartitionSpec(*sharding.spec[:count])  # type: ignore[no-untyped-call]
        return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
    return sharding


def _followed_by(batches: list[Any], error: Exception) -> Iterator[Any]:
    yield from batches
    raise error


def _fresh(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Make a copy that nothing else refers to: JAX reads it late, and on a CPU for ever."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        for extreme in int(array.min()), int(array.max()):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise DataError(
                    f"The batch holds {extreme:,}, which does not fit JAX's {dtype}. Check the "
                    "corpus's dtype. If it is meant, set jax_enable_x64 or use output='numpy'."
                )
    return np.array(array, dtype, order="C")


def _holds_numbers(leaf: Any) -> bool:
    # JAX's own floats, such as bfloat16, are of no numeric kind to NumPy.
    return isinstance(leaf, np.ndarray) and (
        leaf.dtype.kind in "biufc" or jax.numpy.issubdtype(leaf.dtype, np.floating)
    )
