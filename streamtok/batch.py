"""Host batches: what the engine hands to outputs. Those for a device stay narrow until there."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Batch: TypeAlias = dict[str, Any]
Stage: TypeAlias = Callable[[Batch], Batch | Awaitable[Batch]]

_INT64 = np.dtype(np.int64)
DELIVERED_DTYPES: dict[str, np.dtype[Any]] = {
    "inputs": _INT64,
    "targets": _INT64,
    "loss_mask": np.dtype(np.bool_),
    "segment_ids": np.dtype(np.int32),
    "position_ids": _INT64,
    "source": _INT64,
}


class Arrays(Protocol):
    """How one kind of output makes its arrays."""

    def adopt(self, wide: NDArray[Any]) -> Any:
        """Deliver an array that the engine wrote, and that nothing else refers to."""

    def place(self, leaf: Any) -> Any:
        """Deliver a user's array as it is. Anything but an array of numbers passes through."""


class DeviceArrays(Protocol):
    """How an output that copies to a device widens its arrays."""

    def upload(self, compact: NDArray[Any]) -> Any:
        """Move an array to where it will be widened. The result can be sliced, and no more."""

    def widen(self, uploaded: Any, dtype: np.dtype[Any]) -> Any:
        """Copy an uploaded array, or a slice of one, to a contiguous array of the caller's own."""


class HostBatch(Protocol):
    @property
    def num_tokens(self) -> int:
        """How many (input, target) columns the batch holds, padding included."""

    def expand(self, arrays: Any) -> Any:
        """Make the batch that the user sees."""


@dataclass(slots=True)
class WideBatch:
    """Arrays in their `DELIVERED_DTYPES`, for the host."""

    wide: dict[str, NDArray[Any]]

    @property
    def num_tokens(self) -> int:
        return self.wide["inputs"].size

    def expand(self, arrays: Arrays) -> Batch:
        return dict(zip(self.wide, map(arrays.adopt, self.wide.values()), strict=True))


@dataclass(slots=True)
class CompactBatch:
    """Arrays in narrow dtypes, for a device.

    `tokens`, of shape `[B, T + 1]`, stands for both `inputs` and `targets`. Rows that are not one
    run of tokens give those two keys instead. The others are keys of `DELIVERED_DTYPES`.
    """

    compact: dict[str, NDArray[Any]]
    width_varies: bool = False
    """Whether its rows decide its width, so that another rank's batch may have another."""

    @property
    def num_tokens(self) -> int:
        tokens = self.compact.get("tokens")
        return (self.compact["inputs"] if tokens is None else tokens[:, 1:]).size

    def expand(self, arrays: DeviceArrays) -> Batch:
        batch = {}
        for key, compact in self.compact.items():
            uploaded = arrays.upload(compact)
            if key == "tokens":
                batch["inputs"] = arrays.widen(uploaded[:, :-1], _INT64)
                batch["targets"] = arrays.widen(uploaded[:, 1:], _INT64)
            else:
                batch[key] = arrays.widen(uploaded, DELIVERED_DTYPES[key])
        return batch


@dataclass(slots=True)
class FinishedBatch:
    """A batch already in its final form, such as a user's stage or collate function returns."""

    tree: Any

    @property
    def num_tokens(self) -> int:
        inputs = self.tree.get("inputs") if isinstance(self.tree, Mapping) else None
        return inputs.size if isinstance(inputs, np.ndarray) else 0

    def expand(self, arrays: Arrays) -> Any:
        return map_leaves(arrays.place, self.tree)


def is_tensor(leaf: Any) -> bool:
    """Whether `leaf` is a torch tensor, without importing torch to find out."""
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything inside nested dicts, tuples and lists.

    >>> map_leaves(abs, {"a": -1, "b": (-2, [-3])})
    {'a': 1, 'b': (2, [3])}
    """
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(tree)
