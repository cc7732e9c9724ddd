"""Event loops on private threads, and the ordered, bounded maps that run on them.

Every thread started here ends when its owner stops it, or at interpreter exit. Errors come out as
themselves, never inside an `ExceptionGroup`.
"""

import asyncio
import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

import anyio
import anyio.to_thread
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

T = TypeVar("T")
U = TypeVar("U")

# A call stuck in the kernel or in user code cannot be interrupted, so it is left behind.
_WORKER_GRACE_S = 0.5
_JOIN_TIMEOUT_S = 0.9

_made: "weakref.WeakSet[LoopThread]" = weakref.WeakSet()
_running: set["LoopThread"] = set()
_workers: ContextVar["weakref.WeakSet[threading.Thread]"] = ContextVar("streamtok_workers")


class LoopThread:
    """Runs one coroutine function on an event loop and a thread of its own."""

    def __init__(self, main: Callable[[], Awaitable[object]], *, name: str) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._scope: anyio.CancelScope | None = None
        self._stopping = False
        self._started: Future[None] = Future()
        self.is_inherited = False
        """Whether this is a copy in a forked child, where the thread does not exist."""
        _made.add(self)
        self._thread = threading.Thread(target=self._run, args=(main,), name=name, daemon=True)

    def start(self) -> None:
        """Start, or raise what kept the loop from starting, such as a lack of descriptors."""
        try:
            self._thread.start()
            self._started.result()
        except BaseException:
            self.stop()
            raise

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the loop, if that is still running. Safe from any thread."""
        if self._loop is not None and not self.is_inherited:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Cancel the coroutine without waiting. Safe from any thread and from a finalizer."""
        self._stopping = True
        if self._scope is not None:
            self.call_soon(self._scope.cancel)

    def join(self) -> None:
        """Wait, for under a second, until the thread and its workers have ended."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self, main: Callable[[], Awaitable[object]]) -> None:
        workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

        async def root() -> None:
            _workers.set(workers)
            self._loop = asyncio.get_running_loop()
            with anyio.CancelScope() as self._scope:
                self._started.set_result(None)
                if not self._stopping:
                    await main()

        _running.add(self)
        try:
            with asyncio.Runner() as runner:
                runner.run(root())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            deadline = time.monotonic() + _WORKER_GRACE_S
            for worker in list(workers):
                worker.join(max(0.0, deadline - time.monotonic()))
            _running.discard(self)


def _note_fork() -> None:
    for loop in _made:
        loop.is_inherited = True


os.register_at_fork(after_in_child=_note_fork)


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside a torch call when the interpreter ends aborts the process.
    loops = list(_running)
    for loop in loops:
        loop.stop()
    for loop in loops:
        loop.join()


def run_blocking(main: Callable[[], Awaitable[T]]) -> T:
    """Run a coroutine function to its end, even if the caller is inside a running event loop."""
    outcome: Future[T] = Future()

    async def report() -> None:
        try:
            outcome.set_result(await main())
        except BaseException as error:
            outcome.set_exception(root_cause(error))

    thread = LoopThread(report, name="streamtok-io")
    try:
        thread.start()
        return outcome.result()
    finally:
        thread.stop()
        thread.join()


async def in_thread(work: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
    """Run blocking `work` on a worker thread. If cancelled, return at once and let it run on."""
    workers = _workers.get(None)

    def tracked() -> T:
        if workers is not None:
            workers.add(threading.current_thread())
        return work()

    return await anyio.to_thread.run_sync(tracked, abandon_on_cancel=True, limiter=limiter)


class OwnThreads:
    """Runs blocking work on the same few threads, which start when they are first needed.

    malloc keeps freed memory for each thread apart. Large arrays made on whichever of anyio's
    threads is idle would soon be held several times over.
    """

    def __init__(self, most: int, *, name: str) -> None:
        self._most = most
        self._name = name
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished = 0

    async def run(self, work: Callable[[], T]) -> T:
        """If cancelled, return at once and let the work run on."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        outcome: Future[T] = Future()

        def job() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

        self._unfinished += 1
        if len(self._threads) < min(self._unfinished, self._most):
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
            _workers.get().add(thread)
        self._jobs.put(job)
        await finished.wait()
        self._unfinished -= 1
        return outcome.result()

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or an idle thread would keep the last result alive.


def root_cause(error: BaseException) -> BaseException:
    """Unwrap task groups, preferring the real failure to the broken streams it left behind."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    echoes = (anyio.BrokenResourceError, anyio.ClosedResourceError, asyncio.CancelledError)
    return min(map(root_cause, error.exceptions), key=lambda cause: isinstance(cause, echoes))


async def map_concurrently(
    work: Callable[[T], Awaitable[U]], items: Iterable[T], *, at_once: int
) -> list[U]:
    """Return `work(item)` for each item, in order. The first failure cancels the rest."""
    pending = list(items)
    results: dict[int, U] = {}
    queue = enumerate(pending)

    async def drain() -> None:
        for index, item in queue:
            results[index] = await work(item)

    failure = None
    if min(at_once, len(pending)) <= 1:
        await drain()
    else:
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(at_once, len(pending))):
                    tasks.start_soon(drain)
        except BaseExceptionGroup as group:
            failure = root_cause(group)
    if failure is not None:
        raise failure
    return [results[index] for index in range(len(pending))]


@dataclass(frozen=True)
class Failure:
    """An error travelling down a stream in place of an item, so that earlier items still arrive."""

    error: BaseException


async def map_in_order(
    work: Callable[[T], Awaitable[U]],
    inbox: MemoryObjectReceiveStream[T | Failure],
    outbox: MemoryObjectSendStream[U | Failure],
    *,
    ahead: int,
    isolated: bool = False,
) -> None:
    """Work on up to `ahead` items at once and send the results, or failures, in input order.

    Users' code is `isolated`: it gets a task and a context for each item.
    """
    receiving, last_sent = asyncio.Lock(), asyncio.Event()
    last_sent.set()

    async def outcome_of(item: T | Failure) -> U | Failure:
        try:
            return item if isinstance(item, Failure) else await work(item)
        except asyncio.CancelledError as error:
            # Swallowing one that `work` raised by itself would lose the item and stall the rest.
            await anyio.lowlevel.checkpoint_if_cancelled()
            return Failure(error)
        except BaseException as error:
            return Failure(root_cause(error))

    async def work_through() -> None:
        nonlocal last_sent
        while True:
            async with receiving:  # Else a task could wake with its item after a later one has.
                try:
                    item = await inbox.receive()
                except anyio.EndOfStream:
                    return
                previous_sent, sent = last_sent, asyncio.Event()
                last_sent = sent
            working = outcome_of(item)
            outcome = await (asyncio.create_task(working) if isolated else working)
            await previous_sent.wait()
            await outbox.send(outcome)
            sent.set()
            del item, working, outcome  # Or an idle task would keep them alive.

    # Lasting tasks: starting one for each item would hold the GIL for longer than all the rest.
    with inbox, outbox:
        async with anyio.create_task_group() as tasks:
            for _ in range(ahead):
                tasks.start_soon(work_through)


class Budget:
    """A semaphore that is taken and given back in amounts, by one taker at a time."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._released = asyncio.Event()

    async def acquire(self, amount: int) -> None:
        while self.used + amount > self.total:
            self._released.clear()
            await self._released.wait()
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount
        self._released.set()
