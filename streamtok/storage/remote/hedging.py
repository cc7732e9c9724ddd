"""Sends a request again when it drags on, and takes whichever reply comes first."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable

from streamtok.storage.files import Traffic
from streamtok.storage.remote.congestion import Congestion

_MOST_HEDGES = 2


class Race:
    """One attempt at a read. Nearly all end in time, so those cost a timer and no task."""

    def __init__(
        self,
        request: Callable[[], Awaitable[memoryview]],
        size: int,
        congestion: Congestion,
        traffic: Traffic,
    ) -> None:
        self._request = request
        self._size = size
        self._congestion = congestion
        self._traffic = traffic
        self._loop = asyncio.get_running_loop()
        self._is_overdue = False
        self._hedges: list[asyncio.Task[None]] = []
        self._reply: memoryview | None = None

    async def run(self) -> memoryview:
        started, latency_s = self._loop.time(), math.inf
        self._set_timer()
        try:
            try:
                async with asyncio.timeout(None) as self._first:
                    self._reply = await self._request()
            except TimeoutError:
                if self._reply is None:
                    raise
            latency_s = self._loop.time() - started
            return self._reply
        finally:
            self._timer.cancel()
            while self._hedges:
                self._hedges.pop().cancel()
            self._congestion.overdue -= self._is_overdue
            self._congestion.record(self._size, latency_s)

    def _set_timer(self) -> None:
        self._timer = self._loop.call_later(self._congestion.overdue_s(self._size), self._overdue)

    def _overdue(self) -> None:
        # Hedging waits for a second timeout: the first may only mean that this process was
        # paused, and the reply is already in the socket.
        if not self._is_overdue:
            self._is_overdue = True
            self._congestion.overdue += 1
        elif len(self._hedges) < _MOST_HEDGES and self._congestion.try_hedge(self._size):
            self._traffic.requests += 1
            self._traffic.hedges += 1
            self._hedges.append(self._loop.create_task(self._hedge()))
        self._set_timer()

    async def _hedge(self) -> None:
        with contextlib.suppress(Exception):  # A lasting failure will meet the first request too.
            self._reply = await self._request()
            self._first.reschedule(0)
