"""Decides which format each file is in, opens it as that, and checks that the shards agree."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from streamtok.concurrency import for_each
from streamtok.errors import DataError, StorageError, name_some
from streamtok.formats import raw
from streamtok.formats.base import HEAD_BYTES, Claim, OpenOptions, Probe, damaged
from streamtok.formats.prepacked import as_prepacked
from streamtok.formats.readers import (
    arrow,
    datatrove,
    litdata,
    litgpt,
    llmc,
    manifest,
    mds,
    megatron,
    npy,
    olmo,
)
from streamtok.formats.shard import Shard
from streamtok.formats.support.listed import claim_listed
from streamtok.storage import File

_BY_NEIGHBOURS: tuple[Callable[[list[File], Probe], Awaitable[Claim]], ...] = (
    manifest.claim,
    partial(claim_listed, name="index.json", parsers=[mds.parse, litdata.parse]),
    megatron.claim,
    arrow.claim_saved,
    datatrove.claim,
    olmo.claim,
)
"""Formats known by a manifest or sidecar, in order of precedence. They see all files at once."""

_HEADS_AT_ONCE = 4096
_TABLES = ("mds", "parquet", "arrow")
_TOKEN_SUFFIXES = ("bin", "npy", "tokens", "tok", "raw", "dat")
_MASK = re.compile(r"(\.mask|\.loss|_label_document\.bin|(labels|_mask).*\.npy)$")
_INDEX = re.compile(r"\.(idx|index|csv\.gz)$")
_WITH_SIDECARS = ("raw", "npy", "olmo", "datatrove", "megatron")


async def open_shards(files: list[File], probe: Probe) -> list[Shard]:
    """Open `files` as shards, in the order given, without the empty markers among them."""
    claimed: Claim = {}
    left = files
    for claim in _BY_NEIGHBOURS:
        claimed |= await claim(left, probe)
        left = [file for file in left if file not in claimed]

    async def take(pair: tuple[File, bytearray]) -> None:
        file, head = pair[0], bytes(pair[1])
        shard = await npy.open_file(file, head, probe)
        shard = shard or litgpt.open_file(file, head) or llmc.open_file(file, head)
        shard = shard or await arrow.open_file(file, head, probe)
        claimed[file] = [shard or raw.open_raw(file, head, probe)]

    for start in range(0, len(left), _HEADS_AT_ONCE):
        group = left[start : start + _HEADS_AT_ONCE]
        heads = await probe.session.read_many([(f, 0, min(f.size, HEAD_BYTES)) for f in group])
        await for_each(take, zip(group, heads, strict=True))
    _refuse_forbidden_sidecars(claimed, probe)
    claimed |= await litgpt.mask_filling(claimed, probe)
    markers: set[File] = set()
    for match in probe.matches:
        if match.kind != "file" and probe.options.check_files:
            found = {file: shards[0] for file in match.files if (shards := claimed.get(file))}
            markers |= _check_source(found)
    shards = [shard for file in files if file not in markers for shard in claimed[file]]
    _check_arguments([shard for shard in shards if shard.num_tokens], probe.options)
    return await as_prepacked(shards, probe)


def _check_source(found: dict[File, Shard]) -> set[File]:
    """Check the files of one folder or pattern, and return those that are mere markers."""
    bare = {file for file, shard in found.items() if shard.dtype_is_given and not shard.documents}
    described = {shard.format: shard for file, shard in found.items() if file not in bare}
    suffixes = {_suffix(file) for file in found if file not in bare}
    firsts: dict[str, Shard] = {}
    for file, shard in found.items():
        if shard.num_tokens and _kind(firsts.setdefault(file.folder, shard)) != _kind(shard):
            raise _mixed(firsts[file.folder], shard)
        if file in bare and file.size and described and shard.format not in described:
            raise _mixed(next(iter(described.values())), shard)
        if not file.size and _kind(shard) == "raw file" and _suffix(file) in suffixes:
            raise damaged(file, "it is empty, unlike the shards around it")
    if not described:
        _refuse_odd_suffixes([file for file in found if file.size])
    return {file for file in bare if described and not file.size}


def _kind(shard: Shard) -> str:
    is_raw = shard.format == "olmo" and shard.dtype_is_given and not shard.documents
    # Our manifest says which shards have a mask, so none can have been lost.
    has_mask = shard.stores_mask and shard.format != "streamtok"
    return f"{'raw' if is_raw else shard.format} file{' with a mask' if has_mask else ''}"


def _mixed(one: Shard, other: Shard) -> DataError:
    return DataError(
        f"{one.url} is a {_kind(one)} and {other.url} a {_kind(other)}. One may be a copy, have "
        "lost its index or mask, or not be tokens. Choose one with a pattern, or both in a list."
    )


def _refuse_odd_suffixes(files: list[File]) -> None:
    """Refuse raw files that are not named alike: offsets, weights or notes pass for tokens."""
    kinds = {file: re.sub("[0-9]+", "0", _suffix(file).lower()) for file in files}
    usual = next((file for file in files if kinds[file] in _TOKEN_SUFFIXES), None)
    alike = _TOKEN_SUFFIXES if usual else [*kinds.values()][:1]
    if odd := [file.url for file in files if kinds[file] not in alike]:
        raise DataError(
            f"{name_some(odd)} may not be tokens: {(usual or files[0]).url} has another suffix. "
            "Choose the shards with a pattern or a list, or pass check_files=False to read all."
        )


def _check_arguments(shards: list[Shard], options: OpenOptions) -> None:
    index = options.document_index not in (True, "rows") and options.document_index
    named = {"column": options.column, "mask": options.mask, "document_index": index}
    name = next((name for name, value in named.items() if value), None)
    if name and shards and not any(shard.format in _TABLES for shard in shards):
        raise DataError(f"{name}= names a column, but {shards[0].url} has none. Leave {name} out.")
    other = next((shard for shard in shards if shard.dtype != options.dtype), None)
    # Where some files need the dtype, it is not a claim about the others.
    if other and options.dtype is not None and not any(shard.dtype_is_given for shard in shards):
        raise DataError(f"{other.url} is a {other.format} file of {other.dtype}. Leave dtype out.")


def _suffix(file: File) -> str:
    return file.name.rpartition(".")[2] if "." in file.name else ""


def _refuse_forbidden_sidecars(claimed: Claim, probe: Probe) -> None:
    """A mask or index that the store forbids may well exist, so it does not count as absent."""
    for file, names in probe.forbidden.items():
        shards = claimed.get(file)
        if shards is not None and not any(shard.format in _WITH_SIDECARS for shard in shards):
            continue
        needed: dict[str, str] = {}  # For each sidecar, the argument that does without it.
        if probe.options.mask is not False and not any(s.has_mask for s in shards or ()):
            needed |= dict.fromkeys(filter(_MASK.search, names), "mask=False")
        if probe.options.document_index and not any(s.documents for s in shards or ()):
            needed |= dict.fromkeys(filter(_INDEX.search, names), "document_index=False")
        if needed:
            raise StorageError(
                f"The store denies access (HTTP 401 or 403) to {name_some(sorted(needed))} beside "
                f"{file.url}. Get access to that, or the right to list the folder. If there is no "
                f"such file, pass open_corpus {', '.join(dict.fromkeys(needed.values()))}."
            )
