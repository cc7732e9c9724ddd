"""Schedules reads for any remote client: in order of arrival, many at once, slow ones hedged.

Requests return their bytes and never see the caller's buffer. Only a task that `fill` waits for
copies into it, so a request that lost a race or was abandoned can do no harm.

Plain asyncio tasks are used here because there are two for each read, and they cost a fraction of
anyio's. That time holds the GIL, so it is taken from the training loop.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import anyio

from streamtok.concurrency import in_thread, root_cause
from streamtok.storage.files import DeniedError, File, Read, Traffic, is_skipped_folder
from streamtok.storage.remote.congestion import Congestion
from streamtok.storage.remote.failures import MissingError, TransientError
from streamtok.storage.remote.retry import DEADLINE_S, Retrier

_PIECE_BYTES = 4 << 20
_MOST_RACING = 3
_CLOSE_TIMEOUT_S = 0.5

Chunks = list[bytes]
Views = list[memoryview]


class Client(Protocol):
    """Speaks to one kind of store. `stat` and `read` try once, and may raise anything."""

    most_at_once: int

    async def stat(self, path: str) -> File | None: ...

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File] | None:
        """List as a `Backend` does, sending each of the requests through the `Retrier`."""

    async def read(self, file: File, offset: int, size: int) -> Chunks: ...

    def pins(self, file: File) -> bool:
        """Whether `read` itself refuses a changed file. If not, `stat` is asked afterwards."""

    async def aclose(self) -> None: ...


class RemoteBackend:
    def __init__(self, client: Client, retrier: Retrier, traffic: Traffic) -> None:
        self._client = client
        self._retrier = retrier
        self._traffic = traffic
        self._congestion = Congestion(client.most_at_once)
        self._turn = asyncio.Lock()
        self._place_freed = asyncio.Event()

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
            (file, offset, min(_PIECE_BYTES, stop - offset))
            for file, start, stop in ranges
            for offset in range(start, stop, _PIECE_BYTES)
        ]
        unread = Counter(id(file) for file, _, _ in parts)
        started = []
        failure = None
        try:
            # The lock queues calls fairly, and is let go once this one's last part has started.
            async with asyncio.TaskGroup() as tasks, self._turn:
                for file, offset, size in parts:
                    while not self._congestion.try_start(size):
                        self._place_freed.clear()
                        await self._place_freed.wait()
                    started.append(tasks.create_task(self._fetch(file, offset, size, unread)))
                    started[-1].add_done_callback(partial(self._free_place, size))
        except BaseExceptionGroup as group:
            failure = root_cause(group)
        if failure is not None:
            raise failure
        fetched = (task.result() for task in started)
        return [
            memoryview(b"".join(c for _ in range(start, stop, _PIECE_BYTES) for c in next(fetched)))
            for _, start, stop in ranges
        ]

    async def fill(self, reads: Sequence[Read]) -> None:
        ranges = [(r.file, r.offset, r.offset + r.buffer.nbytes) for r in reads if r.file]
        for read, data in zip(reads, await self.view(ranges), strict=True):
            read.buffer.cast("B")[:] = data
        if decoders := [read.decode for read in reads if read.decode is not None]:
            await in_thread(lambda: [decode() for decode in decoders])

    async def aclose(self) -> None:
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            await self._client.aclose()

    def _free_place(self, size: int, _task: object) -> None:
        self._congestion.finish(size)
        self._place_freed.set()

    async def _fetch(self, file: File, offset: int, size: int, unread: Counter[int]) -> Chunks:
        chunks = await self._retrier.run(
            partial(self._race, file, offset, size),
            file.path,
            size=size,
            deadline_s=max(DEADLINE_S, 4 * self._congestion.overdue_s(size)),
        )
        unread[id(file)] -= 1
        if not unread[id(file)] and not self._client.pins(file):
            await self._retrier.run(partial(self._confirm, file), file.path)
        return chunks

    async def _race(self, file: File, offset: int, size: int) -> Chunks:
        """Request a range, and again if that drags on. Return the first good reply."""
        congestion, started, latency_s = self._congestion, time.monotonic(), math.inf
        racing = {asyncio.create_task(self._request(file, offset, size))}
        is_overdue = False
        try:
            while True:
                done, racing = await asyncio.wait(
                    racing, timeout=congestion.overdue_s(size), return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    outcome = task.result()
                    if not isinstance(outcome, Exception):
                        latency_s = time.monotonic() - started
                        return outcome
                if not racing:
                    assert isinstance(outcome, Exception)
                    raise outcome
                # Hedging waits for a second timeout: the first may only mean that this process
                # was paused, and the reply is already in the socket.
                if not is_overdue:
                    is_overdue = True
                    congestion.overdue += 1
                elif not done and len(racing) < _MOST_RACING and congestion.try_hedge(size):
                    self._traffic.requests += 1
                    self._traffic.hedges += 1
                    racing.add(asyncio.create_task(self._request(file, offset, size)))
        finally:
            for task in racing:
                task.cancel()
            congestion.overdue -= is_overdue
            congestion.record(size, latency_s)

    async def _request(self, file: File, offset: int, size: int) -> Chunks | Exception:
        # Failures are returned, because asyncio would log one that a loser raised, URL and all.
        try:
            chunks = await self._client.read(file, offset, size)
            received = sum(map(len, chunks))
            self._traffic.bytes_fetched += received
            if received == size:
                return chunks
            if not self._client.pins(file):
                await self._confirm(file)
            return TransientError(f"{received:,} bytes came in place of {size:,}")
        except Exception as error:
            return error

    async def _confirm(self, file: File) -> None:
        now = await self._client.stat(file.path)
        if now is None:
            raise file.changed("it is no longer a file")
        file.check_unchanged(now.size, now.version)
