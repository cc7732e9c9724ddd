"""Headerless shards, as nanoGPT writes them: nothing but little-endian tokens.

Any file could be one, so this format comes last, and refuses what is plainly something else.
"""

import logging
import os
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from streamtok.errors import DataError, name_some
from streamtok.formats import foreign
from streamtok.formats.base import Claim, Probe, contiguous
from streamtok.formats.layout import DTYPES
from streamtok.formats.options import OpenOptions
from streamtok.formats.plausibility import check_sample
from streamtok.formats.shard import ContiguousShard, StoredArray
from streamtok.storage import File

_log = logging.getLogger("streamtok")

_TOKEN_SUFFIXES = (".bin", ".npy", ".tokens", ".tok", ".raw", ".dat")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt")
_DIGITS = re.compile("[0-9]+")
_OVERRIDE = "If it really is raw tokens, pass check_dtype=False."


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
    heads = {file: await probe.head(file) for file in files}
    notes = {file for file, head in heads.items() if _is_note(file, head, probe)}
    if notes:
        # Named like a shard, it is a failed download or a few tokens that happen to spell letters.
        series = {_series(file) for file in files if file.size and file not in notes}
        notes = {file for file in notes if _series(file) not in series}
    claimed: Claim = {}
    for file, head in heads.items():
        if file in notes:
            _log.warning("Ignoring %s, which holds text and not tokens.", file.url)
            claimed[file] = []
        else:
            shard = open_raw(file, head, probe.options)
            claimed[file] = [replace(shard, format="olmo") if file.name.endswith(".npy") else shard]
    return claimed


def open_raw(file: File, head: bytes, options: OpenOptions) -> ContiguousShard:
    """Open a file whose first bytes are `head`."""
    dtype = options.dtype if file.size else options.dtype or np.dtype(np.uint8)
    if options.check_dtype:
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


def refuse_odd_suffixes(files: list[File]) -> None:
    """Refuse raw files that are not named alike: offsets or weights would pass for tokens."""
    kinds: defaultdict[str, list[File]] = defaultdict(list)
    for file in files:
        suffix = os.path.splitext(_series(file))[1].lower()
        kinds["tokens" if suffix in _TOKEN_SUFFIXES else suffix].append(file)
    if len(kinds) > 1:
        usual = kinds.pop(max(kinds, key=lambda kind: (kind == "tokens", len(kinds[kind]))))
        odd = [file.url for own in kinds.values() for file in own]
        raise DataError(
            f"{name_some(odd)} may not be tokens: the suffix differs from that of {usual[0].url}, "
            "and nothing in a raw file says what it holds. Choose the shards with a pattern or a "
            "list, or pass check_dtype=False to read them all."
        )


def _is_note(file: File, head: bytes, probe: Probe) -> bool:
    """Whether a file is someone's text that happens to lie among the shards."""
    if not foreign.is_text(head) or file.name.endswith(_TOKEN_SUFFIXES) or file in probe.named:
        return False
    # As bytes, text is as good as any tokens.
    return probe.options.dtype != np.uint8 and foreign.describe(head) is None


def _series(file: File) -> str:
    """Return what the names of numbered shards have in common."""
    return _DIGITS.sub("0", file.name)


def _refuse_foreign(file: File, head: bytes, dtype: np.dtype[Any] | None) -> None:
    kind = foreign.describe(head)
    if head[:2] in (b"\x80\2", b"\x80\3") and file.name.endswith(_CHECKPOINT_SUFFIXES):
        kind = "a pickle. Leave it out with a pattern or a list."
    is_wide = dtype is not None and dtype.itemsize > 1
    if not kind and is_wide and foreign.is_surely_text(head):
        kind = f"text, starting {head[:40]!r}. Download it again, or run `streamtok tokenize`."
    if kind:
        raise DataError(f"{file.url} is {kind} {_OVERRIDE}")
