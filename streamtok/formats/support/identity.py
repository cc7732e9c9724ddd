"""Tells whether a file is still the same one, in a way that every machine agrees on.

A bucket's version of a file follows its content. A disk's holds an inode, which mounts do not keep
stable, and a time, which tools that copy or build files set as they please. So there the content
is sampled. So it is on web servers, which make their versions from the size and the time.
"""

import hashlib

from streamtok.storage import File, Session

MOST_SAMPLES = 32
_REMOTE_SAMPLES = 4
_SAMPLE_BYTES = 4 << 10
_END_BYTES = 64 << 10
_VERSIONED_BY_CONTENT = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")


async def read_stamp(file: File, session: Session, samples: int = MOST_SAMPLES) -> str:
    """Return text that changes when the file does. Fewer samples also mean less of each end."""
    if file.version and file.store.protocol in _VERSIONED_BY_CONTENT:
        return f"{file.size}-{file.version}"
    end_bytes = _END_BYTES * samples // MOST_SAMPLES
    count = samples if file.store.is_local else min(samples, _REMOTE_SAMPLES)
    ranges = [(0, file.size)]
    if file.size > 2 * end_bytes + samples * _SAMPLE_BYTES:
        starts = [(file.size - _SAMPLE_BYTES) * (n + 1) // (count + 1) for n in range(count)]
        middle = [(start, start + _SAMPLE_BYTES) for start in starts]
        ranges = [(0, end_bytes), *middle, (file.size - end_bytes, file.size)]
    parts = await session.read_many([(file, start, stop) for start, stop in ranges])
    # A Parquet footer has the size and the extremes of every column in every row group.
    if parts[-1][-4:] == b"PAR1":
        footer_at = max(0, file.size - 8 - int.from_bytes(parts[-1][-8:-4], "little"))
        if footer_at < ranges[-1][0]:
            parts.append(await session.read(file, footer_at, ranges[-1][0]))
    time = file.version.rpartition("-")[2] if file.store.is_local else file.version
    return f"{file.size}-{time}-{hashlib.sha256(b''.join(parts)).hexdigest()[:32]}"
