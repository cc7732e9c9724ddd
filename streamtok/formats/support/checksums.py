"""Checksums of small spans of a file, so that any read of it can be checked by itself.

A table holds a little-endian uint32 for each `SPAN_BYTES` of the file: the span's CRC-32C, XORed
with a key from the manifest. The key ties the table to the manifest, so that another file is
refused even if it comes with a table of its own.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok import cache
from streamtok.concurrency import in_thread
from streamtok.core import span_checksums
from streamtok.errors import DataError
from streamtok.formats.base import read_array
from streamtok.formats.layout import SPAN_BYTES, count_spans
from streamtok.formats.shard import Stored
from streamtok.formats.support import offsets
from streamtok.storage import File, Read, Session, with_session
from streamtok.storage.kept import checked, forget

assert cache.SPAN_BYTES == SPAN_BYTES
_PAGE_SPANS = 1 << 12  # Small beside a block, since in a large corpus each needs a page of its own.


def checksums_of(data: memoryview) -> NDArray[np.uint32]:
    """Return the CRC-32C of each span of some bytes. The last span may be short.

    >>> hex(checksums_of(memoryview(b"123456789"))[0])
    '0xe3069283'
    """
    return np.frombuffer(span_checksums(data, SPAN_BYTES), "<u4")


@dataclass(frozen=True, slots=True, eq=False)
class SpanChecksums:
    """Where the checksums of `file` lie: in `table`, from `offset_bytes` on."""

    file: File
    table: File
    offset_bytes: int
    key: int

    async def stored(self, session: Session, start: int, stop: int) -> Stored:
        """Widen some bytes to whole spans, and add what the core needs to check those."""
        file = checked(self.file, self.key)
        return await _stored(session, file, file.size, start, stop, self, self._checksums)

    def mismatch(self, span: int) -> DataError:
        start = span * SPAN_BYTES
        return DataError(
            f"{self.file.url} is damaged or was replaced: bytes {start:,} to "
            f"{min(self.file.size, start + SPAN_BYTES):,} do not match the checksum that they "
            f"were written with. Copy it and {self.table.name} again, or write the corpus again."
        )

    async def read(self, session: Session, start: int, stop: int) -> bytes:
        """Return bytes `start` to `stop` of the file, checked."""
        found = [b""]
        await session.fill(await self._reads(session, start, stop, found.append))
        return bytes(found[-1])

    async def reads_into(
        self, session: Session, dtype: np.dtype[Any], start: int, out: NDArray[Any]
    ) -> list[Read]:
        """Return reads that fill `out` with the file's values from number `start` on, checked."""

        def deliver(data: memoryview) -> None:
            np.copyto(out, np.frombuffer(data, dtype), casting="unsafe")

        width = dtype.itemsize
        return await self._reads(session, start * width, (start + len(out)) * width, deliver)

    async def _reads(
        self,
        session: Session,
        start: int,
        stop: int,
        deliver: Callable[[Any], None],
        *,
        is_retry: bool = False,
    ) -> list[Read]:
        if start == stop:
            return []
        file, origin, end, skip, expected, _ = await self.stored(session, start, stop)
        spans = np.empty(end - origin, np.uint8).data

        async def fetch_afresh(session: Session) -> None:
            await session.fill(await self._reads(session, start, stop, deliver, is_retry=True))

        def check() -> None:
            if not (wrong := checksums_of(spans) != expected).any():
                return deliver(spans[skip : skip + stop - start])
            # With `keep_bytes`, either the bytes or their checksums may be an old or a bad copy.
            forget(file, origin, end)
            forget(checked(self.table, self.key), 0, self.table.size)
            if file.store.keep is None or is_retry:
                raise self.mismatch(origin // SPAN_BYTES + int(wrong.argmax()))
            return with_session(fetch_afresh)

        return [Read(file, origin, spans, check)]

    async def _checksums(self, first: int, stop: int, session: Session) -> NDArray[np.uint32]:
        table, at = checked(self.table, self.key), self.offset_bytes + 4 * first
        return (await read_array(session, table, "<u4", at, stop - first) ^ self.key).astype("<u4")


async def stored_in_cache(
    session: Session, entry: cache.Entry, name: str, start: int, stop: int
) -> Stored:
    """As `SpanChecksums.stored`, for a file in the cache."""

    async def checksums(first: int, stop: int, session: Session) -> NDArray[np.uint32]:
        return await in_thread(partial(entry.checksums, name, np.arange(first, stop)))

    owner = entry, name, entry.times_mended  # The damage may have been to the checksums.
    return await _stored(session, entry.file(name), entry.size(name), start, stop, owner, checksums)


async def _stored(
    session: Session,
    file: File,
    size: int,
    start: int,
    stop: int,
    owner: Hashable,
    read_checksums: Callable[[int, int, Session], Awaitable[NDArray[np.uint32]]],
) -> Stored:
    """The session keeps the checksums of the file's first `size` bytes in pages, under `owner`."""
    first, stop_span, parts = start // SPAN_BYTES, count_spans(stop), []
    for page_start in range(first - first % _PAGE_SPANS, stop_span, _PAGE_SPANS):
        load = partial(read_checksums, page_start, min(page_start + _PAGE_SPANS, count_spans(size)))
        page = await offsets.table(session, (owner, page_start), load)
        parts.append(page[max(0, first - page_start) : stop_span - page_start])
    sums = parts[0] if len(parts) == 1 else np.concatenate(parts)
    origin, end = first * SPAN_BYTES, min(size, stop_span * SPAN_BYTES)
    return Stored(file, origin, end, start - origin, sums, SPAN_BYTES)
