"""Checks that opened shards agree with each other, and with what the user said about them."""

import re

from streamtok.errors import DataError
from streamtok.formats.base import Claim, Probe, damaged
from streamtok.formats.options import OpenOptions
from streamtok.formats.shard import Shard
from streamtok.storage import File

_TABLES = ("mds", "parquet", "arrow")
_TOKEN_SUFFIXES = ("bin", "npy", "tokens", "tok", "raw", "dat")


def agreed_shards(claimed: Claim, probe: Probe) -> list[Shard]:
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
    bare = {file for file, shard in found.items() if shard.dtype_is_given and not shard.documents}
    described = {shard.format: file for file, shard in found.items() if file not in bare}
    suffixes = {_suffix(file) for file in found if file not in bare}
    firsts: dict[str | None, tuple[File, str]] = {}
    for file, shard in found.items():
        format = "raw" if file in bare and shard.format == "olmo" else shard.format
        # Our manifest says which shards have masks, and only lit-gpt's last files get one.
        has_mask = shard.stores_mask and format != "streamtok"
        kinds: dict[str | None, str] = {file.folder: f"a {format} file" + " with a mask" * has_mask}
        if file in bare and not described:  # Offsets, weights or notes would pass for tokens.
            suffix = re.sub("[0-9]+", "0", _suffix(file).lower())
            kinds[None] = "named as tokens are" if suffix in _TOKEN_SUFFIXES else f"*.{suffix}"
        elif file in bare and file.size and shard.format not in described:
            other_format, other = next(iter(described.items()))
            raise _unlike((other, f"a {other_format} file"), (file, kinds[file.folder]))
        elif file in bare and not file.size and _suffix(file) in suffixes and format == "raw":
            raise damaged(file, "it is empty, unlike the shards around it")
        for among, kind in kinds.items() if shard.num_tokens else ():
            if firsts.setdefault(among, (file, kind))[1] != kind:
                raise _unlike(firsts[among], (file, kind))
    return {file for file in bare if described and not file.size}


def _unlike(*kinds: tuple[File, str]) -> DataError:
    one, other = (f"{file.url} is {kind}" for file, kind in kinds)
    return DataError(
        f"{one} and {other}. One may be a copy of the other, have lost its index or mask, or not "
        "be tokens. Choose one kind with a pattern, or pass a list or check_files=False to read "
        "both."
    )


def _check_arguments(shards: list[Shard], options: OpenOptions) -> None:
    index = options.document_index not in (True, "rows") and options.document_index
    named = {"column": options.column, "mask": options.mask, "document_index": index}
    name = next((name for name, value in named.items() if value), None)
    if name and shards and not any(shard.format in _TABLES for shard in shards):
        raise DataError(
            f"{name}= names a column, but {shards[0].url} is a {shards[0].format} file, which has "
            f"none. Leave {name} out."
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
