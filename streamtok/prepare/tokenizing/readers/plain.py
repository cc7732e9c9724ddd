"""Plain text: a document for each line, or for all that lies between separators."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import IO

from streamtok.prepare.tokenizing.records import BadRecordError, LeftOut, Reading, Records
from streamtok.prepare.tokenizing.streams import READ_SIZE

_BOM = "\ufeff"


def line_records(lines: Iterable[bytes], separator: str | None) -> Records:
    """Bytes that cannot be decoded are let through, to be refused with their line."""
    for number, line in enumerate(lines, 1):
        for text in line.decode(errors="surrogateescape").lstrip(_BOM).rstrip("\n").split("\r"):
            if text.strip() not in ("", separator):
                is_binary = "\0" in text
                yield number, BadRecordError("has a NUL. Check encoding=") if is_binary else text


def records(stream: IO[str], reading: Reading) -> Records:
    for first_line, stretches in groupby(_stretches(stream, reading.separator), itemgetter(0)):
        texts = filter(None, map(itemgetter(1), stretches))
        for piece in reading.cut(chain([next(texts, "")[1:]], texts)):  # Without the line break.
            if "\0" in piece.text:
                raise UnicodeError
            if piece.text.strip() or not (piece.starts_text and piece.ends_text):
                yield first_line, piece
            elif first_line == 1:
                yield first_line, LeftOut("empty")


def _stretches(stream: IO[str], separator: str | None) -> Iterator[tuple[int, str]]:
    """Yield the file a stretch at a time, each with the line that its text starts on.

    A line break counts as the start of the next line, so a separator takes the one before it.
    """
    spelling = re.escape(separator) if separator else "(?!)"
    separator_line = re.compile(rf"\n[ \t]*{spelling}[ \t]*(?=\n|\Z)")
    first_line, num_lines, line_break = 1, 0, "\n"
    while more := stream.read(READ_SIZE) + stream.readline(READ_SIZE):
        lines = (line_break + more).replace("\n" + _BOM, "\n")
        line_break = "\n" if lines.endswith("\n") else ""
        for is_after_separator, text in enumerate(separator_line.split(lines.removesuffix("\n"))):
            if is_after_separator:
                num_lines += 1
                first_line = num_lines + 1
            yield first_line, text
            num_lines += text.count("\n")
    yield first_line, line_break
