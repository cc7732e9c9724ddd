"""Host batches: what rows hand to outputs. They stay compact until an output expands them."""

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

    def upload(self, compact: NDArray[Any]) -> Any:
        """Move an array to where it will be widened. The result can be sliced, and no more."""

    def widen(self, uploaded: Any, dtype: np.dtype[Any]) -> Any:
        """Copy an uploaded array, or a slice of one, to a contiguous array of the caller's own."""

    def widen_pair(self, tokens: Any, dtype: np.dtype[Any]) -> tuple[Any, Any]:
        """Widen uploaded tokens twice: without their last column, and without their first."""

    def place(self, leaf: Any) -> Any:
        """Deliver a finished array as it is. Anything but an array of numbers passes through."""


class HostBatch(Protocol):
    @property
    def num_tokens(self) -> int:
        """How many (input, target) columns the batch holds, padding included."""

    def expand(self, arrays: Arrays) -> Any:
        """Make the batch that the user sees."""


@dataclass(slots=True)
class CompactBatch:
    """Arrays in narrow dtypes, possibly views of larger ones.

    `tokens`, of shape `[B, T + 1]`, stands for both `inputs` and `targets`. Rows that are not one
    run of tokens give those two keys instead. The others are keys of `DELIVERED_DTYPES`.
    """

    compact: dict[str, NDArray[Any]]
    width_varies: bool = False
    """Whether its rows decide its width, so that another rank's batch may have another."""

    @property
    def shape(self) -> tuple[int, int]:
        tokens = self.compact.get("tokens")
        if tokens is None:
            return self.compact["inputs"].shape[0], self.compact["inputs"].shape[1]
        return tokens.shape[0], tokens.shape[1] - 1

    @property
    def num_tokens(self) -> int:
        num_rows, columns = self.shape
        return num_rows * columns

    def expand(self, arrays: Arrays) -> Batch:
        batch = {}
        for key, compact in self.compact.items():
            uploaded = arrays.upload(compact)
            if key == "tokens":
                batch["inputs"], batch["targets"] = arrays.widen_pair(uploaded, _INT64)
            else:
                batch[key] = arrays.widen(uploaded, DELIVERED_DTYPES[key])
        return batch

    def padded(self, num_rows: int, *, pad_id: int = 0) -> "CompactBatch":
        """Give the batch a `loss_mask`, and fill it up with rows that count for nothing."""
        compact = dict(self.compact)
        compact.setdefault("loss_mask", np.ones(self.shape, np.bool_))
        if missing := num_rows - self.shape[0]:
            for key, array in compact.items():
                value = pad_id if key in ("tokens", "inputs", "targets") else 0
                dtype = np.result_type(array.dtype, np.min_scalar_type(value)) if value else None
                filler = np.full((missing, *array.shape[1:]), value, dtype or array.dtype)
                compact[key] = np.concatenate([array, filler])
        return CompactBatch(compact, self.width_varies)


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
