"""Memory for batches. The caller owns what it is given, so it is used again only once dropped."""

import sys
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

_LEAST_KEPT_BYTES = 16 << 10  # Below this, malloc is as quick.
ALIGNMENT = 64


class Buffers:
    """Hands out arrays in memory that is already mapped. Use it from one thread.

    The allocator gives arrays of a group's size back to the system when they are freed, and
    faulting their pages in again costs several times as much as filling them.

    Every slice, tensor or memoryview of an array keeps its buffer alive, so a buffer's reference
    count tells whether anyone can still see it.
    """

    def __init__(self, most_bytes: int) -> None:
        self.nbytes = 0
        self._most_bytes = most_bytes
        # By size, the longest-held first, each with where its aligned part begins.
        self._kept: defaultdict[int, deque[tuple[NDArray[np.uint8], int]]] = defaultdict(deque)
        # What an unused buffer's count looks like depends on the interpreter, so ask it.
        self._unused = _references(deque([(np.empty(0, np.uint8), 0)]))

    def empty(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes < _LEAST_KEPT_BYTES:
            return np.empty(nbytes, np.uint8)
        step = 1 << nbytes.bit_length() - 2  # Few sizes, even if each batch has a width of its own.
        size = -(-nbytes // step) * step
        kept = self._kept[size]
        # One that the caller keeps must not stand in the way of the others.
        for _ in range(min(2, len(kept))):
            is_unused = _references(kept) == self._unused
            kept.rotate(-1)
            if is_unused:
                break
        else:
            kept.rotate(min(2, len(kept)))
            self._add(size)
        return np.ndarray(nbytes, np.uint8, *kept[-1])

    def _add(self, size: int) -> None:
        # Forgetting a buffer is always safe: whoever still uses it keeps it alive.
        for other in [size, *self._kept]:
            while self._kept[other] and self.nbytes + size > self._most_bytes:
                self._kept[other].popleft()
                self.nbytes -= other
        buffer = np.empty(size + ALIGNMENT, np.uint8)
        self._kept[size].append((buffer, -buffer.ctypes.data % ALIGNMENT))
        self.nbytes += size


def _references(kept: deque[tuple[NDArray[np.uint8], int]]) -> int:
    # From one place, and through no variable: a debugger may hold on to those.
    return sys.getrefcount(kept[0][0])
