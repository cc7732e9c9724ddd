"""The records of a file, or of a share of it. Shares that tile a file hold each record once.

A share is a range of bytes. Lines of UTF-8 and Parquet's row groups are found by seeking. Any other
file goes whole to the share that holds its middle.
"""

import codecs
import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, count, groupby
from operator import itemgetter
from typing import IO, Any, NamedTuple, TypeAlias

from streamtok.errors import DataError, name_some
from streamtok.prepare.tokenizing.documents import BadRecordError, Cells, Document, LeftOut
from streamtok.prepare.tokenizing.inputs import READ_SIZE, Advance, Input, opened

Records: TypeAlias = Iterator[tuple[int, Any]]
"""Each record with its line or row, counted from 1."""

MAX_RECORD_BYTES = 256 << 20
WHOLE = range(sys.maxsize)
_NOT_TEXT = 'has bytes that are not text. Name the encoding, such as encoding="cp1252"'
_HAS_NUL = "has a NUL. Check encoding="
_BOM = "\ufeff"
_JSON = json.JSONDecoder(strict=False)  # A tab that was typed inside a string is a tab.
_GAP = re.compile(r"[\s\ufeff\x1a,\[\]]*")
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{(.*[{\[,:])?[ \t\r]*\n)")
_ROWS_AT_ONCE = 256
_TITLE_LINES = 20
_DELIMITERS = "\x1f,;\t|"
"""The first is in no file. It wins if the header has one column, where a comma is text."""
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\n])|\Z)')
_SAVE_AGAIN = "Save the table again as CSV with one header, or as JSON Lines"


class Reading(NamedTuple):
    encoding: str
    per_line: bool
    separator: str | None
    """Alone on a line of a text file, this separates documents."""
    headings: frozenset[str]
    """A table must have one of these columns."""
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
        self.name = source.file.url
        self.unit = "row" if source.format in ("parquet", "arrow") else "line"
        self.source, self._reading = source, reading
        self._is_utf8 = codecs.lookup(reading.encoding).name in ("utf-8", "utf-8-sig")
        self._has_middle = source.file.size // 2 in share
        can_seek = self._is_utf8 and not source.compression
        self._share = share if can_seek else WHOLE if self._has_middle else range(0)
        self._bytes_passed = 0

    def records(self, advance: Advance) -> Records:
        if not self._share:
            return
        number = 0
        with opened(self.source.file, self.source.compression, advance) as stream:
            try:
                for number, record in self._read(stream):
                    yield number, record
            except BadRecordError as error:
                raise DataError(f"{self.name} {error}.") from None
            except UnicodeError:  # A text raises it for NUL too, as in binary files and UTF-16.
                if number or self.source.format != "text" or self._reading.per_line:
                    raise DataError(f"{self.name} {_NOT_TEXT}.") from None
                yield 1, BadRecordError(_NOT_TEXT)  # None of it is stored, so it can be skipped.

    def _read(self, stream: io.BufferedReader) -> Records:
        source, reading = self.source, self._reading
        if source.format == "text" and reading.per_line:
            return _text_lines(self._lines(stream), reading.separator)
        if source.format == "jsonl" and _is_in_lines(stream.peek(), reading.encoding):
            return _json_lines(self._lines(stream))
        if source.format != "parquet" and not self._has_middle:
            return iter(())
        if source.format == "text":
            return _texts(io.TextIOWrapper(stream, reading.encoding), reading)
        if source.format == "jsonl":
            return _json_values(io.TextIOWrapper(stream, reading.encoding))
        if source.format == "csv":
            is_tsv = ".tsv" in self.name.lower()
            return _csv_rows(io.TextIOWrapper(stream, reading.encoding), reading, is_tsv)
        table = io.BytesIO(stream.read()) if source.compression else stream.raw
        if source.format == "arrow":
            return _arrow_rows(table, reading)
        return _parquet_rows(table, reading, self._share, source.file.size)

    def _lines(self, stream: io.BufferedReader) -> Iterator[bytes]:
        """Yield the lines that start in the share, as UTF-8."""
        lines = iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b"")
        if not self._is_utf8:
            lines = map(str.encode, io.TextIOWrapper(stream, self._reading.encoding))
        elif self._share.start:
            self._bytes_passed = stream.seek(self._share.start - 1) + len(next(lines))
        position = self._bytes_passed
        while position < self._share.stop and (line := next(lines, b"")):
            if len(line) > MAX_RECORD_BYTES:
                raise BadRecordError(f"has a line of over {MAX_RECORD_BYTES:,} bytes. Split it")
            yield line
            position += len(line)

    @cached_property
    def num_before(self) -> int:
        """What to add to a record's number for its line in the whole file."""
        if not (passed := self._bytes_passed):
            return 0
        with opened(self.source.file) as stream:
            sizes = (min(READ_SIZE, passed - start) for start in range(0, passed, READ_SIZE))
            return sum(stream.read(size).count(b"\n") for size in sizes)


