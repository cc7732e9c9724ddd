"""NumPy's `.npy`: a header, then an array. One of several dimensions is read row after row."""

import io
import math
from dataclasses import replace

from numpy.lib.format import read_array_header_1_0, read_array_header_2_0

from streamtok.errors import DataError
from streamtok.formats.base import Probe, check_size, contiguous, damaged
from streamtok.formats.shard import Shard
from streamtok.storage import File

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16


async def open_file(file: File, head: bytes, probe: Probe, kinds: str = "iu") -> Shard | None:
    """The elements must be of one of NumPy's `kinds`."""
    if not head.startswith(_MAGIC) and b"{'descr':" not in head[:24]:
        return None
    version = head[6:8]
    start = 10 if version == b"\1\0" else 12
    stop = start + int.from_bytes(head[8:start], "little")
    is_known = head.startswith(_MAGIC) and version in (b"\1\0", b"\2\0", b"\3\0")
    if not is_known or stop > min(file.size, _MAX_HEADER_BYTES):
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
            "more dimensions, not in Fortran order. Save them so, or leave it out with a pattern."
        )
    check_size(file, stop + math.prod(shape) * dtype.itemsize, "its header")
    # An array of shape (1, n) or (n, 1) is one run of tokens.
    row_tokens = shape[-1] if 1 < shape[-1] < math.prod(shape) else None
    return replace(contiguous("npy", file, head, dtype, stop), row_tokens=row_tokens)
