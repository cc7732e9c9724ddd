"""Checksums of whole files that came with a corpus: in our manifest, Mosaic's index or a list."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from streamtok.concurrency import for_each, in_thread
from streamtok.errors import DataError, needing_extra
from streamtok.formats import OpenOptions, Probe, Shard
from streamtok.storage import File, Listing, Session
from streamtok.storage.kept import forget

_READ_BYTES = 16 << 20
_LISTS = re.compile(r"(?i)(MD5|SHA256)SUMS(\.txt)?|.+\.(md5|sha256)")
_LINE = re.compile(r"(?im)^([0-9a-f]{32}|[0-9a-f]{64})(?:[ \t]+\*?(?:\./)?(.+?))?\r?$")


class Digest(NamedTuple):
    file: File
    algorithm: str
    expected: str
    origin: str
    """Where it is recorded."""

    async def check(self, session: Session) -> None:
        if self.algorithm.startswith("xxh"):
            with needing_extra("mds", f"Checking {self.file.url}"):
                import xxhash
            digest = getattr(xxhash, self.algorithm)()
        else:
            digest = hashlib.new(self.algorithm, usedforsecurity=False)
        for start in range(0, self.file.size, _READ_BYTES):
            data = await session.read(self.file, start, min(self.file.size, start + _READ_BYTES))
            await in_thread(partial(digest.update, data))
        if digest.hexdigest() != self.expected.lower():
            forget(self.file, 0, self.file.size)
            checksum = f"{self.algorithm} checksum in {self.origin}"
            raise DataError(f"{self.file.url} does not match its {checksum}. Copy it again.")


async def find_digests(shards: Sequence[Shard], session: Session) -> list[list[Digest]]:
    """Return, for each shard, a checksum for each of its files that has one."""
    probe = Probe(Listing(session), [], OpenOptions())
    others = [shard for shard in shards if not shard.sha256s]
    folders = {(f.store, f.folder): (f, s.format) for s in others for f in s.source_files()}
    found = await for_each(lambda example: _beside(probe, *example), folders.values())
    by_folder = dict(zip(folders, found, strict=True))

    def digests(shard: Shard) -> list[Digest]:
        if recorded := shard.sha256s:
            return [Digest(file, "sha256", recorded[file], "the manifest") for file in recorded]
        claims = {f: by_folder[f.store, f.folder].get(f.name) for f in shard.source_files()}
        return [Digest(file, *claim) for file, claim in claims.items() if claim]

    return [digests(shard) for shard in shards]


async def _beside(probe: Probe, example: File, format: str) -> dict[str, tuple[str, str, str]]:
    """Return the algorithm, checksum and origin that a file's folder records for each name."""
    claims = {}
    neighbours = await probe.listing.folder(example.store, example.folder) or {}
    for listing in (file for name, file in neighbours.items() if _LISTS.fullmatch(name)):
        text = (await probe.manifest(listing)).decode("utf-8-sig", "replace")
        unnamed = listing.name.rpartition(".")[0]  # a.bin.md5 may hold a bare checksum.
        for value, name in _LINE.findall(text):
            claims[name or unnamed] = "md5" if len(value) == 32 else "sha256", value, listing.url
    if format == "mds" and (index := await probe.beside(example, "index.json")):
        for shard in (await probe.json(index)).get("shards", []):
            for form in filter(None, (shard.get("raw_data"), shard.get("zip_data"))):
                for algorithm, value in (form.get("hashes") or {}).items():
                    claims[form["basename"]] = algorithm, value, index.url
    return claims
