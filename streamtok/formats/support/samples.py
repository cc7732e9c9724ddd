"""The container that MDS and LitData share: a count, a table of offsets, then samples.

A sample is a uint32 size for each column of variable size, then each column's value.
"""

import bz2
import gzip
import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO, Literal, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.base import check_rising, damaged
from streamtok.formats.support.decoding import Source, require
from streamtok.formats.support.edges import Lists
from streamtok.storage import File

_GROUP_BYTES = 4 << 20
_GROUP_SAMPLES = 1 << 14
_DTYPE_BYTES = {
    bits + step: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for step, kind in enumerate("uif" if bits > 8 else "ui")
}


@dataclass(frozen=True)
class Column:
    name: str
    size: int | None
    """In bytes, or None if each sample gives its own."""
    dtype: np.dtype[Any] | None = None
    prefix: Literal["", "shape", "dtype and shape"] = ""
    """What comes before the elements in each value."""
    dtype_is_given: bool = False

    def elements(self, value: memoryview) -> tuple[int, np.dtype[Any]]:
        """Return how many bytes of a value come before its elements, and their type."""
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
        return at, dtype


def locate(columns: tuple[Column, ...], sample: memoryview) -> dict[str, slice]:
    """Return where in a sample each column's value lies."""
    num_variable = sum(column.size is None for column in columns)
    sizes = iter(struct.unpack_from(f"<{num_variable}I", sample))
    at, places = 4 * num_variable, {}
    for column in columns:
        size = next(sizes) if column.size is None else column.size
        places[column.name] = slice(at, at + size)
        at += size
    if at != len(sample):
        raise ValueError(f"a sample of {len(sample):,} bytes has columns of {at:,} bytes")
    return places


def read_lists(
    columns: tuple[Column, ...], names: list[str], samples: list[memoryview]
) -> dict[str, Lists]:
    """Decode some columns. One of unknown type has as many signed integers as the first has."""
    places = [locate(columns, sample) for sample in samples]
    lists: dict[str, Lists] = {}
    for name in names:
        column = next(column for column in columns if column.name == name)
        arrays = []
        for row, (sample, place) in enumerate(zip(samples, places, strict=True)):
            value = sample[place[name]]
            at, dtype = column.elements(value)
            if column.dtype is None and not column.prefix and len(value):
                dtype = np.dtype(f"<i{len(value) // lists[names[0]].lengths.item(row)}")
            arrays.append(np.frombuffer(value[at:], dtype))
        lists[name] = Lists(np.concatenate(arrays), np.array([len(a) for a in arrays], np.int64))
    return lists


@dataclass(frozen=True)
class Container:
    """A file of samples, as its list describes it."""

    file: File
    num_samples: int
    compression: str | None = None
    raw_bytes: int | None = None
    """Its size once decompressed, where that is known."""

    @property
    def table_bytes(self) -> int:
        return 4 * (self.num_samples + 2)

    def offsets(self, table: bytes | bytearray) -> NDArray[np.int64]:
        """Check the count and table at the start of the file, and return the table."""
        numbers = np.frombuffer(table, "<u4").astype(np.int64)
        count, offsets = int(numbers[0]), numbers[1:]
        self.check_ends(count, int(offsets[0]), int(offsets[-1]))
        check_rising(self.file, offsets, self.table_bytes, int(offsets[-1]))
        return offsets

    def check_ends(self, count: int, first_offset: int, last_offset: int) -> None:
        if count != self.num_samples:
            raise damaged(self.file, f"it holds {count:,} samples, not {self.num_samples:,}")
        size = self.raw_bytes if self.compression else self.file.size
        if size not in (None, last_offset) or not self.table_bytes <= first_offset <= last_offset:
            raise damaged(
                self.file,
                f"its samples, from byte {first_offset:,} to {last_offset:,}, do not fit it",
            )

    def groups(self, source: Source) -> Iterator[tuple[NDArray[np.int64], memoryview]]:
        """Read the file through. Yield the offsets of a few samples, and their bytes."""
        stream = self._decompressed(source)
        offsets = self.offsets(_read_exactly(stream, self.table_bytes))
        _read_exactly(stream, int(offsets[0]) - self.table_bytes)
        first = 0
        while first < self.num_samples:
            fitting = int(np.searchsorted(offsets, offsets[first] + _GROUP_BYTES))
            stop = min(fitting, first + _GROUP_SAMPLES, self.num_samples)
            data = _read_exactly(stream, int(offsets[stop] - offsets[first]))
            yield offsets[first : stop + 1], memoryview(data)
            first = stop
        if stream.read(1):
            raise damaged(self.file, "it goes on after its last sample")

    def _decompressed(self, source: Source) -> BinaryIO:
        stream = cast(BinaryIO, source)
        match (self.compression or "").partition(":")[0]:
            case "":
                return stream
            case "gz":
                return cast(BinaryIO, gzip.open(stream))
            case "bz2":
                return cast(BinaryIO, bz2.open(stream))
            case "zstd":
                decompressor = require("zstandard", "zstd", self.file).ZstdDecompressor()
                return decompressor.stream_reader(stream, read_across_frames=True)
            case "br" | "snappy" as codec if (self.raw_bytes or 0) < 1 << 32:
                cramjam = require("cramjam", "mds", self.file)
                snappy, brotli = cramjam.snappy.decompress_raw_into, cramjam.brotli.decompress_into
                data = np.empty(self.raw_bytes or 0, np.uint8)
                size = (brotli if codec == "br" else snappy)(stream.read(), data)
                return io.BytesIO(data[:size].data)
        raise DataError(
            f"{self.file.url} is compressed with {self.compression!r}, but only zstd, gz, bz2, br "
            "and snappy are known."
        )


def split(offsets: NDArray[np.int64], data: memoryview) -> list[memoryview]:
    """Cut one of a container's groups into samples."""
    edges = (offsets - offsets[0]).tolist()
    return [data[start:stop] for start, stop in pairwise(edges)]


def _read_exactly(stream: BinaryIO, size: int) -> bytearray:
    # In parts, so that memory follows what the file holds and not what it claims.
    data = bytearray()
    while len(data) < size:
        if not (part := stream.read(min(size - len(data), 2 * _GROUP_BYTES))):
            raise EOFError("it ends early")
        data += part
    return data
