"""Checks that opened shards agree with each other, and with what the user said about them."""

import os
import re
from collections import defaultdict

from streamtok.errors import DataError, name_some
from streamtok.formats.base import Claim, Probe, damaged
from streamtok.formats.counts import refuse_lost_shards
from streamtok.formats.options import OpenOptions
from streamtok.formats.raw import refuse_odd_suffixes
from streamtok.formats.shard import Shard
from streamtok.formats.splits import splits_in
from streamtok.storage import File

_TABLES = ("mds", "parquet", "arrow")
_MASKED_BY_SIDECAR = ("olmo", "npy", "datatrove", "megatron", *_TABLES)
_LISTED = ("streamtok", "mds", "litdata")
_NOT_TOKENS = re.compile(
    r"(^|[_.-])(model|weights|optimizer|scheduler|checkpoint|ckpt|embeddings?|tokenizer|vocab"
    r"|offsets|lengths|lens|sizes|index|indices|idx|masks?|meta|metadata|scores)"
    r"([_.-]?\d+|[_-]of)*(\.\w+)?$",
    re.IGNORECASE,
)
_COPY = re.compile(r"( ?\((\d+|copy)\)|( - |[ _-])copy( ?\d+| \(\d+\))?)(?=[./]|$)", re.IGNORECASE)


async def agreed_shards(claimed: Claim, probe: Probe) -> list[Shard]:
    """Return the shards in order, without the empty marker files that lay among them."""
    markers: set[File] = set()
    for match in probe.matches:
        if match.kind != "file":
            found = {file: shards[0] for file in match.files if (shards := claimed.get(file))}
            markers |= _check_source(found, probe.options)
            # Where an index lists the shards, it says which belong.
            loose = {f: s for f, s in found.items() if s.format not in _LISTED and s.url == f.url}
            if probe.options.check_dtype:
                _refuse_strangers([f for f, s in loose.items() if f.size and not s.documents])
            _refuse_links([file for file, s in found.items() if s.num_tokens and s.url == file.url])
            _refuse_copies([file for file, shard in found.items() if shard.format not in _LISTED])
            await refuse_lost_shards(match, loose, probe)
    shards = [shard for file, own in claimed.items() if file not in markers for shard in own]
    _check_arguments([shard for shard in shards if shard.num_tokens], probe.options)
    return shards


def _check_source(found: dict[File, Shard], options: OpenOptions) -> set[File]:
    """Check the files of one folder or pattern, and return those that are mere markers."""
    headerless = {file: s for file, s in found.items() if s.dtype_is_given and not s.documents}
    described = {file: s for file, s in found.items() if not s.dtype_is_given or s.documents}
    folders: defaultdict[str, dict[tuple[str, bool], Shard]] = defaultdict(dict)
    for file, shard in found.items():
        if shard.num_tokens:
            format = "raw" if file in headerless and shard.format == "olmo" else shard.format
            folders[file.folder].setdefault((format, shard.has_mask), shard)
    for kinds in folders.values():
        _check_folder(kinds)
    if not described:
        _check_headerless(headerless)
        if options.check_dtype:
            refuse_odd_suffixes([file for file in headerless if file.size])
        return set()
    suffixes = {_suffix(file) for file in described}
    formats = {shard.format for shard in described.values()}
    for file, shard in headerless.items():
        if file.size == 0 and _suffix(file) in suffixes and shard.format != "datatrove":
            raise damaged(file, "it is empty, unlike the shards around it")
        if file.size and shard.format not in formats:
            raise _mixed(shard, next(iter(described.values())))
    return {file for file in headerless if file.size == 0}


def _check_folder(kinds: dict[tuple[str, bool], Shard]) -> None:
    ((format, _), first), *others = kinds.items()
    for (other_format, _), other in others:
        if other_format != format:
            raise _mixed(first, other)
        if first.format in _MASKED_BY_SIDECAR:
            masked, bare = (first, other) if first.has_mask else (other, first)
            raise DataError(
                f"{masked.url} has a loss mask but {bare.url} has none, so all its tokens would be "
                "trained on. Restore its mask, pass mask=False, or list the files if that is meant."
            )


