"""CSV and TSV: a record for each row under the header."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any

from streamtok.prepare.tokenizing.readers import shares
from streamtok.prepare.tokenizing.readers.shares import BOM, FileFaultError, Reading, encoding_fault
from streamtok.prepare.tokenizing.records import BadRecordError, Cells, LeftOut

_HEADER_LINES = 20
_QUOTING_LINES = 1000
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAVE_AGAIN = "Save the table again as CSV, or as JSON Lines"
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\n])|\Z)')


def csv_records(share: shares.FileShare, stream: io.BufferedReader) -> shares.Records:
    csv.field_size_limit(max(csv.field_size_limit(), shares.MAX_RECORD_BYTES))
    lines: Iterator[str] = (line.lstrip(BOM) for line in share.decoded(stream))
    head = [*islice(lines, _QUOTING_LINES)] or [""]
    lines_above, delimiter = _find_header(head[:_HEADER_LINES], share.reading.headings)
    header_line = head[lines_above]
    if delimiter not in header_line:  # With one column, a comma is text even outside quotes.
        delimiter = "\t" if ".tsv" in share.source.file.name.lower() else _NO_DELIMITER
    lines = chain(head[lines_above:], lines)
    if may_be_bare := delimiter == "\t" and '"' not in header_line and not _escapes("".join(head)):
        lines = _with_quoting(lines)
    is_spaced = delimiter != "\t" and f"{delimiter} " in header_line
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    return share.within(_records(share.reading, rows, lines_above, may_be_bare))


def _find_header(lines: list[str], headings: frozenset[str]) -> tuple[int, str]:
    """Return how many lines lie above the first that has a heading, and its delimiter.

    >>> _find_header(["Sales, by month", "id;text"], frozenset(["text"]))
    (1, ';')
    """
    wanted = {heading.lower() for heading in headings}

    def names(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter))
        return [*filter(None, (cell.strip(' "').lower() for cell in cells))]

    for number, mark in product(range(len(lines)), _DELIMITERS):
        if wanted.isdisjoint(names(lines[number], mark)):
            continue
        # A title is narrower than its table or set apart from it. Under any other line this is a
        # row that happens to hold the word, such as one whose `type` is `text`.
        *above, width = (len(names(line, mark)) for line in lines[: number + 1])
        if not above or above[-1] == 0 or max(above) < max(width, 2):
            return number, mark
    return 0, max(_DELIMITERS, key=lines[0].count)  # So that the error can list the columns.


def _with_quoting(lines: Iterator[str]) -> Iterator[str]:
    """Many programs write TSV with no quoting. Add it, if the file's first quotes show that."""
    for line in lines:
        if '"' in line:
            sample = [line, *islice(lines, _QUOTING_LINES)]
            is_bare = _has_bare_quote("".join(sample))
            yield from map(_quoted, chain(sample, lines)) if is_bare else chain(sample, lines)
        else:
            yield line


def _has_bare_quote(text: str) -> bool:
    return '"' in _QUOTED_CELL.sub("", text)


def _escapes(text: str) -> bool:
    """Whether it doubles quotes, as only a program that quotes does."""
    return '""' in text and not _has_bare_quote(text)


def _quoted(line: str) -> str:
    if _escapes(line):  # The rows were not all written by one hand.
        return line
    return '"' + line.removesuffix("\n").replace('"', '""').replace("\t", '"\t"') + '"'


def _records(reading: Reading, rows: Any, lines_above: int, may_be_bare: bool) -> shares.Positioned:
    header: list[str] = []
    names: list[str] = []
    position = 0
    while True:
        number = lines_above + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"has quotes that do not pair, up to line {lines_above + rows.line_num}"
            yield position, number, BadRecordError(f"{fault} ({error}). {_SAVE_AGAIN}")
            continue
        if not (text := "".join(cells)).strip():
            continue
        if header and sorted(filter(None, cells)) != header:
            yield position, number, encoding_fault(text) or _record(cells, names, may_be_bare)
        else:
            if header:  # Files were joined, and may have their columns in another order.
                yield position, number, LeftOut("repeated header")
            header, names = sorted(filter(None, cells)), _column_names(reading, number, cells)
        position += len(text)


def _column_names(reading: Reading, number: int, header: list[str]) -> list[str]:
    """Spell the columns as they were asked for, where only the case of their letters differs."""
    given, wanted = [cell.strip() for cell in header], reading.columns
    respelt = {name.lower(): name for name in wanted if name not in given}
    names = [name if name in wanted else respelt.get(name.lower(), name) for name in given]
    if twice := [name for name in reading.headings if names.count(name) > 1]:
        raise FileFaultError(number, f"has two columns {min(twice)!r}. Rename one")
    return names


def _record(cells: list[str], names: list[str], may_be_bare: bool) -> Cells | BadRecordError:
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        return BadRecordError(
            f"has {len(cells)} cells, but the header has {len(names)}. Check its quotes, and save "
            "tables with other columns as other files"
        )
    if may_be_bare and len(lines := "\t".join(cells).split("\n")) > 1:
        widths = {line.count("\t") + 1 for line in lines if line.strip()}
        if widths == {len(names)}:
            return BadRecordError(
                f"starts either one quoted cell of {len(lines)} lines, or as many rows whose "
                f"quotes are text. {_SAVE_AGAIN}"
            )
    return Cells(zip(names, cells, strict=False))