def _text_lines(lines: Iterable[bytes], separator: str | None) -> Records:
    """Bytes that cannot be decoded are let through, to be refused with their line."""
    for number, line in enumerate(lines, 1):
        for text in line.decode(errors="surrogateescape").lstrip(_BOM).rstrip("\n").split("\r"):
            if text.strip() not in ("", separator):
                yield number, BadRecordError(_HAS_NUL) if "\0" in text else text


def _texts(stream: IO[str], reading: Reading) -> Records:
    for first_line, stretches in groupby(_stretches(stream, reading.separator), itemgetter(0)):
        texts = filter(None, map(itemgetter(1), stretches))
        for piece in reading.cut(chain([next(texts, "")[1:]], texts)):  # Without the line break.
            if "\0" in piece.text:
                raise UnicodeError
            if piece.text.strip() or not (piece.starts_text and piece.ends_text):
                yield first_line, piece
            elif first_line == 1:
                yield first_line, LeftOut("empty")


def _stretches(stream: IO[str], separator: str | None) -> Iterator[tuple[int, str]]:
    """Yield the file a stretch at a time, each with the line that its text starts on.

    A line break counts as the start of the next line, so a separator takes the one before it.
    """
    spelling = re.escape(separator) if separator else "(?!)"
    separator_line = re.compile(rf"\n[ \t]*{spelling}[ \t]*(?=\n|\Z)")
    first_line, num_lines, line_break = 1, 0, "\n"
    while more := stream.read(READ_SIZE) + stream.readline(READ_SIZE):
        lines = (line_break + more).replace("\n" + _BOM, "\n")
        line_break = "\n" if lines.endswith("\n") else ""
        for is_after_separator, text in enumerate(separator_line.split(lines.removesuffix("\n"))):
            if is_after_separator:
                num_lines += 1
                first_line = num_lines + 1
            yield first_line, text
            num_lines += text.count("\n")
    yield first_line, line_break


def _is_in_lines(head: bytes, encoding: str) -> bool:
    """A file is JSON Lines unless it starts with an array, or its first line must go on."""
    return not _SPANS_LINES.match(head[: 1 << 16].decode(encoding, "ignore"))


def _json_lines(lines: Iterable[bytes]) -> Records:
    import msgspec

    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(lines, 1):
        try:
            value = decode(line)
        except (msgspec.DecodeError, ValueError, RecursionError):
            # It may be blank, hold NaN, or join two files.
            try:
                value = [record for _, record in _json_values(io.StringIO(line.decode()))]
            except (BadRecordError, UnicodeError):
                value = BadRecordError("is not JSON, or needs another encoding=")
        for record in value if type(value) is list else (value,):
            yield number, record


def _json_values(stream: IO[str]) -> Records:
    """Yield each value at the top of a file, or each item of an array there.

    Python's parser is handed one at a time. ijson would stream too, but it reads half of a
    surrogate pair as "?", refuses the NaN that Python writes, and is quadratic in a long text.
    """
    text, at, line, depth = "", 0, 1, 0
    while True:
        gap = _GAP.match(text, at)[0]  # type: ignore[index]
        at, line = at + len(gap), line + gap.count("\n")
        depth += gap.count("[") - gap.count("]")
        if depth not in (0, 1):
            raise BadRecordError(f"has a bracket where a record should be, in line {line}")
        try:
            value, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError):
            # At least double what is unparsed, so that a long record is parsed only a few times.
            rest = text[at:]
            if len(rest) < MAX_RECORD_BYTES and (more := stream.read(max(READ_SIZE, len(rest)))):
                text, at = rest + more, 0
                continue
            if not rest and depth == 0:
                return
            fault = f"is not JSON from line {line}, or has over {MAX_RECORD_BYTES:,} bytes there"
            raise BadRecordError(fault) from None
        yield line, value
        at, line = end, line + text.count("\n", at, end)


def _parquet_rows(file: Any, reading: Reading, share: range, file_bytes: int) -> Records:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=READ_SIZE, pre_buffer=False)
    columns, rows_before = reading.columns_among(table.schema_arrow.names), 0
    for group in range(table.num_row_groups):
        if rows_before * file_bytes // max(1, table.metadata.num_rows) in share:
            batches = table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from enumerate(rows, rows_before + 1)
        rows_before += table.metadata.row_group(group).num_rows


