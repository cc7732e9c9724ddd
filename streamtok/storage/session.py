"""A session: the live connections that one event loop holds to any number of stores."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar

import anyio

from streamtok.concurrency import in_thread, map_concurrently, run_blocking
from streamtok.errors import DataError
from streamtok.storage.files import Backend, File, Range, Read, Store, Traffic
from streamtok.storage.local import LocalBackend

T = TypeVar("T")


class Session:
    """Connects to each store on first use, and disconnects when its `async with` block ends."""

    def __init__(self, traffic: Traffic | None = None) -> None:
        self.traffic = traffic or Traffic()
        self._backends: dict[Store, Backend] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            for backend in {*self._backends.values()}:
                await backend.aclose()

    def backend(self, store: Store) -> Backend:
        if store not in self._backends:
            # Corpora opened one by one with the same settings share one connection pool.
            twin = next((known for known in self._backends if vars(known) == vars(store)), None)
            self._backends[store] = self._backends[twin] if twin else self._connect(store)
        return self._backends[store]

    async def read(self, file: File, start: int, stop: int) -> bytearray:
        """Return bytes `start` to `stop` of a file."""
        return (await self.read_many([(file, start, stop)]))[0]

    async def read_many(self, ranges: Sequence[tuple[File, int, int]]) -> list[bytearray]:
        """Return many `(file, start, stop)` ranges. Ones outside their file allocate nothing."""
        for file, start, stop in ranges:
            _check_range(file, start, stop)
        reads = [(file, start, bytearray(stop - start)) for file, start, stop in ranges]
        await self.fill([Read(file, start, memoryview(data)) for file, start, data in reads])
        return [data for _, _, data in reads]

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> list[Any]:
        """Return non-empty ranges for a `core.Block`: as buffers or, from a local disk, as maps."""
        return await self._fetch([Range(*wanted) for wanted in ranges])

    async def fill(self, reads: Sequence[Read]) -> None:
        """Carry out reads from any mix of stores, concurrently."""
        ranges = [
            Range(file, offset, offset + buffer.nbytes, buffer)
            for file, offset, buffer, _ in reads
            if file is not None and buffer.nbytes
        ]
        for (*_, buffer), data in zip(ranges, await self._fetch(ranges), strict=True):
            if buffer is not None and data is not buffer:
                buffer.cast("B")[:] = data
        if decoders := [read.decode for read in reads if read.decode is not None]:
            await in_thread(lambda: [decode() for decode in decoders])

    async def _fetch(self, ranges: Sequence[Range]) -> list[Any]:
        # By backend, not by store, or each source of a mixture would cost a thread hop of its own.
        groups: defaultdict[Backend, list[Range]] = defaultdict(list)
        for wanted in ranges:
            _check_range(wanted.file, wanted.start, wanted.stop)
            groups[self.backend(wanted.file.store)].append(wanted)
        fetched = await map_concurrently(
            lambda backend: backend.fetch(groups[backend]), groups, at_once=len(groups)
        )
        views = dict(zip(groups, map(iter, fetched), strict=True))
        return [next(views[self._backends[wanted.file.store]]) for wanted in ranges]

    def _connect(self, store: Store) -> Backend:
        if store.is_local:
            return LocalBackend(store, self.traffic)
        # Imported late, since local corpora never need it.
        from streamtok.storage.remote import connect

        return connect(store, self.traffic)


def with_session(work: Callable[[Session], Awaitable[T]]) -> T:
    """Run `work` with a session of its own and wait for it, leaving no thread or socket behind."""

    async def main() -> T:
        async with Session() as session:
            return await work(session)

    return run_blocking(main)


def _check_range(file: File, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= file.size:
        raise DataError(
            f"{file.url} has {file.size:,} bytes, but its header or index points at bytes "
            f"{start:,} to {stop:,}. It is damaged or was cut short; copy it again."
        )
