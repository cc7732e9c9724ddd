"""The compiled core: blocks of tokens in, finished batches out, without the GIL."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.core._native import Block, assemble, is_on_local_disk, map_ranges, span_checksums

__all__ = [
    "NO_ID",
    "Block",
    "Problem",
    "Samples",
    "Values",
    "assemble",
    "is_on_local_disk",
    "map_ranges",
    "span_checksums",
    "type_of",
]

NO_ID = -(1 << 63)


class Problem(IntEnum):
    BAD_ID = 1
    BAD_TOKEN_SUM = 2
    BAD_MASK_SUM = 3
    BAD_SAMPLE = 4
    STALE = 5
    """A mapped file has changed or cannot be read, so nothing that was written can be trusted."""


class Values(NamedTuple):
    """A buffer or a range from `map_ranges`, whose values start after `skip` bytes."""

    data: Any
    skip: int = 0
    sums: Any = None
    """A little-endian CRC-32C for each `sum_bytes` of the data, checked before those are used."""
    sum_bytes: int = 0


class Samples(NamedTuple):
    """Where tokens lie in a file that has other bytes between them."""

    offsets: NDArray[np.int64]
    """The byte at which each sample's tokens start."""
    edges: NDArray[np.int64]
    """How many tokens come before each sample, and before the end."""
    first_byte: int
    first_token: int
    """Where in the file the block's data and its tokens start."""
    size_at: int = 0
    """How many bytes before its value a sample states the value's size. 0 leaves it unchecked."""
    has_shape: bool = False
    dtype_byte: int = -1


def type_of(dtype: np.dtype[Any]) -> int:
    return -dtype.itemsize if dtype.kind == "i" else dtype.itemsize
