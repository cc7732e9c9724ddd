"""Schedules reads for any remote store: in order of arrival, and many at once.

Plain asyncio tasks are used here, and each goes from one read straight on to the next. Whatever a
read costs in Python holds the GIL, so it is taken from the training loop.
"""

import asyncio
import resource
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import anyio

from streamtok.concurrency import map_concurrently
from streamtok.concurrency.threads import Outcome, resolve, unwrap
from streamtok.errors import StorageError
from streamtok.storage.failures import MissingError, TransientError
from streamtok.storage.files import DeniedError, File, Range, Store, Traffic
from streamtok.storage.kept import KeptCopy
from streamtok.storage.remote.ranges import Pool
from streamtok.storage.remote.retry import Congestion, Retrier

MOST_AT_ONCE = 256
_MOST_REQUEST_BYTES = 4 << 20
_CLOSE_TIMEOUT_S = 0.4

Views = list[memoryview]


class _Part(NamedTuple):
    """What one request is for."""

    file: File
    span: range
    outcome: Outcome


class RemoteBackend(ABC):
    """A subclass speaks to one kind of store. Its requests try once, and may raise anything."""

    _notices_changes = True
    """Whether `_read` itself refuses a changed file. If not, `_stat` is asked afterwards."""

    def __init__(self, store: Store, traffic: Traffic, most_at_once: int = MOST_AT_ONCE) -> None:
        self._store = store
        self._traffic = traffic
        # Leave most of the process's file descriptors to others. Below zero, they are unlimited.
        if (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            most_at_once = min(most_at_once, max(4, allowed // 4))
        self._congestion = Congestion(most_at_once)
        self._retrier = Retrier(store, traffic, self._congestion)
        self._pool = Pool()
        self._kept = store.keep and KeptCopy(store.keep)
        self._waiting: deque[_Part] = deque()
        self._workers: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def _stat(self, path: str) -> File | None: ...

    @abstractmethod
    async def _read(self, file: File, span: range) -> memoryview: ...

    async def _disconnect(self) -> None:  # noqa: B027
        """Close whatever connections the store's library has."""

    async def _list(self, folder: str, *, recursive: bool, prefix: str) -> list[File] | None:
        """List as a `Backend` does, sending each of the requests through the `Retrier`."""
        return None

    async def stat(self, path: str) -> File | None:
        try:
            return await self._retrier.run(partial(self._stat, path), path)
        except MissingError:
            return None

    async def list(self, folder: str, *, recursive: bool, prefix: str = "") -> list[File] | None:
        try:
            return await self._list(folder, recursive=recursive, prefix=prefix)
        except DeniedError:
            if recursive:
                raise
            return None

    async def fetch(self, ranges: Sequence[Range]) -> Views:
        if self._kept:
            return await self._kept.fetch(ranges, self._download)
        return await self._download(ranges)

    async def _download(self, ranges: Sequence[Range]) -> Views:
        new_outcome = asyncio.get_running_loop().create_future
        parts = [
            _Part(file, range(offset, min(stop, offset + _MOST_REQUEST_BYTES)), new_outcome())
            for file, start, stop, _ in ranges
            for offset in range(start, stop, _MOST_REQUEST_BYTES)
        ]
        self._waiting.extend(parts)
        self._start_workers()
        try:
            fetched = iter([unwrap(await part.outcome) for part in parts])
        except BaseException:
            for part in parts:
                part.outcome.cancel()
            raise
        if not self._notices_changes:
            await map_concurrently(
                lambda file: self._retrier.run(partial(self._confirm_unchanged, file), file.path),
                {part.file for part in parts if not part.file.pinned_path},
                at_once=self._congestion.limit,
            )
        views = []
        for _, start, stop, _ in ranges:
            pieces = [next(fetched) for _ in range(start, stop, _MOST_REQUEST_BYTES)]
            views.append(pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces)))
        return views

    async def aclose(self) -> None:
        self._waiting.clear()
        for worker in self._workers:
            worker.cancel()
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            await asyncio.gather(*self._workers, return_exceptions=True)
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            await self._pool.aclose()
            await self._disconnect()

    def _next_part(self) -> _Part | None:
        """Take the part that has waited longest, and a place for it, if there are both."""
        while self._waiting and self._waiting[0].outcome.cancelled():
            self._waiting.popleft()
        if self._waiting and self._congestion.try_start(len(self._waiting[0].span)):
            return self._waiting.popleft()
        return None

    def _start_workers(self) -> None:
        while part := self._next_part():
            self._workers.add(worker := asyncio.create_task(self._work(part)))
            worker.add_done_callback(self._workers.remove)

    async def _work(self, part: _Part | None) -> None:
        while part:
            file, span, outcome = part
            try:
                request = partial(self._request, *part)
                resolve(outcome, (await self._retrier.run(request, file.path, len(span)), None))
            except BaseException as error:  # Only `aclose` cancels, and it leaves no next part.
                resolve(outcome, (None, error))
            self._congestion.finish(len(span))
            part = self._next_part()
            self._start_workers()  # The limit may have risen.

    async def _request(self, file: File, span: range, outcome: Outcome) -> memoryview:
        if outcome.cancelled():  # Or it would hold its place for as long as an outage lasts.
            raise StorageError("Nobody waits for this read any more.")
        data = await self._read(file, span)
        self._traffic.bytes_fetched += len(data)
        if len(data) == len(span):
            return data
        if not self._notices_changes:
            await self._confirm_unchanged(file)
        raise TransientError(f"{len(data):,} bytes came in place of {len(span):,}")

    async def _confirm_unchanged(self, file: File) -> None:
        if (now := await self._stat(file.path)) is None:
            raise file.changed("it is no longer a file")
        file.check_unchanged(now.size, now.version)
