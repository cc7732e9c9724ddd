"""NumPy arrays on the host, which every other output starts from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import Group, is_tensor, map_leaves
from streamtok.outputs.base import Output


class NumpyOutput(Output):
    def prepare_group(self, group: Group) -> Iterator[Any]:
        arrays = {key: map(self.adopt, field.arrays()) for key, field in group.fields.items()}
        return iter(group.joined(arrays, map_leaves(self.place, group.extras)))

    def prepare_batch(self, batch: Any) -> Iterator[Any]:
        return iter([map_leaves(self.place, batch)])

    def adopt(self, array: NDArray[Any]) -> Any:
        """Deliver an array that the engine wrote, and that nothing else refers to."""
        return array

    def place(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            leaf = leaf.numpy(force=True)
        return plain(leaf) if is_numeric(leaf) else leaf


def is_numeric(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array of numbers or booleans."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` contiguous, writable and in native byte order, copying only if need be."""
    # One reversed row counts as contiguous, yet torch refuses its negative stride.
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="), order="C")
