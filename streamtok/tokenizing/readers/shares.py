"""What the readers of all formats need: a share of a file, as lines or as decoded text.

A share is a range of bytes. Lines and Parquet's row groups are found by seeking. In the other
formats only reading from the start shows where a record begins, so a share passes over the ones
before it, and takes those whose count of characters so far lies in its range.
"""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

from streamtok.errors import StreamtokError
from streamtok.tokenizing.inputs import Input
from streamtok.tokenizing.records import BadRecordError, Document
from streamtok.tokenizing.streams import READ_SIZE, opened

MAX_RECORD_BYTES = 256 << 20
BOM = "\ufeff"
_OTHER_ENCODING = 'Name the encoding, such as encoding="cp1252" or encoding="utf-16"'

Records: TypeAlias = Iterator[tuple[int, Any]]
"""Each record with its line or row, counted from 1."""
Positioned: TypeAlias = Iterator[tuple[int, int, Any]]
"""The same, each behind its position in the file."""


class FileFaultError(StreamtokError):
    """Holds a line and what is wrong there. Unlike a bad record, it ends the file's reading."""


@dataclass(frozen=True)
class Reading:
    encoding: str
    per_line: bool
    separator: str | None
    """Alone on a line of a text file, this separates documents."""
    headings: frozenset[str]
    """Any one of these marks the header of a CSV file."""
    columns: frozenset[str]
    """All that is needed of a table."""
    cut: Callable[[Iterable[str]], Iterator[Document]]

    def columns_among(self, names: list[str]) -> list[str]:
        """Return those to read: all if the text is in none, so that the error can list them."""
        if self.headings.isdisjoint(names) and not any("." in name for name in self.headings):
            return names
        return [name for name in names if name in self.columns] or names


class FileShare:
    def __init__(self, source: Input, positions: range, reading: Reading) -> None:
        self.source, self.positions, self.reading = source, positions, reading
        self.name = source.file.url
        self.unit = "row" if source.format in ("parquet", "arrow") else "line"
        self._is_utf8 = codecs.lookup(reading.encoding).name in ("utf-8", "utf-8-sig")
        self._bytes_passed = 0

    def decoded(self, stream: io.BufferedReader) -> io.TextIOWrapper:
        """Bytes that cannot be decoded are let through here, to be refused with their line."""
        self._refuse_utf16(stream)
        encoding = "utf-8-sig" if self._is_utf8 else self.reading.encoding
        return io.TextIOWrapper(stream, encoding, "surrogateescape")

    def lines(self, stream: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
        """Yield the lines that start in the share, as UTF-8."""
        self._refuse_utf16(stream)
        start, stop, position = self.positions.start, self.positions.stop, 0
        text: Any = stream if self._is_utf8 else self.decoded(stream)
        read_line = partial(text.readline, MAX_RECORD_BYTES + 1)
        if self._is_utf8 and start:
            stream.seek(start - 1)
            read_line()
            position = self._bytes_passed = stream.tell()
        for number, line in enumerate(iter(read_line, b"" if self._is_utf8 else ""), 1):
            if position >= stop:
                return
            check_size(number, len(line))
            if position >= start:
                yield number, line if self._is_utf8 else line.encode(errors="surrogateescape")
            position += len(line)

    def within(self, records: Positioned) -> Records:
        """Yield those of a whole file's records that lie in the share."""
        for position, number, record in records:
            if position >= self.positions.stop:
                return
            if position >= self.positions.start:
                yield number, record

    def place(self, number: int) -> int:
        """Return a record's line or row in the whole file."""
        return number + self._lines_passed

    @cached_property
    def _lines_passed(self) -> int:
        if not (passed := self._bytes_passed):
            return 0
        with opened(self.source.file) as stream:
            sizes = (min(READ_SIZE, passed - start) for start in range(0, passed, READ_SIZE))
            return sum(stream.read(size).count(b"\n") for size in sizes)

    def _refuse_utf16(self, stream: io.BufferedReader) -> None:
        """No record of such a file can be read, so none is worth skipping."""
        head = stream.peek()[:4]
        if self._is_utf8 and (b"\0" in head or head[:2] in (b"\xff\xfe", b"\xfe\xff")):
            raise FileFaultError(1, f"is not UTF-8 text. {_OTHER_ENCODING}")


def check_size(number: int, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise FileFaultError(
            number,
            f"starts a record that is over the limit of {MAX_RECORD_BYTES:,} bytes. Split it. "
            "A plain text file has no such limit",
        )


def encoding_fault(text: str) -> BadRecordError | None:
    """Return what in a text shows that its file has another encoding, if anything does."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return BadRecordError(f"has bytes that cannot be decoded. {_OTHER_ENCODING}")
    if "\0" in text:
        return BadRecordError(f"has a NUL character, as binary files do. {_OTHER_ENCODING}")
    return None
