"""What `st.write` stores: shards that a manifest describes, so that opening reads none of them.

Shards are trusted only if their manifest is there and the folder agrees with it.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from streamtok.concurrency import for_each
from streamtok.errors import DataError, name_some, printable
from streamtok.formats import layout
from streamtok.formats.base import Claim, Probe, check_size
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_FILE, Manifest, ShardRecord
from streamtok.formats.readers.megatron import MegatronIndex
from streamtok.formats.shard import BYTE, Array, DocumentIndex, KeptColumn, Shard, StoredArray
from streamtok.formats.support.checksums import CheckedArray
from streamtok.formats.support.indexes import StoredEnds
from streamtok.storage import File, Store

_MARKERS = (layout.SWAPPING_SUFFIX, layout.UNFINISHED_SUFFIX)


async def claim(files: list[File], probe: Probe) -> Claim:
    groups: defaultdict[tuple[Store, str, str], list[File]] = defaultdict(list)
    for file in files:
        if name := _corpus_name(file.name):
            groups[file.store, file.folder, name].append(file)
    claims = await for_each(lambda key: _claim_corpus(key[2], groups[key], probe), groups)
    # Where a folder holds several names, losing all the shards of one must not go unnoticed.
    seen = [file for match in probe.matches if match.kind == "folder" for file in match.files]
    filled = {(file.folder, _corpus_name(file.name)) for file in seen if file.name.endswith(".bin")}
    for file in seen:
        name = file.name.removesuffix(MANIFEST_SUFFIX)
        if name != file.name and name[:1] != "." and (file.folder, name) not in filled:
            raise DataError(f"Shards that {file.url} lists are missing. Copy them, or delete it.")
    return {file: shards for taken in claims for file, shards in taken.items()}


def _corpus_name(file_name: str) -> str | None:
    for suffix in (MANIFEST_SUFFIX, *_MARKERS):
        if file_name.endswith(suffix):
            return file_name.removesuffix(suffix)
    parts = SHARD_FILE.fullmatch(file_name)
    return parts["name"] if parts else None


async def _claim_corpus(name: str, chosen: list[File], probe: Probe) -> Claim:
    file = await probe.beside(chosen[0], name + MANIFEST_SUFFIX)
    for suffix in [layout.SWAPPING_SUFFIX] if file else _MARKERS:
        if marker := await probe.beside(chosen[0], name + suffix):
            raise DataError(
                f"{marker.url} marks a write that was interrupted or is still running, so the "
                "corpus is incomplete. Wait for it, or run the same write again."
            )
    if file is None:
        tokens = next((member for member in chosen if member.name.endswith(".bin")), None)
        for kind in ("mask", "crc"):
            if tokens and (sidecar := await probe.beside(tokens, tokens.name[:-3] + kind)):
                raise DataError(
                    f"{sidecar.url} is there, but the manifest {printable(name)}{MANIFEST_SUFFIX} "
                    "is missing. Copy that too. Or delete the .crc and .mask files, to read the "
                    "shards unchecked, with no mask and without what the manifest recorded."
                )
        # Other formats take the tokens, and must not take their columns for more.
        columns = {member.name.removesuffix(".bin") + ".columns" for member in chosen}
        return {member: [] for member in chosen if member.name in columns}
    manifest = await probe.written(file)
    if manifest.name != name:
        raise DataError(
            f"{file.url} describes files named {manifest.name!r}. Give them their "
            "names back, or copy them under a new one with `streamtok convert --name`."
        )

    # All the shards are compared with the manifest, even those not chosen, if they can be listed.
    listed, expected = await probe.listing.folder(file.store, file.folder), manifest.files
    present = listed or [member.name for member in chosen]
    if extra := [n for n in present if layout.is_shard_file(n, name) and n not in expected]:
        raise DataError(
            f"{file.url} does not list {name_some(sorted(extra))}, which may be left from another "
            "corpus. Move that away. To add data, write it under another name."
        )
    for record in manifest.shards if listed else ():
        await _members(file, record, probe)

    # A shard stands in the place of its .bin, or failing that of whichever file was chosen.
    places: dict[int, File] = {}
    for member in sorted(chosen, key=lambda member: member.name.endswith(".bin")):
        if parts := SHARD_FILE.fullmatch(member.name):
            places[int(parts["number"])] = member
    places = places or dict.fromkeys(range(len(manifest.shards)), chosen[0])
    shards = await for_each(lambda n: _open(file, manifest, manifest.shards[n], probe), places)
    claimed: Claim = {member: [] for member in chosen}
    for place, shard in zip(places.values(), shards, strict=True):
        claimed[place].append(shard)
    return claimed


async def _members(file: File, record: ShardRecord, probe: Probe) -> dict[str, File]:
    """Return a shard's files by kind. `file` is its manifest."""
    members = {}
    for name, stored in record.files.items():
        if (member := await probe.beside(file, name)) is None:
            raise DataError(f"{file.url} lists {printable(name)}, which is missing. Copy it again.")
        check_size(member, stored["bytes"], file.url)
        members[name.rpartition(".")[2]] = member
    return {kind: members[kind] for kind in layout.SHARD_KINDS if kind in members}


