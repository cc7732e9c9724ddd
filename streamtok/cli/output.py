"""All that commands print. Results go to standard output, and the rest to standard error.

Text passes through `printable` and is never read as markup, so data cannot steer the terminal.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from streamtok.errors import printable
from streamtok.rows.text import as_text, marked_lines

Result: TypeAlias = tuple[dict[str, Any], Iterable[str]]
"""What a command returns: its report for `--json`, and the lines to print otherwise."""

_MOST_TABLE_ROWS = 32


def print_text(text: str) -> None:
    """Print one line. Line breaks in it are shown as escapes, like other control characters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def lines_of(report: dict[str, Any]) -> Iterator[str]:
    """Lay out a report. Its `problems` are left to the caller, and what is empty is left out.

    >>> print(*lines_of({"num_tokens": 1000, "eos_id": None, "sizes": [{"min": 2}]}), sep="\\n")
    tokens  1,000
    sizes:
      min
      2
    """
    shown = {key: value for key, value in report.items() if value not in (None, [], {})}
    width = max((len(_label(key)) for key in shown), default=0)
    for key, value in shown.items():
        if isinstance(value, dict):
            yield from _section(key, lines_of(value))
        elif isinstance(value, list) and isinstance(value[0], dict):
            yield from _section(key, _items(value) if _is_nested(value[0]) else _table(value))
        elif key != "problems":
            yield f"{_label(key):{width}}  {_cell(key, value)}"


def _section(key: str, lines: Iterable[str]) -> list[str]:
    return [f"{_label(key)}:", *(f"  {line}" for line in lines)]


def _is_nested(item: dict[str, Any]) -> bool:
    return any(isinstance(value, list) for value in item.values())


def _items(items: list[dict[str, Any]]) -> Iterator[str]:
    """Give each item a line, with its spans or its tokens below."""
    for item in items:
        keys = [key for key in item if key not in ("spans", "ids", "text", "runs")]
        known = [key for key in keys if item[key] not in (None, [], {})]
        yield ", ".join(f"{_label(key)} {_cell(key, item[key])}" for key in known)
        if "spans" in item:
            below: Iterable[str] = _items(item["spans"])
        else:
            below = marked_lines(item["runs"]) if item["runs"] else [as_text(item, 16)]
        yield from (f"  {line}" for line in below)


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    cells = [[*map(_label, rows[0])]]
    cells += [[_cell(*field) for field in row.items()] for row in rows[:_MOST_TABLE_ROWS]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    if len(rows) > _MOST_TABLE_ROWS:
        yield f"and {len(rows) - _MOST_TABLE_ROWS:,} more, which --json lists"


def _label(key: str) -> str:
    return key.removeprefix("num_")


def _cell(key: str, value: Any) -> str:
    # Only counts get commas, so that an id or a document's number can be pasted.
    return f"{value:,}" if key.startswith(("num_", "count")) and value else str(value)
