"""Rewords a message for the command line. The library names its arguments as Python does."""

import ast
import json
import re
import shlex
from collections.abc import Collection

_STRING = r"""\"[^"]*"|'[^']*'"""
_VALUE = rf"True|False|\d[\d,.]*(?<![,.])|{_STRING}|\[[^\[\]]*\]|\{{[^{{}}]*\}}"
_ARGUMENT = re.compile(
    # A call, code or quoted text is Python's or the user's, and stays as it is.
    rf"\w\([^()]*\)|`[^`]*`|(?<!\w)(?:{_STRING})"
    # Neither is a path such as split=train/a_b.bin an argument.
    rf"|(?<![^\s(])(?P<name>[a-z][a-z_]*)(?P<given>=(?P<value>{_VALUE})?)?(?=[,.:;)]*(\s|$))"
)
_FLAGS_NAMED_OTHERWISE = {"pad_id": "--stored-pad-id", "document_index": "--documents-from"}


def with_flags(message: str, flags: Collection[str]) -> str:
    """Write each keyword that a message names as the flag for it, if that is among `flags`.

    >>> with_flags('Pass dtype="uint16" or mask=False.', {"--dtype", "--no-mask"})
    'Pass --dtype uint16 or --no-mask.'
    """

    def reword(found: re.Match[str]) -> str:
        name = found["name"]
        is_subject = name and found.start() == 0 and message.startswith(" must ", found.end())
        # Without its equals sign, a name such as `split` is most often just a word.
        if not name or not (found["given"] or "_" in name or is_subject):
            return found[0]
        try:
            arguments = _arguments(name, found["value"])
        except (ValueError, SyntaxError):  # It only looked like a value.
            return found[0]
        if not all(flag in flags for flag, *_ in arguments):
            return found[0]
        return " ".join(map(shlex.join, arguments))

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
