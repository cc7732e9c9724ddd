"""Keeps fetched bytes on a local disk, for later epochs and for the machine's other ranks.

A segment is a `Sealed` file that is filled bit by bit: what fails its checksum is fetched. Whoever
is fetching a span puts the time in place of its checksum, and others wait a little for that claim.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import anyio
import numpy as np

from streamtok.concurrency import in_thread
from streamtok.errors import printable
from streamtok.storage.files import File, Keep, Traffic
from streamtok.storage.kept import SEGMENT_BYTES, Room, locked, segment_of, stem_of
from streamtok.storage.remote.backend import Client, RemoteBackend, Views
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.sealed import SPAN_BYTES, checksums_of, spans_between

_CLAIM_S, _POLL_S = 5, 0.02

_log = logging.getLogger("streamtok")


class KeepingBackend(RemoteBackend):
    def __init__(self, client: Client, retrier: Retrier, traffic: Traffic, keep: Keep) -> None:
        super().__init__(client, retrier, traffic)
        self._cache_dir, self._room, self._has_warned = keep.cache_dir, Room(keep), False
        # Equal files become one object too, which the scheduler needs to confirm each only once.
        self._placed = lru_cache(1024)(lambda file: (file, stem_of(file)))

    async def view(self, ranges: Sequence[tuple[File, int, int]]) -> Views:
        by_range = [_cut(*self._placed(file), start, stop) for file, start, stop in ranges]
        pieces = [piece for cut in by_range for piece in cut]
        try:
            while pieces := [piece for piece in pieces if piece.result is None]:
                with anyio.CancelScope(shield=True):  # Or a claim could come after its release.
                    await self._on_disk(pieces, partial(_Piece.read_or_claim, room=self._room))
                await self._fetch_claimed(pieces)
        finally:
            for piece in pieces:
                piece.release()
        parts = ([piece.result or memoryview(b"") for piece in cut] for cut in by_range)
        return [views[0] if len(views) == 1 else memoryview(b"".join(views)) for views in parts]

    async def _fetch_claimed(self, pieces: list["_Piece"]) -> None:
        if ours := [piece for piece in pieces if piece.to_fetch]:
            ranges = [(piece.file, piece.to_fetch.start, piece.to_fetch.stop) for piece in ours]
            fetched = dict(zip(ours, await super().view(ranges), strict=True))
            await self._on_disk(ours, lambda piece: piece.take(fetched[piece]))
        elif any(piece.result is None for piece in pieces):  # Others are fetching all the rest.
            await asyncio.sleep(_POLL_S)

    async def _on_disk(self, pieces: list["_Piece"], step: Callable[["_Piece"], None]) -> None:
        def run() -> None:
            for piece in pieces:
                try:
                    step(piece)
                except OSError as error:
                    piece.give_up_keeping()
                    self._warn_once(error)

        await in_thread(run)

    def _warn_once(self, error: OSError) -> None:
        was_removed = isinstance(error, FileNotFoundError)  # By another job, to make room.
        if not (was_removed or self._has_warned):
            self._has_warned = True
            _log.warning(
                "Could not keep fetched data in %s (%s). It will be fetched again when needed.",
                printable(str(self._cache_dir)),
                error.strerror or error,
            )


class _Piece:
    """The part of a range that lies in one segment."""

    def __init__(self, file: File, stem: str | None, wanted: range) -> None:
        self.file, self._wanted = file, wanted
        self.result: memoryview | None = None
        self.to_fetch = range(0) if stem else wanted
        self._segment = segment_of(file, stem, wanted.start) if stem else None
        self._origin = wanted.start - wanted.start % SEGMENT_BYTES
        self._spans = spans_between(wanted.start - self._origin, wanted.stop - self._origin)
        self._claimed = self._spans[:0]

    def read_or_claim(self, room: Room) -> None:
        """Take what is here, and claim what nobody is fetching."""
        if self._segment is None or not room.holds(self._segment):
            return self.give_up_keeping()
        # Locked, or two ranks could both find a span unclaimed.
        with locked(self._segment.path) as descriptor:
            self._data, seals, is_sound = self._segment.read(self._spans)
            now = int(time.time())
            is_claimed = abs(seals.astype(np.int64) - now) <= _CLAIM_S
            # With an unlucky key, the zeros of a hole would match a seal that is no checksum.
            self._is_here = is_sound & (seals != 0) & ~is_claimed
            if len(free := self._spans[~self._is_here & ~is_claimed]):
                self._claimed = np.arange(free[0], free[-1] + 1)
                self._mark_claimed(now)
                start = self._origin + free.item(0) * SPAN_BYTES
                stop = start + len(self._claimed) * SPAN_BYTES
                self.to_fetch = range(start, min(stop, self.file.size))
            with contextlib.suppress(PermissionError):
                os.utime(descriptor)  # Shows that it is in use.
        return self._finish_if_whole()

    def take(self, fetched: memoryview) -> None:
        self.to_fetch, claimed = range(0), self._claimed
        if self._segment is None:
            self.result = fetched
        elif len(claimed):  # Unless the reader has left.
            places = claimed - self._spans[0]
            self._data.data[places[0] * SPAN_BYTES :][: len(fetched)] = fetched
            self._is_here[places] = True
            self._finish_if_whole()
            with locked(self._segment.path):
                seals = checksums_of(fetched) ^ self._segment.key
                self._segment.write(claimed.item(0), seals, fetched)
            self._claimed = claimed[:0]

    def give_up_keeping(self) -> None:
        self.release()
        self._segment, self.to_fetch = None, self._wanted

    def release(self) -> None:
        with contextlib.suppress(OSError):  # Not locked: a reader that is leaving must not wait.
            self._mark_claimed(0)
        self._claimed = self._spans[:0]

    def _mark_claimed(self, seal: int) -> None:
        if self._segment and len(claimed := self._claimed):
            self._segment.write(claimed.item(0), np.full(len(claimed), seal, np.uint32), None)

    def _finish_if_whole(self) -> None:
        if self._is_here.all():
            skip = self._wanted.start % SPAN_BYTES
            self.result = self._data.data[skip : skip + len(self._wanted)].toreadonly()


def _cut(file: File, stem: str | None, start: int, stop: int) -> list[_Piece]:
    origins = range(start - start % SEGMENT_BYTES, stop, SEGMENT_BYTES)
    parts = (range(max(start, origin), min(stop, origin + SEGMENT_BYTES)) for origin in origins)
    return [_Piece(file, stem, part) for part in parts if part]
