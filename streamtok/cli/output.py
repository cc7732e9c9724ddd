"""All that commands print. Results go to standard output, and the rest to standard error.

Text passes through `printable` and is never read as markup, so data cannot steer the terminal.
The library's messages name its arguments as Python does, so they are reworded to name flags.
"""

import ast
import json
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from streamtok.errors import printable

Result: TypeAlias = tuple[dict[str, Any], list[str]]
"""What a command returns: its report for `--json`, and the lines to print otherwise."""
_STRING = r"""\"[^"]*"|'[^']*'"""
_VALUE = rf"True|False|\d[\d,.]*(?<![,.])|{_STRING}|\[[^\[\]]*\]|\{{[^{{}}]*\}}"
_ARGUMENT = re.compile(
    # A call, code or quoted text is Python's or the user's, and stays as it is.
    rf"\w\([^()]*\)|`[^`]*`|(?<!\w)(?:{_STRING})"
    # Neither is a path such as split=train/a_b.bin an argument.
    rf"|(?<![^\s(])(?P<name>[a-z][a-z_]*)(?P<given>=(?P<value>{_VALUE})?)?(?=[,.:;)]*(\s|$))"
)
_FLAGS_NAMED_OTHERWISE = {"pad_id": "--stored-pad-id", "document_index": "--documents-from"}


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def fields(values: Mapping[str, Any]) -> list[str]:
    """Give a line to each name and its value, unless that is None."""
    width = max(map(len, values))
    known = [name for name in values if values[name] is not None]
    return [f"{name:{width}}  {_cell(name, values[name])}" for name in known]


def table(rows: list[dict[str, Any]]) -> list[str]:
    """Lay out rows under their keys, with counts set to the right.

    >>> print(*table([{"name": "a", "num_tokens": 1000}]), sep="\\n")
    name  tokens
    a      1,000
    """
    columns = []
    for key, first in rows[0].items():
        cells = [key.removeprefix("num_"), *(_cell(key, row.get(key)) for row in rows)]
        pad = str.rjust if isinstance(first, int) else str.ljust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    # An id gets no commas, so that it can be pasted.
    return f"{value:,}" if isinstance(value, int) and not name.endswith("_id") else str(value)


def with_flags(message: str, flags: Collection[str]) -> str:
    """Write each keyword that a message names as the flag for it, if that is among `flags`.

    >>> with_flags('Pass dtype="uint16" or mask=False.', {"--dtype", "--no-mask"})
    'Pass --dtype uint16 or --no-mask.'
    """

    def reword(found: re.Match[str]) -> str:
        name = found["name"]
        is_subject = name and found.start() == 0 and message.startswith(" must ", found.end())
        # Without its equals sign, a name such as `split` is most often just a word.
        if name and (found["given"] or "_" in name or is_subject):
            with suppress(ValueError, SyntaxError):  # It only looked like a value.
                arguments = _arguments(name, found["value"])
                if all(flag in flags for flag, *_ in arguments):
                    return " ".join(map(shlex.join, arguments))
        return found[0]

    return _ARGUMENT.sub(reword, message)


def _arguments(name: str, text: str | None) -> list[list[str]]:
    """Return the flags that stand for `name=text`, each with its value if it takes one."""
    dashed = name.replace("_", "-")
    flag = _FLAGS_NAMED_OTHERWISE.get(name, f"--{dashed}")
    if text is None or text[0].isdigit():
        return [[flag, text.replace(",", "")] if text else [flag]]
    value = ast.literal_eval(text)
    if isinstance(value, bool):
        return [[f"--{dashed}" if value else f"--no-{dashed}"]]
    if name == "splits" and isinstance(value, dict):
        return [[flag, f"{key}={pattern}"] for key, pattern in value.items()] or [["--one-split"]]
    if isinstance(value, dict):
        return [[flag, json.dumps(value)]]
    return [[flag, str(item)] for item in (value if isinstance(value, list) and value else [value])]
