"""Queues between threads. They signal by `SimpleQueue`, which is quick and safe in a finalizer."""

import asyncio
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

import anyio

from streamtok.concurrency.tasks import map_concurrently
from streamtok.concurrency.threads import in_thread, resolve, root_cause

T = TypeVar("T")


class Empty(Exception):
    """Not `queue.Empty`, which a user's stage might raise."""


class Handoff(Generic[T]):
    """A queue to one reader, plain or async. Iterating over it raises the errors that it holds.

    Waiting and taking are separate, so a wait that is cancelled loses nothing. It has no bound of
    its own: whoever fills it takes `Credits`, or from a `Budget`, first.
    """

    def __init__(self) -> None:
        self.items: deque[T | BaseException] = deque()
        self.is_closed = False
        self._is_abandoned = False
        self._signal: SimpleQueue[None] = SimpleQueue()
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def is_ready(self) -> bool:
        return bool(self.items) or self.is_closed

    def put(self, item: T | BaseException) -> None:
        self.items.append(item)
        if self._is_abandoned:
            self.items.clear()
        self._wake()

    async def fill(self, items: AsyncIterable[T]) -> None:
        """Put all these items, then the error that ended them if there was one, and close."""
        try:
            async for item in items:
                self.put(item)
                del item
        except BaseException as error:
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.put(error)
        self.close()

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    def abandon(self) -> None:
        """Close, and let go of what it holds and of whatever is still put."""
        self._is_abandoned = True
        self.items.clear()
        self.close()

    def wait(self) -> None:
        while not (self.items or self.is_closed):
            self._signal.get()

    async def wait_async(self) -> None:
        while not self.is_ready:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.add(waiter)
            try:
                if not self.is_ready:
                    await waiter
            finally:
                self._waiters.discard(waiter)

    def take(self) -> T:
        """Return the next item or raise the next error. With neither, raise `Empty`."""
        try:
            item = self.items.popleft()
        except IndexError:
            raise Empty from None
        try:
            if isinstance(item, BaseException):
                raise item
            return item
        finally:
            del item  # An error and its traceback would keep each other alive.

    def __iter__(self) -> Iterator[T]:
        with contextlib.suppress(Empty):
            while True:
                self.wait()
                yield self.take()

    async def __aiter__(self) -> AsyncIterator[T]:
        with contextlib.suppress(Empty):
            while True:
                await self.wait_async()
                yield self.take()

    def _wake(self) -> None:
        if self._signal.empty():
            self._signal.put(None)
        for waiter in list(self._waiters):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(resolve, waiter, None)


class Credits:
    """A semaphore in amounts, that one thread at a time takes from and any gives back to."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._released: SimpleQueue[int] = SimpleQueue()
        self.release = self._released.put
        self.is_closed = False

    def acquire(self, amount: int) -> bool:
        """Wait for that many. Return False once closed."""
        while self._free < amount and not self.is_closed:
            self._free += self._released.get()
        self._free -= amount
        return not self.is_closed

    def close(self) -> None:
        self.is_closed = True
        self.release(0)


class Countdown:
    def __init__(self, count: int) -> None:
        self._left, self._lock = count, threading.Lock()

    def count_down(self, count: int) -> bool:
        """Return whether that was the end. Of threads that get there together, one is told so."""
        with self._lock:
            self._left -= count
            return self._left == 0


async def work_in_order(
    works: Iterator[Callable[[], Iterable[T | BaseException]]], threads: int, out: Handoff[T]
) -> None:
    """Have threads draw work in turn, and put what each returns or raises into `out`, in order.

    The event loop takes no part: a trip through it would cost as much as making a batch. It
    closes `out` at the end. If it is cancelled, the caller must make `works` end.
    """
    drawing, passing, numbers, due = threading.Lock(), threading.Lock(), itertools.count(), 0
    early: dict[int, Iterable[T | BaseException]] = {}

    def serve() -> None:
        nonlocal due
        while True:
            try:
                with drawing:
                    number = next(numbers)
                    work = next(works, None)
                if work is None:
                    return
                early[number] = work()
            except BaseException as error:
                early[number] = [root_cause(error)]
            work = None  # Or a waiting thread would keep its batches alive.
            with passing:
                while due in early:
                    deque(map(out.put, early.pop(due)), maxlen=0)
                    due += 1

    async def start(_: int) -> None:
        await in_thread(serve, contextlib.nullcontext(), name="batch")

    await map_concurrently(start, range(threads), at_once=threads)
    out.close()
