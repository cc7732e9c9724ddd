"""Tells whether a file is still the same one, in a way that every machine agrees on.

A store's own version will do, but a local one holds an inode, which mounts do not keep stable.
Size and time alone will not do either, since tools that copy or build files set the time.
"""

import hashlib

from streamtok.storage import File, Session, with_session

_END_BYTES = 64 << 10
_SAMPLES = 32
_SAMPLE_BYTES = 4 << 10


def stamp(file: File) -> str:
    """Return text that changes when the file does, and holds nothing of where it lies."""
    return with_session(lambda session: read_stamp(file, session))


async def read_stamp(file: File, session: Session, samples: int = _SAMPLES) -> str:
    """Like `stamp`, for code that has a session."""
    if file.version and not file.store.is_local:
        return f"{file.size}-{file.version}"
    ranges = _sampled_ranges(file.size, samples)
    if file.size > 8 and (end := await session.read(file, file.size - 8, file.size))[4:] == b"PAR1":
        # A Parquet footer has the size and the extremes of every column in every row group.
        ranges.append((max(0, file.size - 8 - int.from_bytes(end[:4], "little")), file.size))
    digest = hashlib.blake2b(digest_size=16)
    for data in await session.read_many([(file, start, stop) for start, stop in ranges]):
        digest.update(data)
    return f"{file.size}-{file.version.rpartition('-')[2]}-{digest.hexdigest()}"


def _sampled_ranges(size: int, samples: int) -> list[tuple[int, int]]:
    end_bytes = _END_BYTES * samples // _SAMPLES
    if size <= 2 * end_bytes + samples * _SAMPLE_BYTES:
        return [(0, size)]
    starts = [(size - _SAMPLE_BYTES) * (n + 1) // (samples + 1) for n in range(samples)]
    return [(0, end_bytes), *((at, at + _SAMPLE_BYTES) for at in starts), (size - end_bytes, size)]
