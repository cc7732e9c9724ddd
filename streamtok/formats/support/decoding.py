"""Files that must be read through once: decoded into the cache, once per machine.

A decoded file is an entry of raw tokens, document ends and perhaps a mask.
"""

import asyncio
import importlib
import io
import json
import threading
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamtok.cache import Entry, cached
from streamtok.concurrency import in_thread, map_concurrently
from streamtok.errors import DataError, StorageError, StreamtokError, printable
from streamtok.formats.base import HEAD_BYTES, Probe, damaged
from streamtok.formats.shard import InPlace, Shard
from streamtok.formats.support.checksums import SpanChecksums
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.identity import read_stamp
from streamtok.progress import progress
from streamtok.storage import File, Read, Session, Store
from streamtok.storage.kept import kept_as

T = TypeVar("T")

_LAYOUT_VERSION = 3
_FILES_AT_ONCE = 4
_READ_AHEAD_BYTES = 4 << 20


class _CacheStore(Store):
    def __reduce__(self) -> Any:
        return "CACHE"  # So that it is still itself after pickling.


CACHE = _CacheStore(patience_s=0)  # What cannot be read is built again, so nothing is waited for.


@dataclass(frozen=True)
class Pending:
    """A shard that can be opened once something about its file is in the cache."""

    file: File
    key: object
    """All that the result depends on, other than the file."""
    write: Callable[["Source", Path], None]
    """Fills a folder, in a thread, if the cache lacks the result or it is damaged. It pickles."""
    load: Callable[[Entry, Probe], Awaitable[Shard]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DecodedShard(Shard):
    source: File
    entry: Entry
    """Its copy in the cache, whose name changes whenever its source does."""
    stored_dtype: np.dtype[Any]
    crcs: dict[str, int]
    """Of all its `tokens`, `ends` and any `mask`, for the corpus's fingerprint."""
    as_before: dict[str, str]
    """As in `Documents`."""

    @property
    def has_mask(self) -> bool:
        return "mask" in self.crcs

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return [Read.computed(partial(self._copy, "tokens", self.stored_dtype, start, out))]

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        if not self.has_mask:
            return await super().mask_reads(session, start, out)
        return [Read.computed(partial(self._copy, "mask", out.dtype, start, out))]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        if self.stored_dtype != self.dtype:
            return None
        size, tokens, mask = self.dtype.itemsize, *self._checksums
        try:
            stored = await tokens.stored(session, start * size, stop * size)
            stored_mask = await mask.stored(session, start, stop) if self.has_mask else None
        except StorageError:  # A file is gone or cut short. Copying from it builds it again.
            return None
        return InPlace(stored, stored_mask)

    @cached_property
    def _checksums(self) -> list[SpanChecksums]:
        return [
            SpanChecksums(file, file, sealed.size, sealed.key)
            for sealed in map(self.entry.file, ("tokens", "mask"))
            for file in [File(CACHE, sealed.path, sealed.stored_bytes, version="")]
        ]

    @property
    def content_key(self) -> str:
        return self.entry.folder.name

    def source_files(self) -> list[File]:
        return [self.source]

    def part_checksums(self) -> dict[str, str]:
        unused = () if self.documents else ("ends",)
        return {part: str(crc) for part, crc in self.crcs.items() if part not in unused}

    def version_1_arguments(self) -> dict[str, str]:
        return self.as_before

    def _copy(self, name: str, dtype: np.dtype[Any], start: int, out: NDArray[Any]) -> None:
        data = self.entry.read(name, start * dtype.itemsize, (start + len(out)) * dtype.itemsize)
        np.copyto(out, data.view(dtype), casting="unsafe")


@dataclass(frozen=True)
class _DecodedEnds:
    entry: Entry
    num_documents: int

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        data = await in_thread(partial(self.entry.read, "ends", 8 * first, 8 * stop))
        return data.view("<i8")


def decoded(
    file: File,
    format: str,
    key: object,
    decode: Callable[["Source"], Iterator[Documents]],
    *,
    dtype_is_given: bool = False,
) -> Pending:
    """Plan a copy of the documents that `decode` yields. It must pickle."""

    def describe(entry: Entry) -> Shard:
        facts = json.loads(entry.read("facts.json").tobytes())
        dtype = np.dtype(facts["dtype"])
        return DecodedShard(
            url=file.url,
            format=format,
            dtype=dtype.newbyteorder("="),
            num_tokens=entry.file("tokens").size // dtype.itemsize,
            signature=facts["signature"],
            documents=_DecodedEnds(entry, entry.file("ends").size // 8),
            dtype_is_given=dtype_is_given,
            source=file,
            entry=entry,
            stored_dtype=dtype,
            crcs=facts["crcs"],
            as_before=facts["as_before"],
        )

    async def load(entry: Entry, probe: Probe) -> Shard:
        return await in_thread(partial(describe, entry))

    return Pending(file, (format, key), partial(_write, decode), load)


async def resolve(shards: Sequence[Shard | Pending], probe: Probe) -> list[Shard]:
    """Open the shards that are pending, showing one bar for whatever has to be read."""
    unread_bytes = sum(shard.file.size for shard in shards if isinstance(shard, Pending))
    advance: Callable[[float], None] | None = None

    async def finish(shard: Shard | Pending) -> Shard:
        nonlocal unread_bytes
        if isinstance(shard, Shard):
            return shard
        file, source = shard.file, Source(shard.file, probe.session)

        async def build_with_bar(session: Session, folder: Path) -> None:
            nonlocal advance
            if advance is None:
                title = f"Reading {file.store.url(file.folder)} once, into the cache"
                advance = stack.enter_context(progress(title, unread_bytes))
            source.advance = advance
            await source.feed(shard.write, folder)

        # Without a version, even the query of a URL helps to tell files apart.
        place = file.url if file.version else file.path
        key = (_LAYOUT_VERSION, place, await read_stamp(file, probe.session), shard.key)
        entry = await cached(probe.options.cache_dir, "decoded", key, build_with_bar, probe.session)
        entry = replace(entry, build=partial(_build_again, file, shard.write))
        unread_bytes -= file.size
        if advance is not None:
            advance(file.size - source.bytes_read)
        return await shard.load(entry, probe)

    with ExitStack() as stack:
        return await map_concurrently(finish, shards, at_once=_FILES_AT_ONCE)


async def _build_again(
    file: File, write: Callable[["Source", Path], None], session: Session, folder: Path
) -> None:
    await Source(file, session).feed(write, folder)


def require(module: str, extra: str, file: File) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StreamtokError(
            f"Reading {file.url} needs {module.partition('.')[0]}. Install it with: "
            f"pip install 'streamtok[{extra}]'"
        ) from error


class Source(io.RawIOBase):
    """A file object for decoders, which run in a thread while the event loop does the reading."""

    def __init__(self, file: File, session: Session) -> None:
        self.file = file
        self.bytes_read = 0
        self.advance: Callable[[float], None] = lambda amount: None
        self.abandoned = threading.Event()
        self.failure: StreamtokError | None = None
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._position = 0
        self._held_at, self._held = 0, memoryview(b"")

    async def feed(self, write: Callable[["Source", Path], None], folder: Path) -> None:
        try:
            await in_thread(partial(write, self, folder))
        finally:
            self.abandoned.set()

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
        self.bytes_read += stop - start
        self.advance(stop - start)
        return bytes(self._held[start - self._held_at : stop - self._held_at])

    def guard(self, items: Iterator[T]) -> Iterator[T]:
        """Pass on what a decoder yields, and blame the file for whatever the decoder raises."""
        try:
            for item in items:
                if self.abandoned.is_set():
                    raise StorageError(f"Reading {self.file.url} was cancelled.")
                yield item
        except StreamtokError:
            raise
        except Exception as error:
            reason = printable(f"it cannot be decoded ({error})")
            raise self.failure or damaged(self.file, reason) from error

    def _fetch(self, start: int, stop: int) -> bytearray:
        if not self.abandoned.is_set():
            # Its decoded copy is what is kept.
            read = self._session.read(kept_as(self.file, None), start, stop)
            future = asyncio.run_coroutine_threadsafe(read, self._loop)
            while not self.abandoned.is_set():
                try:
                    return future.result(timeout=0.1)
                except TimeoutError:
                    continue
                except StreamtokError as error:
                    self.failure = error  # A decoder may pass it on as an error of its own.
                    raise
            future.cancel()
        raise StorageError(f"Reading {self.file.url} was cancelled.")


def _write(decode: Callable[[Source], Iterator[Documents]], source: Source, folder: Path) -> None:
    dtype, num_tokens, head = "|u1", 0, b""
    crcs: dict[str, int] = {}
    as_before: dict[str, str] = {}
    with ExitStack() as stack:
        files = {n: stack.enter_context(open(folder / n, "wb")) for n in ("tokens", "ends", "mask")}
        for some in source.guard(decode(source)):
            if len(some.tokens):
                if num_tokens and some.tokens.dtype.str != dtype:
                    raise DataError(
                        f"{source.file.url} holds tokens of several dtypes. Use just one."
                    )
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
