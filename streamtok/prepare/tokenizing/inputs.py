"""The input files: which hold the data, in which format and for which split, and their bytes."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from streamtok.corpus import files as rule
from streamtok.errors import DataError, StorageError, StreamtokError, name_some, needing_extra
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_FILE, SWAPPING_SUFFIX, UNFINISHED_SUFFIX
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.writer.folders import safe_reason
from streamtok.storage import File, Listing, Match, open_filesystem, with_session

Advance: TypeAlias = Callable[[float], None]

READ_SIZE = 1 << 20
_PAGES = ("md", "markdown", "rst")
FORMATS = {
    **dict.fromkeys(("txt", "text", *_PAGES), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "json"), "jsonl"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
}
SKIPPED_SUFFIX, RECEIPT_SUFFIX, LEASE_SUFFIX = ".skipped.jsonl", ".tokenized", ".tokenizing"
_OUTPUTS: tuple[str, ...] = (MANIFEST_SUFFIX, UNFINISHED_SUFFIX, SWAPPING_SUFFIX)
_OUTPUTS += (SKIPPED_SUFFIX, RECEIPT_SUFFIX, LEASE_SUFFIX)
_STORED_AS_VAL = ("dev", "eval", "holdout")


@dataclass(frozen=True)
class Input:
    file: File
    format: str
    compression: str
    split: str | None = None
    """None is the training split."""
    can_slice = True

    @property
    def size(self) -> int:
        return self.file.size


def find_inputs(
    sources: list[Any], options: Options, storage_options: Mapping[str, Any] | None
) -> tuple[list[Input], dict[str, str]]:
    """Return the files to read, in the order given and then in natural order, and the others.

    The others come as a URL and why it is not read.
    """
    format = options.format and FORMATS[options.format]
    matches: list[Match] = []
    not_read: dict[File, str] = {}
    for found in with_session(lambda session: Listing(session, storage_options).match_all(sources)):
        match, reasons = (found, {}) if found.kind == "file" else _data_in(found, format)
        if not match.files:
            raise DataError(f"No file of text matches {match.url}. Check the path.")
        if options.check_files and match.kind != "file":
            _check_belonging(match, format)
        matches.append(match)
        not_read |= reasons
    files = [file for match in matches for file in match.files]
    rule.refuse_repeats(files)
    split_of = _splits(matches, options)
    inputs = []
    for file in files:
        if (kind := format or _format(file)) is None:
            raise DataError(
                f'The name of {file.url} does not say what it holds. Pass format="jsonl" for JSON, '
                "csv for a table, parquet, arrow, or text for plain text. Unpack an archive first."
            )
        inputs.append(Input(file, kind, _suffix(file, "compression"), split_of.get(file)))
    return inputs, {file.url: reason for file, reason in not_read.items() if file not in split_of}


def stored_split(name: str) -> str:
    """Return the name that a split is written under: `val` for every kind of validation."""
    split = rule.split_called(name)
    return "val" if split in _STORED_AS_VAL else re.sub(r"[^\w.-]", "_", split)


def _splits(matches: list[Match], options: Options) -> dict[File, str | None]:
    split_of = rule.assign_splits(matches, {} if options.one_split else options.splits)
    named = options.splits or {}
    # With nothing to keep it apart from, test.jsonl is stored like any other file.
    if not named and len(set(split_of.values())) == 1:
        return dict.fromkeys(split_of)
    return {f: split if split in named else stored_split(split) for f, split in split_of.items()}


def _suffix(file: File, which: str) -> str:
    suffixes = _SUFFIXES.search(file.name.lower())
    return (suffixes and suffixes[which]) or ""


def _format(file: File) -> str | None:
    return FORMATS.get(_suffix(file, "format"))


def _data_in(found: Match, format: str | None) -> tuple[Match, dict[File, str]]:
    """Return the files of a folder or pattern that could be data, and why the others are not."""
    ours = {f for f in found.files if SHARD_FILE.fullmatch(f.name) or f.name.endswith(_OUTPUTS)}
    match = rule.only(found, {*found.files} - ours)
    reasons = dict.fromkeys(_not_in_saved_datasets(match.files), "not part of the saved dataset")
    match, strays = rule.without_strays(rule.only(match, {*match.files} - reasons.keys()), [])
    reasons |= strays
    # A format that no file is named for is meant for them all, as for a folder of source code.
    if format is None or format in map(_format, match.files):
        match, strays = rule.without_strays(match, [rule.NEVER_DATA])
        reasons |= strays
        for file in match.files:
            if not file.size and not _format(file):
                reasons[file] = "empty"
            elif format and _format(file) not in (format, None):
                reasons[file] = "other kind"
    match = rule.only(match, {*match.files} - reasons.keys())
    rule.refuse_unfinished(match)
    return match, reasons


def _check_belonging(match: Match, format: str | None) -> None:
    kinds = {_format(file): file for file in reversed(match.files)}
    if len(kinds) > 1 and (format is None or format in kinds):
        examples = sorted(f"{kind or 'unknown'} ({file.url})" for kind, file in kinds.items())
        raise DataError(
            f"{match.url} holds files of several kinds: {name_some(examples)}. Choose with a "
            f"pattern{'' if None in kinds else ' or format='}, or {rule.READ_AS_THEY_ARE}."
        )
    # Whatever a page such as index.md is called, it is text.
    others = [file for file in match.files if _suffix(file, "format") not in _PAGES]
    rule.refuse_strangers(others, rule.OTHER_NAME)
    rule.refuse_doubles(match.files)
    rule.refuse_holes(match, match.files)


def _not_in_saved_datasets(files: list[File]) -> list[File]:
    """`save_to_disk` lists its files in state.json. Caches and older saves may lie beside them."""
    tables = {file.folder for file in files if file.name.endswith(".arrow")}
    present = {(file.folder, file.name) for file in files}
    listed: dict[str, set[str]] = {}
    for file in files:
        if file.name == "state.json" and file.folder in tables:
            with opened(file) as stream:
                saved = json.load(stream).get("_data_files", [])
            names = listed[file.folder] = {each["filename"] for each in saved}
            if missing := [name for name in names if (file.folder, name) not in present]:
                raise DataError(f"{file.folder}/{min(missing)} is missing. Copy the dataset again.")
    return [file for file in files if file.name not in (listed.get(file.folder) or [file.name])]


def _zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})


def _zip(stream: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names):,} files, not one. Unpack it first")
    return archive.open(names[0])


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gz", "gzip", "bgz"), gzip.open),
    **dict.fromkeys(("zst", "zstd"), _zstd),
    **dict.fromkeys(("xz", "lzma"), lzma.open),
    "bz2": bz2.open,
    "zip": _zip,
}
_SUFFIXES = re.compile(rf"(?:\.(?P<format>\w+))??(?:\.(?P<compression>{'|'.join(COMPRESSIONS)}))?$")


@contextmanager
def opened(
    file: File, compression: str = "", advance: Advance = lambda amount: None
) -> Iterator[io.BufferedReader]:
    """Open a file. Read a compressed one to its end. `advance` is told of each stored byte."""
    try:
        stored = open_filesystem(file.store).open(file.address, "rb")
        with stored, needing_extra("tokenize", f"Reading {file.url}"):
            if compression and _format(file) == "parquet":  # df.parquet.gzip packs only its pages.
                compression = "" if stored.read(4) == b"PAR1" else compression
                stored.seek(0)
            counted = _Counted(stored, advance)
            unpacked = COMPRESSIONS[compression](counted) if compression and file.size else counted
            yield io.BufferedReader(unpacked, READ_SIZE)
            # These two take a later stream that is damaged for the file's end.
            if isinstance(unpacked, bz2.BZ2File | lzma.LZMAFile) and not counted.has_ended:
                raise EOFError("other bytes follow the compressed data. Unpack it first")
    except StreamtokError:
        raise
    except Exception as error:  # Each decompressor and store has exceptions of its own.
        raise StorageError(
            f"Could not read {file.url}: {safe_reason(error, file.store)}. Check that it is whole, "
            "and is what its name says."
        ) from None


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], advance: Advance) -> None:
        self._stream = stream
        self._advance = advance
        self.has_ended = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._advance(count)
        self.has_ended = count == 0
        return count
