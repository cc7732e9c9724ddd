"""llm.c and modded-nanogpt: 256 int32, which start with magic, version and count, then tokens."""

import struct

from streamtok.errors import DataError
from streamtok.formats.base import check_size, contiguous
from streamtok.formats.shard import Shard
from streamtok.storage import File

_HEADER_BYTES = 1024
_TOKEN_BYTES = {(20240520, 1): 2, (20240801, 7): 4}
_MAGICS = (20240520, 20240801, 20240522, 20240326, 20240803, 20240327, 20240527, 20240328)


def open_file(file: File, head: bytes) -> Shard | None:
    magic, version, num_tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if width := _TOKEN_BYTES.get((magic, version)):
        check_size(file, _HEADER_BYTES + num_tokens * width, "its llm.c header")
        return contiguous("llmc", file, head, f"<u{width}", _HEADER_BYTES)
    fits = num_tokens > 0 and file.size - _HEADER_BYTES in (2 * num_tokens, 4 * num_tokens)
    if magic in _MAGICS or (fits and not any(head[12:])):
        raise DataError(
            f"{file.url} is an llm.c file, damaged or not of tokens. Copy it again or leave it out."
        )
    return None
