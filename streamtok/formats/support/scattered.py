"""Tokens read in place from a container of samples, where other bytes lie between them.

A table says where each sample's tokens are. If no other column varies in size, it follows from the
container's own offsets. Otherwise one pass over the file finds it, and it is kept in the cache.
"""

import struct
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.cache import Entry
from streamtok.concurrency import in_thread
from streamtok.core import Problem, Samples
from streamtok.errors import DataError
from streamtok.formats.base import Probe, damaged
from streamtok.formats.shard import InPlace, Shard, Stored
from streamtok.formats.support.decoding import Pending, Source
from streamtok.formats.support.offsets import table
from streamtok.formats.support.samples import Column, Container, locate, split
from streamtok.storage import File, Read, Session

_GAP_BYTES = 1 << 16
"""The longest stretch of other bytes that is read through rather than skipped."""


async def open_scattered(
    format: str, container: Container, columns: tuple[Column, ...], column: Column, probe: Probe
) -> Shard | Pending:
    file, session = container.file, probe.session
    offsets = container.offsets(await session.read(file, 0, container.table_bytes))
    start, stop = offsets[:2].tolist() if container.num_samples else (0, 0)
    sample = memoryview(await session.read(file, start, stop))
    prefix, dtype = b"", column.dtype or np.dtype(np.uint8)
    if container.num_samples:
        try:
            value = sample[locate(columns, sample)[column.name]]
            at, dtype = column.elements(value)
        except (ValueError, LookupError, struct.error) as error:
            raise damaged(file, f"its first sample cannot be decoded ({error})") from error
        prefix = bytes(value[:at])
    if dtype.kind not in "iu":
        raise DataError(f"Column {column.name!r} of {file.url} holds {dtype}, not token ids.")

    def shard(places: _Derived | _Scanned, num_tokens: int) -> Shard:
        return ScatteredShard(
            url=file.url,
            format=format,
            dtype=dtype.newbyteorder("="),
            num_tokens=num_tokens,
            signature=zlib.crc32(sample, columns.index(column)),
            documents=_Samples(places, container.num_samples),
            dtype_is_given=column.dtype_is_given,
            file=file,
            places=places,
        )

    dtype_byte = prefix[: column.prefix == "dtype and shape"]
    is_flat = not prefix or prefix[len(dtype_byte)] // 4 == 1
    if is_flat and all(other.size is not None for other in columns if other != column):
        derived = _Derived(container, columns, column, dtype, dtype_byte)
        return shard(derived, int(derived.derive(offsets)[1, -1]))

    async def load(entry: Entry, probe: Probe) -> Shard:
        scanned = _Scanned(entry)
        return shard(scanned, int((await scanned.load(session))[1, -1]))

    scan = partial(_scan, container, columns, column, dtype)
    return Pending(file, ("places", columns, column.name), scan, load)


