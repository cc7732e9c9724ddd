"""Arrays whose every read is compared with checksums that were written with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.layout import SPAN_BYTES, count_spans
from streamtok.formats.shard import Array, InPlace, Stored, StoredArray
from streamtok.formats.support.indexes import read_array, table
from streamtok.storage import File, Read, Session, sealed, with_session
from streamtok.storage.kept import forget, kept_as
from streamtok.storage.sealed import checksums_of

assert sealed.SPAN_BYTES == SPAN_BYTES  # A file in the cache is its own table.
_PAGE_SPANS = 1 << 12  # Small beside a block, since in a large corpus each needs a page of its own.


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
