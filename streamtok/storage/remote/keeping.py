"""Keeps fetched bytes on a local disk, for later epochs and for the machine's other ranks.

Each 8 MiB segment of a file has a sparse file here, named after the file's address and version. It
starts with a table that holds, for each 32 KiB chunk, a checksum or a short-lived claim by whoever
is fetching it. A chunk is served only if it matches its checksum, so races, crashes and a full or
failing disk can cost time but never give wrong bytes.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from streamtok.concurrency import in_thread
from streamtok.errors import printable
from streamtok.storage.files import File, Keep, Traffic
from streamtok.storage.remote.backend import Client, RemoteBackend, Views
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.secrets import kept_options

_CHUNK, _SEGMENT, _TABLE = 32 << 10, 8 << 20, 4096
_ENTRY = struct.Struct("<II")  # A state, which may be the second of a claim, and a checksum.
_ABSENT, _PRESENT = 0, 1
_CLAIM_S, _POLL_S = 5, 0.02
_RECOUNT_S, _REST_S = 600, 60
# Named as the cache's other entries are, so that listings pass over it. A new layout needs another.
_FOLDER = f"blocks-{hashlib.blake2b(b'1', digest_size=16).hexdigest()}"
_NAMES_A_STORE = re.compile(r"ENDPOINT|EMULATOR|ACCOUNT_NAME|AWS_PROFILE")

_log = logging.getLogger("streamtok")


@dataclass(eq=False)
class _Need:
    """The part of a range that lies in one segment. Chunks go by their offset in the file."""

    file: File
    start: int
    out: memoryview
    path: Path
    missing: list[int]
    claimed: list[int] = field(default_factory=list)
    is_kept: bool = True
    is_left: bool = False
    """Whether its reader has gone, perhaps while a thread was still claiming for it."""

    def requests(self) -> list[tuple[File, int, int]]:
        if not self.is_kept:
            return [(self.file, self.start, self.start + len(self.out))]
        return [(self.file, *run) for run in _runs(self.claimed, self.file.size)]

    def take(self, offset: int, data: memoryview) -> None:
        start, stop = max(offset, self.start), min(offset + len(data), self.start + len(self.out))
        self.out[start - self.start : stop - self.start] = data[start - offset : stop - offset]

    def checksum(self, chunk: int, data: memoryview) -> int:
        # It covers the place too, in case a file is copied or renamed.
        return zlib.crc32(data, zlib.crc32(f"{self.path.name}{chunk}".encode()))


class KeepingBackend(RemoteBackend):
    def __init__(self, client: Client, retrier: Retrier, traffic: Traffic, keep: Keep) -> None:
        super().__init__(client, retrier, traffic)
        self._disk = _Disk(keep)

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Views:
        views = [np.empty(stop - start, np.uint8).data for _, start, stop in ranges]
        needs = await in_thread(partial(self._disk.needs, ranges, views))
        try:
            while needs := await in_thread(partial(self._disk.read_or_claim, needs)):
                if requests := [(need, request) for need in needs for request in need.requests()]:
                    fetched = await super().view([request for _, request in requests])
                    parts = [
                        (n, r[1], data) for (n, r), data in zip(requests, fetched, strict=True)
                    ]
                    await in_thread(partial(self._disk.write, parts))
                else:  # Others are fetching all that is left.
                    await asyncio.sleep(_POLL_S)
        finally:
            for need in needs:
                need.is_left = True
                self._disk.release(need)
        return [view.toreadonly() for view in views]


class _Disk:
    """All of this blocks, and may run in several threads and processes at once."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._folder = keep.cache_dir / _FOLDER
        self._stores = sorted(item for item in os.environ.items() if _NAMES_A_STORE.search(item[0]))
        self._unused: list[Path] = []
        self._recount_at = self._resting_until = 0.0
        self._has_warned = False

    def needs(self, ranges: Sequence[tuple[File, int, int]], views: Views) -> list[_Need]:
        needs, names = [], {}
        for (file, start, stop), view in zip(ranges, views, strict=True):
            if file not in names:
                store = file.store.protocol, kept_options(file.store.options, []), self._stores
                key = repr((store, file.path, file.size, file.version)).encode()
                names[file] = hashlib.blake2b(key, digest_size=16).hexdigest()
            edges = [start, *range(start - start % _SEGMENT + _SEGMENT, stop, _SEGMENT), stop]
            for first, end in itertools.pairwise(edges if stop > start else ()):
                path = self._folder / f"{names[file]}-{first // _SEGMENT}"
                chunks = [*range(first - first % _CHUNK, end, _CHUNK)]
                needs.append(_Need(file, first, view[first - start : end - start], path, chunks))
                # Without a version, a replaced file could not be told from the one kept.
                needs[-1].is_kept = bool(file.version)
        return needs

    def read_or_claim(self, needs: list[_Need]) -> list[_Need]:
        """Serve what is here, and claim what nobody is fetching. Return the needs not yet met."""
        for need in needs:
            if need.missing and need.is_kept:
                try:
                    need.is_kept = need.path.exists() or self._make_room_for(need)
                    if need.is_kept:
                        # Locked, or two ranks could both find a chunk unclaimed.
                        with _opened(need.path) as descriptor, _locked(descriptor):
                            self._read_or_claim(need, descriptor)
                except OSError as error:
                    self.release(need)
                    self._rest(error)
                    need.is_kept = False
            if need.is_left:
                self.release(need)
        return [need for need in needs if need.missing]

    def write(self, parts: list[tuple[_Need, int, memoryview]]) -> None:
        for need, offset, data in parts:
            need.take(offset, data)
            chunks = range(offset, offset + len(data), _CHUNK)
            need.missing = [c for c in need.missing if c not in chunks and need.is_kept]
            if need.is_kept:
                sums = [need.checksum(c, data[c - offset : c - offset + _CHUNK]) for c in chunks]
                entries = b"".join(_ENTRY.pack(_PRESENT, checksum) for checksum in sums)
                try:
                    with _opened(need.path) as descriptor:
                        os.pwrite(descriptor, data, _TABLE + offset % _SEGMENT)
                        os.pwrite(descriptor, entries, _entry_at(offset))
                    need.claimed = [c for c in need.claimed if c not in chunks]
                except OSError as error:
                    self._rest(error)
        for need, _, _ in parts:
            self.release(need)

    def release(self, need: _Need) -> None:
        if need.claimed:
            with contextlib.suppress(OSError), _opened(need.path) as descriptor:
                _mark(descriptor, need.claimed, _ABSENT)
            need.claimed = []

    def _read_or_claim(self, need: _Need, descriptor: int) -> None:
        table, now = os.pread(descriptor, _TABLE, 0).ljust(_TABLE, b"\0"), int(time.time())
        entries = {chunk: _ENTRY.unpack_from(table, _entry_at(chunk)) for chunk in need.missing}
        present = [chunk for chunk, (state, _) in entries.items() if state == _PRESENT]
        for start, stop in _runs(present, need.file.size):
            run = memoryview(os.pread(descriptor, stop - start, _TABLE + start % _SEGMENT))
            for chunk in range(start, stop, _CHUNK):
                data = run[chunk - start : chunk - start + _CHUNK]
                is_whole = len(data) == min(_CHUNK, stop - chunk)
                if is_whole and need.checksum(chunk, data) == entries[chunk][1]:
                    need.take(chunk, data)
                    del entries[chunk]
        need.missing = [*entries]
        need.claimed = [c for c, (state, _) in entries.items() if abs(now - state) > _CLAIM_S]
        _mark(descriptor, need.claimed, now)
        with contextlib.suppress(PermissionError):
            os.utime(descriptor)  # Shows that it is in use.

    def _make_room_for(self, need: _Need) -> bool:
        """Create a segment's file if the bound allows. It counts at full size from the start."""
        if time.monotonic() < self._resting_until:
            return False
        size = _TABLE + min(_SEGMENT, need.file.size - need.start + need.start % _SEGMENT)
        self._folder.mkdir(parents=True, exist_ok=True)
        with _opened(self._folder / "used", os.O_CREAT) as ledger, _locked(ledger):
            if need.path.exists():
                return True
            said, most = os.pread(ledger, 20, 0), self._keep.most_bytes - _TABLE
            used = int(said) if said.isdigit() else None
            if used is None or (used + size > most and time.monotonic() >= self._recount_at):
                used = self._recount()
            while used + size > most and self._unused:
                with contextlib.suppress(FileNotFoundError):
                    if (status := (old := self._unused.pop()).stat()).st_mtime < self._keep.since:
                        old.unlink()
                        used = max(0, used - status.st_size)
            fits = used + size <= most
            os.pwrite(ledger, b"%020d" % (used + size * fits), 0)
            if fits:
                with _opened(need.path, os.O_CREAT) as descriptor:
                    os.ftruncate(descriptor, size)
            return fits

    def _recount(self) -> int:
        """Add up what is here, and note what no job has used since this corpus was opened.

        Only that may be removed. An epoch comes back to every block once, so replacing one that
        is in use with another would gain nothing.
        """
        found = [(path.stat(), path) for path in self._folder.glob("*-*")]
        found.sort(key=lambda entry: -entry[0].st_mtime)
        self._unused = [path for status, path in found if status.st_mtime < self._keep.since]
        self._recount_at = time.monotonic() + _RECOUNT_S
        return sum(status.st_size for status, _ in found)

    def _rest(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):  # Another job has just removed it.
            return
        self._resting_until = time.monotonic() + _REST_S
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Could not keep fetched data in %s (%s). It will be fetched again when needed.",
                *(printable(str(self._keep.cache_dir)), error.strerror or error),
            )


@contextlib.contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough after a fork.


def _entry_at(chunk: int) -> int:
    return chunk % _SEGMENT // _CHUNK * _ENTRY.size


def _mark(descriptor: int, chunks: list[int], state: int) -> None:
    for start, stop in _runs(chunks, 1 << 63):
        os.pwrite(descriptor, _ENTRY.pack(state, 0) * ((stop - start) // _CHUNK), _entry_at(start))


def _runs(chunks: list[int], file_size: int) -> Iterator[tuple[int, int]]:
    """Join neighbouring chunks into ranges of bytes.

    >>> list(_runs([0, 32768, 98304], 100_000))
    [(0, 65536), (98304, 100000)]
    """
    for _, group in itertools.groupby(enumerate(chunks), lambda nth: nth[1] - nth[0] * _CHUNK):
        run = [chunk for _, chunk in group]
        yield run[0], min(run[-1] + _CHUNK, file_size)
