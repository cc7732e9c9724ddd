"""Files that must be read through once: decoded into the cache, once per machine.

A decoded file is an entry of raw tokens, document ends and perhaps a mask.
"""

import asyncio
import importlib
import io
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.cache import Entry, cached
from streamtok.concurrency import in_thread, map_concurrently
from streamtok.errors import DataError, StorageError, StreamtokError, printable
from streamtok.formats.base import HEAD_BYTES, Probe, damaged
from streamtok.formats.shard import BYTE, CACHE, Array, InPlace, Shard
from streamtok.formats.support.checksums import CheckedArray
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.identity import read_stamp
from streamtok.progress import progress
from streamtok.storage import File, Read, Session
from streamtok.storage.kept import kept_as

Bar: TypeAlias = Callable[[], Callable[[float], None]]

_LAYOUT_VERSION = 3
_FILES_AT_ONCE = 4
_READ_AHEAD_BYTES = 4 << 20


class Pending(NamedTuple):
    """A shard that can be opened once the documents that `decode` yields are in the cache."""

    file: File
    format: str
    key: object
    """All that the result depends on, other than the file."""
    decode: Callable[["Source"], Iterator[Documents]]
    """Runs in a thread, if the cache lacks the result or it is damaged. It pickles."""
    dtype_is_given: bool = False
    signature: int | None = None
    """What states know the shard by, if not by its decoded content."""


async def resolve(shards: Sequence[Shard | Pending], probe: Probe) -> list[Shard]:
    """Open the shards that are pending, showing one bar if anything has to be read."""
    files = [shard.file for shard in shards if isinstance(shard, Pending)]

    @cache
    def bar() -> Callable[[float], None]:
        title = f"Reading {files[0].store.url(files[0].folder)} once, into the cache"
        return stack.enter_context(progress(title, sum(file.size for file in files)))

    async def finish(shard: Shard | Pending) -> Shard:
        if not isinstance(shard, Pending):
            return shard
        # Without a version, even the query of a URL helps to tell files apart.
        place = shard.file.url if shard.file.version else shard.file.path
        stamp = await read_stamp(shard.file, probe.session)
        key = (_LAYOUT_VERSION, place, stamp, (shard.format, shard.key))
        build = partial(_build, shard, bar)
        entry = await cached(probe.options.cache_dir, "decoded", key, build, probe.session)
        entry = replace(entry, build=partial(_build, shard, None))  # A bar does not pickle.
        return await in_thread(partial(_describe, shard, entry, probe))

    with ExitStack() as stack:
        return await map_concurrently(finish, shards, at_once=_FILES_AT_ONCE)


def require(module: str, extra: str, file: File) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StreamtokError(
            f"Reading {file.url} needs {module.partition('.')[0]}. Install it with: "
            f"pip install 'streamtok[{extra}]'"
        ) from error


