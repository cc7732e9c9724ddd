"""Keeps fetched bytes on a local disk, for later epochs and for the machine's other ranks.

A segment's file starts with a table that holds, for each 32 KiB chunk, a checksum or a short-lived
claim by whoever is fetching it. A chunk is served only if it matches its checksum, so races,
crashes and a full or failing disk can cost time but never give wrong bytes.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import anyio
import numpy as np

from streamtok.concurrency import in_thread
from streamtok.core import span_checksums
from streamtok.errors import printable
from streamtok.storage.files import File, Keep, Traffic
from streamtok.storage.kept import SEGMENT_BYTES, TABLE_BYTES, Room, locked, stem_of
from streamtok.storage.remote.backend import Client, RemoteBackend, Views
from streamtok.storage.remote.retry import Retrier

_CHUNK = 32 << 10
_ENTRY = struct.Struct("<II")  # A state, which may be the second of a claim, and a checksum.
_ABSENT, _PRESENT = 0, 1
_CLAIM_S, _POLL_S, _REST_S = 5, 0.02, 60

_log = logging.getLogger("streamtok")


class KeepingBackend(RemoteBackend):
    def __init__(self, client: Client, retrier: Retrier, traffic: Traffic, keep: Keep) -> None:
        super().__init__(client, retrier, traffic)
        self._cache_dir, self._room = keep.cache_dir, Room(keep)
        self._resting_until = 0.0
        # Equal files become one object too, which the scheduler needs to confirm each only once.
        self._placed = lru_cache(1024)(lambda file: (file, stem_of(file)))

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Views:
        views = [np.empty(stop - start, np.uint8).data for _, start, stop in ranges]
        needs = [
            _Need(*self._placed(file), first, view[first - start : end - start])
            for (file, start, stop), view in zip(ranges, views, strict=True)
            for first, end in _cut_at_segments(start, stop)
        ]
        try:
            while needs := [need for need in needs if need.missing]:
                with anyio.CancelScope(shield=True):  # Or a claim could come after its release.
                    await in_thread(partial(self._read_or_claim, needs))
                if requests := [(need, *run) for need in needs for run in need.to_fetch()]:
                    fetched = await super().view([(need.file, a, b) for need, a, b in requests])
                    await in_thread(partial(self._write, requests, fetched))
                elif any(need.missing for need in needs):  # Others are fetching all that is left.
                    await asyncio.sleep(_POLL_S)
        finally:
            for need in needs:
                need.release()
        return [view.toreadonly() for view in views]

    def _read_or_claim(self, needs: list["_Need"]) -> None:
        for need in needs:
            with self._surviving_the_disk(need):
                if need.is_kept and not need.path.exists():
                    may_try = time.monotonic() >= self._resting_until
                    need.is_kept = may_try and self._room.create(need.path, need.segment_bytes)
                if need.is_kept:
                    need.read_or_claim()

    def _write(self, requests: list[tuple["_Need", int, int]], fetched: Views) -> None:
        for (need, start, _), data in zip(requests, fetched, strict=True):
            need.take(start, data)
            with self._surviving_the_disk(need):
                if need.is_kept:
                    need.write(start, data)

    @contextlib.contextmanager
    def _surviving_the_disk(self, need: "_Need") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            need.release()
            need.is_kept = False
            if isinstance(error, FileNotFoundError):  # Another job has just removed it.
                return
            if not self._resting_until:
                _log.warning(
                    "Could not keep fetched data in %s (%s). It will be fetched again when needed.",
                    *(printable(str(self._cache_dir)), error.strerror or error),
                )
            self._resting_until = time.monotonic() + _REST_S


class _Need:
    """The part of a range that lies in one segment. Chunks go by their offset in the file."""

    def __init__(self, file: File, stem: str | None, start: int, out: memoryview) -> None:
        self.file, self._start, self._stop, self._out = file, start, start + len(out), out
        self.is_kept, self.path = stem is not None, Path(f"{stem}{start // SEGMENT_BYTES}")
        origin = start - start % SEGMENT_BYTES
        self.segment_bytes = TABLE_BYTES + min(SEGMENT_BYTES, file.size - origin)
        self.missing = set(_chunks(start, self._stop))
        self._claimed: set[int] = set()

    def to_fetch(self) -> Iterable[tuple[int, int]]:
        if self.is_kept:
            return _runs(self._claimed, self.file.size)
        return [(self._start, self._stop)] if self.missing else []

    def take(self, offset: int, data: memoryview) -> None:
        start, stop = max(offset, self._start), min(offset + len(data), self._stop)
        self._out[start - self._start : stop - self._start] = data[start - offset : stop - offset]
        self.missing.difference_update(_chunks(start, stop))

    def read_or_claim(self) -> None:
        """Serve what is here, and claim what nobody is fetching."""
        # Locked, or two ranks could both find a chunk unclaimed.
        with locked(self.path) as descriptor:
            table, now = os.pread(descriptor, TABLE_BYTES, 0).ljust(TABLE_BYTES), int(time.time())
            entries = {chunk: _ENTRY.unpack_from(table, _entry_at(chunk)) for chunk in self.missing}
            present = {chunk for chunk, (state, _) in entries.items() if state == _PRESENT}
            for start, stop in _runs(present, self.file.size):
                data = memoryview(os.pread(descriptor, stop - start, _data_at(start)))
                for chunk, checksum in zip(_chunks(start, stop), self._sums(data), strict=False):
                    if checksum == entries[chunk][1]:
                        self.take(chunk, data[chunk - start :][:_CHUNK])
            self._claimed = {c for c in self.missing if abs(now - entries[c][0]) > _CLAIM_S}
            self._mark_claimed(descriptor, now)
            with contextlib.suppress(PermissionError):
                os.utime(descriptor)  # Shows that it is in use.

    def write(self, offset: int, data: memoryview) -> None:
        entries = b"".join(_ENTRY.pack(_PRESENT, checksum) for checksum in self._sums(data))
        with locked(self.path) as descriptor:
            os.pwrite(descriptor, data, _data_at(offset))
            os.pwrite(descriptor, entries, _entry_at(offset))
        self._claimed = self._claimed.difference(_chunks(offset, offset + len(data)))

    def release(self) -> None:
        if self._claimed:
            # Not locked, since a reader that is leaving must not wait.
            with contextlib.suppress(OSError), open(self.path, "r+b", buffering=0) as segment:
                self._mark_claimed(segment.fileno(), _ABSENT)
            self._claimed = set()

    def _mark_claimed(self, descriptor: int, state: int) -> None:
        for start, stop in _runs(self._claimed, self.file.size):
            entries = _ENTRY.pack(state, 0) * len(_chunks(start, stop))
            os.pwrite(descriptor, entries, _entry_at(start))

    def _sums(self, data: memoryview) -> list[int]:
        key = zlib.crc32(self.path.name.encode())  # In case a file is copied or renamed.
        return [checksum ^ key for checksum in memoryview(span_checksums(data, _CHUNK)).cast("I")]


def _cut_at_segments(start: int, stop: int) -> Iterable[tuple[int, int]]:
    inner = range(start - start % SEGMENT_BYTES + SEGMENT_BYTES, stop, SEGMENT_BYTES)
    return itertools.pairwise([start, *inner, stop]) if stop > start else ()


def _chunks(start: int, stop: int) -> range:
    return range(start - start % _CHUNK, stop, _CHUNK)


def _entry_at(chunk: int) -> int:
    return chunk % SEGMENT_BYTES // _CHUNK * _ENTRY.size


def _data_at(chunk: int) -> int:
    return TABLE_BYTES + chunk % SEGMENT_BYTES


def _runs(chunks: set[int], file_size: int) -> Iterator[tuple[int, int]]:
    """Join neighbouring chunks into ranges of bytes.

    >>> list(_runs({0, 32768, 98304}, 100_000))
    [(0, 65536), (98304, 100000)]
    """
    starts = sorted(chunk for chunk in chunks if chunk - _CHUNK not in chunks)
    lasts = sorted(chunk for chunk in chunks if chunk + _CHUNK not in chunks)
    return zip(starts, (min(last + _CHUNK, file_size) for last in lasts), strict=True)
