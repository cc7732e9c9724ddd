"""What `st.write` stores: shards that a manifest describes, so that opening reads none of them.

Shards are trusted only if their manifest is there and the folder agrees with it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Problem
from streamtok.errors import DataError, name_some, printable
from streamtok.formats import manifest_1
from streamtok.formats.base import Claim, Probe, check_rising, check_size, for_each
from streamtok.formats.layout import (
    INDEX_HEADER_BYTES,
    MANIFEST_SUFFIX,
    SHARD_FILE,
    SHARD_KINDS,
    SPAN_BYTES,
    SWAPPING_SUFFIX,
    UNFINISHED_SUFFIX,
    Manifest,
    ShardRecord,
    checksum_key,
    count_spans,
    is_shard_file,
    shard_file,
)
from streamtok.formats.shard import ContiguousShard, InPlace, StoredArray
from streamtok.formats.support.checksums import SpanChecksums
from streamtok.formats.support.kept import KeptColumn
from streamtok.storage import File, Read, Session, Store
from streamtok.storage.files import DeniedError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WrittenShard(ContiguousShard):
    checksums: dict[File, str]
    """The SHA-256 that each of its files was written with."""

    def file_checksums(self) -> dict[File, str]:
        return self.checksums

    def part_checksums(self) -> dict[str, str]:
        by_kind = {file.name.rpartition(".")[2]: sha256 for file, sha256 in self.checksums.items()}
        parts = {"tokens": by_kind["bin"]}
        if self.documents:
            parts["ends"] = by_kind["idx"]
        if self.mask:
            parts["mask"] = by_kind["mask"]
        return parts


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckedShard(WrittenShard):
    """A shard whose every read is checked, so that its files may be touched or copied again."""

    token_checksums: SpanChecksums
    mask_checksums: SpanChecksums | None
    columns: dict[str, KeptColumn]

    @property
    def checks_reads(self) -> bool:
        return True

    @property
    def content_key(self) -> object:
        return [*self.checksums.values()]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        if self.tokens.dtype != self.dtype:
            return None
        size, masks = self.dtype.itemsize, self.mask_checksums
        tokens = await self.token_checksums.stored(session, start * size, stop * size)
        return InPlace(tokens, None if masks is None else await masks.stored(session, start, stop))

    def damage(self, problem: Problem, token: int) -> DataError:
        if problem == Problem.BAD_MASK_SUM and self.mask_checksums is not None:
            return self.mask_checksums.mismatch(token // SPAN_BYTES)
        return self.token_checksums.mismatch(token * self.dtype.itemsize // SPAN_BYTES)

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return await self.token_checksums.reads_into(session, self.tokens.dtype, start, out)

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        if self.mask is None or self.mask_checksums is None:
            return await super().mask_reads(session, start, out)
        return await self.mask_checksums.reads_into(session, out.dtype, start, out)


@dataclass(frozen=True, slots=True)
class _CheckedIndex:
    """Our Megatron index, of which it is enough to read where the documents start."""

    checksums: SpanChecksums
    num_documents: int
    num_tokens: int
    token_bytes: int

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        at = INDEX_HEADER_BYTES + 4 * self.num_documents
        last = min(stop + 1, self.num_documents)
        data = await self.checksums.read(session, at + 8 * min(first + 1, last), at + 8 * last)
        ends = np.append(np.frombuffer(data, "<i8") // self.token_bytes, self.num_tokens)
        check_rising(self.checksums.file, ends, 0, self.num_tokens)
        return ends[: stop - first]


async def claim(files: list[File], probe: Probe) -> Claim:
    groups: defaultdict[tuple[Store, str, str], list[File]] = defaultdict(list)
    for file in files:
        if name := _corpus_name(file.name):
            groups[file.store, file.folder, name].append(file)
    claims = await for_each(lambda key: _claim_corpus(key[2], groups[key], probe), groups)
    await _refuse_manifests_without_shards(probe)
    return {file: shards for taken in claims for file, shards in taken.items()}


def _corpus_name(file_name: str) -> str | None:
    for suffix in (MANIFEST_SUFFIX, UNFINISHED_SUFFIX, SWAPPING_SUFFIX):
        if file_name.endswith(suffix):
            return file_name.removesuffix(suffix)
    parts = SHARD_FILE.fullmatch(file_name)
    return parts["name"] if parts else None


async def _refuse_manifests_without_shards(probe: Probe) -> None:
    """Where a folder holds several names, losing all the shards of one must not go unnoticed."""
    for match in probe.matches:
        if match.kind != "folder":
            continue
        shards = [file for file in match.files if file.name.endswith(".bin")]
        corpora = {(file.folder, _corpus_name(file.name)) for file in shards}
        for file in match.files:
            name = file.name.removesuffix(MANIFEST_SUFFIX)
            if name != file.name and name[:1] != "." and (file.folder, name) not in corpora:
                raise DataError(
                    f"The shards that {file.url} lists are missing. Copy them again, or delete "
                    "the manifest if they were removed on purpose."
                )


async def _claim_corpus(name: str, chosen: list[File], probe: Probe) -> Claim:
    file = await probe.beside(chosen[0], name + MANIFEST_SUFFIX)
    # A store that may not be listed says the same of a missing file as of a forbidden one.
    with contextlib.suppress(DeniedError):
        _refuse_marked(await probe.beside(chosen[0], name + SWAPPING_SUFFIX))
    if file is None:
        await _refuse_leftovers(name, chosen, probe)
        # Other formats take the tokens, and must not take their columns for more.
        columns = {member.name.removesuffix(".bin") + ".columns" for member in chosen}
        return {member: [] for member in chosen if member.name in columns}
    manifest = Manifest.decode(file.url, await probe.manifest(file))
    if manifest.name != name:
        raise DataError(
            f"{file.url} describes files named {printable(repr(manifest.name))}. Give them their "
            "names back, or copy them under a new one with `streamtok convert --name`."
        )
    listed = await probe.listing.folder(file.store, file.folder)
    _check_folder(file, manifest, listed, chosen)

    # A shard stands in the place of its .bin, or failing that of whichever file was chosen.
    places: dict[int, File] = {}
    for member in sorted(chosen, key=lambda member: member.name.endswith(".bin")):
        if parts := SHARD_FILE.fullmatch(member.name):
            places[int(parts["number"])] = member
    places = places or dict.fromkeys(range(len(manifest.shards)), chosen[0])
    shards = await for_each(lambda number: _open_shard(file, manifest, number, probe), places)
    claimed: Claim = {member: [] for member in chosen}
    for place, shard in zip(places.values(), shards, strict=True):
        claimed[place].append(shard)
    return claimed


def _refuse_marked(marker: File | None) -> None:
    if marker is not None:
        raise DataError(
            f"{marker.url} marks a write that was interrupted or is still running, so the corpus "
            "is incomplete. Wait for it, or run the same write again."
        )


async def _refuse_leftovers(name: str, chosen: list[File], probe: Probe) -> None:
    _refuse_marked(await probe.beside(chosen[0], name + UNFINISHED_SUFFIX))
    tokens = next((file for file in chosen if file.name.endswith(".bin")), None)
    if tokens is None:
        return
    stem = tokens.name.removesuffix("bin")
    missing = f"manifest {printable(name)}{MANIFEST_SUFFIX} is missing. Copy that too"
    if mask := await probe.beside(tokens, stem + "mask"):
        raise DataError(f"{mask.url} is a loss mask, but its {missing}.")
    listed = await probe.listing.folder(tokens.store, tokens.folder) or {}
    *checked, table = [listed.get(stem + kind) for kind in SHARD_KINDS]
    # Other tools write files of that name too, but not of that size.
    if table and table.size == 4 * sum(count_spans(file.size) for file in checked if file):
        raise DataError(
            f"{table.url} holds checksums, but their {missing}. Or delete the .crc files, to read "
            "the shards unchecked and without what the manifest recorded."
        )


def _check_folder(
    file: File, manifest: Manifest, listed: dict[str, File] | None, chosen: list[File]
) -> None:
    """Compare all the shards with the manifest, even those not chosen, if they can be listed."""
    expected = manifest.files
    present = listed or {member.name: member for member in chosen}
    if extra := [n for n in present if is_shard_file(n, manifest.name) and n not in expected]:
        raise DataError(
            f"{file.url} does not list {name_some(sorted(extra))}, which may be left from another "
            "corpus. Move that away. To add data, write it under another name."
        )
    for name in expected if listed else ():
        _checked(present.get(name), name, file, expected[name]["bytes"])


def _checked(member: File | None, name: str, manifest_file: File, size: int) -> File:
    if member is None:
        raise DataError(
            f"{manifest_file.url} lists {printable(name)}, which is missing. Copy it again."
        )
    check_size(member, size, manifest_file.url)
    return member


async def _open_shard(file: File, manifest: Manifest, number: int, probe: Probe) -> WrittenShard:
    record = manifest.shards[number]
    members: dict[str, File] = {}
    for kind in SHARD_KINDS:
        if stored := record.files.get(name := shard_file(manifest.name, number, kind)):
            members[kind] = _checked(await probe.beside(file, name), name, file, stored["bytes"])
    use_mask = "mask" in members and probe.options.mask is not False
    if manifest_1.applies(manifest):
        index = manifest_1.document_index(members["idx"], record, manifest.dtype)
        return WrittenShard(documents=index, **_shard_fields(manifest, record, members, use_mask))
    return _checked_shard(manifest, record, members, use_mask)


def _checked_shard(
    manifest: Manifest, record: ShardRecord, members: dict[str, File], use_mask: bool
) -> CheckedShard:
    # Checksums show a change, so a file's time or ETag need not stay the same.
    members = {kind: replace(member, version="") for kind, member in members.items()}
    spans, at = {}, 0
    for kind, member in members.items():
        if kind != "crc":
            key = checksum_key(record.files[member.name]["sha256"])
            spans[kind] = SpanChecksums(member, members["crc"], at, key)
            at += 4 * count_spans(member.size)
    columns, stop = {}, 0
    for column in record.columns:
        start, stop = stop, stop + column["bytes"]
        kinds = frozenset(column["kinds"])
        columns[column["name"]] = KeptColumn(spans["columns"], start, stop, kinds)
    index = None
    if record.num_documents:
        token_bytes = np.dtype(manifest.dtype).itemsize
        index = _CheckedIndex(spans["idx"], record.num_documents, record.num_tokens, token_bytes)
    return CheckedShard(
        documents=index,
        token_checksums=spans["bin"],
        mask_checksums=spans["mask"] if use_mask else None,
        columns=columns,
        **_shard_fields(manifest, record, members, use_mask),
    )


def _shard_fields(
    manifest: Manifest, record: ShardRecord, members: dict[str, File], use_mask: bool
) -> dict[str, Any]:
    """Return what every `WrittenShard` is made with. `members` are its files, by kind."""
    checksums = {member: record.files[member.name]["sha256"] for member in members.values()}
    dtype = np.dtype(manifest.dtype)
    return {
        "url": members["bin"].url,
        "format": "streamtok",
        "dtype": dtype,
        "num_tokens": record.num_tokens,
        "signature": int(checksums[members["bin"]][:8], 16),
        "eos_id": manifest.eos_id,
        "bos_id": manifest.bos_id,
        "tokenizer": manifest.tokenizer,
        "pairs": manifest.pairs,
        "tokens": StoredArray(members["bin"], dtype.newbyteorder("<")),
        "mask": StoredArray(members["mask"], np.dtype(np.uint8)) if use_mask else None,
        "num_trained": record.num_trained if use_mask else None,
        "checksums": checksums,
    }
