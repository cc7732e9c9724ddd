"""The records of a file, or of a share of it. Shares that tile a file hold each record once."""

from collections.abc import Callable

from streamtok.errors import DataError
from streamtok.prepare.tokenizing.readers.columnar import arrow_records, parquet_records
from streamtok.prepare.tokenizing.readers.delimited import csv_records
from streamtok.prepare.tokenizing.readers.json_values import json_records
from streamtok.prepare.tokenizing.readers.plain import text_records
from streamtok.prepare.tokenizing.readers.shares import FileFaultError, FileShare, Reading, Records
from streamtok.prepare.tokenizing.streams import opened

__all__ = ["FileReader", "Reading", "Records"]

_READERS = {
    "text": text_records,
    "jsonl": json_records,
    "csv": csv_records,
    "parquet": parquet_records,
    "arrow": arrow_records,
}


class FileReader(FileShare):
    def records(self, advance: Callable[[float], None]) -> Records:
        with opened(self.source.file, self.source.compression, advance) as stream:
            try:
                yield from _READERS[self.source.format](self, stream)
            except FileFaultError as error:
                number, fault = error.args
                raise DataError(f"{self.name}, line {self.place(number)}, {fault}.") from None
