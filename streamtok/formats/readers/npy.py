"""NumPy's `.npy` files. An array of several dimensions is read row after row."""

import io
import math

from numpy.lib.format import read_array_header_1_0, read_array_header_2_0

from streamtok.errors import DataError
from streamtok.formats.base import Probe, check_size, contiguous, damaged
from streamtok.formats.shard import Shard, StoredArray
from streamtok.storage import File

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16


def is_npy(head: bytes) -> bool:
    """Whether a file starts as a `.npy` does, even a damaged one."""
    return head.startswith(_MAGIC) or b"{'descr':" in head[:24]


async def open_file(file: File, head: bytes, probe: Probe) -> Shard | None:
    if not is_npy(head):
        return None
    array, shape = await stored_array(file, head, probe, kinds="iu")
    # An array of shape (1, n) or (n, 1) is one run of tokens.
    has_rows = 1 < shape[-1] < math.prod(shape)
    row_tokens = shape[-1] if has_rows else None
    return contiguous("npy", array, math.prod(shape), head, row_tokens=row_tokens)


async def stored_array(
    file: File, head: bytes, probe: Probe, *, kinds: str
) -> tuple[StoredArray, tuple[int, ...]]:
    """Locate the elements, which are of one of NumPy's `kinds`, and return their shape too."""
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
            "more dimensions, not in Fortran order. Save np.ascontiguousarray(tokens), or leave "
            "the file out with a pattern or a list."
        )
    check_size(file, stop + math.prod(shape) * dtype.itemsize, "its header")
    return StoredArray(file, dtype, stop), shape
