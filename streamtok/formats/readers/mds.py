"""Mosaic's MDS: containers of samples that have several columns, listed by `index.json`."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from streamtok.errors import DataError
from streamtok.formats.base import Probe, check_size
from streamtok.formats.shard import Shard
from streamtok.formats.support.columns import Columns, Kind
from streamtok.formats.support.listed import Entry
from streamtok.formats.support.samples import Column, Container, open_samples
from streamtok.limits import checked_int
from streamtok.storage import File

_ARRAY = re.compile(r"bytes|ndarray(:(?P<dtype>u?int(8|16|32|64)|float(16|32|64))(?P<shape>:.+)?)?")
_NUMBER = re.compile(r"int|u?int(8|16|32|64)|float(16|32|64)")
_SCALAR = re.compile(r"(str_)?(u?int|float|decimal)\d*|str")


def parse(index: File, content: Any, probe: Probe) -> list[Entry] | None:
    is_mds = "shards" in content and content.get("version") == 2
    return [_entry(index, shard, probe) for shard in content["shards"]] if is_mds else None


def _entry(index: File, shard: Any, probe: Probe) -> Entry:
    if shard["format"] != "mds":
        raise DataError(f"{index.url} holds text as {shard['format']!r}. Write tokens as MDS.")
    fields = [*zip(*(shard[f"column_{f}"] for f in ("names", "encodings", "sizes")), strict=True)]
    kinds = {name: _kind(encoding) for name, encoding, _ in fields}
    if len(kinds) < len(fields):
        raise ValueError("two columns have one name")
    choice = Columns.choose(index.url, kinds, probe.options)
    columns = tuple(_column(index, choice, probe, *field) for field in fields)
    is_untyped = any(name in choice.names and encoding == "bytes" for name, encoding, _ in fields)
    forms = [shard["raw_data"], *filter(None, [shard["zip_data"]])]
    names = [form["basename"] for form in forms]
    sizes = [checked_int("bytes", form["bytes"], 0) for form in forms]
    num_samples = checked_int("samples", shard["samples"], 0)
    compression = str(shard["compression"])

    async def open_shard(file: File) -> Shard:
        is_zipped = file.name != names[0].rpartition("/")[2]
        check_size(file, sizes[is_zipped], index.url)
        container = Container(file, num_samples, compression if is_zipped else None, sizes[0])
        opened = await open_samples("mds", container, columns, replace(choice, url=file.url), probe)
        return replace(opened, dtype_is_given=is_untyped)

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
    column = Column(name, None if size is None else checked_int("a column's size", size, 0))
    if name not in choice.names:
        return column
    if name in choice.prompt_lengths:
        dtype = np.dtype("int64" if encoding == "int" else encoding)
        return replace(column, dtype=dtype.newbyteorder("<"))
    array = _ARRAY.fullmatch(encoding)
    if array is None:
        raise DataError(
            f"Column {name!r} of {index.url} has the encoding {encoding!r}, and nothing is "
            "unpickled. Write it as ndarray or bytes, or choose others with column= and mask=."
        )
    if array["dtype"]:
        dtype = np.dtype(array["dtype"]).newbyteorder("<")
        shape = [*map(int, re.findall("[0-9]+", array["shape"] or ""))]
        if shape and size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name!r} takes {size} bytes, which {encoding} does not")
        return replace(column, dtype=dtype, prefix="" if shape else "shape")
    if encoding == "ndarray":
        return replace(column, prefix="dtype and shape")
    if probe.options.dtype is None:
        raise DataError(
            f"{index.url} stores {name!r} as bytes, so its dtype cannot be known. Pass the "
            'one it was written with: for llm-foundry up to 0.8, dtype="int64".'
        )
    # A mask of another width than this has rows of other lengths than the tokens, and is refused.
    return replace(column, dtype=probe.options.dtype.newbyteorder("<"))
