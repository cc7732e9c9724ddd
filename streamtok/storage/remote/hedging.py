"""Sends a request again when it drags on, and takes whichever reply comes first."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable

from streamtok.storage.files import Traffic
from streamtok.storage.remote.congestion import Congestion
from streamtok.storage.remote.silence import Attempt, current_attempt

_MOST_HEDGES = 2


class Race(Attempt[memoryview]):
    """One attempt at a read. Nearly all end in time, so those cost no timer and no task."""

    def __init__(
        self,
        request: Callable[[], Awaitable[memoryview]],
        size: int,
        congestion: Congestion,
        traffic: Traffic,
    ) -> None:
        super().__init__(request)
        self._size = size
        self._congestion = congestion
        self._traffic = traffic
        self._due_in_s = congestion.overdue_s(size)
        self._is_overdue = False
        self._hedges: list[asyncio.Task[None]] = []
        self._reply: memoryview | None = None

    async def run(self) -> memoryview:
        started, latency_s = time.monotonic(), math.inf
        try:
            try:
                async with self._timeout:
                    self._reply = await self._request()
            except TimeoutError:
                if self._reply is None:
                    raise
            latency_s = time.monotonic() - started
            return self._reply
        finally:
            while self._hedges:
                self._hedges.pop().cancel()
            self._congestion.overdue -= self._is_overdue
            self._congestion.record(self._size, latency_s)

    def tick(self, elapsed_s: float) -> None:
        super().tick(elapsed_s)
        self._due_in_s -= elapsed_s
        if self._due_in_s > 0:
            return
        self._due_in_s = self._congestion.overdue_s(self._size)
        # Hedging waits for a second time, when it is known whether all reads are slow or this one.
        if not self._is_overdue:
            self._is_overdue = True
            self._congestion.overdue += 1
        elif len(self._hedges) < _MOST_HEDGES and self._congestion.try_hedge(self._size):
            self._traffic.requests += 1
            self._traffic.hedges += 1
            self._hedges.append(asyncio.create_task(self._hedge()))

    async def _hedge(self) -> None:
        current_attempt.set(self)
        with contextlib.suppress(Exception):  # A lasting failure will meet the first request too.
            self._reply = await self._request()
            self._interrupt()
