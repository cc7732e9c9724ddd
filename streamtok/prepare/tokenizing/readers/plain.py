"""Plain text: a document for each line, or for all that lies between separators."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from streamtok.prepare.tokenizing.readers.shares import (
    BOM,
    FileFaultError,
    FileShare,
    Positioned,
    Records,
    encoding_fault,
)
from streamtok.prepare.tokenizing.records import LeftOut
from streamtok.prepare.tokenizing.streams import READ_SIZE


def text_records(share: FileShare, stream: io.BufferedReader) -> Records:
    if not share.reading.per_line:
        yield from share.within(_documents(share, share.decoded(stream)))
        return
    for number, line in share.within(share.lines(stream)):
        for text in line.decode(errors="surrogateescape").lstrip(BOM).rstrip("\n").split("\r"):
            if text.strip() not in ("", share.reading.separator):
                yield number, encoding_fault(text) or text


def _documents(share: FileShare, stream: io.TextIOWrapper) -> Positioned:
    position = 0
    by_text = groupby(_stretches(stream, share.reading.separator), itemgetter(0))
    for first_line, stretches in by_text:
        text_start = position
        try:
            for piece in share.reading.cut(_checked(map(itemgetter(1), stretches), first_line)):
                if piece.text.strip() or not (piece.starts_text and piece.ends_text):
                    yield position, first_line, piece
                elif first_line == 1:
                    yield position, first_line, LeftOut("empty")
                position += len(piece.text)
        except FileFaultError as error:
            if position > text_start:  # Its start is stored, so it cannot be skipped.
                raise
            number, fault = error.args
            yield position, number, fault


def _stretches(stream: io.TextIOWrapper, separator: str | None) -> Iterator[tuple[int, str]]:
    """Yield the file a stretch at a time, each with the line that its text starts on.

    A line break counts as the start of the next line, so a separator takes the one before it.
    """
    spelling = re.escape(separator) if separator else "(?!)"
    separator_line = re.compile(rf"\n[ \t]*{spelling}[ \t]*(?=\n|\Z)")
    first_line, num_lines, line_break = 1, 0, "\n"
    while more := stream.read(READ_SIZE) + stream.readline(READ_SIZE):
        lines = (line_break + more).replace("\n" + BOM, "\n")
        line_break = "\n" if lines.endswith("\n") else ""
        for is_after_separator, text in enumerate(separator_line.split(lines.removesuffix("\n"))):
            if is_after_separator:
                num_lines += 1
                first_line = num_lines + 1
            yield first_line, text
            num_lines += text.count("\n")
    yield first_line, line_break


def _checked(stretches: Iterable[str], line: int) -> Iterator[str]:
    """Yield a text without the line break that it starts with, as far as it can be decoded."""
    for is_later, stretch in enumerate(filter(None, stretches)):
        text = stretch if is_later else stretch[1:]
        if encoding_fault(text):
            faults = enumerate(map(encoding_fault, text.split("\n")), line)
            raise FileFaultError(*next(filter(itemgetter(1), faults)))
        yield text
        line += text.count("\n")
