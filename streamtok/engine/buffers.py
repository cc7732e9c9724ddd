"""Memory for groups. The caller owns what it is given, so it is used again only once dropped."""

import contextlib
import mmap
import sys
from collections import deque

import numpy as np
from numpy.typing import NDArray

_LEAST_KEPT_BYTES = 16 << 10  # Below this, malloc is as quick.
_MOST_SPARE_BYTES = 12 << 20


class Buffers:
    """Hands out arrays in memory that is already mapped. Use it from one thread at a time.

    Faulting in the pages of a new array costs several times as much as filling them. The buffers
    are maps of their own, because malloc would keep those that are freed, for each thread apart.

    Every slice, tensor or memoryview of an array keeps its buffer alive, so a buffer's reference
    count tells whether anyone can still see it.
    """

    def __init__(self, buffer_bytes: int, most_buffers: int) -> None:
        self._buffer_bytes = buffer_bytes
        # The longest-held first. Forgetting one is always safe: whoever uses it keeps it alive.
        self._kept: deque[NDArray[np.uint8]] = deque(maxlen=most_buffers)
        # What an unused buffer's count looks like depends on the interpreter, so ask it.
        self._unused = _references(deque([np.empty(0, np.uint8)]), 0)

    def empty(self, nbytes: int) -> NDArray[np.uint8]:
        size = self._buffer_bytes
        if nbytes < max(_LEAST_KEPT_BYTES, size // 16, size - _MOST_SPARE_BYTES):
            return np.empty(nbytes, np.uint8)
        for nth in reversed(range(len(self._kept))):  # The latest may still be in the cache.
            if _references(self._kept, nth) == self._unused:
                self._kept.append(self._pop(nth))
                break
        else:
            self._kept.append(_mapped(size))
        return self._kept[-1][:nbytes]

    def _pop(self, nth: int) -> NDArray[np.uint8]:
        buffer = self._kept[nth]
        del self._kept[nth]
        return buffer


def _mapped(size: int) -> NDArray[np.uint8]:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(size, np.uint8, pages)


def _references(kept: deque[NDArray[np.uint8]], nth: int) -> int:
    # From one place, and through no variable: a debugger may hold on to those.
    return sys.getrefcount(kept[nth])
