"""Opens a container of samples: in place if little else lies between its tokens, or else decoded.

How many tokens each sample has follows from the container's offsets, and is checked against the
sample's header when they are read.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Samples
from streamtok.errors import DataError
from streamtok.formats.base import Probe, damaged
from streamtok.formats.shard import BYTE, Array, InPlace, Shard, Stored
from streamtok.formats.support.columns import Columns
from streamtok.formats.support.decoding import decoded
from streamtok.formats.support.offsets import table
from streamtok.formats.support.samples import Column, Container, decode, locate
from streamtok.storage import Read, Session

_MOST_OTHER_BYTES = 256
"""What the other columns of a sample may take, if they are to be read through each time."""
_FAR_BYTES = 1 << 16
_MALFORMED = (ValueError, TypeError, LookupError, struct.error)


async def open_samples(
    format: str, container: Container, columns: tuple[Column, ...], choice: Columns, probe: Probe
) -> Shard:
    file, number = container.file, [column.name for column in columns].index(choice.tokens)
    column, session = columns[number], probe.session

    async def copy() -> Shard:
        key = (columns, choice, container.num_samples)
        shard = await decoded(file, format, key, partial(decode, container, columns, choice), probe)
        return replace(shard, dtype_is_given=column.dtype_is_given)

    if container.compression or len(choice.names) > 1:
        return await copy()
    offsets = container.offsets(await session.read(file, 0, container.table_bytes))
    start, stop = offsets[:2].tolist() if container.num_samples else (0, 0)
    sample = memoryview(await session.read(file, start, stop))
    prefix, dtype, signature = b"", column.dtype or BYTE, zlib.crc32(sample, number)
    if container.num_samples:
        try:
            value = locate(columns, sample)[column.name]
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
        dtype_is_given=column.dtype_is_given,
        tokens=tokens,
    )


@dataclass(frozen=True, eq=False)
class _Scattered(Array):
    """A column of flat arrays. It is its own `DocumentIndex`, as each sample is a document."""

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
                values = (locate(self.columns, sample)[self.column.name] for sample in samples)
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
