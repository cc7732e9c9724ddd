"""Decides which format each file is in, and opens it as that."""

from streamtok.formats.raw import open_raw
from streamtok.formats.shard import OpenOptions, Shard
from streamtok.storage import File, Listing

_HEAD_BYTES = 1024
_FILES_AT_ONCE = 4096


async def open_shards(files: list[File], listing: Listing, options: OpenOptions) -> list[Shard]:
    """Open `files` as shards, in the order given."""
    shards: list[Shard] = []
    for start in range(0, len(files), _FILES_AT_ONCE):
        group = files[start : start + _FILES_AT_ONCE]
        heads = await listing.session.read_many([(f, 0, min(f.size, _HEAD_BYTES)) for f in group])
        shards += [open_raw(f, bytes(head), options) for f, head in zip(group, heads, strict=True)]
    return shards
