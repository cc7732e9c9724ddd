"""Local files: mapped where they are on a disk of this machine, and otherwise read with `preadv`.

No descriptor outlives a call to a thread, so their number is bounded by the threads, and every call
notices a file that was replaced or deleted.
"""

import asyncio
import errno
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.core import is_on_local_disk, map_ranges
from streamtok.errors import StorageError, printable
from streamtok.storage.files import File, Read, Store, Traffic, is_skipped_folder
from streamtok.storage.patience import Patience, TransientError

T = TypeVar("T")

_THREADS = 4
_READS_PER_HOP = 256
_LEAST_MAPPED_BYTES = 32 << 10  # Less is quicker to copy.
# What a network mount says while its server restarts, or of a handle that it has forgotten.
_PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT)


class LocalBackend:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store = store
        self._traffic = traffic
        self._threads = asyncio.Semaphore(_THREADS)
        self._patience = Patience(store, traffic)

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
            await self._patiently(partial(_fill, reads[start : start + _READS_PER_HOP]))

        await map_concurrently(hop, range(0, len(reads), _READS_PER_HOP), at_once=_THREADS)
        self._traffic.requests += len(reads)
        self._traffic.bytes_fetched += sum(read.buffer.nbytes for read in reads)

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Sequence[Any]:
        views = await self._patiently(partial(_view, ranges))
        self._traffic.requests += len(ranges)
        self._traffic.bytes_fetched += sum(stop - start for _, start, stop in ranges)
        return views

    async def aclose(self) -> None:
        """Nothing stays open between reads."""

    async def _patiently(self, read: Callable[[], T]) -> T:
        return await self._patience.repeat(lambda _waited_s: in_thread(read, self._threads))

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
        with _opened(file) as descriptor:
            for read in group:
                _read(file, descriptor, read.offset, read.buffer)
    # After all the reads, so that trying those again decodes nothing twice.
    for read in reads:
        if read.decode is not None:
            read.decode()


def _view(ranges: Sequence[tuple[File, int, int]]) -> list[Any]:
    by_file: defaultdict[int, list[int]] = defaultdict(list)
    for number, (file, _, _) in enumerate(ranges):
        by_file[id(file)].append(number)
    views: list[Any] = [None] * len(ranges)
    for numbers in by_file.values():
        file = ranges[numbers[0]][0]
        with _opened(file) as descriptor:
            large = [n for n in numbers if ranges[n][2] - ranges[n][1] >= _LEAST_MAPPED_BYTES]
            # A mount's faults would be small reads, and could not be tried again.
            if large and is_on_local_disk(descriptor):
                maps = map_ranges(
                    descriptor, os.fsencode(file.path), [ranges[n][1:] for n in large]
                )
                for number, mapped in zip(large, maps or (), strict=False):
                    views[number] = mapped
            for number in numbers:
                if views[number] is None:
                    _, start, stop = ranges[number]
                    views[number] = np.empty(stop - start, np.uint8).data
                    _read(file, descriptor, start, views[number])
    return views


@contextmanager
def _opened(file: File) -> Iterator[int]:
    started = time.monotonic()
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            yield descriptor
            # Checked afterwards, so that a write during the reads is caught too.
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except StorageError:
        raise
    except OSError as error:
        if error.errno in _PASSING_ERRORS:
            lost_s = time.monotonic() - started
            raise TransientError(os.strerror(error.errno), path=file.path, lost_s=lost_s) from error
        raise _unreadable(file.path, error) from error
    file.check_unchanged(status.st_size, _version(status))


def _read(file: File, descriptor: int, offset: int, buffer: memoryview) -> None:
    while count := os.preadv(descriptor, [buffer], offset):
        if count == buffer.nbytes:
            return
        offset, buffer = offset + count, buffer[count:]
    raise file.changed(f"it ends before byte {offset:,} of {file.size:,}")


def _unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not read {printable(path)}: {error.strerror or error}. Check that it has not been "
        "moved or deleted, that its disk is mounted, and that this user may read it."
    )
