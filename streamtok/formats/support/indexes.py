"""Reads what is stored about a file's tokens, such as its documents' ends, a part at a time.

Each session keeps those parts up to a bound. They do not live in shards, so that a pickled corpus
stays small and memory does not grow with the number of shards.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio
import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.formats.base import damaged
from streamtok.formats.shard import Array
from streamtok.storage import File, Session

MAX_KEPT_BYTES = 128 << 20
_ENTRY_BYTES = 1024  # Roughly what a key and an array cost beyond the array's elements.


@dataclass
class _Kept:
    tables: OrderedDict[Hashable, NDArray[Any]] = field(default_factory=OrderedDict)
    loading: WeakValueDictionary[Hashable, anyio.Lock] = field(default_factory=WeakValueDictionary)
    nbytes: int = 0


_kept: WeakKeyDictionary[Session, _Kept] = WeakKeyDictionary()


async def table(
    session: Session, key: Hashable, load: Callable[[Session], Awaitable[NDArray[Any]]]
) -> NDArray[Any]:
    """Return the table for `key`, loading it unless this session used it recently."""
    kept = _kept.get(session) or _kept.setdefault(session, _Kept())
    tables = kept.tables
    if key not in tables:
        async with kept.loading.setdefault(key, anyio.Lock()):
            if key not in tables:
                tables[key] = await load(session)
                kept.nbytes += tables[key].nbytes + _ENTRY_BYTES
    tables.move_to_end(key)
    while kept.nbytes > MAX_KEPT_BYTES and len(tables) > 1:
        kept.nbytes -= tables.popitem(last=False)[1].nbytes + _ENTRY_BYTES
    return tables[key]


async def read_array(
    session: Session, file: File, dtype: DTypeLike, offset_bytes: int, count: int
) -> NDArray[np.int64]:
    """Read stored integers. A count that the file cannot hold allocates nothing."""
    data = await session.read(file, offset_bytes, offset_bytes + count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).astype(np.int64)


def check_rising(file: File, offsets: NDArray[np.int64], low: int, high: int) -> None:
    """Raise unless offsets from an index never decrease, and lie from `low` to `high`."""
    bounded = np.concatenate([[low], offsets, [high]])
    if (bounded[1:] < bounded[:-1]).any():
        raise damaged(file, f"its offsets do not rise steadily from {low:,} to {high:,}")


@dataclass(frozen=True, slots=True)
class StoredEnds:
    """A document index that is an array of ends, each `origin + unit * tokens`.

    The last end is known, so it need not be stored.
    """

    file: File
    values: Array
    num_documents: int
    num_tokens: int
    origin: int = 0
    unit: int = 1

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        # One more is read, so that neighbouring ranges are checked against each other.
        start = max(first - 1, 0)
        stored = np.full(stop - start, self.origin + self.unit * self.num_tokens, np.int64)
        but_last = stored[: self.num_documents - 1 - start]
        await session.fill(await self.values.reads(session, start, but_last))
        ends, spare = np.divmod(stored - self.origin, self.unit)
        check_rising(self.file, np.where(spare, -1, ends), 0, self.num_tokens)
        return ends[first - start :]
