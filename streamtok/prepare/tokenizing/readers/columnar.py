"""Parquet and Arrow: a record for each row, with only the columns that are needed."""

import io

from streamtok.prepare.tokenizing.readers.shares import FileShare, Records
from streamtok.prepare.tokenizing.streams import READ_SIZE

_ROWS_AT_ONCE = 256


def parquet_records(share: FileShare, stream: io.BufferedReader) -> Records:
    from pyarrow.parquet import ParquetFile

    seekable = io.BytesIO(stream.read()) if share.source.compression else stream.raw
    table = ParquetFile(seekable, buffer_size=READ_SIZE, pre_buffer=False)
    columns, rows_before = share.reading.columns_among(table.schema_arrow.names), 0
    for group in range(table.num_row_groups):
        position = rows_before * share.source.file.size // max(1, table.metadata.num_rows)
        if position in share.positions:
            batches = table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from enumerate(rows, rows_before + 1)
        rows_before += table.metadata.row_group(group).num_rows


def arrow_records(share: FileShare, stream: io.BufferedReader) -> Records:
    from pyarrow import ipc

    if stream.peek()[:6] == b"ARROW1":
        table = ipc.open_file(io.BytesIO(stream.read()) if share.source.compression else stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = ipc.open_stream(stream)
    columns, rows_before, position = share.reading.columns_among(table.schema.names), 0, 0
    for batch in batches:
        if position >= share.positions.stop:
            return
        if position >= share.positions.start:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                rows = batch.select(columns).slice(start, _ROWS_AT_ONCE).to_pylist()
                yield from enumerate(rows, rows_before + start + 1)
        rows_before += len(batch)
        position = 0 if share.source.compression else max(position, stream.tell())
    stream.read()  # Damage to a compressed file may show only at its end.
