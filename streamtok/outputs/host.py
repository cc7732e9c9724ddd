"""NumPy arrays on the host, which every other output starts from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import is_tensor


class NumpyArrays:
    def adopt(self, wide: NDArray[Any]) -> NDArray[Any]:
        return wide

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
