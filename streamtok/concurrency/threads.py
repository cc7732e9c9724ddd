"""Event loops on private threads, and the tasks and worker threads that run their work.

Every thread started here ends when its owner stops it, or at interpreter exit. Errors come out as
themselves, never inside an `ExceptionGroup`.
"""

import asyncio
import atexit
import contextlib
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

import anyio

T = TypeVar("T")
U = TypeVar("U")
Work: TypeAlias = Callable[[], Awaitable[T]]
# A result or an error. Futures refuse some errors, and mistake others for their own cancellation.
Outcome: TypeAlias = "asyncio.Future[tuple[Any, BaseException | None]]"

# A call stuck in the kernel or in user code cannot be interrupted, so it is left behind.
_WORKER_GRACE_S = 0.5
_JOIN_TIMEOUT_S = 0.9
_MOST_THREADS = 40
UNLIMITED = contextlib.nullcontext()
"""The limiter of a caller that bounds its own calls, which then never queue behind others'."""

_made: WeakSet["LoopThread"] = WeakSet()
_running: set["LoopThread"] = set()
_current: ContextVar["LoopThread"] = ContextVar("streamtok_loop")


class LoopThread:
    """Runs one coroutine function on an event loop and a thread of its own, with workers."""

    def __init__(self, main: Callable[[], Awaitable[object]], *, name: str) -> None:
        # Made here, so that a lack of descriptors is the caller's error.
        self._loop = asyncio.new_event_loop()
        self._scope: anyio.CancelScope | None = None
        self._stopping = False
        self.is_inherited = False
        """Whether this is a copy in a forked child, where the thread does not exist."""
        self.limiter = asyncio.Semaphore(_MOST_THREADS)
        self._workers: dict[threading.Thread, SimpleQueue[Any]] = {}
        self._idle: dict[str, list[SimpleQueue[Any]]] = {}
        self.inner: set[LoopThread] = set()
        """The loops that it or its workers are waiting for. They stop when it does."""
        self._thread = threading.Thread(target=self._run, args=(main,), name=name, daemon=True)
        _made.add(self)

    def start(self) -> None:
        try:
            self._thread.start()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Cancel the coroutine without waiting. Safe from any thread and from a finalizer."""
        self._stopping = True
        if self._scope and not self.is_inherited:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._scope.cancel)
        for loop in [*self.inner]:
            loop.stop()

    def join(self) -> None:
        """Wait, for under a second, until the thread and its workers have ended."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_S)

    def start_work(self, work: Callable[[], object], name: str) -> Outcome:
        """Workers start when they are needed, and the last to finish goes next."""
        outcome = asyncio.get_running_loop().create_future()
        if idle := self._idle.setdefault(name, []):
            jobs = idle.pop()
        else:
            jobs = SimpleQueue()
            worker = threading.Thread(None, _serve, f"streamtok-{name}", (jobs, idle), daemon=True)
            worker.start()
            self._workers[worker] = jobs
        jobs.put((copy_context(), work, outcome))
        return outcome

    def _run(self, main: Callable[[], Awaitable[object]]) -> None:
        async def root() -> None:
            _current.set(self)
            with anyio.CancelScope() as self._scope:
                if not self._stopping:
                    await main()

        _running.add(self)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(root())
        finally:
            deadline = time.monotonic() + _WORKER_GRACE_S
            for jobs in self._workers.values():
                jobs.put(None)
            for worker in self._workers:
                worker.join(max(0.0, deadline - time.monotonic()))
            _running.discard(self)


def _note_fork() -> None:
    # Loops ask at every batch, so they read a flag and not the process's id.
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
    siblings = outer.inner if (outer := _current.get(None)) else set()

    async def report() -> None:
        siblings.add(thread)  # Not sooner: a loop that is stopped before it runs reports nothing.
        try:
            outcome.set_result(await main())
        except BaseException as error:
            outcome.set_exception(root_cause(error))

    thread = LoopThread(report, name="streamtok-io")
    try:
        thread.start()
        return outcome.result()
    finally:
        siblings.discard(thread)
        thread.stop()
        thread.join()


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

    if min(at_once, len(pending)) <= 1:
        return [await work(item) for item in pending]
    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(at_once, len(pending))):
                tasks.start_soon(drain)
    except BaseExceptionGroup as group:
        failure = root_cause(group)
    else:
        return [results[index] for index in range(len(pending))]
    raise failure  # Out here, the group does not become its context.


async def for_each(work: Callable[[T], Awaitable[U]], items: Iterable[T]) -> list[U]:
    """Work on many files side by side, since each takes a round trip or two."""
    return await map_concurrently(work, items, at_once=64)


async def in_thread(
    work: Callable[[], T],
    limiter: AbstractAsyncContextManager[Any] | None = None,
    *,
    name: str = "worker",
) -> T:
    """Run blocking `work` on a thread. If cancelled, return at once and let it run on.

    Work of one `name` stays on the same few threads. malloc keeps freed memory for each thread
    apart, so large arrays that were made on any idle one would soon be held several times over.
    """
    await anyio.lowlevel.checkpoint_if_cancelled()
    if (loop := _current.get(None)) is None:  # On somebody else's loop.
        return await asyncio.to_thread(work)
    async with limiter or loop.limiter:
        return unwrap(await loop.start_work(work, name))


def _serve(jobs: SimpleQueue[Any], idle: list[SimpleQueue[Any]]) -> None:
    while (job := jobs.get()) is not None:
        context, work, outcome = job
        result: tuple[Any, BaseException | None]
        try:
            result = context.run(work), None
        except BaseException as error:
            result = None, error
        idle.append(jobs)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            outcome.get_loop().call_soon_threadsafe(resolve, outcome, result)
        del job, context, work, outcome, result  # Or an idle thread would keep them alive.


def resolve(future: "asyncio.Future[T]", result: T) -> None:
    if not future.done():
        future.set_result(result)


def unwrap(outcome: tuple[T, BaseException | None]) -> T:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def root_cause(error: BaseException) -> BaseException:
    """Unwrap task groups, down to the failure that came first."""
    return root_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
