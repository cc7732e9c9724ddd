"""The pool: one ring of memory that extents are fetched into and batches are gathered from.

Space is handed out and taken back in the same order. A *mark* counts the tokens handed out since
the start, and its remainder by the capacity is an address.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import Budget
from streamtok.corpus import Channel
from streamtok.order import Indices


class Pool:
    def __init__(self, capacity: int, dtype: np.dtype[Any], channels: Sequence[Channel]) -> None:
        self.capacity = max(1, capacity)
        self.channels: dict[Channel, NDArray[Any]] = {
            channel: np.empty(self.capacity, dtype if channel == "tokens" else np.uint8)
            for channel in channels
        }
        self.laid_out = 0
        self._space = Budget(self.capacity)
        self._claimed = 0
        self._freed = 0
        self._freed_early: dict[int, int] = {}

    @property
    def used_bytes(self) -> int:
        return self._space.used * sum(values.itemsize for values in self.channels.values())

    def fits(self, lengths: Indices) -> bool:
        """Whether these extents can all be held at once, wherever in the ring they fall."""
        return int(lengths.sum() + lengths.max(initial=0)) <= self.capacity

    def lay_out(self, lengths: Indices) -> Indices:
        """Give a mark to each of some extents that fit, such that none runs off the ring's end."""
        stops = self.laid_out + np.cumsum(lengths)
        ring_end = (self.laid_out // self.capacity + 1) * self.capacity
        if (first_over := int(np.searchsorted(stops, ring_end, side="right"))) < len(stops):
            stops[first_over:] += ring_end - (stops[first_over] - lengths[first_over])
        self.laid_out = int(stops.max(initial=self.laid_out))
        return stops - lengths

    async def claim(self, mark: int) -> None:
        """Wait until everything before `mark` may be written."""
        await self._space.acquire(mark - self._claimed)
        self._claimed = mark

    def free(self, start: int, stop: int) -> None:
        """Give back the space between two marks. It is reused once all before it is back too."""
        if stop > start:
            self._freed_early[start] = stop
        while self._freed in self._freed_early:
            stop = self._freed_early.pop(self._freed)
            self._space.release(stop - self._freed)
            self._freed = stop
