"""What passes between reading and encoding."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

MAX_RECORD_BYTES = 256 << 20

Records: TypeAlias = Iterator[tuple[int, Any]]
"""Each record with its line or row, counted from 1."""


class Document(NamedTuple):
    """A text, or some millions of characters of a longer one."""

    text: str
    dropped: int = 0
    """How many of its first ids belong to the piece before."""
    starts_text: bool = True
    ends_text: bool = True
    """Whether it gets the tokens that go before and after a text."""
    switches: tuple[int, ...] = ()
    """With a mask: the characters at which it turns on, off, on and so forth."""
    first_checksum: int | None = None
    """In the later pieces of a text: the first piece's, which decides the split of them all."""


def segments_of(text: str, switches: Sequence[int]) -> list[str]:
    """Cut a text where its mask turns on or off. The odd segments are learnt."""
    return [text[start:stop] for start, stop in pairwise([0, *switches, len(text)])]


def switches_between(segments: Sequence[str]) -> list[int]:
    return [*accumulate(map(len, segments[:-1]))]


class Prepared(NamedTuple):
    """What to store of a record."""

    documents: list[Document]
    checksums: list[int]
    """For each document, of all that is stored."""
    key: int
    """Decides whether they are held out."""
    kept: tuple[Any, ...]
    is_quoting: bool
    ignored: Collection[str] = ()
    """The parts of a conversation that were lost, as `ignore=` allows."""


class LeftOut(NamedTuple):
    """Stands for a record that has nothing to store."""

    reason: str


class BadRecordError(Exception):
    """A record cannot be used. The message completes "FILE, line 3, ...".

    Readers yield it in the record's place. If they cannot go on they raise it, about the file.
    """


class Cells(dict[str, str]):
    """A record from a CSV file, where a number looks like any other text."""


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
