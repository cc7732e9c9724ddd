"""All that commands print. Results go to standard output, and the rest to standard error.

Text passes through `printable` and is never read as markup, so data cannot steer the terminal.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from streamtok.errors import printable

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=lambda array: array.tolist()))


def print_text(text: str = "") -> None:
    """Print one line. Line breaks in it are shown as escapes, like other control characters."""
    print(_safe(text))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Print a name and a value on each line."""
    width = max(map(len, fields))
    for name, value in fields.items():
        print_text(f"{name:{width}}  {_cell(value)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table. Columns of numbers are set to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_numeric = all(isinstance(row[index], int | float) for row in rows)
        justify: Any = "right" if is_numeric else "left"
        table.add_column(Text(_safe(heading)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_safe(_cell(value))) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_each(
    reports: Mapping[str, Any], print_one: Callable[[dict[str, Any], Any], None]
) -> None:
    """Print each split's report, after the fields that `print_one` is given to start with."""
    for number, (split, report) in enumerate(reports.items()):
        if number:
            print_text()
        print_one({"split": split} if split else {}, report)


def print_corpora(folder_url: str, corpora: list[dict[str, Any]]) -> None:
    print_text(f"Written to {folder_url}:")
    rows = ([*(corpus | {"eos_id": str(corpus["eos_id"])}).values()] for corpus in corpora)
    print_table([key.removeprefix("num_") for key in corpora[0]], rows)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


class NoteHandler(logging.Handler):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        note(self._reword(record.getMessage()))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int | float) else str(value)


def _safe(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
