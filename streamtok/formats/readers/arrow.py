"""Parquet and Arrow files, as Hugging Face `datasets` writes them, decoded into the cache."""

import logging
from collections.abc import Collection, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from streamtok.errors import DataError, name_some, needing_extra
from streamtok.formats.base import Claim, OpenOptions, Probe, damaged
from streamtok.formats.shard import Shard
from streamtok.formats.support.columns import Columns, Documents, Kind, Lists
from streamtok.formats.support.decoding import decoded
from streamtok.formats.support.listed import Entry, claim_listed
from streamtok.storage import File

_log = logging.getLogger("streamtok")

_FILE_START = b"ARROW1"
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
_VALUES_AT_ONCE = 1 << 19
_SUMMARIES = ("_metadata", "_common_metadata")
"""Dask, Spark and pyarrow write these: Parquet footers with no rows of their own."""


async def open_file(file: File, head: bytes, probe: Probe) -> Shard | None:
    """Open a table that no `state.json` lists."""
    # Four bytes could be two tokens, but a Thrift field or the file's name settles it.
    if head.startswith(b"PAR1\x15") or file.name.endswith(".parquet"):
        return await _open("parquet", probe, file)
    is_arrow = head.startswith(_FILE_START) or file.name.endswith((".arrow", ".arrows", ".feather"))
    return await _open("arrow", probe, file) if is_arrow else None


async def claim_saved(files: list[File], probe: Probe) -> Claim:
    """Take the folders that `save_to_disk` wrote, and what `map` and others left behind."""
    summaries = [file for file in files if file.name in _SUMMARIES]
    files = [file for file in files if file.name.endswith(".arrow") or file.name == "state.json"]
    claimed = await claim_listed(files, probe, "state.json", [_parse_state])
    listed = {file.folder for file in claimed}
    unlisted = [file for file in files if file not in claimed and file not in probe.named]
    tables = [file for file in unlisted if file.name.endswith(".arrow")]
    for table in {file.folder: file for file in tables if file.folder not in listed}.values():
        if state := await probe.beside(table, "state.json"):
            raise DataError(
                f"{state.url} does not list the .arrow files beside it, so their order is unknown. "
                "Copy it again if it is damaged, or pass a list of the files."
            )
    original = {file.folder for file in files if not file.name.startswith("cache-")}
    mapped = {file for file in tables if file.name.startswith("cache-") and file.folder in original}
    if leftovers := [file for file in tables if file.folder in listed or file in mapped]:
        names = name_some([file.url for file in leftovers])
        _log.warning("Ignoring %s, left behind by `map` or an earlier save.", names)
    return claimed | {file: [] for file in leftovers + summaries}


def _parse_state(index: File, content: Any, probe: Probe) -> list[Entry] | None:
    if "_data_files" not in content:
        return None
    if content.get("_indices_data_files"):
        raise DataError(f"{index.url} picks rows by indices. Load it with `datasets`, and save it.")
    open_table = partial(_open, "arrow", probe)
    return [Entry([entry["filename"]], open_table) for entry in content["_data_files"]]


async def _open(format: str, probe: Probe, file: File) -> Shard:
    key = (probe.options.column, probe.options.mask, probe.options.document_index)
    return await decoded(file, format, key, partial(_decode, file, format, probe.options), probe)


def _decode(file: File, kind: str, options: OpenOptions, source: IO[bytes]) -> Iterator[Documents]:
    with needing_extra("arrow", f"Reading {file.url}"):
        import pyarrow as pa
        import pyarrow.parquet as pq
    is_stream = kind == "arrow" and source.read(len(_FILE_START)) != _FILE_START
    source.seek(0)
    if kind == "parquet":
        reader = pq.ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        columns = choose_columns(pa, file.url, reader.schema_arrow, options)
        batches = _parquet_batches(reader, columns)
    else:
        settings = pa.ipc.IpcReadOptions(use_threads=False)
        if is_stream:
            batches = reader = pa.ipc.open_stream(source, options=settings)
        else:
            reader = pa.ipc.open_file(source, options=settings)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        columns = choose_columns(pa, file.url, reader.schema, options)
    for batch in batches:
        yield documents_of(batch, columns)
    # A stream that was cut between two batches would otherwise pass for a shorter one.
    if is_stream:
        has_more = bool(source.read(1))
        source.seek(-len(_STREAM_END), 2)
        if has_more or source.read() != _STREAM_END:
            raise damaged(file, "it does not end with the mark that ends an Arrow stream")


def choose_columns(
    pa: Any, url: str, schema: Any, options: OpenOptions, kept: Collection[str] = ()
) -> Columns:
    """Pick a table's columns. Those that are `kept` as plain data raise no question."""
    kinds = {field.name: _column_kind(pa, field.type) for field in schema}
    return Columns.choose(url, kinds, options, kept)


def _column_kind(pa: Any, stored: Any) -> Kind:
    stored = getattr(stored, "storage_type", stored)  # Tensor columns are lists underneath.
    if pa.types.is_integer(stored) or pa.types.is_floating(stored):
        return "number"
    if not (pa.types.is_nested(stored) and hasattr(stored, "value_type")):
        # Bytes may be a packed array, which must be refused rather than overlooked.
        return "list" if "binary" in str(stored) and not pa.types.is_nested(stored) else "other"
    if pa.types.is_integer(stored.value_type) or pa.types.is_boolean(stored.value_type):
        return "integers"
    return "floats" if pa.types.is_floating(stored.value_type) else "list"


def documents_of(batch: Any, columns: Columns) -> Documents:
    return columns.combine({name: _lists(batch, name, columns.url) for name in columns.names})


def _parquet_batches(reader: Any, columns: Columns) -> Iterator[Any]:
    # One row group at a time: a reader of several holds on to those it has finished.
    seen = 0
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        values = max(group.column(leaf).num_values for leaf in range(group.num_columns))
        rows = max(1, _VALUES_AT_ONCE * group.num_rows // max(1, values))
        for batch in reader.iter_batches(min(rows, 1 << 16), [number], columns.names, False):
            seen += batch.num_rows
            yield batch
    if seen != reader.metadata.num_rows:
        raise ValueError(f"it should have {reader.metadata.num_rows:,} rows, but gave {seen:,}")


def _lists(batch: Any, name: str, url: str) -> Lists:
    """Flatten a column, going by its offsets. A null row is an empty one."""
    column = batch.column(name)
    column = getattr(column, "storage", column)
    column.validate(full=True)
    is_list = hasattr(column, "value_lengths")
    values = column.flatten() if is_list else column
    numbers = values.to_numpy(zero_copy_only=False)
    if values.null_count or numbers.dtype.kind not in "biuf":
        raise DataError(
            f"Column {name!r} of {url} has nulls inside its rows, or rows that are not of "
            "integers. Mend it, or choose other columns with column=, mask= and document_index=."
        )
    lengths = column.value_lengths().fill_null(0).to_numpy() if is_list else np.ones(len(column))
    return Lists(numbers, lengths.astype(np.int64))
