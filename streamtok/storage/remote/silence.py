"""Gives up a request whose connection has fallen silent, however much it asked for.

One ticking timer watches all of a store's requests, which costs less than a timer for each. A late
tick counts for little, so time that this process spent paused, or waiting for the GIL, is not
blamed on the store.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")

LEAST_SILENCE_S = 2.0
LOGGING_IN_S = 15.0  # To find credentials, which may mean running a program or asking a service.
CALL_S = 3.0  # For one request that another library makes.
_SLOWEST_BYTES_PER_S = 1024  # Less is a drip, which would keep a request alive for ever.
_TICK_S, _LONGEST_TICK_S = 0.025, 0.05
_REMEMBERED_SHARE = 0.99  # One slow answer is forgotten after a few hundred quick ones.


class Attempt(Generic[T]):
    """One try at a request."""

    def __init__(self, request: Callable[[], Awaitable[T]]) -> None:
        self._request = request
        self._timeout = asyncio.timeout(None)
        self.allowed_s = self.most_excused_s = LEAST_SILENCE_S
        self.silent_s = self.longest_silent_s = self.excused_s = 0.0
        self.fell_silent = False

    async def run(self) -> T:
        async with self._timeout:
            return await self._request()

    def hear(self, nbytes: int) -> None:
        """Note that bytes of the reply have come."""
        if self.silent_s:
            self.silent_s = max(0.0, self.silent_s - nbytes / _SLOWEST_BYTES_PER_S)

    def tick(self, elapsed_s: float) -> None:
        self.silent_s += elapsed_s
        self.longest_silent_s = max(self.longest_silent_s, self.silent_s - self.excused_s)
        if self.silent_s - self.excused_s >= self.allowed_s:
            self.fell_silent = True
            self._interrupt()

    def _interrupt(self) -> None:
        """Make `run` raise `TimeoutError`."""
        if not self._timeout.expired():
            self._timeout.reschedule(0)


current_attempt: ContextVar[Attempt[Any] | None] = ContextVar("attempt", default=None)


@contextlib.contextmanager
def excused(seconds: float) -> Iterator[None]:
    """Allow more time for work whose progress cannot be seen, such as another library's."""
    attempt = current_attempt.get()
    assert attempt is not None
    attempt.excused_s = min(seconds, attempt.most_excused_s)
    yield
    attempt.excused_s = attempt.silent_s = 0.0


class Watch:
    """Ticks for the attempts that are under way, and learns how long the store takes to answer."""

    def __init__(self) -> None:
        self.allowed_s = LEAST_SILENCE_S
        self._loop = asyncio.get_running_loop()
        self._attempts: set[Attempt[Any]] = set()
        self._is_ticking = False

    def add(self, attempt: Attempt[Any]) -> None:
        self._attempts.add(attempt)
        if not self._is_ticking:
            self._set_timer()

    def remove(self, attempt: Attempt[Any]) -> None:
        self._attempts.remove(attempt)
        if not attempt.fell_silent:  # A store that is slow to answer is no dead one.
            remembered_s = self.allowed_s * _REMEMBERED_SHARE
            self.allowed_s = max(LEAST_SILENCE_S, remembered_s, 2 * attempt.longest_silent_s)

    def _set_timer(self) -> None:
        self._is_ticking = True
        self._loop.call_later(_TICK_S, self._tick, self._loop.time())

    def _tick(self, since: float) -> None:
        elapsed_s = min(self._loop.time() - since, _LONGEST_TICK_S)
        self._is_ticking = False
        for attempt in self._attempts:
            attempt.tick(elapsed_s)
        if self._attempts:
            self._set_timer()
