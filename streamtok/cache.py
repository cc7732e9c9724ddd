"""Results worth keeping on disk. Every read of one is checked, and a damaged one is built again.

An entry is a folder of `Sealed` files. The file `contents` lists the others, and is put there last.

Every builder fills a folder of its own, then moves the files over one by one. They all build the
same bytes, so neither a rival nor a reader is disturbed. The lock only saves the others the work:
on some shared filesystems it does not reach other machines.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TypeAlias

import anyio
import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.errors import StorageError, printable
from streamtok.storage import Session, with_session
from streamtok.storage.sealed import SPAN_BYTES, Sealed, Spans, checksums_of

Build: TypeAlias = Callable[[Session, Path], Awaitable[None]]
"""Fills a folder, with the same bytes each time. It must pickle, since its entry holds on to it."""
Contents: TypeAlias = dict[str, list[int]]
"""The size and the key of each file."""
_Read: TypeAlias = Callable[[], NDArray[np.uint8]]

_SEALED_AT_ONCE = 1024 * SPAN_BYTES
_LAYOUT_VERSION = 2
_POLL_S = 0.05

_log = logging.getLogger("streamtok")


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamtok"


def entry_pattern(cache_dir: Path | None) -> re.Pattern[str]:
    """Match the paths of what is kept here, which may lie inside a folder of shards."""
    root = os.path.abspath(cache_dir or default_cache_dir())
    return re.compile(rf"{re.escape(root)}/[^/]+-[0-9a-f]{{32}}[./]")


async def cached(
    cache_dir: Path | None, kind: str, key: object, build: Build, session: Session
) -> "Entry":
    """Return the entry for `key`, having `build` fill it first unless some process already has.

    The `repr` of `key` must cover all that the result depends on, its layout included.
    """
    name = f"{kind}-{_digest(repr((_LAYOUT_VERSION, key)))}"
    folder = (cache_dir or default_cache_dir()).absolute() / name
    if (contents := _read_contents(folder)) is None:
        async with _locked(folder):
            contents = _read_contents(folder) or await _build(folder, build, session)
    return Entry(folder, contents, build)


@dataclass(frozen=True, eq=False)
class Entry:
    """Reads an entry's files. The methods block, and rebuild it if they find it damaged or gone."""

    folder: Path
    contents: Contents
    build: Build

    def file(self, name: str) -> Sealed:
        return Sealed(f"{self.folder}/{name}", *self.contents[name])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        stop = self.file(name).size if stop is None else stop
        return self._mending(partial(self.file(name).read, start, stop))

    def gather(self, name: str, spans: Spans) -> NDArray[np.uint8]:
        if len(spans) == 0:
            return np.empty(0, np.uint8)
        return self._mending(partial(self.file(name).gather, spans))

    def _mending(self, read: _Read) -> NDArray[np.uint8]:
        with contextlib.suppress(OSError):
            return read()
        return with_session(partial(self._mend_and_read, read))

    async def _mend_and_read(self, read: _Read, session: Session) -> NDArray[np.uint8]:
        async with _locked(self.folder):
            try:
                return read()  # Another rank may have mended it meanwhile.
            except OSError as error:
                reason = printable(f"{self.folder} is damaged ({error.strerror or error})")
                _log.warning("The cache in %s, so it is being built again.", reason)
            await _build(self.folder, self.build, session, self.contents)
            return read()


@contextlib.asynccontextmanager
async def _locked(folder: Path) -> AsyncIterator[None]:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "ab") as lock:
            while _is_taken(lock):
                await anyio.sleep(_POLL_S)
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough after a fork.
    except OSError as error:
        raise StorageError(
            f"Could not write to the cache in {printable(str(folder.parent))}: "
            f"{error.strerror or error}. Free some space there, or pass a cache_dir that has room "
            "and can be written to."
        ) from error


def _is_taken(lock: BinaryIO) -> bool:
    """Take the lock unless another has it. The system drops it if its holder is killed."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other error means that there are no locks here.
        return isinstance(error, BlockingIOError)
    return False


async def _build(
    folder: Path, build: Build, session: Session, in_use: Contents | None = None
) -> Contents:
    prefix = f"{folder.name}.partial-"
    with TemporaryDirectory(prefix=prefix, dir=folder.parent, ignore_cleanup_errors=True) as place:
        draft = Path(place)
        try:
            await build(session, draft)
            contents = await _publish(draft, folder, in_use)
        except Exception:
            # A rival that no lock kept away takes this draft when it finishes.
            if draft.is_dir() or (rivals := _read_contents(folder)) is None:
                raise
            return rivals
        # Killed builders' drafts go with ours. They are moved, so that none is ever seen half gone.
        for left_behind in {*folder.parent.glob(f"{prefix}*")} - {draft}:
            with contextlib.suppress(OSError):
                left_behind.rename(draft / left_behind.name)
    return contents


async def _publish(draft: Path, folder: Path, in_use: Contents | None) -> Contents:
    contents = {path.name: await in_thread(partial(_seal, path)) for path in draft.iterdir()}
    if in_use not in (None, contents):
        raise StorageError(
            f"The cache in {printable(str(folder))} was damaged, and came out different when "
            "it was built again, so the data has changed. Open the corpus again."
        )
    listing = json.dumps(contents)
    (draft / "contents").write_text(f"{_digest(folder.name + listing)}\n{listing}")
    folder.mkdir(exist_ok=True)
    for name in (*contents, "contents"):
        (draft / name).replace(folder / name)
    return contents


def _seal(path: Path) -> list[int]:
    """Append a file's checksums. Their key is drawn from them, so that it shows any change."""
    with open(path, "rb") as file:
        parts = iter(partial(file.read, _SEALED_AT_ONCE), b"")
        checksums = np.frombuffer(b"".join(checksums_of(part).data for part in parts), "<u4")
        sealed = Sealed(str(path), file.tell(), zlib.crc32(checksums.data))
    sealed.write(0, checksums)
    return [sealed.size, sealed.key]


def _read_contents(folder: Path) -> Contents | None:
    with contextlib.suppress(OSError, UnicodeError):
        digest, _, listing = (folder / "contents").read_text("ascii").partition("\n")
        if digest == _digest(folder.name + listing):
            return dict(json.loads(listing))
    return None


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