async def _open(file: File, manifest: Manifest, record: ShardRecord, probe: Probe) -> Shard:
    members, dtype = await _members(file, record, probe), np.dtype(manifest.dtype)
    sha256s = {kind: record.files[member.name]["sha256"] for kind, member in members.items()}
    is_checked = "crc" in members  # Version 1 had none.
    if is_checked:  # Checksums show a change, so a file's time or ETag need not stay the same.
        members = {kind: replace(member, version="") for kind, member in members.items()}

    def array(kind: str, dtype: np.dtype[np.generic] = BYTE, skip_bytes: int = 0) -> Array:
        if not is_checked:
            return StoredArray(members[kind], dtype, skip_bytes)
        before = [*members.values()][: [*members].index(kind)]
        at = 4 * sum(layout.count_spans(member.size) for member in before)
        member, key = members[kind], layout.checksum_key(sha256s[kind])
        return CheckedArray(member, dtype, member.size, members["crc"], at, key, skip_bytes)

    parts, mask, columns, stop = {"tokens": sha256s["bin"]}, None, {}, 0
    index: DocumentIndex | None = None
    if count := record.num_documents:
        index = MegatronIndex(members["idx"], count, count, record.num_tokens, dtype.itemsize)
        if is_checked:  # Then it is enough to read where documents start, from the second on.
            ends = array("idx", np.dtype("<i8"), layout.INDEX_HEADER_BYTES + 4 * count + 8)
            index = StoredEnds(members["idx"], ends, count, record.num_tokens, unit=dtype.itemsize)
        parts |= {"ends": sha256s["idx"]} if probe.options.document_index else {}
    if "mask" in members and probe.options.mask is not False:
        mask, parts["mask"] = array("mask"), sha256s["mask"]
    for column in record.columns:
        start, stop = stop, stop + column["bytes"]
        kinds = frozenset(column["kinds"])
        columns[column["name"]] = KeptColumn(array("columns"), start, stop, kinds)
    return Shard(
        url=members["bin"].url,
        format="streamtok",
        dtype=dtype,
        num_tokens=record.num_tokens,
        signature=int(sha256s["bin"][:8], 16),
        documents=index,
        eos_id=manifest.eos_id,
        bos_id=manifest.bos_id,
        tokenizer=manifest.tokenizer,
        pairs=manifest.pairs,
        num_trained=record.num_trained if mask else None,
        checks_reads=is_checked,
        content_key=[*sha256s.values()] if is_checked else None,
        sha256s={members[kind]: sha256 for kind, sha256 in sha256s.items()},
        part_sums=parts,
        tokens=array("bin", dtype.newbyteorder("<")),
        mask=mask,
        columns=columns,
    )
