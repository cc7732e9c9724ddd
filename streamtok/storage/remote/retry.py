"""Times a store's requests: how many run at once, and when one is hedged or given up.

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

from streamtok.storage.failures import Patience, TransientError, diagnose
from streamtok.storage.files import Store, Traffic

T = TypeVar("T")

LOGGING_IN_S = 15.0  # To find credentials, which may mean running a program or asking a service.
CALL_S = 3.0  # For one request that another library makes.
_LEAST_SILENCE_S = 2.0
_SLOWEST_BYTES_PER_S = 1024  # Less is a drip, which would keep a request alive for ever.
_TICK_S, _LONGEST_TICK_S = 0.025, 0.05
_REMEMBERED_SHARE = 0.99  # One slow answer is forgotten after a few hundred quick ones.
_MOST_HEDGES = 2
_FEWEST, _AT_FIRST = 16, 32
_SMALL_BYTES, _SMALL_AT_FIRST = 64 << 10, 128
_MOST_BYTES_IN_FLIGHT = 64 << 20
_OVERDUE_AT_FIRST_S, _OVERDUE_SOONEST_S = 0.5, 0.05
_HEDGE_SHARE = 0.02
_MOST_HEDGE_CREDIT_BYTES = 16 << 20

current_attempt: ContextVar["Attempt[Any]"] = ContextVar("attempt")


class Retrier(Patience):
    def __init__(self, store: Store, traffic: Traffic, congestion: "Congestion") -> None:
        super().__init__(store, traffic)
        self._congestion = congestion
        self._attempts: set[Attempt[Any]] = set()
        self._allowed_s = _LEAST_SILENCE_S
        self._is_ticking = False

    def run(self, request: Callable[[], Awaitable[T]], path: str, size: int = 0) -> Awaitable[T]:
        """Give a read's `size`, so that it is hedged and its latency is learnt from."""
        return self.repeat(partial(self._try, request, path, size))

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
            # Its task, and any connection that it opened, remember it. They must not hold a reply.
            del self._request, self._timeout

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


class Congestion:
    """Learns from a store's latency how many reads to keep in flight, and which ones to hedge.

    While more requests at once cost little extra latency, the store and the link have room and the
    limit grows. Once latency doubles, requests are only queueing somewhere, and it shrinks. In
    between it only creeps up: wide swings open connections, and make Python collect garbage more
    often. This is bookkeeping only: it is told what happened and never looks at a clock.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._fewest = min(_FEWEST, most)
        self.limit = min(_AT_FIRST, most)
        self._limit_for_small = min(_SMALL_AT_FIRST, most)
        self._in_flight = self._bytes_in_flight = 0
        self._was_full = False
        self._latencies_s: list[float] = []
        self._round_bytes = 0
        self._unloaded_s = math.inf
        self._overdue_s = _OVERDUE_AT_FIRST_S
        self._usual_bytes = 256 << 10
        self._hedge_credit_bytes = 0.0

    def try_start(self, size: int) -> bool:
        """Take a place for a read, if there is one."""
        self._was_full |= self._in_flight >= self.limit
        # Small reads, such as the headers of a corpus that is being opened, hardly load a link.
        limit = self._limit_for_small if size <= _SMALL_BYTES else self.limit
        if self._in_flight >= limit or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
            return False
        self._in_flight += 1
        self._bytes_in_flight += size
        return True

    def finish(self, size: int) -> None:
        self._in_flight -= 1
        self._bytes_in_flight -= size

    def overdue_s(self, size: int) -> float:
        """How long a read may take before it stands out."""
        return self._overdue_s * max(1.0, size / self._usual_bytes)

    def try_hedge(self, size: int, num_overdue: int) -> bool:
        """Allow a second request, unless the whole store is slow or hedges have had their share."""
        if self._hedge_credit_bytes < 0 or num_overdue > max(4, self.limit // 8):
            return False
        self._hedge_credit_bytes -= size
        return True

    def record(self, size: int, latency_s: float) -> None:
        """Note how long an attempt took: infinitely long, if it failed."""
        if latency_s < math.inf:
            credit = self._hedge_credit_bytes + _HEDGE_SHARE * size
            self._hedge_credit_bytes = min(credit, _MOST_HEDGE_CREDIT_BYTES)
        self._latencies_s.append(latency_s)
        self._round_bytes += size
        if len(self._latencies_s) >= self.limit:
            self._adapt(sorted(self._latencies_s))
            self._latencies_s, self._round_bytes, self._was_full = [], 0, False

    def _adapt(self, latencies_s: list[float]) -> None:
        median_s = latencies_s[len(latencies_s) // 2]
        # At the lowest limit the delay is not of our making, so it becomes the new normal.
        if median_s < self._unloaded_s or self.limit == self._fewest:
            self._unloaded_s = median_s
        if median_s >= 2 * self._unloaded_s:
            self.limit = max(self._fewest, self.limit * 3 // 4)
        elif self._was_full:
            step = self.limit if median_s < 1.5 * self._unloaded_s else 2
            self.limit = min(self._most, self.limit + step)
        self._limit_for_small = self.limit
        if answered_s := [latency_s for latency_s in latencies_s if latency_s < math.inf]:
            self._overdue_s = max(_OVERDUE_SOONEST_S, 2 * answered_s[len(answered_s) * 9 // 10])
            self._usual_bytes = self._round_bytes // len(latencies_s)