def _arrow_rows(file: Any, reading: Reading) -> Records:
    from pyarrow import ipc

    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    table = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    columns, numbers = reading.columns_among(table.schema.names), count(1)
    for batch in map(table.get_batch, range(table.num_record_batches)) if has_footer else table:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.select(columns).slice(start, _ROWS_AT_ONCE).to_pylist():
                yield next(numbers), row


def _csv_rows(stream: IO[str], reading: Reading, is_tsv: bool) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    head = [line.lstrip(_BOM) for line in stream.readlines(1 << 20)] or [""]
    lines_above, delimiter = _find_header(head[:_TITLE_LINES], reading, is_tsv)
    head = head[lines_above:]
    first, sample = head[0], "".join(head)
    # Many programs write TSV with no quoting. A quote that encloses no cell shows that.
    may_be_bare = delimiter == "\t" and '"' not in first
    is_bare = may_be_bare and '"' in _QUOTED_CELL.sub("", sample)
    rows = csv.reader(
        (line.lstrip(_BOM) for line in chain(head, stream)),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "\t" and f"{delimiter} " in first,
        strict=True,
    )
    is_doubtful = is_bare or (may_be_bare and '""' not in sample)
    header: list[str] = []
    names: list[str] = []
    number = lines_above + 1
    try:
        for cells in rows:
            if "\0" in (text := "".join(cells)):
                yield number, BadRecordError(_HAS_NUL)
            elif not text.strip():
                pass
            elif not header:
                header, names = cells, _column_names(cells, reading)
            elif cells == header:  # Files were joined.
                yield number, LeftOut("repeated header")
            elif {*filter(None, cells)} == {*filter(None, header)}:
                raise csv.Error("a second header has the columns in another order")
            else:
                yield number, _csv_record(cells, names, is_doubtful, is_bare)
            number = lines_above + rows.line_num + 1
    except csv.Error as error:
        raise BadRecordError(f"is no table from line {number} ({error}). {_SAVE_AGAIN}") from None


def _find_header(lines: list[str], reading: Reading, is_tsv: bool) -> tuple[int, str]:
    """Return how many lines lie above the first that has a heading, and its delimiter."""
    wanted = {heading.lower() for heading in reading.headings}
    # The commonest delimiter may be part of a column's name, as in `text;price, net, EUR`.
    known = "\t" * is_tsv + _DELIMITERS
    ranked = (sorted(filter(line.count, known), key=line.count, reverse=True) for line in lines)
    tried = [(number, each) for number, found in enumerate(ranked) for each in found or known[0]]
    for number, delimiter in tried:
        rows = csv.reader(lines[: number + 1], delimiter=delimiter)
        *above, names = ({cell.strip(' "\n').lower() for cell in row} - {""} for row in rows)
        # A title is narrower than its table or set apart from it. Under any other line this is a
        # row that happens to hold the word, such as one whose `type` is `text`.
        has_title = not above or not above[-1] or max(map(len, above)) < max(len(names), 2)
        if wanted & names and has_title:
            return number, delimiter
    return tried[0]  # So that the error can list the columns.


def _column_names(header: list[str], reading: Reading) -> list[str]:
    """Spell the columns as they were asked for, where only the case of their letters differs."""
    given = [cell.strip() for cell in header]
    respelt = {name.lower(): name for name in reading.columns if name not in given}
    names = [name if name in reading.columns else respelt.get(name.lower(), name) for name in given]
    if max(map(names.count, reading.headings)) != 1:
        raise BadRecordError(
            f"needs a header that names the text's column once, but starts with "
            f"{name_some(names, 12)}. Choose with field=, or remove the lines above the header"
        )
    return names


def _csv_record(cells: list[str], names: list[str], is_doubtful: bool, is_bare: bool) -> object:
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        return BadRecordError(f"has {len(cells)} cells for {len(names)} columns. {_SAVE_AGAIN}")
    lines = "\t".join(cells).split("\n") if is_doubtful else []
    widths = {line.count("\t") + 1 for line in lines if line.strip()}
    joins_rows = len(lines) > 1 and widths == {len(names)}
    if joins_rows or (is_bare and any('""' in cell and _QUOTED_CELL.match(cell) for cell in cells)):
        return BadRecordError(f"has quotes that may be text, or may enclose a cell. {_SAVE_AGAIN}")
    return Cells(zip(names, cells, strict=False))
