"""The records of a file, or of a share of it. Shares that tile a file hold each record once.

A share is a range of bytes. Lines and Parquet's row groups are found by seeking. In the other
formats only reading from the start shows where a record begins, so a share passes over the ones
before it, and takes those whose count of characters so far lies in its range.
"""

import codecs
import csv
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, TypeAlias

from streamtok.errors import DataError
from streamtok.tokenizing.inputs import Input
from streamtok.tokenizing.records import BadRecordError, Cells, Document, LeftOut
from streamtok.tokenizing.streams import READ_SIZE, opened

MAX_RECORD_BYTES = 256 << 20
_TABLE_ROWS = 256
_HEADER_LINES = 20
_BOM = "\ufeff"
_JSON = json.JSONDecoder(strict=False)  # A tab that was typed inside a string is a tab.
_BLANK = re.compile(r"[\s\ufeff\x1a\x1e]*")
_OTHER_ENCODING = "Name the file's encoding, such as --encoding cp1252 or --encoding utf-16"


Records: TypeAlias = Iterator[tuple[int, Any]]
"""Each record with its line or row, counted from 1."""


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


class FileReader:
    def __init__(self, source: Input, share: range, reading: Reading) -> None:
        self._source = source
        self._share = share
        self._reading = reading
        self._is_utf8 = codecs.lookup(reading.encoding).name in ("utf-8", "utf-8-sig")
        self._sought = 0
        self.name = source.file.url
        self.unit = "row" if source.format in ("parquet", "arrow") else "line"

    def records(self, advance: Callable[[float], None]) -> Records:
        with opened(self._source.file, self._source.compression, advance) as stream:
            yield from getattr(self, f"_{self._source.format}")(stream)

    def place(self, number: int) -> int:
        """Return a record's line or row in the whole file."""
        return number + self._lines_passed

    @cached_property
    def _lines_passed(self) -> int:
        if not self._sought:
            return 0
        with opened(self._source.file) as stream:
            sizes = (min(READ_SIZE, self._sought - at) for at in range(0, self._sought, READ_SIZE))
            return sum(stream.read(size).count(b"\n") for size in sizes)

    def _decoded(self, stream: io.BufferedReader) -> io.TextIOWrapper:
        # Bytes that cannot be decoded are let through here, to be refused with their line.
        encoding = "utf-8-sig" if self._is_utf8 else self._reading.encoding
        return io.TextIOWrapper(stream, encoding, "surrogateescape")

    def _lines(self, stream: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
        """Yield the lines that start in the share, as UTF-8."""
        start, stop, at = self._share.start, self._share.stop, 0
        readline: Callable[[int], Any] = stream.readline
        if not self._is_utf8:
            readline = self._decoded(stream).readline
        elif start:
            stream.seek(start - 1)
            stream.readline(MAX_RECORD_BYTES + 1)
            at = self._sought = stream.tell()
        for number, line in enumerate(
            iter(lambda: readline(MAX_RECORD_BYTES + 1) or None, None), 1
        ):
            if at >= stop:
                return
            if len(line) > MAX_RECORD_BYTES:
                raise self._too_long(number)
            if at >= start:
                yield number, line if self._is_utf8 else line.encode(errors="surrogateescape")
            at += len(line)

    def _too_long(self, number: int) -> DataError:
        return DataError(
            f"{self.name}, line {self.place(number)}, starts a record that is over the limit of "
            f"{MAX_RECORD_BYTES:,} bytes. Split it. A plain text file has no such limit."
        )

    def _owned(self, records: Iterator[tuple[int, int, Any]]) -> Records:
        for position, number, record in records:
            if position >= self._share.stop:
                return
            if position >= self._share.start:
                yield number, record

    def _refuse_wide(self, stream: io.BufferedReader) -> None:
        """No record of such a file can be read, so none is worth skipping."""
        head = stream.peek()[:4]
        if self._is_utf8 and (b"\0" in head or head[:2] in (b"\xff\xfe", b"\xfe\xff")):
            raise DataError(f"{self.name}, line 1, is not UTF-8 text. {_OTHER_ENCODING}.")

    def _text(self, stream: io.BufferedReader) -> Records:
        self._refuse_wide(stream)
        if not self._reading.per_line:
            yield from self._owned(self._pieces(self._decoded(stream)))
            return
        for number, line in self._lines(stream):
            for text in line.decode(errors="surrogateescape").lstrip(_BOM).rstrip("\n").split("\r"):
                if text.strip() not in ("", self._reading.separator):
                    yield number, _fault(text)[1] or text

    def _pieces(self, stream: io.TextIOWrapper) -> Iterator[tuple[int, int, Any]]:
        position = 0
        for first_line, stretches in groupby(self._stretches(stream), itemgetter(0)):
            began = position
            try:
                for piece in self._reading.cut(_checked(stretches, first_line)):
                    if piece.text.strip() or not (piece.starts_text and piece.ends_text):
                        yield position, first_line, piece
                    elif first_line == 1:
                        yield position, first_line, LeftOut("empty")
                    position += len(piece.text)
            except _UndecodedError as error:
                number, bad = error.args
                if position > began:  # Its start is stored, so it cannot be skipped.
                    raise DataError(f"{self.name}, line {number}, {bad}.") from None
                yield position, number, bad

    def _stretches(self, stream: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
        """Yield the file a stretch at a time, each with the line that its document starts on."""
        spelling = re.escape(self._reading.separator) if self._reading.separator else "(?!)"
        separator = re.compile(rf"\n[ \t]*{spelling}[ \t]*(?=\n)")
        # A separator takes the line breaks on both its sides. So each document is held with the
        # break before it, which is then dropped, and the last break waits for the next stretch.
        first_line, line, held, is_new = 1, 0, "\n", True
        while more := stream.read(READ_SIZE) + stream.readline(READ_SIZE):
            is_last = not more.endswith("\n") and len(more) < 2 * READ_SIZE
            text = (held + more).replace("\n" + _BOM, "\n") + "\n" * is_last
            *ended, rest = separator.split(text)
            for text in ended:
                yield first_line, text[is_new:]
                line += text.count("\n") + 1
                first_line, is_new = line + 1, True
            held = "\n" if rest.endswith("\n") else ""
            rest = rest.removesuffix("\n")
            yield first_line, rest[is_new:]
            line += rest.count("\n")
            is_new, held = is_new and not rest, "" if is_last else held
        yield first_line, held[is_new:]

    def _jsonl(self, stream: io.BufferedReader) -> Records:
        from msgspec.json import Decoder

        self._refuse_wide(stream)
        if self._spans_lines:
            yield from self._owned(self._json_values(self._decoded(stream)))
            return
        decode = Decoder().decode
        for number, line in self._lines(stream):
            try:
                values = [decode(line)]
            except (ValueError, RecursionError):
                values = _values_on(line.decode(errors="surrogateescape"))
            for value in values:
                for record in value if type(value) is list else (value,):
                    yield number, record

    @cached_property
    def _spans_lines(self) -> bool:
        """Whether the file starts with an array, or with an object that is not on one line."""
        with opened(self._source.file, self._source.compression) as stream:
            head = self._decoded(stream).read(1 << 16).lstrip(_BOM).lstrip()
        try:
            return head[:1] == "[" or "\n" in head[: _JSON.raw_decode(head)[1]]
        except (ValueError, RecursionError):
            return re.match(r"\{[ \t]*\n", head) is not None

    def _json_values(self, stream: io.TextIOWrapper) -> Iterator[tuple[int, int, Any]]:
        """Yield the values at the top of the file, and the items of any arrays there."""
        text, at, passed, number, is_whole = "", 0, 0, 1, False
        expected = ""  # Inside an array, the punctuation that may come next.
        while True:
            start = _BLANK.match(text, at).end()  # type: ignore[union-attr]
            number, at = number + text.count("\n", at, start), start
            mark = text[at : at + 1]
            if mark and mark in (expected or "["):
                expected, at = ("" if mark == "]" else "]"), at + 1
                continue
            if is_whole and not mark and not expected:
                return
            try:
                if "," in expected:
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                value, end = _JSON.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                reason, end = getattr(error, "msg", "Too deep"), getattr(error, "pos", at)
                if is_whole or (end < len(text) - 16 and not reason.startswith("Unterminated")):
                    number += text.count("\n", at, end)
                    bad = _fault(text[at : end + 1])[1] or BadRecordError(f"is not JSON ({reason})")
                    raise DataError(f"{self.name}, line {number}, {bad}.") from None
            else:
                if is_whole or end < len(text):
                    yield passed + at, number, _fault(text[at:end])[1] or value
                    number, at = number + text.count("\n", at, end), end
                    expected = expected and ",]"
                    continue
            if len(text) - at > MAX_RECORD_BYTES:
                raise self._too_long(number)
            more = stream.read(max(READ_SIZE, len(text) - at))
            text, at, passed, is_whole = text[at:] + more, 0, passed + at, not more

    def _csv(self, stream: io.BufferedReader) -> Records:
        self._refuse_wide(stream)
        return self._owned(self._csv_rows(self._decoded(stream)))

    def _csv_rows(self, stream: io.TextIOWrapper) -> Iterator[tuple[int, int, Any]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        lines = (line.lstrip(_BOM) for line in iter(lambda: stream.readline(MAX_RECORD_BYTES), ""))
        head = [*islice(lines, _HEADER_LINES)]
        above, delimiter = _find_header(head, self._reading.headings)
        is_spaced = delimiter != "\t" and f"{delimiter} " in "".join(head[above : above + 1])
        wanted = {name.lower(): name for name in self._reading.columns}
        first: list[str] = []
        position = 0
        for number, row in _rows(chain(head[above:], lines), above + 1, delimiter, is_spaced):
            if isinstance(row, BadRecordError):
                yield position, number, row
                continue
            if not first or row == first or _is_another_header(row, first):
                if first:
                    yield position, number, LeftOut("repeated header")
                first, given = row, [cell.strip() for cell in row]
                own = {name: name for name in given if name in self._reading.columns}
                spelt = {low: name for low, name in wanted.items() if name not in own}
                header = [own.get(name) or spelt.get(name.lower(), name) for name in given]
                names = [*filter(self._reading.headings.__contains__, header)]
                if twice := [name for name in names if names.count(name) > 1]:
                    raise DataError(f"{self.name} has two columns {twice[0]!r}. Rename one.")
                width = max((at + 1 for at, name in enumerate(header) if name), default=0)
            elif (whole := "".join(row)).strip():
                yield position, number, _fault(whole)[1] or _cells(row, header, width)
                position += len(whole)

    def _parquet(self, stream: io.BufferedReader) -> Records:
        from pyarrow.parquet import ParquetFile

        whole = io.BytesIO(stream.read()) if self._source.compression else stream.raw
        table = ParquetFile(whole, buffer_size=READ_SIZE, pre_buffer=False)
        columns, first = self._reading.columns_among(table.schema_arrow.names), 0
        for group in range(table.num_row_groups):
            if first * self._source.file.size // max(1, table.metadata.num_rows) in self._share:
                batches = table.iter_batches(_TABLE_ROWS, [group], columns, use_threads=False)
                yield from enumerate(
                    (row for each in batches for row in each.to_pylist()), first + 1
                )
            first += table.metadata.row_group(group).num_rows

    def _arrow(self, stream: io.BufferedReader) -> Records:
        from pyarrow import ipc

        if stream.peek()[:6] == b"ARROW1":
            table = ipc.open_file(io.BytesIO(stream.read()) if self._source.compression else stream)
            batches: Iterable[Any] = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = ipc.open_stream(stream)
        columns, first, position = self._reading.columns_among(table.schema.names), 0, 0
        for batch in batches:
            if position >= self._share.stop:
                return
            if position >= self._share.start:
                for at in range(0, len(batch), _TABLE_ROWS):
                    rows = batch.select(columns).slice(at, _TABLE_ROWS).to_pylist()
                    yield from enumerate(rows, first + at + 1)
            first += len(batch)
            position = 0 if self._source.compression else max(position, stream.tell())


class _UndecodedError(Exception):
    pass


def _checked(stretches: Iterable[tuple[int, str]], line: int) -> Iterator[str]:
    for _, text in stretches:
        at, bad = _fault(text)
        if bad:
            raise _UndecodedError(line + text.count("\n", 0, at), bad)
        yield text
        line += text.count("\n")


def _fault(text: str) -> tuple[int, BadRecordError | None]:
    """Return where text shows that its file has another encoding, if it does."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start, BadRecordError(f"has bytes that cannot be decoded. {_OTHER_ENCODING}")
    if (at := text.find("\0")) >= 0:
        return at, BadRecordError(f"has a NUL character, as binary files do. {_OTHER_ENCODING}")
    return 0, None


def _values_on(line: str) -> list[Any]:
    """Read a line that is not strict JSON: it is blank, holds NaN, or joins two files."""
    if bad := _fault(line)[1]:
        return [bad]
    values, at = [], 0
    try:
        while (at := _BLANK.match(line, at).end()) < len(line):  # type: ignore[union-attr]
            value, at = _JSON.raw_decode(line, at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        return [
            BadRecordError(
                f"is not JSON ({getattr(error, 'msg', 'too long or too deeply nested')})"
            )
        ]
    return values


def _find_header(lines: list[str], headings: frozenset[str]) -> tuple[int, str]:
    """Return how many lines lie above a table's header, and its delimiter.

    >>> _find_header(["Sales, by month", "id;text"], frozenset(["text"]))
    (1, ';')
    """
    rows = [
        (
            number,
            delimiter,
            [cell.strip(' "').lower() for cell in next(csv.reader([line], delimiter=delimiter))],
        )
        for number, line in enumerate(lines)
        for delimiter in ",;\t|"
        if line.strip()
    ]
    headings = frozenset(map(str.lower, headings))
    named = [row for row in rows if not headings.isdisjoint(row[2])] or rows[:4] or [(0, ",", [])]
    number, delimiter, cells = max(named, key=lambda row: (-row[0], len(row[2])))
    # With one column, a comma is text even outside quotes.
    return number, delimiter if len(cells) > 1 else "\x1f"


def _rows(lines: Iterator[str], number: int, delimiter: str, is_spaced: bool) -> Records:
    """Yield each row's cells. Many programs write TSV with no quoting, so a quote may be text."""
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    start = partial(csv.reader, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows, width = start(iter(take, "")), 0
    while True:
        row: Any
        try:
            if (row := next(rows, None)) is None:
                return
            width = width or len(row)
        except csv.Error as error:
            rows, row = start(iter(take, "")), taken[0].removesuffix("\n").split("\t")
            widths = {line.count("\t") + 1 for line in taken if line.strip()}
            if delimiter == "\t" and widths == {width}:
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
            else:
                where = f"up to line {number + len([*filter(None, taken)]) - 1}"
                row = BadRecordError(f"has quotes that do not pair, {where} ({error})")
        yield number, row
        number += len(taken)
        taken.clear()


def _is_another_header(row: list[str], header: list[str]) -> bool:
    """Files that were joined may order their columns in other ways, or have more or fewer."""
    if len(row) < 2 or not (row[0] in header or header[0] in row):
        return False
    fewer, more = sorted(({*row} - {""}, {*header} - {""}), key=len)
    return len(fewer) > 1 and fewer <= more


def _cells(row: list[str], header: list[str], width: int) -> Cells | BadRecordError:
    if len(row) < width or any(row[len(header) :]):
        return BadRecordError(
            f"has {len(row)} cells, but the header has {len(header)}. Check its quotes"
        )
    return Cells(zip(header, row, strict=False))
