"""Files that are a header and then tokens: NumPy's `.npy`, llm.c's and lit-gpt's."""

import io
import logging
import math
import struct
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0
from numpy.typing import NDArray

from streamtok.concurrency import for_each
from streamtok.errors import DataError, name_some
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.readers.megatron import DTYPES
from streamtok.formats.shard import Computed, Shard, StoredArray
from streamtok.storage import File, Session

_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER_BYTES = 1 << 16
_LLMC_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGICS = (20240520, 20240801, 20240522, 20240326, 20240803, 20240327, 20240527, 20240328)
_log = logging.getLogger("streamtok")

_LIT_MAGIC = b"LITPKDS"
_LIT_HEADER = struct.Struct("<7sQBQ")
_LEAST_FILLING = 16
"""A file may end in a few equal tokens by chance."""
_TOKENS_AT_ONCE = 1 << 20


async def open_file(file: File, head: bytes, probe: Probe) -> Shard | None:
    if is_npy(head):
        return await open_npy(file, head, probe)
    return _open_litpkds(file, head) or _open_llmc(file, head)


def is_npy(head: bytes) -> bool:
    """Whether a file starts as a `.npy` does, even a damaged one."""
    return head.startswith(_NPY_MAGIC) or b"{'descr':" in head[:24]


async def open_npy(file: File, head: bytes, probe: Probe) -> Shard:
    """An array of several dimensions is read row after row."""
    array, shape = await npy_array(file, head, probe, kinds="iu")
    # An array of shape (1, n) or (n, 1) is one run of tokens.
    has_rows = 1 < shape[-1] < math.prod(shape)
    row_tokens = shape[-1] if has_rows else None
    return contiguous("npy", array, math.prod(shape), head, row_tokens=row_tokens)


async def npy_array(
    file: File, head: bytes, probe: Probe, *, kinds: str
) -> tuple[StoredArray, tuple[int, ...]]:
    """Locate the elements, which are of one of NumPy's `kinds`, and return their shape too."""
    version = head[6:8]
    start = 10 if version == b"\1\0" else 12
    stop = start + int.from_bytes(head[8:start], "little")
    is_known = head.startswith(_NPY_MAGIC) and version in (b"\1\0", b"\2\0", b"\3\0")
    if not is_known or stop > min(file.size, _MAX_NPY_HEADER_BYTES):
        raise damaged(file, "it does not start as a .npy file of version 1, 2 or 3 does")
    header = head[8:stop] if stop <= len(head) else await probe.session.read(file, 8, stop)
    read_header = read_array_header_1_0 if start == 10 else read_array_header_2_0
    try:
        shape, fortran_order, dtype = read_header(io.BytesIO(header))
    except Exception as error:  # Python's parser has many ways to fail.
        raise damaged(file, "its header cannot be read") from error
    is_by_column = fortran_order and sum(size > 1 for size in shape) > 1
    if dtype.kind not in kinds or is_by_column or min(shape, default=-1) < 0:
        raise DataError(
            f"{file.url} holds {dtype.str} in shape {shape}, but tokens are integers in one or "
            "more dimensions, not in Fortran order. Save np.ascontiguousarray(tokens), or leave "
            "the file out with a pattern or a list."
        )
    check_size(file, stop + math.prod(shape) * dtype.itemsize, "its header")
    return StoredArray(file, dtype, stop), shape


def _open_llmc(file: File, head: bytes) -> Shard | None:
    """llm.c and modded-nanogpt: 256 int32, which start with magic, version and token count."""
    magic, version, num_tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if dtype := _LLMC_DTYPES.get((magic, version)):
        tokens = StoredArray(file, np.dtype(dtype), _LLMC_BYTES)
        check_size(file, _LLMC_BYTES + num_tokens * tokens.dtype.itemsize, "its llm.c header")
        return contiguous("llmc", tokens, num_tokens, head)
    fits = num_tokens > 0 and file.size - _LLMC_BYTES in (2 * num_tokens, 4 * num_tokens)
    if magic in _LLMC_MAGICS or (fits and not any(head[12:])):
        raise DataError(
            f"{file.url} is an llm.c file that is damaged, or is of weights or the like and not of "
            "tokens. Copy it again, or leave it out with a pattern or a list."
        )
    return None


def _open_litpkds(file: File, head: bytes) -> Shard | None:
    """lit-gpt and TinyLlama: magic, version, dtype and token count."""
    magic, version, code, num_tokens = _LIT_HEADER.unpack_from(head.ljust(_LIT_HEADER.size, b"\0"))
    fits = version == 1 and file.size - _LIT_HEADER.size in (2 * num_tokens, 4 * num_tokens)
    if magic != _LIT_MAGIC and not fits:
        return None
    if magic != _LIT_MAGIC or version != 1 or code not in DTYPES:
        raise damaged(file, "its LITPKDS header is wrong, or is that of floating-point numbers")
    tokens = StoredArray(file, np.dtype(DTYPES[code]), _LIT_HEADER.size)
    check_size(file, _LIT_HEADER.size + num_tokens * tokens.dtype.itemsize, "its LITPKDS header")
    return contiguous("litpkds", tokens, num_tokens, head)


async def mask_filling(claimed: Claim, probe: Probe) -> Claim:
    """Return the last lit-gpt file of each prefix, with a mask if it is filled out.

    Its true length is stored nowhere. The filling counts as tokens, as it does for the original
    reader, but is left out of the loss.
    """
    if probe.options.mask is False:
        return {}
    packed = [file for file, shards in claimed.items() if shards and shards[0].format == "litpkds"]
    lasts = {f.path.rpartition("_")[0]: f for f in sorted(packed, key=lambda f: f.path)}.values()
    ends = await for_each(lambda file: _with_filling(claimed[file][0], probe.session), lasts)
    if filled := [shard.url for shard in ends if shard.has_mask]:
        _log.warning(
            "The end of %s is filled out with one repeated token. Batches have a loss_mask that "
            "is false there: use it in the loss.",
            name_some(filled),
        )
    return {file: [shard] for file, shard in zip(lasts, ends, strict=True)}


async def _with_filling(shard: Shard, session: Session) -> Shard:
    """Search back for where the run of the file's last token starts."""
    start, size, filler = shard.num_tokens, _LEAST_FILLING, None
    while start:
        part = np.empty(min(size, start), shard.dtype)
        start, size = start - len(part), _TOKENS_AT_ONCE
        await session.fill(await shard.token_reads(session, start, part))
        filler = part[-1] if filler is None else filler
        if (differs := part[::-1] != filler).any():
            start += len(part) - int(differs.argmax())
            break
    if shard.num_tokens - start < _LEAST_FILLING:
        return shard
    # The first of the run ends the last document.
    mask = Computed(partial(_loss_up_to, start + (start > 0)))
    return replace(shard, mask=mask, mask_is_filling=True)


def _loss_up_to(stop: int, start: int, out: NDArray[Any]) -> None:
    out[:] = 0
    out[: max(0, stop - start)] = 1
