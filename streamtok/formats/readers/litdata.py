"""LitData: chunks of one-dimensional integer arrays, listed by `index.json`.

With `TokensLoader` a chunk's tokens lie back to back. Without it, each item starts with its size.
"""

import struct
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, contiguous, damaged, read_array
from streamtok.formats.options import OpenOptions
from streamtok.formats.shard import Shard, StoredArray
from streamtok.formats.support.columns import Columns, Documents
from streamtok.formats.support.decoding import decoded
from streamtok.formats.support.listed import Entry, claim_listed, whole_number
from streamtok.formats.support.offsets import StoredEnds
from streamtok.formats.support.samples import Column, Container
from streamtok.formats.support.scattered import open_samples
from streamtok.storage import File

_TENSORS = dict(enumerate(["u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8"], 11)) | {20: "u2"}
_ARRAYS = dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_DTYPES = {
    f"no_header_{kind}:{code}": np.dtype(f"<{dtype}")
    for kind, codes in (("tensor", _TENSORS), ("numpy", _ARRAYS))
    for code, dtype in codes.items()
}


async def claim(files: list[File], probe: Probe) -> Claim:
    return await claim_listed(files, probe, "index.json", partial(_parse, probe))


def _parse(probe: Probe, index: File, content: Any) -> list[Entry] | None:
    if not isinstance(content, dict) or not {"chunks", "config"} <= content.keys():
        return None
    config, chunks = content["config"], content["chunks"]
    formats, loader = config["data_format"], config.get("item_loader")
    is_hidden = config.get("encryption") or config.get("compression_level") in ("batch", "sample")
    is_tokens = len(formats) == 1 and formats[0] in _DTYPES
    if is_hidden or not is_tokens or loader not in (None, "TokensLoader", "PyTreeLoader"):
        raise DataError(
            f"{index.url} lists items of the form {formats!r:.200}. LitData is read only if each "
            "is one array of integers, not encrypted nor compressed inside its chunk. Write it "
            "with item_loader=TokensLoader()."
        )
    # Before the loader was recorded, only bare tokens were counted.
    is_bare = loader == "TokensLoader" if loader else any(c["dim"] is not None for c in chunks)
    dtype, compression = _DTYPES[formats[0]], str(config.get("compression") or "")

    def entry(chunk: Any) -> Entry:
        count = whole_number(chunk["chunk_size"])
        num_tokens = None if chunk.get("dim") is None else whole_number(chunk["dim"])

        async def open_chunk(file: File) -> Shard:
            container = Container(file, count, compression)
            if not is_bare:
                choice = Columns.choose(file.url, {"tokens": "integers"}, OpenOptions())
                columns = (Column("tokens", None, dtype),)
                return await open_samples("litdata", container, columns, choice, probe)
            if compression:
                decode = partial(_decode_bare, container, dtype, num_tokens)
                return await decoded(file, "litdata", (dtype, count, num_tokens), decode, probe)
            return await _open_bare(container, dtype, num_tokens, probe)

        return Entry([chunk["filename"]], open_chunk)

    return [entry(chunk) for chunk in chunks]


async def _open_bare(
    container: Container, dtype: np.dtype[Any], expected: int | None, probe: Probe
) -> Shard:
    file, count, start = container.file, container.num_samples, container.table_bytes
    (last,) = await read_array(probe.session, file, "<u4", start - 4, 1)
    head = await probe.head(file)
    num_tokens, spare_bytes = divmod(file.size - start, dtype.itemsize)
    is_whole = struct.unpack_from("<2I", head) == (count, start) and last == file.size
    if not is_whole or spare_bytes or expected not in (None, num_tokens):
        raise _miscounted(file)
    ends = StoredArray(file, np.dtype("<u4"), 8)
    documents = StoredEnds(file, ends, count, num_tokens, start, dtype.itemsize)
    tokens = StoredArray(file, dtype, start)
    return contiguous("litdata", tokens, num_tokens, head, documents=documents)


def _decode_bare(
    container: Container, dtype: np.dtype[Any], expected: int | None, source: IO[bytes]
) -> Iterator[Documents]:
    num_tokens = 0
    for items in container.groups(source):
        lengths, spare_bytes = np.divmod([*map(len, items)], dtype.itemsize)
        if spare_bytes.any():
            raise _miscounted(container.file)
        num_tokens += lengths.sum()
        yield Documents(np.frombuffer(b"".join(items), dtype), lengths)
    if expected not in (None, num_tokens):
        raise _miscounted(container.file)


def _miscounted(file: File) -> DataError:
    # The writer takes the dtype from its first item, and does not check the others.
    return damaged(file, "its items are not what index.json counts, or are of several dtypes")
