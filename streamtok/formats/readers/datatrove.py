"""datatrove and nanotron: raw tokens in `X.ds`, and optional `.index`, `.loss` and `.metadata`."""

from dataclasses import replace

import numpy as np

from streamtok.concurrency import for_each
from streamtok.formats.base import Claim, Probe, check_size, damaged, orphaned
from streamtok.formats.raw import open_of_width, open_raw
from streamtok.formats.shard import BYTE, Shard, StoredArray
from streamtok.formats.support.indexes import StoredEnds
from streamtok.storage import File

_SIDECARS = (".ds.index", ".ds.loss", ".ds.metadata")


async def claim(files: list[File], probe: Probe) -> Claim:
    shards = [file for file in files if file.name.endswith(".ds")]
    paths = {(file.folder, file.name) for file in shards}
    claimed: Claim = {file: [] for file in files if file.name.endswith(_SIDECARS)}
    for file in claimed:
        name, _, kind = file.name.rpartition(".")
        # The merger writes a total in a .metadata that has no shard.
        if (file.folder, name) not in paths and kind != "metadata":
            raise orphaned(file)
    opened = await for_each(lambda file: _open(file, probe), shards)
    return claimed | {file: [shard] for file, shard in zip(shards, opened, strict=True)}


async def _open(file: File, probe: Probe) -> Shard:
    index, loss, metadata = [await probe.beside(file, file.name[:-3] + s) for s in _SIDECARS]

    async def read(part: File | None) -> bytes:
        if part is not None and part is index:
            return bytes(await probe.session.read(part, max(0, part.size - 8), part.size))
        return await probe.head(part) if part else b""

    head, text, last_end = await for_each(read, [file, metadata, index])
    width, counts = None, {}
    if metadata is not None:
        width, counts[metadata] = _parse_metadata(metadata, text)
    if index is not None:
        check_size(index, index.size // 8 * 8, "its format")
        counts[index] = int.from_bytes(last_end, "little", signed=True)
    for sidecar, count in counts.items():
        width = width or (4 if count and file.size == 4 * count else 2)
        check_size(file, count * width, sidecar.url)
    if width is None:
        shard = replace(open_raw(file, head, probe), format="datatrove")
    else:
        shard = open_of_width("datatrove", file, head, width if file.size else 2, probe.options)
    if loss is not None and probe.options.mask is not False:
        check_size(loss, shard.num_tokens, file.url)
        shard = replace(shard, mask=StoredArray(loss, BYTE))
    if index is None:
        return shard
    ends = StoredArray(index, np.dtype("<i8"))
    return replace(shard, documents=StoredEnds(index, ends, index.size // 8, shard.num_tokens))


def _parse_metadata(file: File, text: bytes) -> tuple[int | None, int]:
    """Return the bytes per token, if they are given, and the number of tokens."""
    name, count, *_ = [line.strip() for line in text.splitlines()] + [b"", b""]
    _, bar, width = name.rpartition(b"|")
    if not count.isdigit() or (bar and width not in (b"2", b"4")):
        raise damaged(file, "its lines do not give a token size of 2 or 4, and a number of tokens")
    return int(width) if bar else None, int(count)
