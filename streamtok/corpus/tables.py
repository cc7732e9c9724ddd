"""Tables of integers worked out from a corpus, kept in the cache and read a few at a time.

A table is read with `preadv` and never mapped, so it adds nothing to resident memory. Data with no
files to recognise it by keeps its tables in memory instead.
"""

import hashlib
import io
import os
import pickle
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import anyio
import numpy as np

from streamtok.cache import cached
from streamtok.concurrency import in_thread
from streamtok.errors import StorageError, printable
from streamtok.formats import Shard
from streamtok.formats.base import for_each
from streamtok.formats.memory import ArrayShard
from streamtok.formats.readers.manifest import CheckedShard
from streamtok.formats.support.decoding import DecodedShard
from streamtok.formats.support.identity import MOST_SAMPLES, read_stamp
from streamtok.order import Indices
from streamtok.storage import File, Session, with_session

_STORED = np.dtype("<i8")
_MAX_GAP_VALUES = 1024
_SAMPLES_IN_ALL = 8192


@dataclass(frozen=True)
class Tables:
    """Named columns of int64, in a folder or in memory. The methods block."""

    home: Path | dict[str, bytearray]

    def append(self, name: str, values: Indices) -> None:
        data = np.ascontiguousarray(values, _STORED).tobytes()
        if isinstance(self.home, dict):
            self.home.setdefault(name, bytearray()).extend(data)
        else:
            with open(self.home / name, "ab") as file:
                file.write(data)

    def length(self, name: str) -> int:
        if isinstance(self.home, dict):
            return len(self.home[name]) // _STORED.itemsize
        try:
            return (self.home / name).stat().st_size // _STORED.itemsize
        except OSError as error:
            raise self.damaged(error.strerror) from error

    def read(self, name: str, start: int, stop: int) -> Indices:
        return self.read_runs(name, [start], [stop])

    def pairs_at(self, name: str, indices: Indices) -> tuple[Indices, Indices]:
        """Return the values at some indices and those just after, in one read for each cluster."""
        if len(indices) == 0:
            return indices, indices
        if isinstance(self.home, dict):
            values = np.frombuffer(self.home[name], _STORED)
        else:
            wanted = np.sort(indices)
            splits = np.diff(wanted) > _MAX_GAP_VALUES
            starts, stops = wanted[np.r_[True, splits]], wanted[np.r_[splits, True]] + 2
            values = self.read_runs(name, starts.tolist(), stops.tolist())
            shifts = np.cumsum(stops - starts) - stops
            indices = indices + shifts[starts.searchsorted(indices, side="right") - 1]
        return values[indices], values[indices + 1]

    def read_runs(self, name: str, starts: list[int], stops: list[int]) -> Indices:
        if isinstance(self.home, dict):
            whole = np.frombuffer(self.home[name], _STORED)
            return np.concatenate([whole[a:b] for a, b in zip(starts, stops, strict=True)])
        values, done = np.empty(sum(stops) - sum(starts), _STORED), 0
        try:
            with open(self.home / name, "rb", buffering=0) as file:
                for start, stop in zip(starts, stops, strict=True):
                    run = values[done : done + stop - start]
                    if os.preadv(file.fileno(), [run.data], start * _STORED.itemsize) < run.nbytes:
                        raise self.damaged("it was cut short")
                    done += len(run)
        except OSError as error:
            raise self.damaged(error.strerror) from error
        return values

    def damaged(self, how: str | None) -> StorageError:
        return StorageError(
            f"Could not read the cached table in {printable(str(self.home))}: {how}. Delete that "
            "folder, and it will be made again."
        )


async def build_once(
    cache_dir: Path | None, kind: str, key: object, build: Callable[[Tables], Awaitable[None]]
) -> Tables:
    """Return cached tables, having `build` fill them if need be. With no key, keep nothing."""
    if key is None:
        tables = Tables({})
        await build(tables)
        return tables
    return Tables(await cached(cache_dir, kind, key, lambda folder: build(Tables(folder))))


async def write_in_thread(work: Callable[[], None]) -> None:
    """Wait for `work` even if cancelled: left running, it could append to the next attempt."""
    with anyio.CancelScope(shield=True):
        await in_thread(work)


def files_digest(shards: Iterable[Shard]) -> str | None:
    """Hash what changes whenever these shards' files do, or return None if nothing is sure to."""
    parts: list[object] = []
    unknown: list[File] = []
    for shard in shards:
        parts.append((shard.format, shard.dtype.name, shard.num_tokens, shard.documents is None))
        if isinstance(shard, CheckedShard):  # Its reads are checked against these.
            parts.append([*shard.checksums.values()])
        elif isinstance(shard, DecodedShard):
            parts.append(shard.entry)
        else:
            files = [] if isinstance(shard, ArrayShard) else files_of(shard)
            if shard.num_tokens and not (files and all(file.version for file in files)):
                return None
            parts.append((shard.signature, [file.url for file in files]))
            unknown += files
    samples = max(1, min(MOST_SAMPLES, _SAMPLES_IN_ALL // max(1, len(unknown))))

    async def stamps(session: Session) -> list[str]:
        return await for_each(lambda file: read_stamp(file, session, samples), unknown)

    parts += with_session(stamps) if unknown else []
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def files_of(shard: Shard) -> list[File]:
    files: list[File] = []

    # Pickling visits all that a shard refers to, so no format can forget to name a sidecar.
    class Collector(pickle.Pickler):
        def persistent_id(self, item: object) -> str | None:
            if not isinstance(item, File):
                return None
            files.append(item)
            return item.path

    Collector(io.BytesIO()).dump(shard)
    return [*dict.fromkeys(files)]
