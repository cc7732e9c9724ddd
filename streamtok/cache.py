"""Results worth keeping on disk. Every read of one is checked, and a damaged one is built again.

An entry is a folder. Each of its files ends with a checksum for each span of its bytes, so a read
checks only what it uses. The file `contents` lists the others, and is put there last.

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
import secrets
import shutil
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import anyio
import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.core import span_checksums
from streamtok.errors import StorageError, printable
from streamtok.storage import File, Session, Store, with_session

T = TypeVar("T")
Build: TypeAlias = Callable[[Session, Path], Awaitable[None]]
"""Fills a folder, with the same bytes each time. It must pickle, since its entry holds on to it."""
Contents: TypeAlias = dict[str, list[int]]
"""For each file, its size without the checksums, and the key that those are XORed with."""

SPAN_BYTES = 4096
STORE = Store(patience_s=0)  # What cannot be read is built again, so there is nothing to wait for.
_SUMS_IN_SPAN = SPAN_BYTES // 4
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


@dataclass(eq=False)
class Entry:
    """Reads an entry's files. The methods block, and rebuild it if they find it damaged or gone."""

    folder: Path
    contents: Contents
    build: Build
    times_mended: int = 0

    def size(self, name: str) -> int:
        return self.contents[name][0]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        stop = self.size(name) if stop is None else stop
        spans = np.arange(start // SPAN_BYTES, _count_spans(stop))
        return self.read_spans(name, spans)[start % SPAN_BYTES :][: stop - start]

    def read_spans(self, name: str, spans: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Return some spans of a file back to back, given their numbers in rising order."""

        def read() -> NDArray[np.uint8]:
            with self._opened(name) as descriptor:
                data = _gather(descriptor, spans, 0, self.size(name))
                expected = self._checksums(descriptor, name, spans)
            if span_checksums(data, SPAN_BYTES) != expected.tobytes():
                raise OSError(f"{name} does not match its checksums")
            return data

        return self._mending(read) if len(spans) else np.empty(0, np.uint8)

    def checksums(self, name: str, spans: NDArray[np.int64]) -> NDArray[np.uint32]:
        """Return the CRC-32C of some spans, for a reader that takes them from `file` itself."""

        def read() -> NDArray[np.uint32]:
            with self._opened(name) as descriptor:
                return self._checksums(descriptor, name, spans)

        return self._mending(read)

    def file(self, name: str) -> File:
        return _file(self.folder, name, _with_checksums(self.size(name)))

    def _checksums(self, descriptor: int, name: str, spans: NDArray[np.int64]) -> NDArray[Any]:
        size, key = self.contents[name]
        pages, places = spans_holding(spans, _SUMS_IN_SPAN)
        return _gather(descriptor, pages, size, _with_checksums(size)).view("<u4")[places] ^ key

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        descriptor = os.open(f"{self.folder}/{name}", os.O_RDONLY)
        try:
            if os.fstat(descriptor).st_size != _with_checksums(self.size(name)):
                raise OSError(f"{name} has the wrong size")
            yield descriptor
        finally:
            os.close(descriptor)

    def _mending(self, read: Callable[[], T]) -> T:
        async def mend(session: Session) -> T:
            async with _locked(self.folder):
                try:
                    return read()  # Another rank or thread may have mended it meanwhile.
                except OSError as error:
                    reason = printable(f"{self.folder} is damaged ({error.strerror or error})")
                    _log.warning("The cache in %s, so it is being built again.", reason)
                await _build(self.folder, self.build, session, self.contents)
                return read()

        with contextlib.suppress(OSError):
            return read()
        result = with_session(mend)
        self.times_mended += 1
        return result


def spans_holding(
    indices: NDArray[np.int64], values_in_span: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the spans that hold some values, and where those lie once the spans are joined.

    >>> spans_holding(np.array([71, 3, 75]), 10)
    (array([0, 7]), array([11,  3, 15]))
    """
    holders, offsets = np.divmod(indices, values_in_span)
    spans = np.sort(holders)
    is_first = np.ones(len(spans), bool)
    is_first[1:] = spans[1:] != spans[:-1]
    spans = spans[is_first]
    return spans, spans.searchsorted(holders) * values_in_span + offsets


def _gather(descriptor: int, spans: NDArray[np.int64], start: int, stop: int) -> NDArray[np.uint8]:
    """Read spans of the bytes from `start` to `stop`. Neighbours are read together."""
    past_the_end = max(0, start + (spans.item(-1) + 1) * SPAN_BYTES - stop)
    data = np.empty(len(spans) * SPAN_BYTES - past_the_end, np.uint8)
    firsts = [0, *(np.flatnonzero(spans[1:] - spans[:-1] > 1) + 1).tolist()]
    for first, end in zip(firsts, [*firsts[1:], len(spans)], strict=True):
        unread = data.data[first * SPAN_BYTES : end * SPAN_BYTES]
        offset = start + spans.item(first) * SPAN_BYTES
        while unread:
            if not (count := os.preadv(descriptor, [unread], offset)):
                raise OSError("a file was cut short")
            unread, offset = unread[count:], offset + count
    return data


@lru_cache(1024)  # Reads that name the very same `File` share a descriptor and a map.
def _file(folder: Path, name: str, size: int) -> File:
    return File(STORE, str(folder / name), size, version="")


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
    draft = _new_draft(folder)
    draft.mkdir()
    try:
        await build(session, draft)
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
    except Exception:
        # A rival that no lock kept away takes this draft when it finishes.
        if draft.is_dir() or (rivals := _read_contents(folder)) is None:
            raise
        return rivals
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for left_behind in folder.parent.glob(f"{folder.name}.partial*"):  # By killed builders.
        with contextlib.suppress(OSError):
            shutil.rmtree(left_behind.rename(_new_draft(folder)))
    return contents


def _new_draft(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.partial-{secrets.token_hex(8)}")


def _seal(path: Path) -> list[int]:
    """Append a file's checksums. Their key is drawn from them, so no other file fits its place."""
    with open(path, "r+b") as file:
        parts = iter(partial(file.read, _SEALED_AT_ONCE), b"")
        checksums = b"".join(span_checksums(part, SPAN_BYTES) for part in parts)
        size, key = file.tell(), zlib.crc32(checksums)
        file.write((np.frombuffer(checksums, "<u4") ^ key).tobytes())
    return [size, key]


def _read_contents(folder: Path) -> Contents | None:
    with contextlib.suppress(OSError, UnicodeError):
        digest, _, listing = (folder / "contents").read_text("ascii").partition("\n")
        if digest == _digest(folder.name + listing):
            return dict(json.loads(listing))
    return None


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _count_spans(size: int) -> int:
    return -(-size // SPAN_BYTES)


def _with_checksums(size: int) -> int:
    return size + 4 * _count_spans(size)
