"""Finds the files that hold text, and reads documents from them in bounded memory."""

import gzip
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from streamtok.errors import DataError, StorageError, StreamtokError, name_some
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_FILE, UNFINISHED_SUFFIX
from streamtok.storage import File, Listing, Match, open_filesystem, with_session
from streamtok.writer.folders import safe_reason

_log = logging.getLogger("streamtok")

Text: TypeAlias = str | Iterator[str]
"""A document, whole or a stretch at a time."""

MAX_LINE_CHARS = 64 << 20
_READ_SIZE = 1 << 20
_PARQUET_ROWS = 64
_FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    "parquet": "parquet",
}
_SUFFIXES = re.compile(r"(?:\.(?P<format>\w+))??(?:\.(?P<compression>gz|zst|zstd))?$")
_NOT_DATA = re.compile(r"(README|LICEN[CS]E|NOTICE|_SUCCESS)(\.(md|txt|rst))?", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    file: File
    format: str


def find_inputs(
    sources: list[str], format: str | None, storage_options: Mapping[str, Any] | None
) -> list[Input]:
    """Return the files that `sources` name, in the order given and then in natural order."""
    matches = with_session(lambda session: Listing(session, storage_options).match_all([*sources]))
    inputs = [each for match in matches for each in _inputs_of(match, format)]
    seen: set[tuple[str, str]] = set()
    for file in (each.file for each in inputs):
        if (file.store.protocol, file.path) in seen:
            raise DataError(f"{file.url} is named twice. Name it once.")
        seen.add((file.store.protocol, file.path))
    return inputs


def _inputs_of(match: Match, format: str | None) -> list[Input]:
    files = [file for file in match.files if match.kind == "file" or _may_be_data(match, file)]
    if not files:
        raise DataError(f"No file of text matches {match.url}. Check the path.")
    formats = {file: _FORMATS.get(_suffix(file, "format")) for file in files}
    if match.kind == "folder":
        wanted = [f for f in files if formats[f] and format in (None, formats[f])] or files
        if len(kinds := {formats[file] or "" for file in wanted}) > 1 and format is None:
            raise DataError(
                f"{match.url} holds {' and '.join(sorted(kinds))} files. Choose with --format or "
                "a pattern, or name each kind."
            )
        if left_out := sorted(match.relative(file) for file in set(files) - set(wanted)):
            _log.warning("Not reading, in %s: %s.", match.url, name_some(left_out))
        files = wanted
    if format is None and (unknown := [file for file in files if formats[file] is None]):
        raise DataError(
            f"The name of {unknown[0].url} does not say what it holds. Pass --format text, jsonl "
            "or parquet."
        )
    return [Input(file, format or formats[file] or "") for file in files]


def _may_be_data(match: Match, file: File) -> bool:
    names = match.relative(file).split("/")
    is_output = SHARD_FILE.fullmatch(file.name) or file.name.endswith(
        (MANIFEST_SUFFIX, UNFINISHED_SUFFIX)
    )
    is_hidden = any(name.startswith(".") or name == "__MACOSX" for name in names)
    return not (is_output or is_hidden or _NOT_DATA.fullmatch(file.name))


def _suffix(file: File, which: str) -> str:
    suffixes = _SUFFIXES.search(file.name.lower())
    return (suffixes and suffixes[which]) or ""


def read_texts(
    source: Input, field: str, per_line: bool, advance: Callable[[float], None]
) -> Iterator[Text]:
    """Yield a file's documents, empty ones too. `advance` is told of each stored byte read."""
    file = source.file
    with _reporting(file), _open(file) as stored:
        counted = _Counted(stored, advance)
        if source.format == "parquet":
            yield from _parquet_texts(counted, file, field)
        else:
            # Bytes that are not UTF-8 are let through here, to be refused with their line.
            stream = io.TextIOWrapper(_decompressed(counted, file), "utf-8-sig", "surrogateescape")
            if source.format == "jsonl":
                yield from _json_texts(stream, file, field)
            elif per_line:
                yield from (_plain(text, file, number) for number, text in _lines(stream, file))
            else:
                yield _stretches(stream, file)
        advance(max(0, file.size - counted.num_bytes))


def _stretches(stream: IO[str], file: File) -> Iterator[str]:
    number = 1
    with _reporting(file):
        while text := stream.read(_READ_SIZE):
            yield _plain(text, file, number)
            number += text.count("\n")


def _lines(stream: IO[str], file: File) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, each with its number and without its ending."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS + 1), ""), 1):
        line = line.removesuffix("\n")
        if len(line) > MAX_LINE_CHARS:
            raise DataError(
                f"{file.url}, line {number}, is over the limit of {MAX_LINE_CHARS:,} characters. "
                "Split it. A text file that is read as one document has no such limit."
            )
        if line and not line.isspace():
            yield number, line


def _plain(text: str, file: File, first_line: int) -> str:
    if (at := _first_undecoded(text)) >= 0:
        fault = "is not UTF-8 text"
    elif (at := text.find("\0")) >= 0:
        fault = "has a NUL character, as UTF-16 and binary files do"
    else:
        return text
    number = first_line + text.count("\n", 0, at)
    raise DataError(f"{file.url}, line {number}, {fault}. Save the file as plain UTF-8.")


def _first_undecoded(text: str) -> int:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1


def _json_texts(stream: IO[str], file: File, field: str) -> Iterator[str]:
    for number, line in _lines(stream, file):
        _plain(line, file, number)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too long or too deeply nested")
            raise DataError(
                f"{file.url}, line {number}, is not JSON ({reason}). JSON Lines has one whole "
                "object on each line, and no array around them."
            ) from None
        text = record.get(field) if isinstance(record, dict) else None
        if not isinstance(text, str) or _first_undecoded(text) >= 0:
            raise DataError(f"{file.url}, line {number}, {_fault_of(record, field)}")
        yield text


def _fault_of(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        return "is not a JSON object. JSON Lines has one on each line, with no array around them."
    if field not in record:
        return (
            f"has no field {field!r}, only {name_some([*record]) or 'none'}. Choose with --field."
        )
    if isinstance(record[field], str):
        return f"has half of a \\u surrogate pair in {field!r}. Mend or remove that line."
    return f"has {json.dumps(record[field])[:40]} as {field!r}, not text. Mend or remove that line."


def _parquet_texts(stream: "_Counted", file: File, field: str) -> Iterator[str]:
    _pyarrow("Parquet")
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(stream, buffer_size=_READ_SIZE, pre_buffer=False)
    if field not in (names := table.schema_arrow.names):
        raise DataError(
            f"{file.url} has no column {field!r}, only {name_some(names)}. Choose with --field."
        )
    batches = table.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False)
    texts = (text for batch in batches for text in batch.column(0).to_pylist())
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            kind = "null" if text is None else type(text).__name__
            raise DataError(
                f"{file.url}, row {number}, has {kind} in {field!r}, not text. Mend or remove that "
                "row, or choose another column with --field."
            )
        yield text


def _open(file: File) -> IO[bytes]:
    if file.store.is_local:
        return open(file.path, "rb", buffering=0)
    return open_filesystem(file.store).open(f"{file.store.protocol}://{file.path}", "rb")


def _decompressed(stream: "_Counted", file: File) -> Any:
    buffered = io.BufferedReader(stream, _READ_SIZE)
    match _suffix(file, "compression"):
        case "gz":
            return gzip.open(buffered)
        case "zst" | "zstd":  # Not zstandard's reader, which ends quietly if a file is cut short.
            return _pyarrow("zstd").CompressedInputStream(buffered, "zstd")
    return buffered


def _pyarrow(need: str) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise StreamtokError(
            f'Reading {need} needs an extra: pip install "streamtok[tokenize]".'
        ) from None
    return pyarrow


@contextmanager
def _reporting(file: File) -> Iterator[None]:
    try:
        yield
    except StreamtokError:
        raise
    except Exception as error:  # Each decompressor and store has exceptions of its own.
        raise StorageError(
            f"Could not read {file.url}: {safe_reason(error, file.store)}. Check that it is whole, "
            "and is what its name says."
        ) from None


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], advance: Callable[[float], None]) -> None:
        self._stream = stream
        self._advance = advance
        self.num_bytes = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self.num_bytes += count
        self._advance(count)
        return count
