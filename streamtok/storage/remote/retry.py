"""Makes a remote request until it succeeds, fails for good, or the store's patience runs out.

An attempt is given up once it falls silent, however much it asked for, and a read that drags on is
sent again beside itself. One ticking timer watches all of a store's attempts, which costs less than
a timer for each. A late tick counts for little, so time that this process spent paused, or waiting
for the GIL, is not blamed on the store.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

from streamtok.storage.files import Store, Traffic
from streamtok.storage.patience import Patience, TransientError
from streamtok.storage.remote.congestion import Congestion
from streamtok.storage.remote.failures import diagnose

T = TypeVar("T")

LOGGING_IN_S = 15.0  # To find credentials, which may mean running a program or asking a service.
CALL_S = 3.0  # For one request that another library makes.
_LEAST_SILENCE_S = 2.0
_SLOWEST_BYTES_PER_S = 1024  # Less is a drip, which would keep a request alive for ever.
_TICK_S, _LONGEST_TICK_S = 0.025, 0.05
_REMEMBERED_SHARE = 0.99  # One slow answer is forgotten after a few hundred quick ones.
_MOST_HEDGES = 2

current_attempt: ContextVar["Attempt[Any]"] = ContextVar("attempt")


class Retrier:
    def __init__(self, store: Store, traffic: Traffic, congestion: Congestion) -> None:
        self._congestion = congestion
        self._store = store
        self._traffic = traffic
        self._patience = Patience(store, traffic)
        self._attempts: set[Attempt[Any]] = set()
        self._allowed_s = _LEAST_SILENCE_S
        self._is_ticking = False

    def run(self, request: Callable[[], Awaitable[T]], path: str, size: int = 0) -> Awaitable[T]:
        """Give a read's `size`, so that it is hedged and its latency is learnt from."""
        return self._patience.repeat(partial(self._try, request, path, size))

    async def _try(
        self, request: Callable[[], Awaitable[T]], path: str, size: int, waited_s: float
    ) -> T:
        # Each silence lets the next be twice as long, so that a slow store is slow, not fatal.
        left_s = max(self._store.patience_s - waited_s, _LEAST_SILENCE_S)
        attempt = Attempt(request, size, min(self._allowed_s + waited_s, left_s))
        self._traffic.requests += 1
        self._attempts.add(attempt)
        self._keep_ticking()
        started, latency_s = time.monotonic(), math.inf
        try:
            reply = await attempt.run()
            latency_s = time.monotonic() - started
            # A store that is slow to answer is no dead one.
            remembered_s = self._allowed_s * _REMEMBERED_SHARE
            self._allowed_s = max(_LEAST_SILENCE_S, remembered_s, 2 * attempt.longest_silent_s)
            return reply
        except Exception as error:
            failure = diagnose(error, self._store, path)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # It came from inside a library. A task group would take it for a quiet success.
            failure = TransientError("the request was interrupted")
        finally:
            self._attempts.remove(attempt)
            if size:
                self._congestion.record(size, latency_s)
        # Raised out here, where Python does not attach the original as its context.
        failure.__context__ = None
        if isinstance(failure, TransientError):
            failure.path, failure.lost_s = path, attempt.age_s
            raise failure
        raise self._store.with_note(failure)

    def _keep_ticking(self) -> None:
        if self._attempts and not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_S, self._tick, time.monotonic())

    def _tick(self, since: float) -> None:
        elapsed_s = min(time.monotonic() - since, _LONGEST_TICK_S)
        for attempt in self._attempts:
            attempt.tick(elapsed_s)
        overdue_s = self._congestion.overdue_s
        late = [read for read in self._attempts if read.size and read.age_s > overdue_s(read.size)]
        for read in late:
            # Hedging waits as long again, when it is known whether all reads are slow or this one.
            is_due = read.age_s > (2 + len(read.hedges)) * overdue_s(read.size)
            may_hedge = is_due and len(read.hedges) < _MOST_HEDGES
            if may_hedge and self._congestion.try_hedge(read.size, len(late)):
                self._traffic.requests += 1
                self._traffic.hedges += 1
                read.hedges.append(asyncio.create_task(read.hedge()))
        self._is_ticking = False
        self._keep_ticking()


class Attempt(Generic[T]):
    """One try at a request. Nearly all end in time, so those cost no timer and no task."""

    def __init__(self, request: Callable[[], Awaitable[T]], size: int, allowed_s: float) -> None:
        self.size = size
        self.age_s = self.silent_s = self.longest_silent_s = 0.0
        self.hedges: list[asyncio.Task[None]] = []
        self._request = request
        self._allowed_s = allowed_s
        self._timeout = asyncio.timeout(None)
        self._hedged_replies: list[T] = []

    async def run(self) -> T:
        current_attempt.set(self)
        try:
            async with self._timeout:
                return await self._request()
        except TimeoutError:
            if self._hedged_replies:
                return self._hedged_replies.pop()
            raise TransientError(f"no answer for {self.age_s:.0f} s") from None
        finally:
            while self.hedges:
                self.hedges.pop().cancel()

    async def hedge(self) -> None:
        current_attempt.set(self)
        with contextlib.suppress(Exception):  # A lasting failure will meet the first request too.
            self._hedged_replies.append(await self._request())
            self._interrupt()

    def hear(self, nbytes: int) -> None:
        """Note that bytes of the reply have come."""
        if self.silent_s:
            self.silent_s = max(0.0, self.silent_s - nbytes / _SLOWEST_BYTES_PER_S)

    def tick(self, elapsed_s: float) -> None:
        self.age_s += elapsed_s
        self.silent_s += elapsed_s
        self.longest_silent_s = max(self.longest_silent_s, self.silent_s)
        if self.silent_s >= self._allowed_s:
            self._interrupt()

    def _interrupt(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(0)


@contextlib.contextmanager
def excused(seconds: float) -> Iterator[None]:
    """Allow more time for work whose progress cannot be seen, such as another library's."""
    attempt = current_attempt.get()
    attempt.silent_s = -seconds
    yield
    attempt.silent_s = 0.0