@dataclass(frozen=True, eq=False)
class _Derived:
    """Places worked out from the samples' sizes, and checked against their headers when read."""

    container: Container
    columns: tuple[Column, ...]
    column: Column
    dtype: np.dtype[Any]
    dtype_byte: bytes

    async def load(self, session: Session) -> NDArray[np.int64]:
        """Return, for each sample and then for the end, a byte offset and a token offset."""
        container = self.container
        data = await session.read(container.file, 0, container.table_bytes)
        return self.derive(container.offsets(data))

    def derive(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        width = self.dtype.itemsize
        others = sum(other.size or 0 for other in self.columns if other != self.column)
        value_bytes = np.diff(offsets) - others - 4 * (self.column.size is None)
        prefix_bytes = 0
        if self.column.prefix:
            room = value_bytes - len(self.dtype_byte) - 1
            # A length takes 1, 2 or 4 bytes: the fewest that hold it.
            length_bytes = 1 + (room > 1 + 0xFF * width) + 2 * (room > 2 + 0xFFFF * width)
            prefix_bytes = len(self.dtype_byte) + 1 + length_bytes
        counts, spare = np.divmod(value_bytes - prefix_bytes, width)
        is_uneven = self.column.size is not None and (value_bytes != self.column.size).any()
        if spare.any() or (counts < 0).any() or is_uneven:
            raise damaged(self.container.file, f"its samples are not whole arrays of {self.dtype}")
        starts = offsets[:-1] + self._value_at + prefix_bytes
        return np.stack([np.r_[starts, offsets[-1]], np.r_[0, np.cumsum(counts)]])

    @cached_property
    def _value_at(self) -> int:
        before = self.columns[: self.columns.index(self.column)]
        return 4 * (self.column.size is None) + sum(other.size or 0 for other in before)

    @property
    def header_bytes(self) -> int:
        """At most how far before its tokens a sample starts."""
        return self._value_at + 6

    @cached_property
    def header(self) -> tuple[int, bool, int]:
        """What `check` looks at, as the last fields of `core.Samples`."""
        size_at = self._value_at if self.column.size is None else 0
        return size_at, bool(self.column.prefix), self.dtype_byte[0] if self.dtype_byte else -1

    def check(
        self, data: NDArray[np.uint8], starts: NDArray[np.int64], counts: NDArray[np.int64]
    ) -> None:
        """Compare the headers of the samples whose tokens are at `starts` in `data`."""
        if self.column.size is not None:
            return
        is_right, values = True, starts
        if self.column.prefix:
            k = (counts > 0xFF).astype(np.int64) + (counts > 0xFFFF)
            values = starts - (1 << k) - 1 - len(self.dtype_byte)
            is_right = bool((data[values + len(self.dtype_byte)] == 4 + k).all())
            is_right &= all((data[values] == byte).all() for byte in self.dtype_byte)
        sizes = data[(values - self._value_at)[:, None] + np.arange(4)].view("<u4")[:, 0]
        if not is_right or (sizes != starts - values + counts * self.dtype.itemsize).any():
            raise damaged(
                self.container.file, f"a sample is not the flat {self.dtype} array expected"
            )


@dataclass(frozen=True, eq=False)
class _Scanned:
    """Places found by reading every sample, which checked them too."""

    entry: Entry
    header_bytes = 0
    header = (0, False, -1)

    async def load(self, session: Session) -> NDArray[np.int64]:
        return (await in_thread(partial(self.entry.read, "places"))).view("<i8").reshape(2, -1)

    def check(
        self, data: NDArray[np.uint8], starts: NDArray[np.int64], counts: NDArray[np.int64]
    ) -> None:
        pass


def _scan(
    container: Container,
    columns: tuple[Column, ...],
    column: Column,
    dtype: np.dtype[Any],
    source: Source,
    folder: Path,
) -> None:
    def find(offset: int, sample: memoryview) -> tuple[int, int]:
        place = locate(columns, sample)[column.name]
        at, found = column.elements(sample[place])
        if found != dtype:
            raise ValueError(f"it holds both {dtype} and {found}")
        return offset + place.start + at, (place.stop - place.start - at) // dtype.itemsize

    found = (
        np.array([*map(find, offsets.tolist(), split(offsets, data))], np.int64)
        for offsets, data in container.groups(source)
    )
    starts, counts = np.concatenate([*source.guard(found), [[container.file.size, 0]]]).T
    places = np.stack([starts, np.cumsum(counts) - counts])
    (folder / "places").write_bytes(places.astype("<i8").tobytes())


@dataclass(frozen=True)
class _Samples:
    """Each sample is a document."""

    places: _Derived | _Scanned
    num_documents: int

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        places = await table(session, self.places, self.places.load)
        return places[1, first + 1 : stop + 1].copy()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScatteredShard(Shard):
    file: File
    places: _Derived | _Scanned

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        offsets, edges = await table(session, self.places, self.places.load)
        first, last = (edges.searchsorted((start, stop - 1), "right") - 1).tolist()
        size, first_at = self.dtype.itemsize, offsets.item(first)
        low = first_at + (start - edges.item(first)) * size
        high = offsets.item(last) + (stop - edges.item(last)) * size
        if low - first_at <= _GAP_BYTES:  # Then the first sample's header is checked too.
            low = max(0, first_at - self.places.header_bytes)
        # Tokens among much else, such as their text, are worth a copy.
        if high - low > (stop - start) * size * 3 // 2 + 1024 or sys.byteorder != "little":
            return None
        offsets, edges = offsets[first : last + 1].copy(), edges[first : last + 2].copy()
        samples = Samples(offsets, edges, low, start, *self.places.header)
        return InPlace(Stored(self.file, low, high), None, samples)

    def damage(self, problem: Problem, token: int) -> DataError:
        return damaged(self.file, f"a sample is not the flat {self.dtype} array expected")

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        if len(out) == 0:
            return []
        starts, edges = await table(session, self.places, self.places.load)
        first, last = edges.searchsorted([start, start + len(out) - 1], "right") - 1
        starts, edges = starts[first : last + 1], edges[first : last + 2]
        counts, kept = np.diff(edges), edges.clip(start, start + len(out))
        lows = starts + (kept[:-1] - edges[:-1]) * self.dtype.itemsize
        highs = lows + np.diff(kept) * self.dtype.itemsize
        cuts = [0, *(np.flatnonzero(lows[1:] - highs[:-1] > _GAP_BYTES) + 1).tolist(), len(lows)]
        reads = []
        for low, high in pairwise(cuts):
            run = slice(low, high)
            part = out[kept[low] - start : kept[high] - start]
            reads.append(self._read(starts[run], counts[run], lows[run], highs[run], part))
        return reads

    def _read(
        self,
        starts: NDArray[np.int64],
        counts: NDArray[np.int64],
        lows: NDArray[np.int64],
        highs: NDArray[np.int64],
        out: NDArray[Any],
    ) -> Read:
        """Join the bytes from `lows` to `highs`, of samples with `counts` tokens at `starts`."""
        # The first sample's header is fetched too, to be checked, unless it is far away.
        header = max(0, int(starts[0]) - self.places.header_bytes)
        is_far = int(lows[0] - header > _GAP_BYTES)
        offset = int(lows[0]) if is_far else header
        data = np.empty(int(highs[-1]) - offset, np.uint8)

        def decode() -> None:
            self.places.check(data, starts[is_far:] - offset, counts[is_far:])
            runs = map(slice, (lows - offset).tolist(), (highs - offset).tolist())
            joined = b"".join(map(data.data.__getitem__, runs))
            np.copyto(out, np.frombuffer(joined, self.dtype.newbyteorder("<")), casting="unsafe")

        return Read(self.file, offset, data.data, decode)
