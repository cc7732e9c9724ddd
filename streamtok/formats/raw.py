"""Headerless shards, as nanoGPT writes them: nothing but little-endian tokens.

Any file could be one, so this format comes last, and refuses what is plainly something else.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamtok.errors import DataError
from streamtok.formats import foreign
from streamtok.formats.base import Claim, Probe, contiguous
from streamtok.formats.layout import DTYPES
from streamtok.formats.options import OpenOptions
from streamtok.formats.plausibility import check_sample
from streamtok.formats.shard import ContiguousShard, StoredArray
from streamtok.storage import File

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt")


class UnknownDtypeError(DataError):
    """Nothing that could be read says what type a file's tokens are."""


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Parse a `dtype` argument, which must be a type that tokens are stored in."""
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.name not in DTYPES or not parsed.isnative:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return parsed


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed: Claim = {}
    for file in files:
        shard = open_raw(file, await probe.head(file), probe)
        claimed[file] = [replace(shard, format="olmo") if file.name.endswith(".npy") else shard]
    return claimed


def open_raw(file: File, head: bytes, probe: Probe) -> ContiguousShard:
    """Open a file whose first bytes are `head`."""
    options = probe.options
    dtype = options.dtype if file.size else options.dtype or np.dtype(np.uint8)
    if options.check_dtype or file not in probe.named:
        _refuse_foreign(file, head, dtype)
    if dtype is None:
        raise UnknownDtypeError(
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
    return contiguous("raw", StoredArray(file, stored), num_tokens, head, dtype_is_given=True)


def dtype_of_width(file: File, head: bytes, width: int, options: OpenOptions) -> np.dtype[Any]:
    """Return the type of a headerless file's tokens of `width` bytes, having checked its head."""
    if options.dtype is not None and options.dtype.itemsize == width:
        dtype = options.dtype.newbyteorder("<")
    else:
        dtype = np.dtype("<i8" if width == 8 else f"<u{width}")
    sample = np.frombuffer(head, dtype, len(head) // width)
    check_sample(file.url, sample, file.size // width, options)
    return dtype


def _refuse_foreign(file: File, head: bytes, dtype: np.dtype[Any] | None) -> None:
    kind = foreign.describe(head)
    if head[:2] in (b"\x80\2", b"\x80\3") and file.name.endswith(_CHECKPOINT_SUFFIXES):
        kind = "a pickle. Leave it out with a pattern or a list."
    # As bytes, text is as good as any tokens.
    if not kind and dtype != np.uint8 and foreign.is_text(head):
        kind = (
            f"text, starting {head[:40]!r}. Download it again, run `streamtok tokenize`, or leave "
            "it out with a pattern or a list."
        )
    if kind:
        raise DataError(
            f"{file.url} is {kind} If it really is raw tokens, name it in a list of files and pass "
            "check_dtype=False."
        )
