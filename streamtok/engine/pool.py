"""The pool: one ring of memory that extents are fetched into and batches are gathered from.

Space is handed out and taken back in the same order. A *mark* counts the tokens handed out since
the start, and its remainder by the capacity is an address.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import Budget
from streamtok.corpus import Channel
from streamtok.order import Indices


@dataclass
class Lease:
    mark: int
    has_ended: bool = False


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
        self._leases: deque[Lease] = deque()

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

    def lease(self, mark: int) -> Lease:
        """Note work that reads the pool, after which nothing needs what lies before `mark`."""
        self._leases.append(lease := Lease(mark))
        return lease

    def end(self, lease: Lease) -> None:
        """Finish that work. Space is reused only once all earlier work has finished too."""
        lease.has_ended = True
        while self._leases and self._leases[0].has_ended:
            mark = self._leases.popleft().mark
            self._space.release(mark - self._freed)
            self._freed = mark
