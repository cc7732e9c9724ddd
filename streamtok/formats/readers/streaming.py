"""Mosaic's MDS and Lightning's LitData: containers of samples, listed by `index.json`.

An MDS sample has several columns. A LitData item is one array of integers, which starts with its
size, unless `TokensLoader` wrote it: then it is bare, and a chunk's tokens lie back to back.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Claim, OpenOptions, Probe, check_size, contiguous, damaged
from streamtok.formats.shard import Shard, StoredArray
from streamtok.formats.support.columns import Columns, Documents, Kind
from streamtok.formats.support.decoding import decoded
from streamtok.formats.support.indexes import StoredEnds, read_array
from streamtok.formats.support.listed import Entry, claim_listed
from streamtok.formats.support.samples import Column, Container, open_samples
from streamtok.limits import checked_int
from streamtok.storage import File

_ARRAY = re.compile(r"bytes|ndarray(:(?P<dtype>u?int(8|16|32|64)|float(16|32|64))(?P<shape>:.+)?)?")
_NUMBER = re.compile(r"int|u?int(8|16|32|64)|float(16|32|64)")
_SCALAR = re.compile(r"(str_)?(u?int|float|decimal)\d*|str")
_TENSORS = dict(enumerate(["u1", "i1", "i2", "i2", "i4", "i4", "i8", "i8"], 11)) | {20: "u2"}
_ARRAYS = dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
_LITDATA_DTYPES = {
    f"no_header_{kind}:{code}": np.dtype(f"<{dtype}")
    for kind, codes in (("tensor", _TENSORS), ("numpy", _ARRAYS))
    for code, dtype in codes.items()
}
# LitData's writer takes the dtype from its first item, and does not check the others.
_MISCOUNTED = "its items are not what index.json counts, or are of several dtypes"


async def claim(files: list[File], probe: Probe) -> Claim:
    return await claim_listed(files, probe, "index.json", _parse)


def _parse(index: File, content: Any, probe: Probe) -> list[Entry] | None:
    if "shards" in content and content.get("version") == 2:
        return [_mds_entry(index, shard, probe) for shard in content["shards"]]
    if "chunks" in content and "config" in content:
        return _litdata_entries(index, content["config"], content["chunks"], probe)
    return None


def _mds_entry(index: File, shard: Any, probe: Probe) -> Entry:
    if shard["format"] != "mds":
        raise DataError(
            f"{index.url} lists shards in Mosaic's {shard['format']!r} format, which holds text. "
            "Write the tokens with MDSWriter, or run `streamtok tokenize`."
        )
    fields = [*zip(*(shard[f"column_{f}"] for f in ("names", "encodings", "sizes")), strict=True)]
    kinds = {name: _mds_kind(encoding) for name, encoding, _ in fields}
    if len(kinds) < len(fields):
        raise ValueError("two columns have one name")
    choice = Columns.choose(index.url, kinds, probe.options)
    columns = tuple(_mds_column(index, choice, probe, *field) for field in fields)
    is_untyped = any(name in choice.names and encoding == "bytes" for name, encoding, _ in fields)
    forms = [shard["raw_data"], *filter(None, [shard["zip_data"]])]
    names = [form["basename"] for form in forms]
    sizes = [checked_int("bytes", form["bytes"], 0) for form in forms]
    num_samples, compression = (
        checked_int("samples", shard["samples"], 0),
        str(shard["compression"]),
    )

    async def open_shard(file: File) -> Shard:
        is_zipped = file.name != names[0].rpartition("/")[2]
        check_size(file, sizes[is_zipped], index.url)
        container = Container(file, num_samples, compression if is_zipped else None, sizes[0])
        opened = await open_samples("mds", container, columns, replace(choice, url=file.url), probe)
        return replace(opened, dtype_is_given=is_untyped)

    return Entry(names, open_shard)


def _mds_kind(encoding: str) -> Kind:
    if _SCALAR.fullmatch(encoding):
        return "number" if _NUMBER.fullmatch(encoding) else "other"
    if encoding.startswith("ndarray"):
        return "floats" if "float" in encoding else "integers"
    return "list"


def _mds_column(
    index: File, choice: Columns, probe: Probe, name: str, encoding: str, size: int | None
) -> Column:
    column = Column(name, None if size is None else checked_int("a column's size", size, 0))
    if name not in choice.names:
        return column
    if name in choice.prompt_lengths:
        dtype = np.dtype("int64" if encoding == "int" else encoding)
        return replace(column, dtype=dtype.newbyteorder("<"))
    array = _ARRAY.fullmatch(encoding)
    if array is None:
        raise DataError(
            f"Column {name!r} of {index.url} has the encoding {encoding!r}. Only ndarray and "
            "bytes are read, and nothing is unpickled. Choose other columns with column= and "
            "mask=, or write the data again."
        )
    if array["dtype"]:
        dtype = np.dtype(array["dtype"]).newbyteorder("<")
        return replace(column, dtype=dtype, prefix="" if array["shape"] else "shape")
    if encoding == "ndarray":
        return replace(column, prefix="dtype and shape")
    if probe.options.dtype is None:
        raise DataError(
            f"{index.url} stores {name!r} as bytes, so its dtype cannot be known. Pass the "
            'one it was written with: for llm-foundry up to 0.8, dtype="int64".'
        )
    # A mask of another width than this has rows of other lengths than the tokens, and is refused.
    return replace(column, dtype=probe.options.dtype.newbyteorder("<"))


def _litdata_entries(index: File, config: Any, chunks: Any, probe: Probe) -> list[Entry]:
    formats, loader = config["data_format"], config.get("item_loader")
    is_hidden = config.get("encryption") or config.get("compression_level") in ("batch", "sample")
    is_tokens = len(formats) == 1 and formats[0] in _LITDATA_DTYPES
    if is_hidden or not is_tokens or loader not in (None, "TokensLoader", "PyTreeLoader"):
        raise DataError(
            f"{index.url} lists items of the form {formats!r:.200}. LitData is read only if each "
            "is one array of integers, not encrypted nor compressed inside its chunk. Write it "
            "with item_loader=TokensLoader()."
        )
    # Before the loader was recorded, only bare tokens were counted.
    is_bare = loader == "TokensLoader" if loader else any(c["dim"] is not None for c in chunks)
    dtype, compression = _LITDATA_DTYPES[formats[0]], str(config.get("compression") or "")

    async def open_chunk(count: int, num_tokens: int | None, file: File) -> Shard:
        container = Container(file, count, compression)
        if not is_bare:
            choice = Columns.choose(file.url, {"tokens": "integers"}, OpenOptions())
            columns = (Column("tokens", None, dtype),)
            return await open_samples("litdata", container, columns, choice, probe)
        if compression:
            decode = partial(_decode_bare, container, dtype)
            shard = await decoded(file, "litdata", (dtype, count), decode, probe)
        else:
            shard = await _open_bare(container, dtype, probe)
        if num_tokens not in (None, shard.num_tokens):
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
    tokens = StoredArray(file, dtype, start)
    return contiguous("litdata", tokens, num_tokens, head, documents=documents)


def _decode_bare(
    container: Container, dtype: np.dtype[Any], source: IO[bytes]
) -> Iterator[Documents]:
    for items in container.groups(source):
        lengths, spare_bytes = np.divmod([*map(len, items)], dtype.itemsize)
        if spare_bytes.any():
            raise damaged(container.file, _MISCOUNTED)
        yield Documents(np.frombuffer(b"".join(items), dtype), lengths)
