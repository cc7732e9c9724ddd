"""A record, the documents that it makes, and the fields kept with them."""

import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from streamtok.errors import name_some
from streamtok.prepare.tokenizing.engines import Encode, pieces
from streamtok.prepare.tokenizing.tokenizers import Specials

DOCUMENT_CHARS = 1 << 23
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(?P<fraction>([.,]\d+)?([eE][-+]\d{1,2})?)", re.ASCII)
_CELLS = {"": None, "true": True, "false": False}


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


class Prepared(NamedTuple):
    """What to store of a record."""

    documents: list[Document]
    checksum: int
    """Of all that is stored."""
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


def prepare_text(
    record: Any, fields: tuple[str, ...], specials: Specials, encode: Encode
) -> Prepared | LeftOut:
    if type(record) is Document:
        text, documents = record.text, [record]
    else:
        names = fields or ("text",)
        texts = [record] if isinstance(record, str) else [_text(record, name) for name in names]
        if not (text := "\n\n".join(filter(None, texts))):
            return LeftOut("empty")
        documents = [*cut([text], encode)] if len(text) > DOCUMENT_CHARS else [Document(text)]
    checksum, last = zlib.crc32(text.encode()), documents[-1]
    key = checksum if last.first_checksum is None else last.first_checksum
    return Prepared(documents, checksum ^ last.ends_text, key, (), specials.are_in(text))


def cut(stretches: Iterable[str], encode: Encode) -> Iterator[Document]:
    """Yield a text as one document, or as several if it is very long."""
    remaining = pieces(stretches, DOCUMENT_CHARS, encode)
    document = Document(*next(remaining, ("", 0)))
    first_checksum = None
    for piece in remaining:
        if first_checksum is None:
            first_checksum = zlib.crc32(document.text.encode())
        yield document._replace(ends_text=False)
        document = Document(*piece, starts_text=False, first_checksum=first_checksum)
    yield document


def value_of(record: Any, field: str, option: str = "field=") -> Any:
    """Look up a field, whose name may lead through nested objects.

    >>> value_of({"doc": {"text": "a"}}, "doc.text"), value_of({"doc": None}, "doc.text")
    ('a', None)
    """
    if not isinstance(record, Mapping):
        raise BadRecordError(f"is {shown(record)}, not an object with the field {field!r}")
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    if inner and outer in record:
        return None if record[outer] is None else value_of(record[outer], inner, option)
    names = name_some([*map(str, record)], 12) or "none"
    raise BadRecordError(f"has no field {field!r}, only {names}. Choose with {option}")


def with_kept(prepared: Prepared, record: Any, keep: tuple[str, ...]) -> Prepared:
    if isinstance(record, str | Document):
        raise BadRecordError("is bare text, with no fields for keep=")
    values = (value_of(record, name, "keep=") for name in keep)
    # Copied, because a generator may fill the same objects again.
    kept = tuple(map(_typed if isinstance(record, Cells) else deepcopy, values))
    checksum = zlib.crc32(ascii(kept).encode(), prepared.checksum)
    return prepared._replace(checksum=checksum, kept=kept)


def shown(value: Any) -> str:
    text = json.dumps(value, default=lambda other: type(other).__name__)
    return text if len(text) <= 40 else text[:37] + "..."


def _text(record: Any, field: str) -> str:
    value = value_of(record, field)
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # How some tools write strings to Parquet.
        return value.decode()
    if value is None or value != value:  # pandas writes a missing text as NaN.
        return ""
    raise BadRecordError(f"has {shown(value)} as {field!r}, not text")


def _typed(cell: str) -> Any:
    """Read a CSV cell as a number where it is plainly one.

    >>> [*map(_typed, ["7", "007", "0.5", "0,25", "1,250", "TRUE", "", "1e-05", "12e4"])]
    [7, '007', 0.5, 0.25, '1,250', True, None, 1e-05, '12e4']
    """
    number = _NUMBER.fullmatch(cell.strip())
    if number is None or re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", number[0]):
        return _CELLS.get(cell.lower(), cell)
    return float(number[0].replace(",", ".")) if number["fraction"] else int(number[0])
