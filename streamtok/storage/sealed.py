"""The form of every file in the cache: its bytes, then a checksum for each span of them.

A read checks only the spans that it uses. What is missing, cut off or half written fails its
checksum like any other damage, so races, crashes and a failing disk never give wrong bytes.
"""

import os
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.core import span_checksums

SPAN_BYTES = 4096
Checksums: TypeAlias = NDArray[np.uint32]
Indices: TypeAlias = NDArray[np.int64]
Spans: TypeAlias = Indices
"""Numbers of spans, in rising order."""


@dataclass(frozen=True, slots=True)
class Sealed:
    """The methods block."""

    path: str
    size: int
    """Without the checksums."""
    key: int
    """The checksums are XORed with it, so that no other file fits this one's place."""

    @property
    def stored_bytes(self) -> int:
        return self.size + 4 * -(-self.size // SPAN_BYTES)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Return some bytes. Raises `OSError` unless all are sound.

        A selection does this twice for each block, and the planning in `gather` would show.
        """
        first, end = start // SPAN_BYTES, -(-stop // SPAN_BYTES)
        data = np.empty(min(end * SPAN_BYTES, self.size) - first * SPAN_BYTES, np.uint8)
        seals = np.empty(4 * (end - first), np.uint8)
        with open(self.path, "rb", buffering=0) as file:
            _fill(file.fileno(), data.data, first * SPAN_BYTES)
            _fill(file.fileno(), seals.data, self.size + 4 * first)
        return self._checked(data, seals.view("<u4"))[start % SPAN_BYTES :][: stop - start]

    def gather(self, spans: Spans) -> NDArray[np.uint8]:
        """Return some spans, back to back. Raises `OSError` unless all are sound."""
        pages, places = spans_holding(spans, SPAN_BYTES // 4)
        with open(self.path, "rb", buffering=0) as file:
            data = _gather(file.fileno(), spans, 0, self.size)
            seals = _gather(file.fileno(), pages, self.size, self.stored_bytes).view("<u4")[places]
        return self._checked(data, seals)

    def _checked(self, data: NDArray[np.uint8], seals: Checksums) -> NDArray[np.uint8]:
        if (checksums_of(data.data) ^ self.key != seals).any():
            raise OSError("a file does not match its checksums")
        return data

    def write(self, first_span: int, checksums: Checksums, data: bytes | memoryview = b"") -> None:
        """Store the checksums of some consecutive spans, and their bytes if those are given."""
        with open(self.path, "r+b") as file:
            file.seek(first_span * SPAN_BYTES)
            file.write(data)
            file.seek(self.size + 4 * first_span)
            file.write((checksums ^ self.key).astype("<u4").data)


def checksums_of(data: bytes | memoryview) -> Checksums:
    """Return the CRC-32C of each span of some bytes. The last span may be short.

    >>> hex(checksums_of(b"123456789")[0])
    '0xe3069283'
    """
    return np.frombuffer(span_checksums(data, SPAN_BYTES), "<u4")


def spans_holding(indices: Indices, values_in_span: int) -> tuple[Spans, Indices]:
    """Return the spans that hold some values, and where those lie once the spans are joined.

    >>> spans_holding(np.array([71, 3, 75]), 10)
    (array([0, 7]), array([11,  3, 15]))
    """
    holders, offsets = np.divmod(indices, values_in_span)
    spans, ranks = np.unique(holders, return_inverse=True)
    return spans, ranks * values_in_span + offsets


def _gather(descriptor: int, spans: Spans, start: int, stop: int) -> NDArray[np.uint8]:
    """Read spans of the bytes from `start` to `stop`. Neighbours are read together."""
    past_the_end = max(0, start + (spans.item(-1) + 1) * SPAN_BYTES - stop)
    data = np.empty(len(spans) * SPAN_BYTES - past_the_end, np.uint8)
    firsts = [0, *(np.flatnonzero(spans[1:] - spans[:-1] > 1) + 1).tolist()]
    for first, end in zip(firsts, [*firsts[1:], len(spans)], strict=True):
        offset = start + spans.item(first) * SPAN_BYTES
        _fill(descriptor, data.data[first * SPAN_BYTES : end * SPAN_BYTES], offset)
    return data


def _fill(descriptor: int, unread: memoryview, offset: int) -> None:
    while unread:
        if not (count := os.preadv(descriptor, [unread], offset)):
            raise OSError("a file was cut short")
        unread, offset = unread[count:], offset + count
