"""JSON: a record for each value at the top of a file, or for each item of an array there."""

import io
import json
import re
from collections.abc import Callable
from typing import Any

from streamtok.tokenizing.readers.shares import (
    BOM,
    FileFaultError,
    FileShare,
    Positioned,
    Records,
    check_size,
    encoding_fault,
)
from streamtok.tokenizing.records import BadRecordError
from streamtok.tokenizing.streams import READ_SIZE, opened

_JSON = json.JSONDecoder(strict=False)  # A tab that was typed inside a string is a tab.
_BLANKS = re.compile(r"[\s\ufeff\x1a\x1e]*")
_LONGEST_WORD = 16  # Such as -Infinity, or an escape.


def json_records(share: FileShare, stream: io.BufferedReader) -> Records:
    from msgspec.json import Decoder

    if _spans_lines(share):
        yield from share.within(_Scanner("", share.decoded(stream).read).records())
        return
    decode = Decoder().decode
    for number, line in share.lines(stream):
        try:
            value = decode(line)
        except (ValueError, RecursionError):
            value = _records_on(line.decode(errors="surrogateescape"))
        for record in value if type(value) is list else (value,):
            yield number, record


def _spans_lines(share: FileShare) -> bool:
    """Whether the file starts with an array, or with an object that is not on one line."""
    with opened(share.source.file, share.source.compression) as stream:
        head = share.decoded(stream).read(1 << 16).lstrip(BOM).lstrip()
    try:
        return head[:1] == "[" or "\n" in head[: _JSON.raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return re.match(r"\{[ \t]*\n", head) is not None


def _records_on(line: str) -> list[Any]:
    """Read a line that is not strict JSON: it is blank, holds NaN, or joins two files."""
    try:
        return [record for _, _, record in _Scanner(line, lambda size: "").records()]
    except FileFaultError as error:
        return [encoding_fault(line) or BadRecordError(error.args[1])]


class _Scanner:
    """Hands Python's parser one record at a time.

    ijson would stream too, but it reads half of a surrogate pair as "?", refuses the NaN that
    Python writes, and takes quadratic time over a long text.
    """

    def __init__(self, text: str, read: Callable[[int], str]) -> None:
        self._text, self._read = text, read
        self._at, self._chars_dropped, self._line = 0, 0, 1

    def records(self) -> Positioned:
        while first := self._next_char():
            if first != "[":
                yield self._record()
                continue
            self._at += 1
            while self._next_char() != "]":
                yield self._record()
                if (following := self._next_char()) == ",":
                    self._at += 1
                elif following != "]":
                    fault = encoding_fault(following) or "is not JSON (Expecting ',' or ']')"
                    raise FileFaultError(self._line, fault)
            self._at += 1

    def _next_char(self) -> str:
        """Move to the next character that is not blank and return it, or "" at the end."""
        while True:
            self._move_to(_BLANKS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _record(self) -> tuple[int, int, Any]:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                end = getattr(error, "pos", self._at)
                is_cut = end >= len(self._text) - _LONGEST_WORD or "Unterminated" in str(error)
                if is_cut and self._read_more():
                    continue
                reason = getattr(error, "msg", "too long or too deeply nested")
                fault = encoding_fault(self._text[self._at : end + 1]) or f"is not JSON ({reason})"
                self._move_to(end)
                raise FileFaultError(self._line, fault) from None
            if end < len(self._text) or not self._read_more():  # A number may go on.
                break
        position, line = self._chars_dropped + self._at, self._line
        record = encoding_fault(self._text[self._at : end]) or value
        self._move_to(end)
        return position, line, record

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        """At least double what is unparsed, so that a long record is parsed only a few times."""
        unparsed = self._text[self._at :]
        check_size(self._line, len(unparsed))
        if more := self._read(max(READ_SIZE, len(unparsed))):
            self._chars_dropped += self._at
            self._text, self._at = unparsed + more, 0
        return bool(more)
