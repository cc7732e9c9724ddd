"""Headerless shards, as nanoGPT writes them: nothing but little-endian tokens."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe
from streamtok.formats.shard import ContiguousShard, OpenOptions, StoredArray
from streamtok.storage import File


async def claim(files: list[File], probe: Probe) -> Claim:
    return {file: [open_raw(file, await probe.head(file), probe.options)] for file in files}


def open_raw(file: File, head: bytes, options: OpenOptions) -> ContiguousShard:
    """Open a file whose first bytes are `head`."""
    dtype = options.dtype
    if dtype is None:
        raise DataError(
            f"{file.url} has no header, so its dtype cannot be known. Pass the one it was "
            'written with, such as dtype="uint16".'
        )
    num_tokens, spare_bytes = divmod(file.size, dtype.itemsize)
    if spare_bytes:
        raise DataError(
            f"{file.url} has {file.size:,} bytes, which is not a multiple of {dtype.itemsize}, the "
            f"size of {dtype}. Pass the dtype it was written with, or copy the file again if it "
            "was cut short."
        )
    stored = dtype.newbyteorder("<")
    if options.check_dtype and num_tokens % 2 == 0:
        check_width(file.url, np.frombuffer(head, stored, len(head) // dtype.itemsize))
    return ContiguousShard(
        url=file.url,
        format="raw",
        dtype=dtype,
        num_tokens=num_tokens,
        signature=zlib.crc32(head),
        tokens=StoredArray(file, stored),
    )


def check_width(url: str, sample: NDArray[Any]) -> None:
    """Refuse a sample in which every other token looks like the high half of a wider one."""
    lows, highs = sample[0::2], sample[1::2]
    # Vocabularies stay below 32 * 65,536, so the high half of a 4-byte token is below 32.
    ceiling = 32 if sample.itemsize == 2 else 1
    if len(highs) < 16 or highs.max() >= ceiling:
        return
    varied = len(np.unique(lows)) >= max(8, 4 * len(np.unique(highs)))
    if varied and lows.max() > highs.max():
        raise DataError(
            f"{url} was opened as {sample.dtype.name}, but every second token is at most "
            f"{highs.max()} (it starts {sample[:8].tolist()}), as happens when the real tokens are "
            f'wider. Pass the dtype it was written with, probably "uint{16 * sample.itemsize}" or '
            f'"int{16 * sample.itemsize}", or check_dtype=False if the data really looks like this.'
        )
