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
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.core import is_on_local_disk, map_ranges
from streamtok.errors import StorageError, printable
from streamtok.storage.failures import Patience, TransientError
from streamtok.storage.files import File, Range, Store, Traffic, is_skipped_folder

_THREADS = 4
_RANGES_PER_HOP = 512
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

    async def fetch(self, ranges: Sequence[Range]) -> Sequence[Any]:
        async def hop(first: int) -> Sequence[Any]:
            work = partial(_fetch, ranges[first : first + _RANGES_PER_HOP])
            return await self._patience.repeat(lambda _waited_s: in_thread(work, self._threads))

        hops = await map_concurrently(hop, range(0, len(ranges), _RANGES_PER_HOP), at_once=_THREADS)
        self._traffic.requests += len(ranges)
        self._traffic.bytes_fetched += sum(stop - start for _, start, stop, _ in ranges)
        return [view for views in hops for view in views]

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


def _fetch(ranges: Sequence[Range]) -> list[Any]:
    by_file: defaultdict[int, dict[int, Range]] = defaultdict(dict)
    for number, wanted in enumerate(ranges):
        by_file[id(wanted.file)][number] = wanted
    views: dict[int, Any] = {}
    for group in by_file.values():
        file, started = ranges[min(group)].file, time.monotonic()
        try:
            views |= _fetch_from(file, group)
        except OSError as error:
            if error.errno not in _PASSING_ERRORS:
                raise _unreadable(file.path, error) from error
            lost_s = time.monotonic() - started
            raise TransientError(os.strerror(error.errno), path=file.path, lost_s=lost_s) from error
    return [views[number] for number in range(len(ranges))]


def _fetch_from(file: File, ranges: dict[int, Range]) -> dict[int, Any]:
    large = {
        number: (start, stop)
        for number, (_, start, stop, into) in ranges.items()
        if into is None and stop - start >= _LEAST_MAPPED_BYTES
    }
    descriptor, maps = os.open(file.path, os.O_RDONLY), None
    try:
        # A mount's faults would be small reads, and could not be tried again.
        if large and is_on_local_disk(descriptor):
            maps = map_ranges(descriptor, os.fsencode(file.path), [*large.values()])
        views: dict[int, Any] = dict(zip(large, maps or (), strict=False))
        views |= {n: _read(descriptor, wanted) for n, wanted in ranges.items() if n not in views}
        # Checked afterwards, so that a write during the reads is caught too.
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    file.check_unchanged(status.st_size, _version(status))
    return views


def _read(descriptor: int, wanted: Range) -> memoryview:
    file, offset, stop, into = wanted
    buffer = unread = into or np.empty(stop - offset, np.uint8).data
    while count := os.preadv(descriptor, [unread], offset):
        if count == unread.nbytes:
            return buffer
        offset, unread = offset + count, unread[count:]
    raise file.changed(f"it ends before byte {offset:,} of {file.size:,}")


def _unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not read {printable(path)}: {error.strerror or error}. Check that it has not been "
        "moved or deleted, that its disk is mounted, and that this user may read it."
    )
