"""What `st.write` stores: shards that a manifest describes, so that opening reads none of them.

Shards are trusted only if their manifest is there and the folder agrees with it.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from streamtok.errors import DataError, name_some, printable
from streamtok.formats.base import Claim, Probe, check_size, for_each
from streamtok.formats.layout import (
    INDEX_HEADER_BYTES,
    MANIFEST_SUFFIX,
    SHARD_FILE,
    UNFINISHED_SUFFIX,
    Manifest,
    is_shard_file,
    shard_file,
)
from streamtok.formats.readers.megatron import MegatronIndex
from streamtok.formats.shard import ContiguousShard, StoredArray
from streamtok.storage import File, Store


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WrittenShard(ContiguousShard):
    checksums: dict[File, str]
    """The SHA-256 that each of its files was written with."""
    tokenizer: dict[str, object] | None = None


async def claim(files: list[File], probe: Probe) -> Claim:
    groups: defaultdict[tuple[Store, str, str], list[File]] = defaultdict(list)
    for file in files:
        if name := _corpus_name(file.name):
            groups[file.store, file.folder, name].append(file)
    await _refuse_manifests_without_shards(probe)
    claims = await for_each(lambda key: _claim_corpus(key[2], groups[key], probe), groups)
    return {file: shards for taken in claims for file, shards in taken.items()}


def _corpus_name(file_name: str) -> str | None:
    for suffix in (MANIFEST_SUFFIX, UNFINISHED_SUFFIX):
        if file_name.endswith(suffix):
            return file_name.removesuffix(suffix)
    parts = SHARD_FILE.fullmatch(file_name)
    return parts["name"] if parts else None


async def _refuse_manifests_without_shards(probe: Probe) -> None:
    """Where a folder holds several names, losing all the shards of one must not go unnoticed."""
    for match in probe.matches:
        names = {(f.folder, _corpus_name(f.name)) for f in match.files if f.name.endswith(".bin")}
        for file in match.files if match.kind == "folder" else ():
            name = file.name.removesuffix(MANIFEST_SUFFIX)
            if name != file.name and name[:1] != "." and (file.folder, name) not in names:
                raise DataError(
                    f"The shards that {file.url} lists are missing. Copy them again, or delete "
                    "the manifest if they were removed on purpose."
                )


async def _claim_corpus(name: str, chosen: list[File], probe: Probe) -> Claim:
    file = await probe.beside(chosen[0], name + MANIFEST_SUFFIX)
    if file is None:
        await _refuse_leftovers(name, chosen, probe)
        return {}
    manifest, _ = Manifest.decode(file.url, await probe.manifest(file))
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


async def _refuse_leftovers(name: str, chosen: list[File], probe: Probe) -> None:
    if marker := await probe.beside(chosen[0], name + UNFINISHED_SUFFIX):
        raise DataError(
            f"{marker.url} marks a write that was interrupted or is still running, so the corpus "
            "is incomplete. Wait for it, or run the same write again."
        )
    tokens = next((file for file in chosen if file.name.endswith(".bin")), None)
    if tokens and (mask := await probe.beside(tokens, tokens.name.removesuffix("bin") + "mask")):
        raise DataError(
            f"{mask.url} is a loss mask, but its manifest {printable(name)}{MANIFEST_SUFFIX} is "
            "missing. Copy that too."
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
    members = {
        name: _checked(await probe.beside(file, name), name, file, expected["bytes"])
        for name, expected in record.files.items()
    }
    tokens, index = (members[shard_file(manifest.name, number, kind)] for kind in ("bin", "idx"))
    mask = members.get(shard_file(manifest.name, number, "mask"))
    dtype = np.dtype(manifest.dtype)
    documents = None
    if record.num_documents is not None:
        documents = MegatronIndex(
            file=index,
            num_tokens=record.num_tokens,
            num_sequences=record.num_documents,
            num_documents=record.num_documents,
            token_bytes=dtype.itemsize,
            lengths_at=INDEX_HEADER_BYTES,
            starts_at=INDEX_HEADER_BYTES + 4 * record.num_documents,
            documents_at=None,
        )
    use_mask = probe.options.mask is not False
    return WrittenShard(
        url=tokens.url,
        format="streamtok",
        dtype=dtype,
        num_tokens=record.num_tokens,
        signature=int(record.files[tokens.name]["sha256"][:8], 16),
        documents=documents,
        eos_id=manifest.eos_id,
        bos_id=manifest.bos_id,
        tokenizer=manifest.tokenizer,
        tokens=StoredArray(tokens, dtype.newbyteorder("<")),
        mask=StoredArray(mask, np.dtype(np.uint8)) if mask and use_mask else None,
        checksums={members[name]: expected["sha256"] for name, expected in record.files.items()},
    )
