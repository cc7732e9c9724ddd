"""What passes between reading and encoding."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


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


class LeftOut(NamedTuple):
    """Stands for a record that has nothing to store."""

    reason: str


class BadRecordError(Exception):
    """A record cannot be used. The message completes "FILE, line 3, ...".

    Readers yield it in the record's place, so that they can go on.
    """


class Cells(dict[str, str]):
    """A record from a CSV file, where a number looks like any other text."""
