"""llm.c and modded-nanogpt: 256 int32 of header (magic, version, token count), then tokens."""

import struct

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Probe, check_size, contiguous
from streamtok.formats.shard import Shard, StoredArray
from streamtok.storage import File

_HEADER_BYTES = 1024
_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_MAGICS = (20240520, 20240801, 20240522, 20240326, 20240803, 20240327, 20240527, 20240328)


async def open_file(file: File, head: bytes, probe: Probe) -> Shard | None:
    magic, version, num_tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if dtype := _DTYPES.get((magic, version)):
        tokens = StoredArray(file, np.dtype(dtype), _HEADER_BYTES)
        check_size(file, _HEADER_BYTES + num_tokens * tokens.dtype.itemsize, "its llm.c header")
        return contiguous("llmc", tokens, num_tokens, head)
    fits = num_tokens > 0 and file.size - _HEADER_BYTES in (2 * num_tokens, 4 * num_tokens)
    if magic in _MAGICS or (fits and not any(head[12:])):
        raise DataError(
            f"{file.url} is an llm.c file that is damaged, or is of weights or the like and not of "
            "tokens. Copy it again, or leave it out with a pattern or a list."
        )
    return None
