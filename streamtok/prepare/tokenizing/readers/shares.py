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
from streamtok.prepare.tokenizing.inputs import Input
from streamtok.prepare.tokenizing.records import BadRecordError, Document
from streamtok.prepare.tokenizing.streams import READ_SIZE, opened

MAX_RECORD_BYTES = 256 << 20
TOO_LONG = f"starts a record that is over the limit of {MAX_RECORD_BYTES:,} bytes. Split it"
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
        self._bytes_passed = 0

    def decoded(self, stream: io.BufferedReader) -> io.TextIOWrapper:
        """Bytes that cannot be decoded are let through here, to be refused with their line."""
        return io.TextIOWrapper(stream, self.reading.encoding, "surrogateescape")

    def lines(self, stream: io.BufferedReader) -> Positioned:
        """Yield the lines as UTF-8. In a file of UTF-8, start with the share's first."""
        lines, position = iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 0
        if codecs.lookup(self.reading.encoding).name not in ("utf-8", "utf-8-sig"):
            lines = (line.encode(errors="surrogateescape") for line in self.decoded(stream))
        elif self.positions.start:
            position = self._bytes_passed = stream.seek(self.positions.start - 1) + len(next(lines))
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_RECORD_BYTES:
                raise FileFaultError(number, TOO_LONG)
            yield position, number, line
            position += len(line)

    def within(self, records: Positioned) -> Records:
        """Yield those of a file's records that lie in the share."""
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


def encoding_fault(text: str) -> BadRecordError | None:
    """Return what in a text shows that its file has another encoding, if anything does."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return BadRecordError(f"has bytes that cannot be decoded. {_OTHER_ENCODING}")
    if "\0" in text:
        return BadRecordError(f"has a NUL character, as binary files do. {_OTHER_ENCODING}")
    return None
