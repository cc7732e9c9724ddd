"""What the engine needs of an output, and the plainest one: NumPy arrays on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import Group, is_tensor, map_leaves


class Output:
    """Turns what the engine wrote into the arrays of one framework, on one device: here, NumPy's.

    An output is made on the caller's thread when a loop starts, and serves that loop only. Both
    ways to prepare return an iterator, which the caller's thread advances as it takes each batch.
    """

    transfers = False
    """Whether it copies ahead on a thread of its own. If so it is given narrow groups, in order."""

    def prepare_group(self, group: Group) -> Iterator[Any]:
        arrays = {key: map(self.adopt, field.arrays()) for key, field in group.fields.items()}
        return iter(group.joined(arrays, map_leaves(self.place, group.extras)))

    def prepare_batch(self, batch: Any) -> Iterator[Any]:
        """Deliver the arrays of numbers in what a stage or a collate function made."""
        return iter([map_leaves(self.place, batch)])

    def adopt(self, array: NDArray[Any]) -> Any:
        """Deliver an array that the engine wrote, and that nothing else refers to."""
        return array

    def place(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            leaf = leaf.numpy(force=True)
        return plain(leaf) if is_numeric(leaf) else leaf

    def enter_thread(self) -> None:
        """Make one of the engine's threads ready to call this output."""

    def staging_memory(self, nbytes: int) -> Any:
        """Return memory that a device can copy from, or None if any memory will do."""
        return None


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` contiguous, writable and in native byte order, copying only if need be."""
    # One reversed row counts as contiguous, yet torch refuses its negative stride.
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="), order="C")
