"""llm.c and modded-nanogpt: 256 int32 of header (magic, version, token count), then tokens."""

import struct

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, check_size, contiguous, damaged
from streamtok.formats.shard import Shard, StoredArray
from streamtok.storage import File

_HEADER_BYTES = 1024
_TOKENS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_NOT_TOKENS = (20240522, 20240326, 20240803, 20240327, 20240527, 20240328)


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed: Claim = {}
    for file in files:
        head = await probe.head(file)
        magic, version, num_tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
        if magic in _NOT_TOKENS:
            raise DataError(
                f"{file.url} is an llm.c file of weights, state, evaluation records or a "
                "tokenizer, not of tokens. Choose the token files with a pattern or a list."
            )
        if magic in _TOKENS:
            claimed[file] = [_open(file, head, magic, version, num_tokens)]
        elif file.size - _HEADER_BYTES in (2 * num_tokens, 4 * num_tokens) and (
            num_tokens and not any(head[12:])
        ):
            raise damaged(file, f"it has an llm.c header with the unknown magic number {magic}")
    return claimed


def _open(file: File, head: bytes, magic: int, version: int, num_tokens: int) -> Shard:
    known_version, dtype = _TOKENS[magic]
    if version != known_version:
        raise damaged(file, f"its llm.c header has version {version}, not {known_version}")
    tokens = StoredArray(file, np.dtype(dtype), _HEADER_BYTES)
    check_size(file, _HEADER_BYTES + num_tokens * tokens.dtype.itemsize, "its llm.c header")
    return contiguous("llmc", tokens, num_tokens, head)
