"""lit-gpt and TinyLlama: magic, version, dtype and count, then tokens and perhaps filling."""

import logging
import struct
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each
from streamtok.errors import name_some
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.readers.megatron import DTYPES
from streamtok.formats.shard import Computed, Shard
from streamtok.storage import File, Session

_log = logging.getLogger("streamtok")

_MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")
_LEAST_FILLING = 16
"""A file may end in a few equal tokens by chance."""
_TOKENS_AT_ONCE = 1 << 20


def open_file(file: File, head: bytes) -> Shard | None:
    magic, version, code, num_tokens = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    fits = version == 1 and file.size - _HEADER.size in (2 * num_tokens, 4 * num_tokens)
    if magic != _MAGIC and not fits:
        return None
    if magic != _MAGIC or version != 1 or code not in DTYPES:
        raise damaged(file, "its LITPKDS header is wrong, or is that of floating-point numbers")
    dtype = np.dtype(DTYPES[code])
    check_size(file, _HEADER.size + num_tokens * dtype.itemsize, "its LITPKDS header")
    return contiguous("litpkds", file, head, dtype, _HEADER.size)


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
        text = "%s is filled out with one repeated token. Use the loss_mask, which is false there."
        _log.warning(text, name_some(filled))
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
