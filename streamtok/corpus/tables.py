"""Tables of integers worked out from a corpus, kept in the cache and read a few at a time.

A cached table adds nothing to resident memory. Data with no files to recognise it by keeps its
tables in memory instead.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import anyio
import numpy as np

from streamtok.cache import SPAN_BYTES, Entry, cached, spans_holding
from streamtok.concurrency import in_thread
from streamtok.formats import Shard
from streamtok.formats.base import for_each
from streamtok.formats.support.identity import MOST_SAMPLES, read_stamp
from streamtok.order import Indices
from streamtok.storage import File, Session, with_session

_STORED = np.dtype("<i8")
_VALUES_IN_SPAN = SPAN_BYTES // _STORED.itemsize
_SAMPLES_IN_ALL = 8192


class Tables:
    """Named columns of int64: in the cache, in a folder that is being filled, or in memory.

    The methods block.
    """

    def __init__(self, home: Entry | Path | dict[str, bytearray]) -> None:
        self._home = home

    def append(self, name: str, values: Indices) -> None:
        assert not isinstance(self._home, Entry)
        data = np.ascontiguousarray(values, _STORED).tobytes()
        if isinstance(self._home, dict):
            self._home.setdefault(name, bytearray()).extend(data)
        else:
            with open(self._home / name, "ab") as file:
                file.write(data)

    def length(self, name: str) -> int:
        if isinstance(self._home, Entry):
            return self._home.size(name) // _STORED.itemsize
        return len(self._unchecked(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Indices:
        stop = self.length(name) if stop is None else stop
        if isinstance(self._home, Entry):
            size = _STORED.itemsize
            return self._home.read(name, start * size, stop * size).view(_STORED)
        return np.array(self._unchecked(name)[start:stop])

    def take(self, name: str, indices: Indices) -> Indices:
        """Return the values at some indices, in one read for each cluster."""
        if isinstance(self._home, Entry):
            spans, places = spans_holding(indices, _VALUES_IN_SPAN)
            return self._home.read_spans(name, spans).view(_STORED)[places]
        return self._unchecked(name)[indices]

    def pairs_at(self, name: str, indices: Indices) -> tuple[Indices, Indices]:
        """Return the values at some indices, and those just after."""
        values = self.take(name, np.r_[indices, indices + 1])
        return values[: len(indices)], values[len(indices) :]

    def _unchecked(self, name: str) -> Indices:
        assert not isinstance(self._home, Entry)
        if isinstance(self._home, dict):
            return np.frombuffer(self._home[name], _STORED)
        path = self._home / name
        return np.memmap(path, _STORED, "r") if path.stat().st_size else np.empty(0, _STORED)


BuildTables: TypeAlias = Callable[[Session, Tables], Awaitable[None]]


async def cached_tables(
    cache_dir: Path | None, kind: str, key: object, build: BuildTables, session: Session
) -> Tables:
    """Return cached tables, having `build` fill them if need be. With no key, keep nothing.

    `build` must pickle: the tables hold on to it, in case they have to be built again.
    """
    if key is None:
        tables = Tables({})
        await build(session, tables)
        return tables
    return Tables(await cached(cache_dir, kind, key, partial(_fill_folder, build), session))


async def _fill_folder(build: BuildTables, session: Session, folder: Path) -> None:
    await build(session, Tables(folder))


async def write_in_thread(work: Callable[[], None]) -> None:
    """Wait for `work` even if cancelled: left running, it could append to the next attempt."""
    with anyio.CancelScope(shield=True):
        await in_thread(work)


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
