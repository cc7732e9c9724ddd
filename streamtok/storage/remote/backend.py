"""Schedules reads for any remote client: in order of arrival, many at once, slow ones hedged.

Plain asyncio tasks are used here, and each goes from one read straight on to the next. Whatever a
read costs in Python holds the GIL, so it is taken from the training loop.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, cast

import anyio

from streamtok.concurrency import in_thread
from streamtok.storage.files import DeniedError, File, Read, Traffic, is_skipped_folder
from streamtok.storage.patience import TransientError
from streamtok.storage.remote.congestion import Congestion
from streamtok.storage.remote.failures import MissingError
from streamtok.storage.remote.hedging import Race
from streamtok.storage.remote.retry import Retrier

_MOST_REQUEST_BYTES = 4 << 20
_CLOSE_TIMEOUT_S = 0.4

Views = list[memoryview]


class Client(Protocol):
    """Speaks to one kind of store. `stat` and `read` try once, and may raise anything."""

    most_at_once: int
    notices_changes: bool
    """Whether `read` itself refuses a changed file. If not, `stat` is asked afterwards."""

    async def stat(self, path: str) -> File | None: ...

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File] | None:
        """List as a `Backend` does, sending each of the requests through the `Retrier`."""

    async def read(self, file: File, offset: int, size: int) -> memoryview: ...

    async def aclose(self) -> None: ...


@dataclass(eq=False)
class _Call:
    """One call of `view`. It is over once every part has come, one has failed, or it was left."""

    num_parts: int
    unread: Counter[int]
    """By the `id` of a file."""
    over: asyncio.Event = field(default_factory=asyncio.Event)
    fetched: dict[int, memoryview] = field(default_factory=dict)
    failure: BaseException | None = None


class _Part(NamedTuple):
    """What one request is for."""

    call: _Call
    number: int
    file: File
    offset: int
    size: int


class RemoteBackend:
    def __init__(self, client: Client, retrier: Retrier, traffic: Traffic) -> None:
        self._client = client
        self._retrier = retrier
        self._traffic = traffic
        self._congestion = Congestion(client.most_at_once)
        self._waiting: deque[_Part] = deque()
        self._working: dict[asyncio.Task[None], _Part] = {}

    async def stat(self, path: str) -> File | None:
        try:
            return await self._retrier.run(partial(self._client.stat, path), path)
        except MissingError:
            return None

    async def list(self, folder: str, *, recursive: bool, prefix: str = "") -> list[File] | None:
        try:
            files = await self._client.list(folder, recursive=recursive, prefix=prefix)
        except DeniedError:
            if recursive:
                raise
            return None
        return files and [
            file
            for file in files
            if not any(map(is_skipped_folder, file.path[len(folder) + 1 :].split("/")[:-1]))
        ]

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Views:
        """Return the bytes of each `(file, start, stop)`, read-only."""
        parts = [
            (file, offset, min(_MOST_REQUEST_BYTES, stop - offset))
            for file, start, stop in ranges
            for offset in range(start, stop, _MOST_REQUEST_BYTES)
        ]
        call = _Call(len(parts), Counter(id(file) for file, _, _ in parts))
        self._waiting.extend(_Part(call, number, *part) for number, part in enumerate(parts))
        self._start_workers()
        try:
            if parts:
                await call.over.wait()
        finally:
            call.over.set()
            if len(call.fetched) < len(parts):
                for worker, part in self._working.items():
                    if part.call is call:
                        worker.cancel()
        if call.failure is not None:
            raise call.failure
        fetched = map(call.fetched.pop, range(len(parts)))
        views = []
        for _, start, stop in ranges:
            pieces = [next(fetched) for _ in range(start, stop, _MOST_REQUEST_BYTES)]
            views.append(pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces)))
        return views

    async def fill(self, reads: Sequence[Read]) -> None:
        ranges = [(r.file, r.offset, r.offset + r.buffer.nbytes) for r in reads if r.file]
        for read, data in zip(reads, await self.view(ranges), strict=True):
            read.buffer.cast("B")[:] = data
        if decoders := [read.decode for read in reads if read.decode is not None]:
            await in_thread(lambda: [decode() for decode in decoders])

    async def aclose(self) -> None:
        self._waiting.clear()
        for worker in self._working:
            worker.cancel()
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            await asyncio.gather(*self._working, return_exceptions=True)
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            await self._client.aclose()

    def _next_part(self) -> _Part | None:
        """Take the part that has waited longest, and a place for it, if there are both."""
        while self._waiting and self._waiting[0].call.over.is_set():
            self._waiting.popleft()
        if self._waiting and self._congestion.try_start(self._waiting[0].size):
            return self._waiting.popleft()
        return None

    def _start_workers(self) -> None:
        while part := self._next_part():
            worker = asyncio.create_task(self._work())
            self._working[worker] = part
            worker.add_done_callback(self._replace_worker)

    def _replace_worker(self, worker: asyncio.Task[None]) -> None:
        if part := self._working.pop(worker, None):  # It failed or was cancelled.
            self._congestion.finish(part.size)
            failure = asyncio.CancelledError() if worker.cancelled() else worker.exception()
            if not part.call.over.is_set():
                part.call.failure = failure
                part.call.over.set()
        self._start_workers()

    async def _work(self) -> None:
        worker = cast(asyncio.Task[None], asyncio.current_task())
        while True:
            await self._fetch(self._working[worker])
            self._congestion.finish(self._working.pop(worker).size)
            if worker.cancelling() or (part := self._next_part()) is None:
                return
            self._working[worker] = part
            self._start_workers()  # The limit may have risen.

    async def _fetch(self, part: _Part) -> None:
        call, number, file, offset, size = part
        request = partial(self._request, file, offset, size)
        new_race = partial(Race, request, size, self._congestion, self._traffic)
        data = await self._retrier.run_attempts(new_race, file.path)
        call.unread[id(file)] -= 1
        if not call.unread[id(file)] and not self._client.notices_changes:
            await self._retrier.run(partial(confirm_unchanged, self._client, file), file.path)
        call.fetched[number] = data
        if len(call.fetched) == call.num_parts:
            call.over.set()

    async def _request(self, file: File, offset: int, size: int) -> memoryview:
        data = await self._client.read(file, offset, size)
        self._traffic.bytes_fetched += len(data)
        if len(data) == size:
            return data
        if not self._client.notices_changes:
            await confirm_unchanged(self._client, file)
        raise TransientError(f"{len(data):,} bytes came in place of {size:,}")


async def confirm_unchanged(client: Client, file: File) -> None:
    now = await client.stat(file.path)
    if now is None:
        raise file.changed("it is no longer a file")
    file.check_unchanged(now.size, now.version)
