"""JSON: a record for each value at the top of a file, or for each item of an array there."""

import io
import json
import re
from collections.abc import Iterable
from typing import IO

from streamtok.prepare.tokenizing.records import MAX_RECORD_BYTES, BadRecordError, Records
from streamtok.prepare.tokenizing.streams import READ_SIZE

_JSON = json.JSONDecoder(strict=False)  # A tab that was typed inside a string is a tab.
_GAP = re.compile(r"[\s\ufeff\x1a,\[\]]*")
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{(.*[{\[,:])?[ \t\r]*\n)")


def is_in_lines(head: bytes, encoding: str) -> bool:
    """A file is JSON Lines unless it starts with an array, or its first line must go on."""
    return not _SPANS_LINES.match(head[: 1 << 16].decode(encoding, "ignore"))


def line_records(lines: Iterable[bytes]) -> Records:
    from msgspec.json import Decoder

    decode = Decoder().decode
    for number, line in enumerate(lines, 1):
        try:
            value = decode(line)
        except (ValueError, RecursionError):  # It may be blank, hold NaN, or join two files.
            try:
                value = [record for _, record in records(io.StringIO(line.decode()))]
            except (BadRecordError, UnicodeError):
                value = BadRecordError("is not JSON, or needs another encoding=")
        for record in value if type(value) is list else (value,):
            yield number, record


def records(stream: IO[str]) -> Records:
    """Hand Python's parser one record at a time, passing over what stands between them.

    ijson would stream too, but it reads half of a surrogate pair as "?", refuses the NaN that
    Python writes, and takes quadratic time over a long text.
    """
    text, at, line, depth = "", 0, 1, 0
    while True:
        gap = _GAP.match(text, at)[0]  # type: ignore[index]
        at, line = at + len(gap), line + gap.count("\n")
        depth += gap.count("[") - gap.count("]")
        if depth not in (0, 1):
            raise BadRecordError(f"has a bracket where a record should be, in line {line}")
        try:
            value, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError):
            # At least double what is unparsed, so that a long record is parsed only a few times.
            rest = text[at:]
            if len(rest) < MAX_RECORD_BYTES and (more := stream.read(max(READ_SIZE, len(rest)))):
                text, at = rest + more, 0
                continue
            if not rest and depth == 0:
                return
            fault = f"is not JSON from line {line}, or has over {MAX_RECORD_BYTES:,} bytes there"
            raise BadRecordError(fault) from None
        yield line, value
        at, line = end, line + text.count("\n", at, end)
