"""CSV and TSV: a record for each row under the header."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from streamtok.tokenizing.readers.shares import (
    BOM,
    MAX_RECORD_BYTES,
    FileFaultError,
    FileShare,
    Positioned,
    Reading,
    Records,
    encoding_fault,
)
from streamtok.tokenizing.records import BadRecordError, Cells, LeftOut

_HEADER_LINES = 20
_NO_DELIMITER = "\x1f"
_LOOK_AHEAD_ROWS = 1000


class _Row(NamedTuple):
    number: int
    lines: list[str]
    cells: list[str] | BadRecordError


def csv_records(share: FileShare, stream: io.BufferedReader) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    text = share.decoded(stream)
    lines = (line.lstrip(BOM) for line in iter(lambda: text.readline(MAX_RECORD_BYTES), ""))
    head = [*islice(lines, _HEADER_LINES)]
    lines_above, delimiter = _find_header(head, share.reading.headings)
    if delimiter == _NO_DELIMITER and ".tsv" in share.source.file.name.lower():
        delimiter = "\t"
    header_line = "".join(head[lines_above : lines_above + 1])
    is_spaced = delimiter != "\t" and f"{delimiter} " in header_line
    rows = _rows(chain(head[lines_above:], lines), lines_above + 1, delimiter, is_spaced)
    if delimiter == "\t" and '"' not in header_line:
        rows = _with_settled_quotes(rows, header_line.count("\t") + 1)
    return share.within(_records(share.reading, rows))


def _find_header(lines: list[str], headings: frozenset[str]) -> tuple[int, str]:
    """Return how many lines lie above the first that has a heading, and its delimiter.

    >>> _find_header(["Sales, by month", "id;text"], frozenset(["text"]))
    (1, ';')
    """
    wanted = {heading.lower() for heading in headings}

    def names(number: int, delimiter: str) -> list[str]:
        cells = next(csv.reader([lines[number]], delimiter=delimiter))
        return [cell.strip(' "').lower() for cell in cells]

    choices = [(n, mark) for n, line in enumerate(lines) if line.strip() for mark in ",;\t|"]
    if not choices:
        return 0, ","
    # With no heading anywhere the first line is taken, so that the error can list its columns.
    choices = [choice for choice in choices if wanted.intersection(names(*choice))] or choices
    number, delimiter = min(choices, key=lambda choice: (choice[0], -len(names(*choice))))
    # A title is narrower than its table or set apart from it. Under any other line this is a row
    # that happens to hold the word, such as one whose `type` is `text`.
    *widths_above, width = (sum(map(bool, names(n, delimiter))) for n in range(number + 1))
    if widths_above and widths_above[-1] and max(widths_above) >= max(width, 2):
        number = widths_above.index(max(widths_above))
    # With one column, a comma is text even outside quotes.
    return number, delimiter if len(names(number, delimiter)) > 1 else _NO_DELIMITER


def _rows(lines: Iterable[str], number: int, delimiter: str, is_spaced: bool) -> Iterator[_Row]:
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line)
        return line

    rows = csv.reader(
        map(take, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    while True:
        try:
            yield _Row(number, taken, next(rows))
        except StopIteration:
            return
        except csv.Error as error:
            where = f"up to line {number + len(taken) - 1}"
            fault = BadRecordError(f"has quotes that do not pair, {where} ({error})")
            yield _Row(number, taken, fault)
        number, taken = number + len(taken), []


def _with_settled_quotes(rows: Iterator[_Row], width: int) -> Iterator[_Row]:
    """Many programs write TSV with no quoting, so a quote may be text.

    A row that can be read both ways follows the rows, before it or soon after, that cannot.
    """
    proven: set[str] = set()
    held: list[_Row] = []
    for row in rows:
        if not held and '"' not in row.lines[0]:
            yield row
            continue
        held.append(row)
        if len(styles := _possible_styles(row, width)) == 1:
            proven |= styles
        if proven or len(held) == _LOOK_AHEAD_ROWS:
            yield from _settled(held, width, proven)
            held = []
    yield from _settled(held, width, proven)


def _possible_styles(row: _Row, width: int) -> set[str]:
    """Return which can have written a row of TSV: a program that quotes, or one that does not."""
    if '"' not in row.lines[0]:
        return {"quoted", "bare"}
    fits_quoted = isinstance(row.cells, list) and len(row.cells) == width
    if any(line.count("\t") + 1 != width for line in row.lines if line.strip()):
        return {"quoted"} if fits_quoted else set()
    has_unescaped_quote = row.cells == _bare_cells(row.lines[0])
    if has_unescaped_quote or not fits_quoted:
        return {"bare"}
    return {"quoted"} if '""' in "".join(row.lines) else {"quoted", "bare"}


def _settled(rows: list[_Row], width: int, proven: set[str]) -> Iterator[_Row]:
    for row in rows:
        styles = _possible_styles(row, width)
        styles = styles & proven or styles
        if styles == {"bare"}:
            for number, line in enumerate(row.lines, row.number):
                yield _Row(number, [line], _bare_cells(line))
        elif len(styles) == 2 and len(row.lines) > 1:
            fault = BadRecordError(
                f"starts either one quoted cell of {len(row.lines)} lines, or as many rows whose "
                "quotes are text. Save the table as CSV or JSON Lines"
            )
            yield row._replace(cells=fault)
        else:
            yield row


def _bare_cells(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _records(reading: Reading, rows: Iterator[_Row]) -> Positioned:
    header: list[str] = []
    position = 0
    for number, _, cells in rows:
        if isinstance(cells, BadRecordError):
            yield position, number, cells
        elif not header or _is_another_header(cells, header):
            if header:
                yield position, number, LeftOut("repeated header")
            header, names = cells, _column_names(reading, number, cells)
            num_named = max((place for place, name in enumerate(names, 1) if name), default=0)
        elif (text := "".join(cells)).strip():
            yield position, number, encoding_fault(text) or _record(cells, names, num_named)
            position += len(text)


def _is_another_header(cells: list[str], header: list[str]) -> bool:
    """Files that were joined may order their columns in other ways, or have more or fewer."""
    if len(cells) < 2 or not (cells[0] in header or header[0] in cells):
        return cells == header
    fewer, more = sorted(({*cells} - {""}, {*header} - {""}), key=len)
    return cells == header or (len(fewer) > 1 and fewer <= more)


def _column_names(reading: Reading, number: int, header: list[str]) -> list[str]:
    """Spell the columns as they were asked for, where only the case of their letters differs."""
    given, wanted = [cell.strip() for cell in header], reading.columns
    respelt = {name.lower(): name for name in wanted if name not in given}
    names = [name if name in wanted else respelt.get(name.lower(), name) for name in given]
    if twice := [name for name in reading.headings if names.count(name) > 1]:
        raise FileFaultError(number, f"has two columns {min(twice)!r}. Rename one")
    return names


def _record(cells: list[str], names: list[str], num_named: int) -> Cells | BadRecordError:
    if len(cells) < num_named or any(cells[len(names) :]):
        return BadRecordError(
            f"has {len(cells)} cells, but the header has {len(names)}. Check its quotes"
        )
    return Cells(zip(names, cells, strict=False))
