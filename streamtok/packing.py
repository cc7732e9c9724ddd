"""Cuts documents into pieces that fit a row, and packs pieces into rows. Pure, with no I/O.

Both work on a stream, and give the same result however it is divided into chunks. Sizes count
(input, target) pairs. Changing any result here changes the checkpoint format.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

LOOKAHEAD = 32
"""How many waiting pieces may fill a gap. More would pad less, but scatter a block's reads."""

_CHUNK_PIECES = 1 << 16
_NUMBER_BITS = 32
_LAST_NUMBER = (1 << _NUMBER_BITS) - 1


def split(starts: Ints, sizes: Ints, limit: int) -> Iterator[tuple[Ints, Ints]]:
    """Yield, in bounded chunks, the starts and sizes of pieces of at most `limit` pairs.

    >>> list(split(np.array([0, 25, 26]), np.array([24, 0, 3]), limit=10))
    [(array([ 0, 10, 20, 26]), array([10, 10,  4,  3]))]
    """
    counts = -(-sizes // limit)
    stops = np.cumsum(counts)
    total = int(counts.sum())
    for first in range(0, total, _CHUNK_PIECES):
        pieces = np.arange(first, min(first + _CHUNK_PIECES, total))
        owners = stops.searchsorted(pieces, side="right")
        offsets = (pieces - stops[owners] + counts[owners]) * limit
        yield starts[owners] + offsets, np.minimum(sizes[owners] - offsets, limit)


class Packer:
    """Best-fit packing among neighbours.

    A row takes pieces in stored order until one does not fit. Its gap is then filled with the
    largest that do, from the first `LOOKAHEAD` that are still waiting; the earliest wins a tie.
    When none fits, the next row starts. So any run of rows is nearly one run of the corpus.

    Here the 5 does not fit after the 6, so the 4 is brought forward:

    >>> Packer(10).add(np.array([0, 100, 200, 300]), np.array([6, 5, 3, 4]), is_last=True)
    (array([  0, 300, 100, 200]), array([6, 4, 5, 3]), array([0, 2]))
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._room = 0
        self._starts = self._sizes = np.empty(0, np.int64)

    def add(self, starts: Ints, sizes: Ints, *, is_last: bool = False) -> tuple[Ints, Ints, Ints]:
        """Return the starts and sizes of the pieces now placed, and which of them open a row."""
        starts, sizes = np.r_[self._starts, starts], np.r_[self._sizes, sizes]
        placed, openers = self._place(sizes, is_last)
        self._starts, self._sizes = np.delete(starts, placed), np.delete(sizes, placed)
        return starts[placed], sizes[placed], openers

    def _place(self, sizes: Ints, is_last: bool) -> tuple[Ints, Ints]:
        # One integer holds a piece's size and number, and sorts the best fit last.
        keys = (sizes << _NUMBER_BITS | (_LAST_NUMBER - np.arange(len(sizes)))).tolist()
        waiting: list[int] = sizes.tolist()  # 0 once placed.
        if is_last:
            keys += [(self._capacity + 1) << _NUMBER_BITS] * (LOOKAHEAD - 1)  # These never fit.
        candidates = sorted(keys[: LOOKAHEAD - 1])
        placed: list[int] = []
        openers: list[int] = []
        room, oldest = self._room, 0
        for newcomer in islice(keys, LOOKAHEAD - 1, None):
            insort(candidates, newcomer)
            while not waiting[oldest]:
                oldest += 1
            if waiting[oldest] <= room:
                number = oldest
                del candidates[bisect_left(candidates, keys[oldest])]
            elif fitting := bisect_left(candidates, (room + 1) << _NUMBER_BITS):
                number = _LAST_NUMBER - (candidates.pop(fitting - 1) & _LAST_NUMBER)
            else:
                openers.append(len(placed))
                number, room = oldest, self._capacity
                del candidates[bisect_left(candidates, keys[oldest])]
            placed.append(number)
            room -= waiting[number]
            waiting[number] = 0
        self._room = room
        return np.array(placed, np.int64), np.array(openers, np.int64)
