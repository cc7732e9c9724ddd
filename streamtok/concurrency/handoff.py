"""Queues between stages, what bounds them, and how work fills them in order.

Threads signal by `SimpleQueue`, which is quick and safe in a finalizer.
"""

import asyncio
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Generic, TypeVar, cast

import anyio

from streamtok.concurrency.threads import UNLIMITED, Work, in_thread, resolve, root_cause

T = TypeVar("T")


class Empty(Exception):
    """Not `queue.Empty`, which a user's stage might raise."""


class Handoff(Generic[T]):
    """A queue to one reader, plain or async. Iterating over it raises the errors that it holds.

    Waiting and taking are separate, so a wait that is cancelled loses nothing. It has no bound of
    its own: whoever fills it takes `Credits` first.
    """

    def __init__(self) -> None:
        self.items: deque[T | BaseException] = deque()
        self.is_closed = False
        self.is_abandoned = False
        self._signal: SimpleQueue[None] = SimpleQueue()
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def is_ready(self) -> bool:
        return bool(self.items) or self.is_closed

    def put(self, item: T | BaseException) -> None:
        self.items.append(item)
        if self.is_abandoned:
            self.items.clear()
        self._wake()

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    def abandon(self) -> None:
        """Close, and let go of what it holds and of whatever is still put."""
        self.is_abandoned = True
        self.items.clear()
        self.close()

    def wait(self) -> None:
        while not self.is_ready:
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
    """A semaphore in amounts. One thread or task at a time takes from it, and any gives back."""

    def __init__(self, total: int) -> None:
        self.total, self._taken = total, 0
        self._released: Handoff[int] = Handoff()
        self.release, self.close = self._released.put, self._released.close

    def count_used(self) -> int:
        unseen = sum(cast("deque[int]", self._released.items.copy()))
        return 0 if self._released.is_closed else max(0, self._taken - unseen)

    def acquire(self, amount: int) -> bool:
        """Wait for that many. Return False once closed."""
        while self._lacks(amount):
            self._released.wait()
        self._taken += amount
        return not self._released.is_closed

    async def acquire_async(self, amount: int) -> None:
        await self.wait_for(amount)
        self._taken += amount

    async def wait_for(self, amount: int) -> None:
        while self._lacks(amount):
            await self._released.wait_async()

    def _lacks(self, amount: int) -> bool:
        while self._released.items:
            self._taken -= self._released.take()
        return self._taken + amount > self.total and not self._released.is_closed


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

    async with anyio.create_task_group() as tasks:
        for _ in range(threads):
            tasks.start_soon(partial(in_thread, serve, UNLIMITED, name="batch"))
    out.close()


async def await_in_order(
    works: AsyncGenerator[Work[T], None], at_once: int, out: Handoff[T]
) -> None:
    """Like `work_in_order`, on the event loop. At most `at_once` are begun and not yet put.

    Each work gets a task, and so a context, of its own.
    """
    room = asyncio.Semaphore(at_once)
    begun: deque[list[T | BaseException]] = deque()

    async def run(work: Work[T], result: list[T | BaseException]) -> None:
        result.append(await _result_or_error(work))
        while begun and begun[0]:
            out.put(begun.popleft().pop())
            room.release()

    async def begin_each() -> None:
        async for work in works:
            await room.acquire()
            begun.append([])
            tasks.start_soon(run, work, begun[-1])
            del work

    async with contextlib.aclosing(works), anyio.create_task_group() as tasks:
        error = await _result_or_error(begin_each)
    if error is not None:
        out.put(error)
    out.close()


async def _result_or_error(work: Work[T]) -> T | BaseException:
    try:
        return await work()
    except BaseException as error:
        # Go on only if the work raised it by itself, as users' code may do with any error.
        await anyio.lowlevel.checkpoint_if_cancelled()
        return root_cause(error)
