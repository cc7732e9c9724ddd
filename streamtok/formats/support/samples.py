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
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamtok.formats.base import check_rising, damaged
from streamtok.formats.support.columns import Columns, Documents
from streamtok.formats.support.decoding import require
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


def locate(columns: tuple[Column, ...], sample: memoryview) -> dict[str, memoryview]:
    """Cut a sample into its columns' values."""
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

    def offsets(self, table: bytes | bytearray) -> NDArray[np.int64]:
        """Check the count and table at the start of the file, and return the table."""
        numbers = np.frombuffer(table, "<u4").astype(np.int64)
        count, offsets = int(numbers[0]), numbers[1:]
        if count != self.num_samples or not (self.compression or offsets[-1] == self.file.size):
            raise damaged(self.file, f"it does not hold the {self.num_samples:,} samples listed")
        check_rising(self.file, offsets, self.table_bytes, int(offsets[-1]))
        return offsets

    def groups(self, source: IO[bytes]) -> Iterator[list[memoryview]]:
        """Read the file through, and yield a few samples at a time."""
        stream = self._decompressed(source)
        offsets = self.offsets(_read_exactly(stream, self.table_bytes))
        _read_exactly(stream, int(offsets[0]) - self.table_bytes)
        first = 0
        while first < self.num_samples:
            fitting = int(np.searchsorted(offsets, offsets[first] + _GROUP_BYTES))
            stop = min(fitting, first + _GROUP_SAMPLES, self.num_samples)
            edges = (offsets[first : stop + 1] - offsets[first]).tolist()
            data = memoryview(_read_exactly(stream, edges[-1]))
            yield [data[start:end] for start, end in pairwise(edges)]
            first = stop
        if stream.read(1):
            raise damaged(self.file, "it goes on after its last sample")

    def _decompressed(self, source: IO[bytes]) -> Any:
        match (self.compression or "").partition(":")[0]:
            case "":
                return source
            case "gz":
                return gzip.open(source)
            case "bz2":
                return bz2.open(source)
            case "zstd":
                decompressor = require("zstandard", "zstd", self.file).ZstdDecompressor()
                return decompressor.stream_reader(source, read_across_frames=True)
            case "br" | "snappy" as codec:
                cramjam = require("cramjam", "mds", self.file)
                brotli, snappy = cramjam.brotli.decompress_into, cramjam.snappy.decompress_raw_into
                # Offsets have 32 bits, and only the pages that get filled take memory.
                data = np.empty(min(self.unpacked_bytes, 1 << 32), np.uint8)
                size = (brotli if codec == "br" else snappy)(source.read(), data)
                return io.BytesIO(data[:size].data)
        raise ValueError(f"{self.compression!r} is not zstd, gz, bz2, br or snappy")


def decode(
    container: Container, columns: tuple[Column, ...], choice: Columns, source: IO[bytes]
) -> Iterator[Documents]:
    chosen = [column for column in columns if column.name in choice.names]
    for samples in container.groups(source):
        rows = [locate(columns, sample) for sample in samples]
        lists = {}
        for column in chosen:
            arrays = [column.elements(row[column.name]) for row in rows]
            lists[column.name] = Lists(np.concatenate(arrays), np.array([*map(len, arrays)]))
        yield choice.combine(lists)


def _read_exactly(stream: IO[bytes], size: int) -> bytearray:
    # In parts, so that memory follows what the file holds and not what it claims.
    data = bytearray()
    while len(data) < size:
        if not (part := stream.read(min(size - len(data), 2 * _GROUP_BYTES))):
            raise EOFError("it ends early")
        data += part
    return data
