"""Local files, read with `preadv` in threads, many ranges to a hop.

Not `mmap`: a file that shrinks under a map kills the process. No descriptor outlives a hop, so
their number is bounded by the threads and every hop notices a file that was replaced or deleted.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import anyio

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.errors import StorageError, printable
from streamtok.storage.files import File, Read, Store, Traffic, is_skipped_folder

_THREADS = 4
_READS_PER_HOP = 256


class LocalBackend:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def stat(self, path: str) -> File | None:
        try:
            status = await in_thread(partial(os.stat, path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _unreadable(path, error) from error
        return self._describe(path, status) if stat.S_ISREG(status.st_mode) else None

    async def list(self, folder: str, *, recursive: bool, prefix: str = "") -> list[File] | None:
        def walk() -> list[File] | None:
            try:
                return [*self._walk(folder or "/", prefix, recursive, frozenset())]
            except OSError as error:
                absent = isinstance(error, FileNotFoundError | NotADirectoryError)
                if absent and error.filename == folder:
                    return []
                if not recursive:
                    return None  # A neighbour is at fault; named files can still be looked up.
                raise _unreadable(error.filename or folder, error) from error

        return await in_thread(walk)

    async def fill(self, reads: Sequence[Read]) -> None:
        async def hop(start: int) -> None:
            await in_thread(partial(_fill, reads[start : start + _READS_PER_HOP]), self._threads)

        await map_concurrently(hop, range(0, len(reads), _READS_PER_HOP), at_once=_THREADS)
        self._traffic.requests += len(reads)
        self._traffic.bytes_fetched += sum(read.buffer.nbytes for read in reads)

    async def aclose(self) -> None:
        """Nothing stays open between reads."""

    def _walk(
        self, folder: str, prefix: str, recursive: bool, parents: frozenset[tuple[int, int]]
    ) -> Iterator[File]:
        status = os.stat(folder)
        identity = (status.st_dev, status.st_ino)
        if identity in parents:  # A symbolic link back up the tree.
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if entry.name.startswith(prefix)]
        for entry in entries:
            if entry.is_dir():
                if recursive and not is_skipped_folder(entry.name):
                    yield from self._walk(entry.path, "", recursive, parents | {identity})
            # A dangling link raises here: it may be a shard, and skipping it would lose tokens.
            elif stat.S_ISREG((status := entry.stat()).st_mode):
                yield self._describe(entry.path, status)

    def _describe(self, path: str, status: os.stat_result) -> File:
        return File(self._store, path, status.st_size, _version(status))


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}"


def _fill(reads: Sequence[Read]) -> None:
    by_file: defaultdict[int, list[Read]] = defaultdict(list)
    for read in reads:
        by_file[id(read.file)].append(read)
    for group in by_file.values():
        file = group[0].file
        assert file is not None
        try:
            _fill_from(file, group)
        except OSError as error:
            raise _unreadable(file.path, error) from error
        for read in group:
            if read.decode is not None:
                read.decode()


def _fill_from(file: File, reads: list[Read]) -> None:
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        for _, offset, buffer, _ in reads:
            while count := os.preadv(descriptor, [buffer], offset):
                if count == buffer.nbytes:
                    break
                offset, buffer = offset + count, buffer[count:]
            else:
                raise file.changed(f"it ends before byte {offset:,} of {file.size:,}")
        # Checked afterwards, so that a write during the reads is caught too.
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    file.check_unchanged(status.st_size, _version(status))


def _unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not read {printable(path)}: {error.strerror or error}. Check that it has not been "
        "moved or deleted, that its disk is mounted, and that this user may read it."
    )
