"""lit-gpt and TinyLlama packed files: a 24-byte header, then tokens.

The last file of a prefix may be filled out with separators, and its true length is stored nowhere.
The filling counts as tokens, as it does for the original reader, but is left out of the loss.
"""

import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import name_some
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged, for_each
from streamtok.formats.readers.megatron import DTYPES
from streamtok.formats.shard import Array, Shard, StoredArray
from streamtok.storage import File, Read, Session

_log = logging.getLogger("streamtok")

_MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")
_LEAST_FILLING = 16
"""A file may end in a few equal tokens by chance."""
_TOKENS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _UpTo(Array):
    """A mask with loss on the tokens before `stop`."""

    stop: int

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        real, filling = np.split(out, [max(0, self.stop - start)])
        return [Read.computed(partial(real.fill, 1)), Read.computed(partial(filling.fill, 0))]


async def open_file(file: File, head: bytes, probe: Probe) -> Shard | None:
    magic, version, code, num_tokens = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    fits = version == 1 and file.size - _HEADER.size in (2 * num_tokens, 4 * num_tokens)
    if magic != _MAGIC and not fits:
        return None
    if magic != _MAGIC or version != 1 or code not in DTYPES:
        raise damaged(file, "its LITPKDS header is wrong, or is that of floating-point numbers")
    tokens = StoredArray(file, np.dtype(DTYPES[code]), _HEADER.size)
    check_size(file, _HEADER.size + num_tokens * tokens.dtype.itemsize, "its LITPKDS header")
    return contiguous("litpkds", tokens, num_tokens, head)


async def mask_filling(claimed: Claim, probe: Probe) -> Claim:
    """Return the last file of each prefix, with a mask if it is filled out."""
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
    return replace(shard, mask=_UpTo(start + (start > 0)), mask_is_filling=True)
