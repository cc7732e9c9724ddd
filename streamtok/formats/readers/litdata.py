"""Lightning's LitData: containers of items, listed by `index.json`.

An item is one array of integers, which starts with its size, unless `TokensLoader` wrote it: then
it is bare, and a chunk's tokens lie back to back.
"""

import struct
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import OpenOptions, Probe, contiguous, damaged
from streamtok.formats.shard import Shard, StoredArray
from streamtok.formats.support.columns import Columns
from streamtok.formats.support.indexes import StoredEnds, read_array
from streamtok.formats.support.listed import Entry
from streamtok.formats.support.samples import Column, Container, open_samples
from streamtok.limits import checked_int
from streamtok.storage import File

_TENSORS = dict(enumerate(["u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8"], 11)) | {20: "u2"}
_ARRAYS = dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_DTYPES = {
    f"no_header_{kind}:{code}": np.dtype(f"<{dtype}")
    for kind, codes in (("tensor", _TENSORS), ("numpy", _ARRAYS))
    for code, dtype in codes.items()
}
# LitData's writer takes the dtype from its first item, and does not check the others.
_MISCOUNTED = "its items are not what index.json counts, or are of several dtypes"


def parse(index: File, content: Any, probe: Probe) -> list[Entry] | None:
    if "chunks" not in content or "config" not in content:
        return None
    config, chunks = content["config"], content["chunks"]
    formats, loader = config["data_format"], config.get("item_loader")
    is_hidden = config.get("encryption") or config.get("compression_level") in ("batch", "sample")
    is_tokens = len(formats) == 1 and formats[0] in _DTYPES
    if is_hidden or not is_tokens or loader not in (None, "TokensLoader", "PyTreeLoader"):
        raise DataError(
            f"{index.url} lists items of the form {formats!r:.200}. Each must be one array of "
            "integers, not encrypted nor compressed inside its chunk, as TokensLoader() writes."
        )
    # Before the loader was recorded, only bare tokens were counted.
    is_bare = loader == "TokensLoader" if loader else any(c["dim"] is not None for c in chunks)
    dtype, compression = _DTYPES[formats[0]], str(config.get("compression") or "")

    async def open_chunk(count: int, num_tokens: int | None, file: File) -> Shard:
        container = Container(file, count, compression)
        if is_bare and not compression:
            shard = await _open_bare(container, dtype, probe)
        else:
            choice = Columns.choose(file.url, {"tokens": "integers"}, OpenOptions())
            columns = (Column("tokens", None, dtype, is_bare=is_bare),)
            shard = await open_samples("litdata", container, columns, choice, probe)
        if is_bare and num_tokens not in (None, shard.num_tokens):
            raise damaged(file, _MISCOUNTED)
        return shard

    entries = []
    for chunk in chunks:
        count = checked_int("chunk_size", chunk["chunk_size"], 0)
        entries.append(Entry([chunk["filename"]], partial(open_chunk, count, chunk.get("dim"))))
    return entries


async def _open_bare(container: Container, dtype: np.dtype[Any], probe: Probe) -> Shard:
    file, count, start = container.file, container.num_samples, container.table_bytes
    (last,) = await read_array(probe.session, file, "<u4", start - 4, 1)
    head = await probe.head(file)
    num_tokens, spare_bytes = divmod(file.size - start, dtype.itemsize)
    if struct.unpack_from("<2I", head) != (count, start) or last != file.size or spare_bytes:
        raise damaged(file, _MISCOUNTED)
    ends = StoredArray(file, np.dtype("<u4"), 8)
    documents = StoredEnds(file, ends, count, num_tokens, start, dtype.itemsize)
    return replace(contiguous("litdata", file, head, dtype, start), documents=documents)
