"""Event loops on private threads, their worker threads, and stages joined by bounded queues.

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
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")
U = TypeVar("U")
Work: TypeAlias = Callable[[], Awaitable[T]]
# A result or an error. Futures refuse some errors, and mistake others for their own cancellation.
_Outcome: TypeAlias = "asyncio.Future[tuple[Any, BaseException | None]]"

# A call stuck in the kernel or in user code cannot be interrupted, so it is left behind.
_WORKER_GRACE_S = 0.5
_JOIN_TIMEOUT_S = 0.9
_MOST_THREADS = 40

_made: "weakref.WeakSet[LoopThread]" = weakref.WeakSet()
_running: set["LoopThread"] = set()
_workers: ContextVar["_Workers"] = ContextVar("streamtok_workers")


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
        workers = _Workers()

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
            workers.close(_WORKER_GRACE_S)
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


async def in_thread(
    work: Callable[[], T], limiter: AbstractAsyncContextManager[Any] | None = None
) -> T:
    """Run blocking `work` on a worker thread. If cancelled, return at once and let it run on."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    workers = _workers.get(None)
    if workers is None or workers.is_closed:  # On somebody else's loop.
        with contextlib.closing(_Workers()) as workers:
            async with limiter or workers.limiter:
                return _unwrap(await workers.start(work))
    async with limiter or workers.limiter:
        return _unwrap(await workers.start(work))


class _Workers:
    """One loop's threads. The last to finish goes next, since malloc keeps memory for each."""

    def __init__(self) -> None:
        self.limiter = asyncio.Semaphore(_MOST_THREADS)
        self.is_closed = False
        self._threads: dict[threading.Thread, SimpleQueue[Any]] = {}
        self._idle: list[SimpleQueue[Any]] = []

    def start(self, work: Callable[[], object]) -> _Outcome:
        outcome = asyncio.get_running_loop().create_future()
        if self._idle:
            jobs = self._idle.pop()
        else:
            jobs = SimpleQueue()
            thread = threading.Thread(None, self._serve, "streamtok-worker", (jobs,), daemon=True)
            thread.start()
            self._threads[thread] = jobs
        jobs.put((copy_context(), work, outcome))
        return outcome

    def close(self, grace_s: float = 0.0) -> None:
        self.is_closed, deadline = True, time.monotonic() + grace_s
        for jobs in self._threads.values():
            jobs.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _serve(self, jobs: SimpleQueue[Any]) -> None:
        while (job := jobs.get()) is not None:
            context, work, outcome = job
            result: tuple[Any, BaseException | None]
            try:
                result = context.run(work), None
            except BaseException as error:
                result = None, error
            self._idle.append(jobs)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                outcome.get_loop().call_soon_threadsafe(resolve, outcome, result)
            del job, context, work, outcome, result  # Or an idle thread would keep them alive.


def resolve(future: "asyncio.Future[T]", result: T) -> None:
    if not future.done():
        future.set_result(result)


def _unwrap(outcome: tuple[T, BaseException | None]) -> T:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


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


class Ahead(Generic[T]):
    """A bounded queue: it starts the work that a stage yields, and gives the results in order.

    At most `size` are started and not yet taken. An error takes the place of its result, so all
    earlier ones still arrive. Each work gets a task, and so a context, of its own.
    """

    def __init__(self, tasks: TaskGroup, stage: AsyncGenerator[Work[T], None], size: int) -> None:
        self._tasks = tasks
        self._room = Budget(size)
        self._next = asyncio.get_running_loop().create_future()
        self._outcomes: deque[_Outcome] = deque([self._next])
        tasks.start_soon(self._start_all, stage)

    @property
    def num_done(self) -> int:
        return sum(outcome.done() for outcome in list(self._outcomes))

    @property
    def num_running(self) -> int:
        return max(0, len(self._outcomes) - 1 - self.num_done)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        outcome = await self._outcomes[0]
        self._outcomes.popleft()
        self._room.release(1)
        return cast(T, _unwrap(outcome))

    async def _start_all(self, stage: AsyncGenerator[Work[T], None]) -> None:
        async def start_each() -> None:
            async with contextlib.aclosing(stage):
                async for work in stage:
                    await self._room.acquire(1)
                    self._tasks.start_soon(_settle, self._next, work)
                    self._next = self._next.get_loop().create_future()
                    self._outcomes.append(self._next)
                    del work

        ended = self._next.get_loop().create_future()
        await _settle(ended, start_each)
        resolve(self._next, (None, ended.result()[1] or StopAsyncIteration()))


async def _settle(outcome: _Outcome, work: Work[Any]) -> None:
    try:
        resolve(outcome, (await work(), None))
    except BaseException as error:
        # Go on only if the work raised it by itself, as users' code may do with any error.
        await anyio.lowlevel.checkpoint_if_cancelled()
        if isinstance(error, StopAsyncIteration):  # It would pass for the end of the queue.
            cause, error = error, RuntimeError("A stage or dataset raised StopIteration.")
            error.__cause__ = cause
        resolve(outcome, (None, root_cause(error)))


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
