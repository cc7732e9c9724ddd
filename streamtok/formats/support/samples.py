"""The container that MDS and LitData share: a count, a table of offsets, then samples.

A sample is a uint32 size for each column of variable size, then each column's value. Tokens are
read in place if little else lies between them, and otherwise decoded into the cache.
"""

import bz2
import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Samples
from streamtok.errors import DataError, needing_extra
from streamtok.formats.base import Probe, damaged
from streamtok.formats.shard import BYTE, Array, InPlace, Shard, Stored
from streamtok.formats.support.columns import Columns, Documents, Lists
from streamtok.formats.support.decoding import decoded
from streamtok.formats.support.indexes import check_rising, table
from streamtok.storage import File, Read, Session

_GROUP_BYTES = 512 << 10
_DTYPE_BYTES = {
    bits + step: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for step, kind in enumerate("uif" if bits > 8 else "ui")
}
_MOST_OTHER_BYTES = 256
"""What the other columns of a sample may take, if they are to be read through each time."""
_FAR_BYTES = 1 << 16
_MALFORMED = (ValueError, TypeError, LookupError, struct.error)


@dataclass(frozen=True)
class Column:
    name: str
    size: int | None
    """In bytes, or None if each sample gives its own."""
    dtype: np.dtype[Any] | None = None
    prefix: Literal["", "shape", "dtype and shape"] = ""
    """What comes before the elements in each value."""
    is_bare: bool = False
    """Whether it is the whole sample, with no size before it."""

    def elements(self, value: memoryview) -> NDArray[Any]:
        dtype, at = self.dtype or np.dtype(np.uint8), 0
        if self.prefix == "dtype and shape":
            dtype, at = _DTYPE_BYTES[value[0]], 1
        count = len(value) // dtype.itemsize
        if self.prefix:
            ndim, k = divmod(value[at], 4)
            count = math.prod(struct.unpack_from(f"<{ndim}{'BHIQ'[k]}", value, at + 1))
            at += 1 + (ndim << k)
        if at + count * dtype.itemsize != len(value):
            raise ValueError(f"a value of {self.name!r} is not a whole array of {dtype.name}")
        return np.frombuffer(value[at:], dtype)


def _locate(columns: tuple[Column, ...], sample: memoryview) -> dict[str, memoryview]:
    """Cut a sample into its columns' values."""
    if columns[0].is_bare:
        return {columns[0].name: sample}
    num_variable = sum(column.size is None for column in columns)
    sizes = iter(struct.unpack_from(f"<{num_variable}I", sample))
    at, values = 4 * num_variable, {}
    for column in columns:
        size = next(sizes) if column.size is None else column.size
        values[column.name] = sample[at : at + size]
        at += size
    if at != len(sample):
        raise ValueError(f"a sample of {len(sample):,} bytes has columns of {at:,} bytes")
    return values


@dataclass(frozen=True)
class Container:
    """A file of samples, as its list describes it."""

    file: File
    num_samples: int
    compression: str | None = None
    unpacked_bytes: int = 0
    """Its size once unpacked, which brotli and snappy must be told."""

    @property
    def table_bytes(self) -> int:
        return 4 * (self.num_samples + 2)

    def offsets(self, table: bytearray) -> NDArray[np.int64]:
        """Check the count and table at the start of the file, and return the table."""
        numbers = np.frombuffer(table, "<u4").astype(np.int64)
        count, offsets = int(numbers[0]), numbers[1:]
        if count != self.num_samples or not (self.compression or offsets[-1] == self.file.size):
            raise damaged(self.file, f"it does not hold the {self.num_samples:,} samples listed")
        check_rising(self.file, offsets, self.table_bytes, int(offsets[-1]))
        return offsets

    def decompressed(self, source: IO[bytes]) -> Any:
        match (self.compression or "").partition(":")[0]:
            case "":
                return source
            case "gz":
                return gzip.open(source)
            case "bz2":
                return bz2.open(source)
            case "zstd":
                with needing_extra("zstd", f"Reading {self.file.url}"):
                    from zstandard import ZstdDecompressor
                return ZstdDecompressor().stream_reader(source, read_across_frames=True)
            case "br" | "snappy" as codec:
                with needing_extra("mds", f"Reading {self.file.url}"):
                    from cramjam import brotli, snappy
                unpack = brotli.decompress_into if codec == "br" else snappy.decompress_raw_into
                # Offsets have 32 bits, and only the pages that get filled take memory.
                data = np.empty(min(self.unpacked_bytes, 1 << 32), np.uint8)
                size = unpack(source.read(), data.data)
                return io.BytesIO(data[:size].data)
        raise ValueError(f"{self.compression!r} is not zstd, gz, bz2, br or snappy")