def _describe(pending: Pending, entry: Entry, probe: Probe) -> Shard:
    facts = json.loads(entry.read("facts.json").tobytes())
    dtype, sums = np.dtype(facts["dtype"]), {part: str(crc) for part, crc in facts["crcs"].items()}
    if not probe.options.document_index:
        sums.pop("ends", None)
    return Shard(
        url=pending.file.url,
        format=pending.format,
        dtype=dtype.newbyteorder("="),
        num_tokens=entry.file("tokens").size // dtype.itemsize,
        signature=facts["signature"] if pending.signature is None else pending.signature,
        documents=_CachedEnds(entry, entry.file("ends").size // 8),
        dtype_is_given=pending.dtype_is_given,
        content_key=entry.folder.name,
        part_sums=sums if pending.signature is None else {},
        as_before=facts["as_before"],
        tokens=_CachedArray(entry, "tokens", dtype),
        mask=_CachedArray(entry, "mask", BYTE) if "mask" in sums else None,
    )


@dataclass(frozen=True, eq=False)
class _CachedArray(Array):
    entry: Entry
    name: str
    dtype: np.dtype[Any]

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        def copy() -> None:
            size = self.dtype.itemsize
            data = self.entry.read(self.name, start * size, (start + len(out)) * size)
            out[:] = data.view(self.dtype)

        return [Read.computed(copy)]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        try:
            return await self._checked.in_place(session, start, stop)
        except StorageError:  # A file is gone or cut short. Copying from it builds it again.
            return None

    @cached_property
    def _checked(self) -> CheckedArray:
        sealed = self.entry.file(self.name)
        file = File(CACHE, sealed.path, sealed.stored_bytes, version="")
        return CheckedArray(file, self.dtype, sealed.size, file, sealed.size, sealed.key)


@dataclass(frozen=True)
class _CachedEnds:
    entry: Entry
    num_documents: int

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        data = await in_thread(partial(self.entry.read, "ends", 8 * first, 8 * stop))
        return data.view("<i8")


async def _build(pending: Pending, bar: Bar | None, session: Session, folder: Path) -> None:
    with Source(pending.file, session, bar() if bar else lambda amount: None) as source:
        await in_thread(partial(_write, pending, source, folder))


class Source(io.RawIOBase):
    """A file object for decoders, which run in a thread while the event loop does the reading."""

    def __init__(self, file: File, session: Session, advance: Callable[[float], None]) -> None:
        self.file = file
        self.failure: StreamtokError | None = None
        self._session, self._advance = session, advance
        self._loop = asyncio.get_running_loop()
        self._position = 0
        self._held_at, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, (0, self._position, self.file.size)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._position, self.file.size)
        stop = self.file.size if size is None or size < 0 else min(start + size, self.file.size)
        if start < self._held_at or stop > self._held_at + len(self._held):
            ahead = min(max(stop, start + _READ_AHEAD_BYTES), self.file.size)
            self._held_at, self._held = start, memoryview(self._fetch(start, ahead))
        self._position += stop - start
        self._advance(stop - start)
        return bytes(self._held[start - self._held_at : stop - self._held_at])

    def _fetch(self, start: int, stop: int) -> bytearray:
        if not self.closed:
            # Its decoded copy is what is kept.
            read = self._session.read(kept_as(self.file, None), start, stop)
            future = asyncio.run_coroutine_threadsafe(read, self._loop)
            while not self.closed:
                try:
                    with suppress(TimeoutError):
                        return future.result(timeout=0.1)
                except StreamtokError as error:
                    self.failure = error  # A decoder may pass it on as an error of its own.
                    raise
            future.cancel()
        raise StorageError(f"Reading {self.file.url} was cancelled.")


def _decoded(pending: Pending, source: Source) -> Iterator[Documents]:
    """Pass on what a decoder yields, and blame the file for whatever the decoder raises."""
    try:
        yield from pending.decode(source)
    except StreamtokError:
        raise
    except Exception as error:
        reason = printable(f"it cannot be decoded ({error})")
        raise source.failure or damaged(source.file, reason) from error


def _write(pending: Pending, source: Source, folder: Path) -> None:
    dtype, num_tokens, head = "|u1", 0, b""
    crcs: dict[str, int] = {}
    as_before: dict[str, str] = {}
    with ExitStack() as stack:
        files = {n: stack.enter_context(open(folder / n, "wb")) for n in ("tokens", "ends", "mask")}
        for some in _decoded(pending, source):
            if len(some.tokens):
                if num_tokens and some.tokens.dtype.str != dtype:
                    raise DataError(f"{source.file.url} holds tokens of several dtypes. Use one.")
                dtype = some.tokens.dtype.str
                head = (head + some.tokens[:HEAD_BYTES].tobytes())[:HEAD_BYTES]
            ends = (num_tokens + np.cumsum(some.lengths)).astype("<i8")
            for name, values in zip(files, (some.tokens, ends, some.mask), strict=True):
                if values is not None:
                    files[name].write(data := np.ascontiguousarray(values).data)
                    crcs[name] = zlib.crc32(data, crcs.get(name, 0))
            num_tokens += len(some.tokens)
            as_before.update(some.as_before)
    facts = {"dtype": dtype, "signature": zlib.crc32(head), "crcs": crcs, "as_before": as_before}
    (folder / "facts.json").write_text(json.dumps(facts))
