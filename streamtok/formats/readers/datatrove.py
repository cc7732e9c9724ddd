"""datatrove and nanotron: raw tokens in `X.ds`, with optional `.index`, `.metadata` and `.loss`."""

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import (
    HEAD_BYTES,
    Claim,
    Probe,
    check_size,
    contiguous,
    damaged,
    for_each,
)
from streamtok.formats.raw import dtype_of_width, open_raw
from streamtok.formats.shard import Shard, StoredArray
from streamtok.formats.support.offsets import StoredEnds
from streamtok.storage import File

_SIDECARS = (".ds.index", ".ds.loss", ".ds.metadata")


async def claim(files: list[File], probe: Probe) -> Claim:
    shards = [file for file in files if file.name.endswith(".ds")]
    paths = {(file.folder, file.name) for file in shards}
    claimed: Claim = {}
    for file in files:
        if file.name.endswith(_SIDECARS):
            claimed[file] = []
            name = file.name.rpartition(".")[0]
            # The merger writes a total in a .metadata that has no shard.
            if (file.folder, name) not in paths and not file.name.endswith(".metadata"):
                raise DataError(
                    f"{file.url} describes {name!r}, which is missing or was not chosen. Pass the "
                    ".ds files, and check that all of them were copied."
                )
    opened = await for_each(lambda file: _open(file, probe), shards)
    return claimed | {file: [shard] for file, shard in zip(shards, opened, strict=True)}


async def _open(file: File, probe: Probe) -> Shard:
    index, loss, metadata = [await probe.beside(file, file.name[:-3] + s) for s in _SIDECARS]
    wanted = {f: (f, 0, min(f.size, HEAD_BYTES)) for f in (file, metadata) if f is not None}
    if index is not None:
        if index.size % 8:
            raise damaged(index, "its size is not a multiple of 8")
        wanted[index] = (index, max(0, index.size - 8), index.size)
    fetched = await probe.session.read_many([*wanted.values()])
    data = dict(zip(wanted, map(bytes, fetched), strict=True))
    head, width, counts = data[file], None, {}
    if metadata is not None:
        width, counts[metadata] = _parse_metadata(metadata, data[metadata])
    if index is not None:
        counts[index] = int.from_bytes(data[index], "little", signed=True)
    for sidecar, count in counts.items():
        width = width or (file.size // count if count else 2)
        check_size(file, count * (width if width in (2, 4) else 2), sidecar.url)
    if width is None:
        raw = open_raw(file, head, probe)
        dtype = raw.tokens.dtype
    else:
        dtype = dtype_of_width(file, head, width if file.size else 2, probe.options)
    num_tokens = file.size // dtype.itemsize
    mask = None
    if loss is not None and probe.options.mask is not False:
        check_size(loss, num_tokens, file.url)
        mask = StoredArray(loss, np.dtype(np.uint8))
    return contiguous(
        "datatrove",
        StoredArray(file, dtype),
        num_tokens,
        head,
        mask=mask,
        documents=index and StoredEnds(index, index.size // 8, num_tokens),
        dtype_is_given=width is None,
    )


def _parse_metadata(file: File, text: bytes) -> tuple[int | None, int]:
    """Return the bytes per token, if they are given, and the number of tokens."""
    lines = text.splitlines()
    if len(lines) < 2 or not lines[1].strip().isdigit():
        raise damaged(file, "its second line is not a number of tokens")
    _, bar, width = lines[0].strip().rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        raise damaged(file, "its first line does not end in a token size of 2 or 4")
    return int(width) if bar else None, int(lines[1])
