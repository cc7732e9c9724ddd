"""LitData: chunks of one-dimensional integer arrays, listed by `index.json`.

With `TokensLoader` a chunk's tokens lie back to back. Without it, each item starts with its size.
"""

import re
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, contiguous, damaged, read_array
from streamtok.formats.shard import Shard, StoredArray
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.decoding import Pending, Source, decoded
from streamtok.formats.support.listed import Entry, claim_listed, whole_number
from streamtok.formats.support.offsets import StoredEnds
from streamtok.formats.support.samples import Column, Container, read_lists, split
from streamtok.formats.support.scattered import open_scattered
from streamtok.storage import File

_TENSORS = {
    11: "u1",
    12: "i1",
    13: "i2",
    14: "i2",
    15: "i4",
    16: "i4",
    17: "i8",
    18: "i8",
    20: "u2",
}
_ARRAYS = dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_DTYPES = {
    f"no_header_{kind}:{code}": np.dtype(f"<{dtype}")
    for kind, codes in (("tensor", _TENSORS), ("numpy", _ARRAYS))
    for code, dtype in codes.items()
}
_CHUNK_NAME = re.compile(r"chunk-\d+-\d+(?P<compression>\.zstd[^.]*)?\.bin")


async def claim(files: list[File], probe: Probe) -> Claim:
    claimed = await claim_listed(files, probe, "index.json", partial(_parse, probe))
    for file in files:
        if (name := _CHUNK_NAME.fullmatch(file.name)) and file not in claimed:
            count, first = struct.unpack("<2I", (await probe.head(file))[:8].ljust(8, b"\0"))
            if name["compression"] or first == 4 * (count + 2):
                raise DataError(
                    f"{file.url} is a LitData chunk that no readable index.json lists. Copy the "
                    "dataset's index.json again, or move the chunk away if it is left from an "
                    "earlier write."
                )
    return claimed


def _parse(probe: Probe, index: File, content: Any) -> list[Entry] | None:
    if not isinstance(content, dict) or not {"chunks", "config"} <= content.keys():
        return None
    config, chunks = content["config"], content["chunks"]
    formats, loader = config["data_format"], config.get("item_loader")
    if config.get("encryption") or config.get("compression_level") in ("batch", "sample"):
        raise _unsupported(index, "is encrypted, or compressed inside its chunks")
    if len(formats) != 1 or formats[0] not in _DTYPES:
        raise _unsupported(index, f"has items of the form {formats!r:.200}")
    if loader not in (None, "TokensLoader", "PyTreeLoader"):
        raise _unsupported(index, f"is written for {loader!r:.80}")
    # Before the loader was recorded, only bare tokens were counted.
    is_bare = loader == "TokensLoader" if loader else any(c["dim"] is not None for c in chunks)
    column = Column("tokens", None, _DTYPES[formats[0]])
    compression = str(config["compression"]) if config.get("compression") else None

    def entry(chunk: Any) -> Entry:
        count = whole_number(chunk["chunk_size"])
        num_tokens = None if chunk.get("dim") is None else whole_number(chunk["dim"])

        async def open_chunk(file: File) -> Shard | Pending:
            container = Container(file, count, compression)
            if compression:
                decode = partial(_decode, container, column, is_bare, num_tokens)
                return decoded(file, "litdata", (column, is_bare, count, num_tokens), decode)
            if is_bare:
                return await _open_bare(container, _DTYPES[formats[0]], num_tokens, probe)
            return await open_scattered("litdata", container, (column,), column, probe)

        return Entry([chunk["filename"]], open_chunk)

    return [entry(chunk) for chunk in chunks]


def _unsupported(index: File, how: str) -> DataError:
    return DataError(
        f"The LitData dataset of {index.url} {how}. Only items that are one array of integers are "
        "read: write it with item_loader=TokensLoader()."
    )


async def _open_bare(
    container: Container, dtype: np.dtype[Any], expected: int | None, probe: Probe
) -> Shard:
    file, start = container.file, container.table_bytes
    last = await read_array(probe.session, file, "<u4", start - 4, 1)
    head = await probe.head(file)
    count, first = struct.unpack_from("<2I", head)
    container.check_ends(count, first, int(last[0]))
    num_tokens = _count_tokens(container, first, file.size, dtype, expected)
    documents = StoredEnds(file, count, num_tokens, "<u4", 8, start, dtype.itemsize)
    tokens = StoredArray(file, dtype, start)
    return contiguous("litdata", tokens, num_tokens, head, documents=documents)


def _count_tokens(
    container: Container, start: int, stop: int, dtype: np.dtype[Any], expected: int | None
) -> int:
    # The writer takes the dtype from its first item, and does not check the others.
    num_tokens, spare_bytes = divmod(stop - start, dtype.itemsize)
    if start != container.table_bytes or spare_bytes or expected not in (None, num_tokens):
        raise damaged(
            container.file,
            f"its {stop - start:,} bytes of items are not the {dtype.name} tokens that index.json "
            "counts, as also happens when items of several dtypes were written",
        )
    return num_tokens


def _decode(
    container: Container, column: Column, is_bare: bool, expected: int | None, source: Source
) -> Iterator[Documents]:
    assert column.dtype is not None
    size = 0
    for offsets, data in container.groups(source):
        size += len(data)
        if is_bare:
            lengths, spare_bytes = np.divmod(np.diff(offsets), column.dtype.itemsize)
            if spare_bytes.any():
                raise damaged(container.file, f"an item is not a whole array of {column.dtype}")
            yield Documents(np.frombuffer(data, column.dtype), lengths)
        else:
            yield Documents(*read_lists((column,), ["tokens"], split(offsets, data))["tokens"])
    if is_bare:
        start = container.table_bytes
        _count_tokens(container, start, start + size, column.dtype, expected)
