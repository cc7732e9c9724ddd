"""What the engine hands to outputs: groups that the core wrote, or batches that users made."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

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


class Annotation(ABC):
    """A stage that only adds keys, and reads integers of any width. Workers can run it."""

    @abstractmethod
    def extras(self, batch: Batch) -> Batch:
        """Return the keys to add: Python numbers, and arrays with one axis."""

    def __call__(self, batch: Batch) -> Batch:
        return batch | self.extras(batch)


class Field(NamedTuple):
    """One key of all the batches in a group."""

    first_byte: int
    values: NDArray[Any]
    """The batches' values end to end, along one axis."""
    stacks: list[tuple[int, ...]]
    """For each stretch of batches that have one shape: how many they are, and then that shape."""

    def stacked(self, values: Any) -> Iterator[Any]:
        """Cut the values, or a copy of them in any framework, into an array for each stack."""
        start = 0
        for stack in self.stacks:
            stop = start + math.prod(stack)
            yield values[start:stop].reshape(stack)
            start = stop

    def arrays(self) -> list[NDArray[Any]]:
        """Return a view for each batch."""
        return [array for stack in self.stacked(self.values) for array in stack]


@dataclass(slots=True)
class Group:
    """Consecutive batches in one allocation.

    For the host, fields are as delivered. For a device all but stored columns are narrow, and if
    each row is one run of tokens, `tokens` of `[B, T + 1]` stands for `inputs` and `targets`.
    """

    memory: Any
    """The allocation, as it was made: an array of bytes, or a pinned tensor."""
    fields: dict[str, Field]
    token_counts: list[int]
    """Rows times columns, for each batch to deliver. After an error, not all of them are."""
    width_varies: bool
    """Whether its rows decide a batch's width, so that another rank's may have another."""
    extras: list[Batch] = field(default_factory=list)
    """What an annotation adds to each batch, if there is one."""

    def batches(self) -> list[Batch]:
        """Return the batches as views, in the dtypes that they were written in."""
        arrays = {key: values.arrays() for key, values in self.fields.items()}
        if (tokens := arrays.pop("tokens", None)) is not None:
            inputs, targets = [rows[:, :-1] for rows in tokens], [rows[:, 1:] for rows in tokens]
            arrays = {"inputs": inputs, "targets": targets} | arrays
        return self.joined(arrays, self.extras)

    def joined(self, arrays: Mapping[str, Iterable[Any]], extras: list[Batch]) -> list[Batch]:
        """Make the batches from a list of arrays for each key."""
        batches: list[Batch] = [{} for _ in self.token_counts]
        for key, of_key in arrays.items():
            for batch, array in zip(batches, of_key, strict=False):
                batch[key] = array
        for batch, added in zip(batches, extras, strict=False):
            batch.update(added)
        return batches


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
