"""Mosaic's MDS: samples of several columns, in shards listed by `index.json`.

Shards are read in place, unless they are compressed or have more than a few numbers beside the
tokens.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, check_size
from streamtok.formats.shard import Shard
from streamtok.formats.support.columns import Columns, Kind
from streamtok.formats.support.listed import Entry, claim_listed, whole_number
from streamtok.formats.support.samples import Column, Container
from streamtok.formats.support.scattered import open_samples
from streamtok.storage import File

_ARRAY = re.compile(r"bytes|ndarray(:(?P<dtype>u?int(8|16|32|64)|float(16|32|64))(?P<shape>:.+)?)?")
_NUMBER = re.compile(r"int|u?int(8|16|32|64)|float(16|32|64)")
_SCALAR = re.compile(r"(str_)?(u?int|float|decimal)\d*|str")


async def claim(files: list[File], probe: Probe) -> Claim:
    return await claim_listed(files, probe, "index.json", partial(_parse, probe))


def _parse(probe: Probe, index: File, content: Any) -> list[Entry] | None:
    if not isinstance(content, dict) or "shards" not in content or content.get("version") != 2:
        return None
    return [_entry(probe, index, shard) for shard in content["shards"]]


def _entry(probe: Probe, index: File, shard: Any) -> Entry:
    if shard["format"] != "mds":
        raise DataError(
            f"{index.url} lists shards in Mosaic's {shard['format']!r} format, which holds text. "
            "Write the tokens with MDSWriter, or run `streamtok tokenize`."
        )
    fields = [*zip(*(shard[f"column_{f}"] for f in ("names", "encodings", "sizes")), strict=True)]
    kinds = {name: _kind(encoding) for name, encoding, _ in fields}
    if len(kinds) < len(fields):
        raise ValueError("two columns have one name")
    choice = Columns.choose(index.url, kinds, probe.options)
    columns = tuple(_column(index, choice, probe, *field) for field in fields)
    forms = [shard["raw_data"], *filter(None, [shard["zip_data"]])]
    names, sizes = [f["basename"] for f in forms], [whole_number(f["bytes"]) for f in forms]
    num_samples, compression = whole_number(shard["samples"]), str(shard["compression"])

    async def open_shard(file: File) -> Shard:
        is_zipped = file.name != names[0].rpartition("/")[2]
        check_size(file, sizes[is_zipped], index.url)
        container = Container(file, num_samples, compression if is_zipped else None, sizes[0])
        return await open_samples("mds", container, columns, replace(choice, url=file.url), probe)

    return Entry(names, open_shard)


def _kind(encoding: str) -> Kind:
    if _SCALAR.fullmatch(encoding):
        return "number" if _NUMBER.fullmatch(encoding) else "other"
    if encoding.startswith("ndarray"):
        return "floats" if "float" in encoding else "integers"
    return "list"


def _column(
    index: File, choice: Columns, probe: Probe, name: str, encoding: str, size: int | None
) -> Column:
    column = Column(name, size and whole_number(size))
    if name not in choice.names:
        return column
    if name in choice.prompt_lengths:
        dtype = np.dtype("int64" if encoding == "int" else encoding)
        return replace(column, dtype=dtype.newbyteorder("<"))
    array = _ARRAY.fullmatch(encoding)
    if array is None or (encoding == "bytes" and name != choice.tokens):
        raise DataError(
            f"Column {column.name!r} of {index.url} has the encoding {encoding!r}. Only ndarray is "
            "read, or bytes for tokens, and nothing is unpickled. Choose other columns with "
            "column= and mask=, or write the data again."
        )
    if array["dtype"]:
        dtype = np.dtype(array["dtype"]).newbyteorder("<")
        return replace(column, dtype=dtype, prefix="" if array["shape"] else "shape")
    if encoding == "ndarray":
        return replace(column, prefix="dtype and shape")
    if probe.options.dtype is None:
        raise DataError(
            f"{index.url} stores {column.name!r} as bytes, so its dtype cannot be known. Pass the "
            'one it was written with: for llm-foundry up to 0.8, dtype="int64".'
        )
    return replace(column, dtype=probe.options.dtype.newbyteorder("<"), dtype_is_given=True)
