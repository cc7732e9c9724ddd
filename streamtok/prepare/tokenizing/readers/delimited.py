"""CSV and TSV: a record for each row under the header, which is the first."""

import csv
import re
from itertools import chain
from typing import IO

from streamtok.errors import name_some
from streamtok.prepare.tokenizing.records import BadRecordError, Cells, LeftOut, Reading, Records

_MOST_CELL_CHARS = 256 << 20
_DELIMITERS = "\x1f,;\t|"
"""The first is in no file. It wins if the header has one column, where a comma is text."""
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:"(?![^\t\n])|\Z)')
_SAVE_AGAIN = "Save the table again as CSV with one header, or as JSON Lines"


def records(stream: IO[str], reading: Reading, is_tsv: bool) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARS))
    head = stream.readlines(1 << 20)
    first, sample = next(filter(str.strip, head), ""), "".join(head)
    delimiter = max("\t" * is_tsv + _DELIMITERS, key=first.count)
    # Many programs write TSV with no quoting. A quote that encloses no cell shows that.
    may_be_bare = delimiter == "\t" and '"' not in first
    is_bare = may_be_bare and '"' in _QUOTED_CELL.sub("", sample)
    rows = csv.reader(
        (line.lstrip("\ufeff") for line in chain(head, stream)),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "\t" and f"{delimiter} " in first,
        strict=True,
    )
    is_doubtful = is_bare or (may_be_bare and '""' not in sample)
    header: list[str] = []
    names: list[str] = []
    number = 1
    try:
        for cells in rows:
            if "\0" in (text := "".join(cells)):
                raise UnicodeError
            if not text.strip():
                pass
            elif not header:
                header, names = cells, _column_names(cells, reading)
            elif cells == header:  # Files were joined.
                yield number, LeftOut("repeated header")
            elif {*filter(None, cells)} == {*filter(None, header)}:
                raise csv.Error("a second header has the columns in another order")
            else:
                yield number, _record(cells, names, is_doubtful, is_bare)
            number = rows.line_num + 1
    except csv.Error as error:
        raise BadRecordError(f"is no table from line {number} ({error}). {_SAVE_AGAIN}") from None


def _column_names(header: list[str], reading: Reading) -> list[str]:
    """Spell the columns as they were asked for, where only the case of their letters differs."""
    given = [cell.strip() for cell in header]
    respelt = {name.lower(): name for name in reading.columns if name not in given}
    names = [name if name in reading.columns else respelt.get(name.lower(), name) for name in given]
    if max(map(names.count, reading.headings)) != 1:
        raise BadRecordError(
            f"must start with a header that names the text's column once, but starts with "
            f"{name_some(names, 12)}. Choose with field=, or remove the lines above the header"
        )
    return names


def _record(cells: list[str], names: list[str], is_doubtful: bool, is_bare: bool) -> object:
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        return BadRecordError(f"has {len(cells)} cells for {len(names)} columns. {_SAVE_AGAIN}")
    lines = "\t".join(cells).split("\n") if is_doubtful else []
    widths = {line.count("\t") + 1 for line in lines if line.strip()}
    joins_rows = len(lines) > 1 and widths == {len(names)}
    if joins_rows or (is_bare and any('""' in cell and _QUOTED_CELL.match(cell) for cell in cells)):
        return BadRecordError(f"has quotes that may be text, or may enclose a cell. {_SAVE_AGAIN}")
    return Cells(zip(names, cells, strict=False))
