"""The records of a file, or of a share of it. Shares that tile a file hold each record once.

A share is a range of bytes. Lines of UTF-8 and Parquet's row groups are found by seeking. Any other
file goes whole to the share that holds its middle.
"""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from streamtok.errors import DataError
from streamtok.prepare.tokenizing.inputs import Input
from streamtok.prepare.tokenizing.readers import columnar, delimited, json_values, plain
from streamtok.prepare.tokenizing.records import MAX_RECORD_BYTES, BadRecordError, Reading, Records
from streamtok.prepare.tokenizing.streams import READ_SIZE, opened

WHOLE = range(sys.maxsize)
_NOT_TEXT = 'has bytes that are not text. Name the encoding, such as encoding="cp1252"'


class FileReader:
    def __init__(self, source: Input, share: range, reading: Reading) -> None:
        self.name = source.file.url
        self.unit = "row" if source.format in ("parquet", "arrow") else "line"
        self._source, self._reading = source, reading
        self._is_utf8 = codecs.lookup(reading.encoding).name in ("utf-8", "utf-8-sig")
        self._has_middle = source.file.size // 2 in share
        can_seek = self._is_utf8 and not source.compression
        self._share = share if can_seek else WHOLE if self._has_middle else range(0)
        self._bytes_passed = 0

    def records(self, advance: Callable[[float], None]) -> Records:
        if not self._share:
            return
        number = 0
        with opened(self._source.file, self._source.compression, advance) as stream:
            try:
                for number, record in self._read(stream):
                    yield number, record
            except BadRecordError as error:
                raise DataError(f"{self.name} {error}.") from None
            except UnicodeError:  # Readers raise it for NUL too, as in binary files and UTF-16.
                if number or self._source.format != "text" or self._reading.per_line:
                    raise DataError(f"{self.name} {_NOT_TEXT}.") from None
                yield 1, BadRecordError(_NOT_TEXT)  # None of it is stored, so it can be skipped.

    def place(self, number: int) -> int:
        """Return a record's line or row in the whole file."""
        return number + (self._bytes_passed and self._lines_passed)

    def _read(self, stream: io.BufferedReader) -> Records:
        source, reading = self._source, self._reading
        if source.format == "text" and reading.per_line:
            return plain.line_records(self._lines(stream), reading.separator)
        if source.format == "jsonl" and json_values.is_in_lines(stream.peek(), reading.encoding):
            return json_values.line_records(self._lines(stream))
        if source.format != "parquet" and not self._has_middle:
            return iter(())
        if source.format == "text":
            return plain.records(self._decoded(stream), reading)
        if source.format == "jsonl":
            return json_values.records(self._decoded(stream))
        if source.format == "csv":
            return delimited.records(self._decoded(stream), reading, ".tsv" in self.name.lower())
        table = io.BytesIO(stream.read()) if source.compression else stream.raw
        if source.format == "arrow":
            return columnar.arrow_records(table, reading)
        return columnar.parquet_records(table, reading, self._share, source.file.size)

    def _decoded(self, stream: io.BufferedReader) -> io.TextIOWrapper:
        return io.TextIOWrapper(stream, self._reading.encoding)

    def _lines(self, stream: io.BufferedReader) -> Iterator[bytes]:
        """Yield the lines that start in the share, as UTF-8."""
        lines = iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b"")
        if not self._is_utf8:
            lines = map(str.encode, self._decoded(stream))
        elif self._share.start:
            self._bytes_passed = stream.seek(self._share.start - 1) + len(next(lines))
        position = self._bytes_passed
        while position < self._share.stop and (line := next(lines, b"")):
            if len(line) > MAX_RECORD_BYTES:
                raise BadRecordError(f"has a line of over {MAX_RECORD_BYTES:,} bytes. Split it")
            yield line
            position += len(line)

    @cached_property
    def _lines_passed(self) -> int:
        passed = self._bytes_passed
        with opened(self._source.file) as stream:
            sizes = (min(READ_SIZE, passed - start) for start in range(0, passed, READ_SIZE))
            return sum(stream.read(size).count(b"\n") for size in sizes)
