"""Parquet and Arrow: a record for each row, with only the columns that are needed."""

from typing import Any

from streamtok.prepare.tokenizing.records import Reading, Records
from streamtok.prepare.tokenizing.streams import READ_SIZE

_ROWS_AT_ONCE = 256


def parquet_records(file: Any, reading: Reading, share: range, file_bytes: int) -> Records:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=READ_SIZE, pre_buffer=False)
    columns, rows_before = reading.columns_among(table.schema_arrow.names), 0
    for group in range(table.num_row_groups):
        if rows_before * file_bytes // max(1, table.metadata.num_rows) in share:
            batches = table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from enumerate(rows, rows_before + 1)
        rows_before += table.metadata.row_group(group).num_rows


def arrow_records(file: Any, reading: Reading) -> Records:
    from pyarrow import ipc

    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    table = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    columns, rows_before = reading.columns_among(table.schema.names), 0
    for batch in map(table.get_batch, range(table.num_record_batches)) if has_footer else table:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch.select(columns).slice(start, _ROWS_AT_ONCE).to_pylist()
            yield from enumerate(rows, rows_before + start + 1)
        rows_before += len(batch)
