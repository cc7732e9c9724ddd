"""The local copy that `keep_bytes` fills, for later epochs and for the machine's other ranks.

Each segment of a remote file has a sparse `Sealed` file, and whatever fails its checksum there is
fetched. Ranks that fetch the same bytes at once write the same bytes, so they need no lock.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from streamtok.concurrency import in_thread
from streamtok.errors import printable
from streamtok.storage.files import File, Keep, Range, Store
from streamtok.storage.sealed import SPAN_BYTES, Sealed, checksums_of
from streamtok.storage.secrets import kept_options

Download = Callable[[list[Range]], Awaitable[list[memoryview]]]

_SEGMENT_BYTES = 8 << 20
_RECOUNT_S = 600
# Named as the cache's other entries are, so that listings pass over it.
_FOLDER = f"blocks-{hashlib.blake2b(b'1', digest_size=16).hexdigest()}"
_LAYOUT_VERSION = 4
_NAMES_A_STORE = re.compile(r"ENDPOINT|EMULATOR|ACCOUNT_NAME|AWS_PROFILE")

_log = logging.getLogger("streamtok")


def kept_as(file: File, version: int | None) -> File:
    """Name the version to keep a file as, for a reader that checks it. With None it is not kept."""
    if file.store.keep is None:
        return file
    return replace(file, kept_version="" if version is None else str(version))


def forget(file: File, start: int, stop: int) -> None:
    """Drop whatever is kept of some bytes that turned out to be wrong."""
    for piece in _cut(Range(file, start, stop)):
        if segment := _segment_of(piece):
            with contextlib.suppress(OSError):
                os.unlink(segment.path)


class KeptCopy:
    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._unused: list[Path] = []
        self._recount_at = 0.0
        self._has_warned = False

    async def fetch(self, ranges: Sequence[Range], download: Download) -> list[memoryview]:
        """Return each range: from the disk, or else through `download`, and then keep it."""
        cuts = [_cut(wanted) for wanted in ranges]
        pieces = [*{piece: None for cut in cuts for piece in cut}]
        found = await in_thread(lambda: {piece: _read(piece) for piece in pieces})
        if missing := [piece for piece in pieces if not found[piece]]:
            found.update(zip(missing, await download(missing), strict=True))
            await in_thread(lambda: self._write(missing, found))
        views = []
        for wanted, cut in zip(ranges, cuts, strict=True):
            parts = [found[piece] for piece in cut]
            whole = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
            views.append(whole[wanted.start % SPAN_BYTES :][: wanted.stop - wanted.start])
        return views

    def _write(self, pieces: list[Range], found: dict[Range, memoryview]) -> None:
        try:
            for piece in pieces:
                segment, data = _segment_of(piece), found[piece]
                if segment and (os.path.exists(segment.path) or self._create(segment)):
                    first_span = piece.start % _SEGMENT_BYTES // SPAN_BYTES
                    segment.write(first_span, checksums_of(data), data)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                reason = printable(f"{self._keep.cache_dir} ({error.strerror or error})")
                _log.warning("Could not keep data in %s. It will be fetched again.", reason)

    def _create(self, segment: Sealed) -> bool:
        """Create a segment if the bound allows. It counts at its full size from the start."""
        path, size = Path(segment.path), segment.stored_bytes
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.parent / "used", "a+b", buffering=0) as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)
            try:
                if not path.exists():
                    used = self._make_room(path.parent, os.pread(tally.fileno(), 20, 0), size)
                    if used + size <= self._keep.most_bytes:
                        path.touch()
                        os.truncate(path, size)
                        used += size
                    tally.truncate(0)
                    tally.write(b"%d" % used)
                return path.exists()
            finally:
                fcntl.flock(tally, fcntl.LOCK_UN)  # Closing is not enough after a fork.

    def _make_room(self, folder: Path, tally: bytes, size: int) -> int:
        """Remove what no job has used since this corpus was opened. Return the bytes that stay.

        An epoch comes back to every block once, so replacing one that is in use would gain nothing.
        """
        most = self._keep.most_bytes - size
        if tally.isdigit() and (int(tally) <= most or time.monotonic() < self._recount_at):
            used = int(tally)
        else:
            found = {path: path.stat() for path in folder.glob("*-*")}
            used = sum(status.st_size for status in found.values())
            self._unused = sorted(found, key=lambda path: -found[path].st_mtime)
            self._recount_at = time.monotonic() + _RECOUNT_S
        while used > most and self._unused:
            with contextlib.suppress(FileNotFoundError):
                if (status := (oldest := self._unused.pop()).stat()).st_mtime < self._keep.since:
                    oldest.unlink()
                    used -= status.st_size
        return used


def _cut(wanted: Range) -> list[Range]:
    """Widen a range to whole spans, and cut it where segments end."""
    start = wanted.start - wanted.start % SPAN_BYTES
    stop = min(wanted.stop + -wanted.stop % SPAN_BYTES, wanted.file.size)
    origins = range(start - start % _SEGMENT_BYTES, stop, _SEGMENT_BYTES)
    return [Range(wanted.file, max(start, at), min(stop, at + _SEGMENT_BYTES)) for at in origins]


def _read(piece: Range) -> memoryview:
    """Return a piece if all of it is here and sound, and otherwise no bytes."""
    start = piece.start % _SEGMENT_BYTES
    if segment := _segment_of(piece):
        with contextlib.suppress(OSError):
            with contextlib.suppress(PermissionError):
                os.utime(segment.path)  # Shows that it is in use.
            return segment.read(start, start + piece.stop - piece.start).data.toreadonly()
    return memoryview(b"")


def _segment_of(piece: Range) -> Sealed | None:
    file, number = piece.file, piece.start // _SEGMENT_BYTES
    version = file.version if file.kept_version is None else file.kept_version
    # Without a version, a replaced file could not be told from the one kept.
    if file.store.keep is None or not version:
        return None
    identity = _LAYOUT_VERSION, _place_of(file.store), file.path, file.size, version
    name = f"{hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()}-{number}"
    size, key = min(_SEGMENT_BYTES, file.size - number * _SEGMENT_BYTES), zlib.crc32(name.encode())
    # With an unlucky key, the zeros of a hole would match the zeros in place of its checksum.
    while key in checksums_of(bytes(SPAN_BYTES + size % SPAN_BYTES)).tolist():
        key += 1
    return Sealed(f"{file.store.keep.cache_dir}/{_FOLDER}/{name}", size, key)


@lru_cache(64)
def _place_of(store: Store) -> str:
    settings = sorted(item for item in os.environ.items() if _NAMES_A_STORE.search(item[0]))
    return repr((store.protocol, kept_options(store.options, []), settings))
