"""lit-gpt and TinyLlama packed files: a 24-byte header, then tokens.

The last file of a prefix may be filled out with separators. Its true length is stored nowhere, so
the filling is read as tokens, as the original reader does, and a warning says so.
"""

import logging
import struct

import numpy as np

from streamtok.errors import name_some
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.readers.megatron import token_dtype
from streamtok.formats.shard import ContiguousShard, StoredArray
from streamtok.storage import File

_log = logging.getLogger("streamtok")

_HEADER = struct.Struct("<7sQBQ")
_TAIL_TOKENS = 64


async def claim(files: list[File], probe: Probe) -> Claim:
    shards = {
        file: _open(file, head)
        for file in files
        if (head := await probe.head(file)).startswith(b"LITPKDS")
    }
    await _warn_of_padding(shards, probe)
    return {file: [shard] for file, shard in shards.items()}


def _open(file: File, head: bytes) -> ContiguousShard:
    _, version, code, num_tokens = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    if version != 1:
        raise damaged(file, f"its LITPKDS header has version {version}, not 1")
    tokens = StoredArray(file, token_dtype(file, code), _HEADER.size)
    check_size(file, _HEADER.size + num_tokens * tokens.dtype.itemsize, "its LITPKDS header")
    return contiguous("litpkds", tokens, num_tokens, head)


async def _warn_of_padding(shards: dict[File, ContiguousShard], probe: Probe) -> None:
    last = {file.path.rpartition("_")[0]: shard for file, shard in shards.items()}
    tails = {
        s: np.empty(_TAIL_TOKENS, s.dtype) for s in last.values() if s.num_tokens >= _TAIL_TOKENS
    }
    await probe.session.fill(
        [
            shard.tokens.read_into(shard.num_tokens - len(tail), tail)
            for shard, tail in tails.items()
        ]
    )
    if padded := [shard.url for shard, tail in tails.items() if (tail == tail[0]).all()]:
        _log.warning(
            "The end of %s is filled out with one repeated token, which will be trained on. To "
            "avoid that, leave out the last file of each prefix.",
            name_some(padded),
        )