def _check_headerless(shards: dict[File, Shard]) -> None:
    """Nothing in a raw file says that it is a shard, so look for signs among the names."""
    paths = {file.path for file in shards}
    for file in shards:
        original, _, suffix = file.path.rpartition(".")
        if original in paths and _suffix(file) != "bin":
            raise DataError(
                f"{file.url} may be a copy or a sidecar of the file of that name without "
                f"{'.' + suffix!r}. Choose the shards with a pattern or a list."
            )
    # Any file is valid as bytes.
    unmarked = [
        f.url for f, s in shards.items() if s.dtype.itemsize == 1 and f.size and not _suffix(f)
    ]
    if unmarked and any(_suffix(file) == "bin" for file in shards):
        raise DataError(
            f"{name_some(unmarked)} may be notes or shards: as uint8, any file can be read. Choose "
            "the shards with a pattern such as *.bin, or a list."
        )


def _refuse_strangers(files: list[File]) -> None:
    """Only its name says what a file with no index holds, and any integers pass for tokens."""
    odd = [file for file in files if _NOT_TOKENS.search(file.name)]
    if not odd and any("train" in splits_in(file.name) for file in files):
        folders = {file.folder for file in files if "train" in splits_in(file.name)}
        unnumbered = (f for f in files if f.folder in folders and not re.search(r"\d", f.name))
        odd = [file for file in unnumbered if not splits_in(file.name)]
    if odd and len(odd) < len(files):
        usual = min(set(files) - set(odd), key=lambda file: file.path)
        raise DataError(
            f"By name, {name_some([file.url for file in odd])} may not belong with {usual.url}, "
            "and nothing in such files says what they hold. Choose the shards with a pattern, or "
            "pass a list of the files to read them all."
        )


def _refuse_links(files: list[File]) -> None:
    firsts: dict[tuple[str, int], File] = {}
    for file in files:
        first = firsts.setdefault((file.version, file.size), file)
        # Some mounts give many files one inode, so it takes a link to be sure.
        if first is not file and file.store.is_local and _are_linked(first.path, file.path):
            raise DataError(
                f"{first.url} and {file.url} are links to one file, whose tokens would be trained "
                "on twice an epoch. Choose one with a pattern, or pass a list of the files if "
                "that is meant."
            )


def _refuse_copies(files: list[File]) -> None:
    """Browsers and file managers name a second copy after the first."""
    copies: dict[tuple[str, int], File] = {}
    for file in files:
        original = _COPY.sub("", file.path)
        if original != file.path and file.size:
            copies.setdefault((original, file.size), file)
    for file in files:
        if copy := copies.get((file.path, file.size)):
            raise DataError(
                f"By name and size, {copy.url} is a copy of {file.url}, whose tokens would be "
                "trained on twice an epoch. Remove it, or pass a list of the files that you want."
            )


def _are_linked(one: str, other: str) -> bool:
    is_hard = os.stat(one).st_nlink > 1 and os.path.samefile(one, other)
    return is_hard or os.path.realpath(one) == os.path.realpath(other)


def _check_arguments(shards: list[Shard], options: OpenOptions) -> None:
    if not shards:
        return
    if not any(shard.format in _TABLES for shard in shards):
        index = options.document_index not in (True, "rows") and options.document_index
        named = {"column": options.column, "mask": options.mask, "document_index": index}
        for name, value in named.items():
            if value:
                raise DataError(
                    f"{name}= names a column, but {shards[0].url} is a "
                    f"{shards[0].format} file, which has none. Leave {name} out."
                )
    # Where some files need the dtype, it is not a claim about the others.
    if options.dtype is not None and not any(shard.dtype_is_given for shard in shards):
        for shard in shards:
            if shard.dtype != options.dtype:
                raise DataError(
                    f'dtype="{options.dtype}" was passed, but {shard.url} is a {shard.format} file '
                    f"of {shard.dtype}. Leave dtype out: these files record their own."
                )


def _suffix(file: File) -> str:
    return file.name.rpartition(".")[2] if "." in file.name else ""


def _mixed(one: Shard, other: Shard) -> DataError:
    return DataError(
        f"{one.url} is a {one.format} file and {other.url} a {other.format} one. One may be a copy "
        "of the other, have lost its index, or not be tokens. Choose one kind with a pattern, or "
        "pass a list to read both."
    )
