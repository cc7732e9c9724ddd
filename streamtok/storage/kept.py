"""The folder that `keep_bytes` fills: a sparse file for each segment of a remote file, to a bound.

All of this blocks, and may run in several threads and processes at once.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from streamtok.storage.files import File, Keep
from streamtok.storage.sealed import Sealed
from streamtok.storage.secrets import kept_options

SEGMENT_BYTES = 8 << 20
_LEDGER_BYTES = 4096
_RECOUNT_S = 600
# Named as the cache's other entries are, so that listings pass over it.
_FOLDER = f"blocks-{hashlib.blake2b(b'1', digest_size=16).hexdigest()}"
_LAYOUT_VERSION = 3
_NAMES_A_STORE = re.compile(r"ENDPOINT|EMULATOR|ACCOUNT_NAME|AWS_PROFILE")


@dataclass(frozen=True, kw_only=True, repr=False)
class _MarkedFile(File):
    kept_version: int | None


def kept_as(file: File, version: int | None) -> File:
    """Name the version to keep a file as, for a reader that checks it. With None it is not kept."""
    if file.store.keep is None:
        return file
    given = {field.name: getattr(file, field.name) for field in fields(File) if field.init}
    return _MarkedFile(**given, kept_version=version)


def stem_of(file: File) -> str | None:
    """Return how the paths of a file's segments start, or None if it may not be kept."""
    store = file.store
    # Without a version, a replaced file could not be told from the one kept.
    version = file.kept_version if isinstance(file, _MarkedFile) else file.version or None
    if store.keep is None or store.is_local or version is None:
        return None
    settings = [
        (name, os.environ[name]) for name in sorted(os.environ) if _NAMES_A_STORE.search(name)
    ]
    place = store.protocol, kept_options(store.options, []), settings, file.path
    key = repr((_LAYOUT_VERSION, place, file.size, version)).encode()
    return f"{store.keep.cache_dir / _FOLDER / hashlib.blake2b(key, digest_size=16).hexdigest()}-"


def segment_of(file: File, stem: str, offset: int) -> Sealed:
    number = offset // SEGMENT_BYTES
    path, size = f"{stem}{number}", min(SEGMENT_BYTES, file.size - number * SEGMENT_BYTES)
    return Sealed(path, size, key=zlib.crc32(os.path.basename(path).encode()))


def forget(file: File, start: int, stop: int) -> None:
    """Drop whatever is kept of some bytes that turned out to be wrong."""
    if stem := stem_of(file):
        for number in range(start // SEGMENT_BYTES, -(-stop // SEGMENT_BYTES)):
            with contextlib.suppress(OSError):
                os.unlink(f"{stem}{number}")


class Room:
    """Creates segments while the bound allows. Each counts at its full size from the start."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._unused: list[Path] = []
        self._recount_at = 0.0

    def holds(self, segment: Sealed) -> bool:
        path = Path(segment.path)
        return path.exists() or self._create(path, segment.stored_bytes)

    def _create(self, path: Path, size: int) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent / "used", os.O_CREAT) as ledger:
            if path.exists():
                return True
            said, most = os.pread(ledger, 20, 0), self._keep.most_bytes - _LEDGER_BYTES
            used = int(said) if said.isdigit() else None
            if used is None or (used + size > most and time.monotonic() >= self._recount_at):
                used = self._recount(path.parent)
            while used + size > most and self._unused:
                oldest = self._unused.pop()
                with contextlib.suppress(FileNotFoundError):
                    if (status := oldest.stat()).st_mtime < self._keep.since:
                        oldest.unlink()
                        used = max(0, used - status.st_size)
            fits = used + size <= most
            os.pwrite(ledger, b"%020d" % (used + size * fits), 0)
            if fits:
                with locked(path, os.O_CREAT) as descriptor:
                    os.ftruncate(descriptor, size)
            return fits

    def _recount(self, folder: Path) -> int:
        """Add up what is here, and note what no job has used since this corpus was opened.

        Only that may be removed. An epoch comes back to every block once, so replacing one that
        is in use with another would gain nothing.
        """
        found = [(path.stat(), path) for path in folder.glob("*-*")]
        found.sort(key=lambda entry: -entry[0].st_mtime)
        self._unused = [path for status, path in found if status.st_mtime < self._keep.since]
        self._recount_at = time.monotonic() + _RECOUNT_S
        return sum(status.st_size for status, _ in found)


@contextlib.contextmanager
def locked(path: str | Path, flags: int = 0) -> Iterator[int]:
    with open(os.open(path, os.O_RDWR | flags, 0o666), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough after a fork.
