"""Our exceptions, and help in wording them. Bad arguments raise `ValueError` or `TypeError`."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class StreamtokError(Exception):
    """Base of every data, storage and checkpoint error."""


class DataError(StreamtokError):
    """The files are not what they should be: malformed, ambiguous, or holding impossible ids."""


class StorageError(StreamtokError):
    """A file could not be listed, read or written, or changed after it was opened."""


class CheckpointError(StreamtokError):
    """A saved state is damaged, too new, or belongs to another run."""


class UsageError(StreamtokError, RuntimeError):
    """A pipeline is being used in a way that would repeat or lose rows."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Say what to install if an optional dependency cannot be imported."""
    try:
        yield
    except ImportError as error:
        advice = f"pip install 'streamtok[{extra}]'"
        raise StreamtokError(f"{purpose} needs an extra: {advice}.") from error


def printable(text: str) -> str:
    r"""Escape control characters, so that a file name cannot steer a terminal.

    >>> print(printable("caf\xe9\x1b[2J.bin"))
    café\x1b[2J.bin
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def name_some(names: list[str], most: int = 5) -> str:
    """List the first few names for a message.

    >>> name_some(["a", "b", "c"], most=2)
    'a, b and 1 more'
    """
    shown = ", ".join(printable(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def nearest(word: str, choices: Collection[str]) -> str:
    """Say what a misspelt word should have been."""
    if near := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"The choices are {name_some([*choices], most=25) or 'none'}."
