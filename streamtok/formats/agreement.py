"""Checks that opened shards agree with each other, and with what the user said about them."""

import re
from collections import defaultdict

from streamtok.errors import DataError, name_some
from streamtok.formats.base import Claim, Probe, damaged
from streamtok.formats.options import OpenOptions
from streamtok.formats.shard import Shard
from streamtok.storage import File

_TABLES = ("mds", "parquet", "arrow")
_MASKED_BY_SIDECAR = ("olmo", "npy", "datatrove", "megatron", *_TABLES)
_TOKEN_SUFFIXES = ("bin", "npy", "tokens", "tok", "raw", "dat")


async def agreed_shards(claimed: Claim, probe: Probe) -> list[Shard]:
    """Return the shards in order, without the empty marker files that lay among them."""
    markers: set[File] = set()
    for match in probe.matches:
        if match.kind != "file" and probe.options.check_files:
            found = {file: shards[0] for file in match.files if (shards := claimed.get(file))}
            markers |= _check_source(found)
    shards = [shard for file in claimed if file not in markers for shard in claimed[file]]
    _check_arguments([shard for shard in shards if shard.num_tokens], probe.options)
    return shards


def _check_source(found: dict[File, Shard]) -> set[File]:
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
        _refuse_odd_suffixes([file for file in headerless if file.size])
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


def _refuse_odd_suffixes(files: list[File]) -> None:
    """Refuse raw files that are not named alike: offsets, weights or notes pass for tokens."""
    kinds: defaultdict[str, list[File]] = defaultdict(list)
    for file in files:
        suffix = re.sub("[0-9]+", "0", _suffix(file).lower())
        kinds["tokens" if suffix in _TOKEN_SUFFIXES else suffix].append(file)
    if len(kinds) > 1:
        usual = kinds.pop(max(kinds, key=lambda kind: (kind == "tokens", len(kinds[kind]))))
        odd = [file.url for others in kinds.values() for file in others]
        raise DataError(
            f"{name_some(odd)} may not be tokens: the suffix differs from that of {usual[0].url}, "
            "and nothing in a raw file says what it holds. Choose the shards with a pattern or a "
            "list, or pass check_files=False to read them all."
        )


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
