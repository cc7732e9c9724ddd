"""lit-gpt and TinyLlama packed files: a 24-byte header, then tokens.

The last file of a prefix may be filled out with separators, and its true length is stored nowhere.
The filling counts as tokens, as it does for the original reader, but is left out of the loss.
"""

import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import name_some
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged, for_each
from streamtok.formats.readers.megatron import token_dtype
from streamtok.formats.shard import ContiguousShard, InPlace, StoredArray
from streamtok.storage import File, Read, Session

_log = logging.getLogger("streamtok")

_MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")
_LEAST_FILLING = 16
"""A file may end in a few equal tokens by chance."""
_TOKENS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FilledShard(ContiguousShard):
    filling_start: int

    @property
    def has_mask(self) -> bool:
        return True

    @property
    def stores_mask(self) -> bool:
        return False

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        real, filling = np.split(out, [max(0, self.filling_start - start)])
        return [Read.computed(partial(real.fill, 1)), Read.computed(partial(filling.fill, 0))]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        return await super().in_place(session, start, stop) if stop <= self.filling_start else None


async def claim(files: list[File], probe: Probe) -> Claim:
    shards = {file: shard for file in files if (shard := _open(file, await probe.head(file)))}
    if probe.options.mask is not False:
        by_path = sorted(shards, key=lambda file: file.path)
        lasts = list({file.path.rpartition("_")[0]: file for file in by_path}.values())
        ends = await for_each(lambda file: _with_filling(shards[file], probe.session), lasts)
        shards.update(zip(lasts, ends, strict=True))
        if filled := [shard.url for shard in ends if shard.has_mask]:
            _log.warning(
                "The end of %s is filled out with one repeated token. Batches have a loss_mask "
                "that is false there: use it in the loss.",
                name_some(filled),
            )
    return {file: [shard] for file, shard in shards.items()}


def _open(file: File, head: bytes) -> ContiguousShard | None:
    magic, version, code, num_tokens = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC:
        if version == 1 and file.size - _HEADER.size in (2 * num_tokens, 4 * num_tokens):
            raise damaged(file, "it has a lit-gpt header that does not start with LITPKDS")
        return None
    if version != 1:
        raise damaged(file, f"its LITPKDS header has version {version}, not 1")
    tokens = StoredArray(file, token_dtype(file, code), _HEADER.size)
    check_size(file, _HEADER.size + num_tokens * tokens.dtype.itemsize, "its LITPKDS header")
    return contiguous("litpkds", tokens, num_tokens, head)


async def _with_filling(shard: ContiguousShard, session: Session) -> ContiguousShard:
    """Search back for where the run of the file's last token starts."""
    start, size, filler = shard.num_tokens, _LEAST_FILLING, None
    while start:
        part = np.empty(min(size, start), shard.dtype)
        start, size = start - len(part), _TOKENS_AT_ONCE
        await session.fill([shard.tokens.read_into(start, part)])
        filler = part[-1] if filler is None else filler
        if (differs := part[::-1] != filler).any():
            start += len(part) - int(differs.argmax())
            break
    if shard.num_tokens - start < _LEAST_FILLING:
        return shard
    # The first of the run ends the last document.
    return FilledShard(**vars(shard), filling_start=start + (start > 0))