def _decode(
    container: Container, columns: tuple[Column, ...], choice: Columns, source: IO[bytes]
) -> Iterator[Documents]:
    """Read the file through, a few samples at a time."""
    stream = container.decompressed(source)
    offsets = container.offsets(_read_exactly(stream, container.table_bytes))
    _read_exactly(stream, int(offsets[0]) - container.table_bytes)
    for _, spans in groupby(pairwise(map(int, offsets)), lambda span: span[0] // _GROUP_BYTES):
        samples = (_read_exactly(stream, stop - start) for start, stop in spans)
        rows = [_locate(columns, memoryview(sample)) for sample in samples]
        lists = {}
        for column in (column for column in columns if column.name in choice.names):
            arrays = [column.elements(row[column.name]) for row in rows]
            lists[column.name] = Lists(np.concatenate(arrays), np.array([*map(len, arrays)]))
        yield choice.combine(lists)
    if stream.read(1):
        raise damaged(container.file, "it goes on after its last sample")


def _read_exactly(stream: IO[bytes], size: int) -> bytearray:
    # In parts, so that memory follows what the file holds and not what it claims.
    data = bytearray()
    while len(data) < size:
        if not (part := stream.read(min(size - len(data), _GROUP_BYTES))):
            raise EOFError("it ends early")
        data += part
    return data


async def open_samples(
    format: str, container: Container, columns: tuple[Column, ...], choice: Columns, probe: Probe
) -> Shard:
    file, number = container.file, [column.name for column in columns].index(choice.tokens)
    column, session = columns[number], probe.session
    key = (columns, choice, container.num_samples)
    copy = partial(decoded, file, format, key, partial(_decode, container, columns, choice), probe)
    if container.compression or len(choice.names) > 1:
        return await copy()
    offsets = container.offsets(await session.read(file, 0, container.table_bytes))
    start, stop = offsets[:2].tolist() if container.num_samples else (0, 0)
    sample = memoryview(await session.read(file, start, stop))
    prefix, dtype, signature = b"", column.dtype or BYTE, zlib.crc32(sample, number)
    if container.num_samples:
        try:
            value = _locate(columns, sample)[column.name]
            elements = column.elements(value)
        except _MALFORMED as error:
            raise damaged(file, f"its first sample cannot be decoded ({error})") from error
        prefix, dtype = bytes(value[: len(value) - elements.nbytes]), elements.dtype
    dtype_byte = prefix[: column.prefix == "dtype and shape"]
    is_flat = not prefix or prefix[len(dtype_byte)] // 4 == 1
    others = [other.size for other in columns if other != column]
    is_bulky = None in others or sum(filter(None, others)) > _MOST_OTHER_BYTES
    if dtype.kind == "f" or not is_flat or is_bulky:
        # States know it as they do a shard that is read in place.
        return replace(await copy(), signature=signature, part_sums={})
    before = 4 * (column.size is None) + sum(filter(None, others[:number]))
    after = sum(filter(None, others[number:]))
    tokens = _Scattered(container, columns, column, dtype, dtype_byte, before, after)
    return Shard(
        url=file.url,
        format=format,
        dtype=dtype.newbyteorder("="),
        num_tokens=int(tokens.places(offsets)[1, -1]),
        signature=signature,
        documents=tokens,
        tokens=tokens,
    )


@dataclass(frozen=True, eq=False)
class _Scattered(Array):
    """A column of flat arrays. It is its own `DocumentIndex`, as each sample is a document.

    A sample's length follows from the offsets, and is checked against its header when it is read.
    """

    container: Container
    columns: tuple[Column, ...]
    column: Column
    dtype: np.dtype[Any]
    dtype_byte: bytes
    bytes_before: int
    bytes_after: int
    """What each sample holds around the column's value."""

    @property
    def num_documents(self) -> int:
        return self.container.num_samples

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        return (await table(session, self, self._load))[1, first + 1 : stop + 1].copy()

    def places(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return, for each sample and then for the end, a byte offset and a token offset."""
        width, room = self.dtype.itemsize, np.diff(offsets) - self.bytes_before - self.bytes_after
        is_uneven = self.column.size is not None and (room != self.column.size).any()
        if self.column.prefix:
            room -= len(self.dtype_byte) + 1
            # A length takes 1, 2 or 4 bytes: the fewest that hold it.
            room -= 1 + (room > 1 + 0xFF * width) + 2 * (room > 2 + 0xFFFF * width)
        counts, spare = np.divmod(room, width)
        if spare.any() or (counts < 0).any() or is_uneven:
            raise self.damage(0)
        return np.stack([offsets, np.r_[0, np.cumsum(counts)]])

    def damage(self, token: int) -> DataError:
        return damaged(self.container.file, f"a sample is not the flat {self.dtype} array expected")

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        offsets, edges = await self._holding(session, start, stop)
        size = self.dtype.itemsize
        starts = offsets[1:] - np.diff(edges) * size - self.bytes_after
        low = starts.item(0) + (start - edges.item(0)) * size
        high = starts.item(-1) + (stop - edges.item(-2)) * size
        if low - offsets.item(0) <= _FAR_BYTES:  # Then the first sample's header is checked too.
            low = offsets.item(0)
        # Tokens among much else, as in very short samples, are worth a copy.
        if high - low > (stop - start) * size * 3 // 2 + 1024 or not self.dtype.isnative:
            return None
        size_at = self.bytes_before if self.column.size is None else 0
        header = size_at, bool(self.column.prefix), self.dtype_byte[0] if self.dtype_byte else -1
        samples = Samples(starts, edges.copy(), low, start, *header)
        return InPlace(Stored(self.container.file, low, high), None, samples)

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        if len(out) == 0:
            return []
        offsets, edges = await self._holding(session, start, start + len(out))
        data = np.empty(offsets[-1] - offsets[0], np.uint8).data

        def join() -> None:
            samples = (data[low:high] for low, high in pairwise((offsets - offsets[0]).tolist()))
            try:
                values = (_locate(self.columns, sample)[self.column.name] for sample in samples)
                arrays = [*map(self.column.elements, values)]
                tokens = np.concatenate(arrays, dtype=self.dtype, casting="no")
            except _MALFORMED as error:
                raise self.damage(start) from error
            if len(tokens) != edges[-1] - edges[0]:
                raise self.damage(start)
            out[:] = tokens[start - edges[0] :][: len(out)]

        return [Read(self.container.file, offsets.item(0), data, join)]

    async def _holding(self, session: Session, start: int, stop: int) -> NDArray[np.int64]:
        """Return the `places` of the samples that hold some tokens, and of their end."""
        places = await table(session, self, self._load)
        first, after = places[1].searchsorted((start, stop - 1), "right").tolist()
        return places[:, first - 1 : after + 1]

    async def _load(self, session: Session) -> NDArray[np.int64]:
        data = await session.read(self.container.file, 0, self.container.table_bytes)
        return self.places(self.container.offsets(data))
