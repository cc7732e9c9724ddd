"""Concurrent work on one event loop, with results in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, Generic, Self, TypeAlias, TypeVar, cast

import anyio
from anyio.abc import TaskGroup

from streamtok.concurrency.threads import Outcome, resolve, root_cause, unwrap

T = TypeVar("T")
U = TypeVar("U")
Work: TypeAlias = Callable[[], Awaitable[T]]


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


class Ahead(Generic[T]):
    """A bounded queue: it starts the work that a stage yields, and gives the results in order.

    At most `size` are started and not yet taken. An error takes the place of its result, so all
    earlier ones still arrive. Each work gets a task, and so a context, of its own.
    """

    def __init__(self, tasks: TaskGroup, stage: AsyncGenerator[Work[T], None], size: int) -> None:
        self._tasks = tasks
        self._room = Budget(size)
        self._next = asyncio.get_running_loop().create_future()
        self._outcomes: deque[Outcome] = deque([self._next])
        tasks.start_soon(self._start_all, stage)

    def __len__(self) -> int:
        return max(0, len(self._outcomes) - 1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        outcome = await self._outcomes[0]
        self._outcomes.popleft()
        self._room.release(1)
        return cast(T, unwrap(outcome))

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


async def _settle(outcome: Outcome, work: Work[Any]) -> None:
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

    async def wait_for(self, amount: int) -> None:
        while self.used + amount > self.total:
            self._released.clear()
            await self._released.wait()

    async def acquire(self, amount: int) -> None:
        await self.wait_for(amount)
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount
        self._released.set()
