"""The handoff: the queue from the engine's thread to a training loop, plain or async."""

import asyncio
import contextlib
import threading
from collections import deque
from typing import Generic, TypeVar

from streamtok.concurrency import resolve

T = TypeVar("T")


class Handoff(Generic[T]):
    """Waiting and taking are separate, so a wait that is cancelled loses nothing.

    It has no bound of its own: the engine makes nothing that the prefetch limit has not allowed.
    """

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self.is_closed = False
        # Re-entrant, because a finalizer may close the handoff on a thread that holds the lock.
        self._changed = threading.Condition(threading.RLock())
        self._waiters: set[asyncio.Future[None]] = set()

    @property
    def is_ready(self) -> bool:
        return bool(self.items) or self.is_closed

    def put(self, item: T) -> None:
        self.items.append(item)
        self._wake()

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_ready)

    async def wait_async(self) -> None:
        while not self.is_ready:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.add(waiter)
            try:
                if not self.is_ready:
                    await waiter
            finally:
                self._waiters.discard(waiter)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for waiter in list(self._waiters):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(resolve, waiter, None)
