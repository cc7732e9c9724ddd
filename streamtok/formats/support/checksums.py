"""Checksums of small spans of a file, so that any read of it can be checked by itself.

A table holds a little-endian uint32 for each `SPAN_BYTES` of the file: the span's CRC-32C, XORed
with a key from the manifest. The key ties the table to the manifest, so that another file is
refused even if it comes with a table of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.core import span_checksums
from streamtok.errors import DataError
from streamtok.formats.base import read_array
from streamtok.formats.layout import SPAN_BYTES, count_spans
from streamtok.formats.shard import Stored
from streamtok.formats.support import offsets
from streamtok.storage import File, Read, Session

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

    async def expected(self, session: Session, first: int, stop: int) -> NDArray[np.uint32]:
        """Return the CRC-32C of spans `first` to `stop`, of which there is at least one."""
        parts = []
        for start in range(first - first % _PAGE_SPANS, stop, _PAGE_SPANS):
            page = await offsets.table(session, (self, start), partial(self._page, start))
            parts.append(page[max(0, first - start) : stop - start])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    async def stored(self, session: Session, start: int, stop: int) -> Stored:
        """Widen some bytes to whole spans, and add what the core needs to check those."""
        first, stop_span = start // SPAN_BYTES, count_spans(stop)
        sums = await self.expected(session, first, stop_span)
        origin, end = first * SPAN_BYTES, min(self.file.size, stop_span * SPAN_BYTES)
        return Stored(self.file, origin, end, start - origin, sums, SPAN_BYTES)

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
        self, session: Session, start: int, stop: int, deliver: Callable[[Any], None]
    ) -> list[Read]:
        if start == stop:
            return []
        _, origin, end, _, expected, _ = await self.stored(session, start, stop)
        spans = np.empty(end - origin, np.uint8).data

        def check() -> None:
            if (wrong := checksums_of(spans) != expected).any():
                raise self.mismatch(origin // SPAN_BYTES + int(wrong.argmax()))
            deliver(spans[start - origin : stop - origin])

        return [Read(self.file, origin, spans, check)]

    async def _page(self, start: int, session: Session) -> NDArray[np.uint32]:
        count = min(_PAGE_SPANS, count_spans(self.file.size) - start)
        at = self.offset_bytes + 4 * start
        return (await read_array(session, self.table, "<u4", at, count) ^ self.key).astype("<u4")
