"""Tables of integers worked out from a corpus, kept in the cache and read a few at a time.

A cached table adds nothing to resident memory. Data with no files to recognise it by keeps its
tables in memory instead. A pickle holds only the way to build them.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from streamtok.cache import Entry, cached
from streamtok.concurrency import for_each, in_thread
from streamtok.formats import Shard
from streamtok.formats.support.identity import MOST_SAMPLES, read_stamp
from streamtok.order import Indices
from streamtok.storage import File, Session, with_session
from streamtok.storage.sealed import SPAN_BYTES, spans_holding

_STORED = np.dtype("<i8")
_VALUES_IN_SPAN = SPAN_BYTES // _STORED.itemsize
_SAMPLES_IN_ALL = 8192

Append: TypeAlias = Callable[[str, Indices], None]
"""Adds values to the end of the table of that name. It blocks."""
BuildTables: TypeAlias = Callable[[Session, Append], Awaitable[None]]


class Tables:
    """Named columns of int64, whose reads block. Those with "ends" are a `DocumentIndex`."""

    def __init__(self, entry: Entry | None = None, build: BuildTables | None = None) -> None:
        self._entry, self._build = entry, build
        self._in_memory: dict[str, bytearray] = {}

    def __reduce__(self) -> Any:
        if self._build is None:
            return super().__reduce__()
        return with_session, (partial(cached_tables, None, "", None, self._build),)

    def append(self, name: str, values: Indices) -> None:
        self._in_memory.setdefault(name, bytearray()).extend(values.astype(_STORED).tobytes())

    def length(self, name: str) -> int:
        size = self._entry.file(name).size if self._entry else len(self._in_memory[name])
        return size // _STORED.itemsize

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Indices:
        stop, size = self.length(name) if stop is None else stop, _STORED.itemsize
        if self._entry is None:
            return np.frombuffer(self._in_memory[name][start * size : stop * size], _STORED)
        return self._entry.read(name, start * size, stop * size).view(_STORED)

    def take(self, name: str, indices: Indices) -> Indices:
        """Return the values at some indices, in one read for each cluster."""
        if self._entry is None:
            return np.frombuffer(self._in_memory[name], _STORED)[indices]
        spans, places = spans_holding(indices, _VALUES_IN_SPAN)
        return self._entry.gather(name, spans).view(_STORED)[places]

    def count_up_to(self, name: str, values: Indices) -> Indices:
        """Return how many of a sorted table's values are no greater than each, by bisection."""
        length, counts = self.length(name), np.zeros_like(values)
        for bit in reversed(range(length.bit_length())):
            tried = np.minimum(counts + (1 << bit), length)
            counts = np.where(self.take(name, tried - 1) <= values, tried, counts)
        return counts

    def pairs_at(self, name: str, indices: Indices) -> tuple[Indices, Indices]:
        """Return the values at some indices, and those just after."""
        values = self.take(name, np.r_[indices, indices + 1])
        return values[: len(indices)], values[len(indices) :]

    @property
    def num_documents(self) -> int:
        return self.length("ends")

    async def ends(self, session: Session, first: int, stop: int) -> Indices:
        return await in_thread(partial(self.read, "ends", first, stop))


async def cached_tables(
    cache_dir: Path | None, kind: str, key: object, build: BuildTables, session: Session
) -> Tables:
    """Return cached tables, having `build` fill them if need be. With no key, keep nothing.

    `build` must pickle: the tables hold on to it, in case they have to be built again.
    """
    if key is None:
        tables = Tables(build=build)
        await build(session, tables.append)
        return tables
    return Tables(await cached(cache_dir, kind, key, partial(_fill_folder, build), session))


async def _fill_folder(build: BuildTables, session: Session, folder: Path) -> None:
    def append(name: str, values: Indices) -> None:
        with open(folder / name, "ab") as file:
            file.write(values.astype(_STORED).tobytes())

    await build(session, append)


def files_digest(shards: Iterable[Shard]) -> str | None:
    """Hash what changes whenever these shards' files do, or return None if nothing is sure to."""
    parts: list[object] = []
    unknown: list[File] = []
    for shard in shards:
        labels = shard.documents is None, shard.finds_starts, shard.has_mask
        parts.append((shard.format, shard.dtype.name, shard.num_tokens, labels))
        if shard.content_key is not None:
            parts.append(shard.content_key)
        else:
            files = shard.source_files()
            if shard.num_tokens and not (files and all(file.version for file in files)):
                return None
            parts.append((shard.signature, [file.url for file in files]))
            unknown += files
    samples = max(1, min(MOST_SAMPLES, _SAMPLES_IN_ALL // max(1, len(unknown))))

    async def stamps(session: Session) -> list[str]:
        return await for_each(lambda file: read_stamp(file, session, samples), unknown)

    parts += with_session(stamps) if unknown else []
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
