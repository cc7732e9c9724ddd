"""Files that must be read through once: decoded into the cache, once per machine.

A decoded file is a folder of raw tokens, document ends and perhaps a mask, which is then read as
any local shard is.
"""

import asyncio
import importlib
import io
import json
import threading
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from streamtok.cache import cached
from streamtok.concurrency import in_thread, map_concurrently
from streamtok.errors import DataError, StorageError, StreamtokError, printable
from streamtok.formats.base import Probe, contiguous, damaged
from streamtok.formats.shard import ContiguousShard, Shard, StoredArray
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.identity import read_stamp
from streamtok.formats.support.offsets import StoredEnds
from streamtok.progress import progress
from streamtok.storage import File, Session

T = TypeVar("T")

_LAYOUT_VERSION = 2
_FILES_AT_ONCE = 4
_READ_AHEAD_BYTES = 4 << 20


@dataclass(frozen=True)
class Pending:
    """A shard that can be opened once something about its file is in the cache."""

    file: File
    key: object
    """All that the result depends on, other than the file."""
    write: Callable[["Source", Path], None]
    """Fills a folder. It runs in a thread, and only if the cache lacks the result."""
    load: Callable[[Path, Probe], Awaitable[Shard]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DecodedShard(ContiguousShard):
    source: File
    entry: str
    """Its name in the cache, which changes whenever its source does."""
    crcs: dict[str, int]
    """Of its `tokens`, `ends` and any `mask`."""
    as_before: dict[str, str]
    """As in `Documents`."""
    copy: dict[str, File]
    """The files in the cache that `crcs` are of."""

    async def check_copy(self, session: Session) -> None:
        for name, expected in self.crcs.items():
            file, crc = self.copy[name], 0
            for start in range(0, file.size, _READ_AHEAD_BYTES):
                stop = min(file.size, start + _READ_AHEAD_BYTES)
                crc = zlib.crc32(await session.read(file, start, stop), crc)
            if crc != expected:
                raise _spoiled(Path(file.folder))


def decoded(
    file: File,
    format: str,
    key: object,
    decode: Callable[["Source"], Iterator[Documents]],
    *,
    dtype_is_given: bool = False,
) -> Pending:
    """Plan a copy of the documents that `decode` yields."""

    async def load(folder: Path, probe: Probe) -> Shard:
        shard, learnt = await _load(format, folder, probe)
        fields: dict[str, Any] = vars(shard) | {"url": file.url, "dtype_is_given": dtype_is_given}
        return DecodedShard(**fields, **learnt, source=file, entry=folder.name)

    return Pending(file, (format, key), partial(_write, decode), load)


async def resolve(shards: Sequence[Shard | Pending], probe: Probe) -> list[Shard]:
    """Open the shards that are pending, showing one bar for whatever has to be read."""
    total = sum(shard.file.size for shard in shards if isinstance(shard, Pending))
    bar: list[Callable[[float], None]] = []
    skipped = 0

    async def finish(shard: Shard | Pending) -> Shard:
        nonlocal skipped
        if isinstance(shard, Shard):
            return shard
        file, source = shard.file, Source(shard.file, probe.session)

        async def build(folder: Path) -> None:
            if not bar:
                title = f"Reading {file.store.url(file.folder)} once, into the cache"
                bar.append(stack.enter_context(progress(title, total)))
                bar[0](skipped)
            source.advance = bar[0]
            try:
                await in_thread(partial(shard.write, source, folder))
            finally:
                source.abandoned.set()

        # Without a version, even the query of a URL helps to tell files apart.
        place = file.url if file.version else file.path
        key = (_LAYOUT_VERSION, place, await read_stamp(file, probe.session), shard.key)
        folder = await cached(probe.options.cache_dir, "decoded", key, build)
        skipped += file.size - source.bytes_read
        for advance in bar:
            advance(file.size - source.bytes_read)
        return await shard.load(folder, probe)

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
            read = self._session.read(self.file, start, stop)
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


async def cache_file(folder: Path, name: str, probe: Probe) -> File:
    """Describe a file in the cache, for reading."""
    store, path = probe.listing.parse(folder / name)
    file = await (await probe.session.backend(store)).stat(path)
    if file is None:
        raise _spoiled(folder)
    return file


def _write(decode: Callable[[Source], Iterator[Documents]], source: Source, folder: Path) -> None:
    facts: dict[str, Any] = {"dtype": "|u1", "tokens": 0, "documents": 0, "has_mask": False}
    crcs: dict[str, int] = {}
    facts["learnt"] = {"crcs": crcs, "as_before": {}}
    with ExitStack() as stack:
        files = {n: stack.enter_context(open(folder / n, "wb")) for n in ("tokens", "ends", "mask")}
        for some in source.guard(decode(source)):
            if facts["tokens"] and len(some.tokens) and some.tokens.dtype.str != facts["dtype"]:
                raise DataError(f"{source.file.url} holds tokens of several dtypes. Use just one.")
            ends = (facts["tokens"] + np.cumsum(some.lengths)).astype("<i8")
            for name, values in zip(files, (some.tokens, ends, some.mask), strict=True):
                if values is not None:
                    files[name].write(data := np.ascontiguousarray(values).data)
                    crcs[name] = zlib.crc32(data, crcs.get(name, 0))
            if len(some.tokens):
                facts["dtype"] = some.tokens.dtype.str
            facts["has_mask"] = "mask" in crcs
            facts["tokens"] += len(some.tokens)
            facts["documents"] += len(some.lengths)
            facts["learnt"]["as_before"].update(some.as_before)
    (folder / "facts.json").write_text(json.dumps(facts))


async def _load(format: str, folder: Path, probe: Probe) -> tuple[Shard, dict[str, Any]]:
    names = ("facts.json", "tokens", "ends", "mask")
    summary, tokens, ends, mask = [await cache_file(folder, name, probe) for name in names]
    facts = await probe.json(summary)
    dtype, count = np.dtype(facts["dtype"]), facts["tokens"]
    sizes = (count * dtype.itemsize, 8 * facts["documents"], count * facts["has_mask"])
    if (tokens.size, ends.size, mask.size) != sizes:
        raise _spoiled(folder)
    shard = contiguous(
        format,
        StoredArray(tokens, dtype),
        count,
        await probe.head(tokens),
        documents=StoredEnds(ends, facts["documents"], count),
        mask=StoredArray(mask, np.dtype(np.uint8)) if facts["has_mask"] else None,
    )
    return shard, facts["learnt"] | {"copy": {"tokens": tokens, "ends": ends, "mask": mask}}


def _spoiled(folder: Path) -> StorageError:
    return StorageError(
        f"Part of the cached copy in {printable(str(folder))} is gone or damaged. Delete that "
        "folder, and it will be made again."
    )
