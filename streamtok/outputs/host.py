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

    def widen_pair(
        self, tokens: NDArray[Any], dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        # In one copy, because each lets go of the GIL, and getting it back can take longer.
        tokens = np.ascontiguousarray(tokens)
        (num_rows, length), size = tokens.shape, tokens.itemsize
        shape, strides = (2, num_rows, length - 1), (size, length * size, size)
        wide = self.widen(np.ndarray(shape, tokens.dtype, tokens, 0, strides), dtype)
        return wide[0], wide[1]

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
        self._buffers: list[NDArray[Any]] = [np.empty(0)]
        # What an unused buffer's count looks like depends on the interpreter, so ask it.
        self._unused = self._references(0)
        self._buffers.clear()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        with self._lock:
            for index in range(len(self._buffers)):
                if self._references(index) != self._unused:
                    continue
                buffer = self._buffers[index]
                if buffer.dtype != dtype:
                    continue
                if buffer.shape == shape:
                    return buffer[...]
                # Not a much larger one, or a caller who keeps small batches would hold far more.
                if (size := math.prod(shape)) <= buffer.size < 2 * size:
                    return buffer.reshape(-1)[:size].reshape(shape)
            return self._add(np.empty(shape, dtype))

    def _references(self, index: int) -> int:
        # From one place, and through no variable: a debugger may hold on to those.
        return sys.getrefcount(self._buffers[index])

    def _add(self, buffer: NDArray[Any]) -> NDArray[Any]:
        if MIN_POOLED_BYTES <= buffer.nbytes <= MAX_POOL_BYTES:
            self._buffers.append(buffer)
            # Forgetting a buffer is always safe: whoever still uses it keeps it alive.
            while len(self._buffers) > MAX_POOL_BUFFERS or self.nbytes > MAX_POOL_BYTES:
                del self._buffers[0]
        return buffer[...]


def is_numeric(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array of numbers or booleans."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """Return `array` contiguous, writable and in native byte order, copying only if need be."""
    # One reversed row counts as contiguous, yet torch refuses its negative stride.
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="), order="C")
