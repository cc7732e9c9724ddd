"""NumPy arrays on the host, which every other output starts from.

The caller owns what it is given. Memory is used again only once nothing refers to it.
"""

import math
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import is_tensor

MIN_POOLED_BYTES = 64 << 10  # Below this, malloc is quicker than looking for a buffer.
MAX_POOL_BYTES = 128 << 20
MAX_POOL_BUFFERS = 48


class NumpyArrays:
    """Expands batches into NumPy arrays. Several threads may share one."""

    def __init__(self) -> None:
        self._pool = BufferPool()

    def upload(self, compact: NDArray[Any]) -> NDArray[Any]:
        return compact

    def widen(self, uploaded: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        wide = self._pool.empty(uploaded.shape, dtype)
        wide[...] = uploaded
        return wide

    def place(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            leaf = leaf.numpy(force=True)
        return plain(leaf) if is_numeric(leaf) else leaf


class BufferPool:
    """Hands out arrays in memory that is already mapped.

    The allocator gives arrays of a batch's size back to the system when they are freed, and
    faulting their pages in again costs several times as much as filling them.

    Every slice, tensor or memoryview of an array keeps its buffer alive, so a buffer's reference
    count tells whether anyone can still see it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buffers = [np.empty(0, np.uint8)]
        # What an unused buffer's count looks like depends on the interpreter, so ask it.
        self._unused = self._references(0)
        self._buffers.clear()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        if not MIN_POOLED_BYTES <= nbytes <= MAX_POOL_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            return np.ndarray(shape, dtype, self._buffer_for(nbytes))

    def _buffer_for(self, nbytes: int) -> NDArray[np.uint8]:
        buffers = self._buffers
        for index in range(len(buffers)):
            # Not a much larger one, or a caller who keeps small batches would hold far more.
            fits = nbytes <= buffers[index].size < 2 * nbytes
            if fits and self._references(index) == self._unused:
                return buffers[index]
        # Forgetting a buffer is always safe: whoever still uses it keeps it alive.
        while len(buffers) >= MAX_POOL_BUFFERS or self.nbytes + nbytes > MAX_POOL_BYTES:
            del buffers[0]
        buffers.append(np.empty(nbytes, np.uint8))
        return buffers[-1]

    def _references(self, index: int) -> int:
        return sys.getrefcount(self._buffers[index])


def is_numeric(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array of numbers or booleans."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` contiguous, writable and in native byte order, copying only if need be."""
    # One reversed row counts as contiguous, yet torch refuses its negative stride.
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="), order="C")
