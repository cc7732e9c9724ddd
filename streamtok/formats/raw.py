"""Headerless shards, as nanoGPT writes them: nothing but little-endian tokens.

Any file could be one, so this format comes last, and refuses what is plainly something else.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamtok.errors import DataError
from streamtok.formats.base import Probe, contiguous
from streamtok.formats.foreign import refuse_foreign
from streamtok.formats.layout import DTYPES
from streamtok.formats.options import OpenOptions
from streamtok.formats.plausibility import check_sample
from streamtok.formats.shard import Shard, StoredArray
from streamtok.storage import File


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Parse a `dtype` argument, which must be a type that tokens are stored in."""
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.name not in DTYPES or not parsed.isnative:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return parsed


def open_raw(file: File, head: bytes, probe: Probe) -> Shard:
    """Open a file whose first bytes are `head`."""
    options = probe.options
    dtype = options.dtype if file.size else options.dtype or np.dtype(np.uint8)
    if options.check_dtype or file not in probe.named:
        refuse_foreign(file, head, may_be_text=dtype == np.uint8)
    if dtype is None:
        raise DataError(
            f"{file.url} has no header or index, so its dtype cannot be known. Pass the one it was "
            'written with, such as dtype="uint16".'
        )
    num_tokens, spare_bytes = divmod(file.size, dtype.itemsize)
    if spare_bytes:
        raise DataError(
            f"{file.url} has {file.size:,} bytes, which is not a multiple of {dtype.itemsize}, the "
            f"size of {dtype}. Pass the dtype it was written with, or copy the file again if it "
            "was cut short."
        )
    stored = dtype_of_width(file, head, dtype.itemsize, options)
    format = "olmo" if file.name.endswith(".npy") else "raw"
    return contiguous(format, StoredArray(file, stored), num_tokens, head, dtype_is_given=True)


def dtype_of_width(file: File, head: bytes, width: int, options: OpenOptions) -> np.dtype[Any]:
    """Return the type of a headerless file's tokens of `width` bytes, having checked its head."""
    if options.dtype is not None and options.dtype.itemsize == width:
        dtype = options.dtype.newbyteorder("<")
    else:
        dtype = np.dtype("<i8" if width == 8 else f"<u{width}")
    sample = np.frombuffer(head, dtype, len(head) // width)
    check_sample(file.url, sample, file.size // width, options)
    return dtype
