"""JSON: a record for each value at the top of a file, or for each item of an array there."""

import io
import json
import re
from typing import IO, Any

from streamtok.prepare.tokenizing.readers import shares
from streamtok.prepare.tokenizing.readers.shares import BOM, FileFaultError, encoding_fault
from streamtok.prepare.tokenizing.records import BadRecordError
from streamtok.prepare.tokenizing.streams import READ_SIZE

_JSON = json.JSONDecoder(strict=False)  # A tab that was typed inside a string is a tab.
_GAP = re.compile(r"[\s\ufeff\x1a,\[\]]*")
_LONGEST_WORD = 16  # Such as -Infinity, or an escape.
_SPANS_LINES = re.compile(r"\[|\{(.*[{\[,:])?[ \t\r]*\n")
"""A file is JSON Lines unless it starts with an array, or its first line must go on."""


def json_records(share: shares.FileShare, stream: io.BufferedReader) -> shares.Records:
    from msgspec.json import Decoder

    head = stream.peek()[: 1 << 16].decode(share.reading.encoding, "ignore")
    if _SPANS_LINES.match(head.lstrip(BOM).lstrip()):
        yield from share.within(_values(share.decoded(stream)))
        return
    decode = Decoder().decode
    for number, line in share.within(share.lines(stream)):
        try:
            value = decode(line)
        except (ValueError, RecursionError):
            value = _records_on(line.decode(errors="surrogateescape"))
        for record in value if type(value) is list else (value,):
            yield number, record


def _records_on(line: str) -> list[Any]:
    """Read a line that is not strict JSON: it is blank, holds NaN, or joins two files."""
    try:
        return [record for _, _, record in _values(io.StringIO(line))]
    except FileFaultError as error:
        return [encoding_fault(line) or BadRecordError(error.args[1])]


def _values(stream: IO[str]) -> shares.Positioned:
    """Hand Python's parser one record at a time, passing over what stands between them.

    ijson would stream too, but it reads half of a surrogate pair as "?", refuses the NaN that
    Python writes, and takes quadratic time over a long text.
    """
    text, at, position, line, depth = "", 0, 0, 1, 0
    while True:
        gap = _GAP.match(text, at)[0]  # type: ignore[index]
        at, position, line = at + len(gap), position + len(gap), line + gap.count("\n")
        depth += gap.count("[") - gap.count("]")
        if depth not in (0, 1):
            raise FileFaultError(line, "has a bracket where a record should be")
        try:
            value, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            end = getattr(error, "pos", at)
            is_cut = end >= len(text) - _LONGEST_WORD or "Unterminated" in str(error)
            if is_cut and len(text) - at > shares.MAX_RECORD_BYTES:
                raise FileFaultError(line, shares.TOO_LONG) from None
            # At least double what is unparsed, so that a long record is parsed only a few times.
            if is_cut and (more := stream.read(max(READ_SIZE, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and depth == 0:
                return
            reason = getattr(error, "msg", "too long or too deeply nested")
            fault = encoding_fault(text[at : end + 1]) or f"is not JSON ({reason})"
            raise FileFaultError(line + text.count("\n", at, end), fault) from None
        yield position, line, encoding_fault(text[at:end]) or value
        at, position, line = end, position + end - at, line + text.count("\n", at, end)
