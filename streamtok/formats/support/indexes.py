"""Reads what is stored about a file's tokens, a part at a time: documents' ends, and checksums.

Each session keeps those parts up to a bound. They do not live in shards, so that a pickled corpus
stays small and memory does not grow with the number of shards.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import anyio
import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.errors import DataError
from streamtok.formats.base import damaged
from streamtok.formats.layout import SPAN_BYTES, count_spans
from streamtok.formats.shard import Array, InPlace, Stored, StoredArray
from streamtok.storage import File, Read, Session, sealed, with_session
from streamtok.storage.kept import forget, kept_as
from streamtok.storage.sealed import checksums_of

MAX_KEPT_BYTES = 128 << 20
_ENTRY_BYTES = 1024  # Roughly what a key and an array cost beyond the array's elements.
assert sealed.SPAN_BYTES == SPAN_BYTES  # A file in the cache is its own table.
_PAGE_SPANS = 1 << 12  # Small beside a block, since in a large corpus each needs a page of its own.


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


@dataclass(frozen=True, slots=True, eq=False)
class CheckedArray(Array):
    """Values that start at `skip_bytes`, in a file whose first `size` bytes are checked.

    Each `SPAN_BYTES` has a little-endian uint32, so that any read can be checked by itself: its
    CRC-32C, XORed with a key from the manifest. The key ties the checksums to the manifest, so that
    another file is refused even if it comes with checksums of its own.
    """

    file: File
    dtype: np.dtype[Any]
    size: int
    sums: File
    offset_bytes: int
    """Where in `sums` the file's checksums start."""
    key: int
    skip_bytes: int = 0

    def unchecked(self) -> Array:
        return StoredArray(self.file, self.dtype, self.skip_bytes)

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        return InPlace(await self._spans(session, start, stop)) if self.dtype.isnative else None

    def damage(self, token: int) -> DataError:
        return self._mismatch((self.skip_bytes + token * self.dtype.itemsize) // SPAN_BYTES)

    def _mismatch(self, span: int) -> DataError:
        start, stop = span * SPAN_BYTES, min(self.size, (span + 1) * SPAN_BYTES)
        return DataError(
            f"{self.file.url} is damaged or was replaced: bytes {start:,} to {stop:,} do not match "
            f"their checksum. Copy it and {self.sums.name} again, or write the corpus again."
        )

    async def reads(
        self, session: Session, start: int, out: NDArray[Any], *, is_retry: bool = False
    ) -> Sequence[Read]:
        if len(out) == 0:
            return []
        file, origin, end, skip, expected, _ = await self._spans(session, start, start + len(out))
        spans = np.empty(end - origin, np.uint8).data

        async def fetch_afresh(session: Session) -> None:
            await session.fill(await self.reads(session, start, out, is_retry=True))

        def check() -> None:
            if not (wrong := checksums_of(spans) != expected).any():
                out[:] = np.frombuffer(spans, self.dtype, len(out), skip)
                return
            # With `keep_bytes`, either the bytes or their checksums may be an old or a bad copy.
            forget(file, origin, end)
            forget(kept_as(self.sums, self.key), 0, self.sums.size)
            if file.store.keep is None or is_retry:
                raise self._mismatch(origin // SPAN_BYTES + int(wrong.argmax()))
            with_session(fetch_afresh)

        return [Read(file, origin, spans, check)]

    async def _spans(self, session: Session, start: int, stop: int) -> Stored:
        """Widen some values to whole spans, and add what is needed to check those."""
        start, stop = (self.skip_bytes + at * self.dtype.itemsize for at in (start, stop))
        first, stop_span, parts = start // SPAN_BYTES, count_spans(stop), []
        for page_start in range(first - first % _PAGE_SPANS, stop_span, _PAGE_SPANS):
            page = await table(session, (self, page_start), partial(self._page, page_start))
            parts.append(page[max(0, first - page_start) : stop_span - page_start])
        sums = parts[0] if len(parts) == 1 else np.concatenate(parts)
        origin, end = first * SPAN_BYTES, min(self.size, stop_span * SPAN_BYTES)
        return Stored(kept_as(self.file, self.key), origin, end, start - origin, sums, SPAN_BYTES)

    async def _page(self, first: int, session: Session) -> NDArray[np.uint32]:
        sums, at = kept_as(self.sums, self.key), self.offset_bytes + 4 * first
        count = min(_PAGE_SPANS, count_spans(self.size) - first)
        return (await read_array(session, sums, "<u4", at, count) ^ self.key).astype("<u4")
