"""Checksums of whole files that came with a corpus: in our manifest, Mosaic's index or a list."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from streamtok.concurrency import in_thread
from streamtok.errors import DataError
from streamtok.formats import OpenOptions, Probe, Shard
from streamtok.formats.base import for_each
from streamtok.formats.support.decoding import require
from streamtok.storage import File, Listing, Session
from streamtok.storage.files import DeniedError
from streamtok.storage.kept import forget

_READ_BYTES = 16 << 20
_LISTS = re.compile(r"(MD5|SHA\d+)SUMS(\.txt)?|.+\.(md5|sha1|sha256|sha512)", re.IGNORECASE)
_LINE = re.compile(r"^([0-9a-fA-F]{32,128})(?:[ \t]+\*?(?:\./)?(.+?))?\r?$", re.MULTILINE)
_BY_DIGITS = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}
_XXHASHES = ("xxh32", "xxh64", "xxh128", "xxh3_64", "xxh3_128")


class Digest(NamedTuple):
    file: File
    algorithm: str
    expected: str
    origin: str
    """Where it is recorded."""

    def mismatch(self) -> DataError:
        return DataError(
            f"{self.file.url} does not match its {self.algorithm} checksum in {self.origin}, so "
            "it is damaged or was changed. Copy it again."
        )

    async def matches(self, session: Session) -> bool:
        if self.algorithm in _XXHASHES:
            digest = getattr(require("xxhash", "mds", self.file), self.algorithm)()
        else:
            digest = hashlib.new(self.algorithm, usedforsecurity=False)
        for start in range(0, self.file.size, _READ_BYTES):
            data = await session.read(self.file, start, min(self.file.size, start + _READ_BYTES))
            await in_thread(partial(digest.update, data))
        is_match = digest.hexdigest() == self.expected.lower()
        if not is_match:
            forget(self.file, 0, self.file.size)
        return is_match


async def find_digests(shards: Sequence[Shard], session: Session) -> list[list[Digest]]:
    """Return, for each shard, a checksum for each of its files that has one."""
    probe = Probe(Listing(session), [], OpenOptions())
    sources = [[] if shard.file_checksums() else shard.source_files() for shard in shards]
    folders: defaultdict[object, dict[str, File]] = defaultdict(dict)
    for file in (file for files in sources for file in files):
        folders[file.store, file.folder][file.name] = file
    is_mds = any(shard.format == "mds" for shard in shards)
    found = await for_each(partial(_in_folder, probe, is_mds), folders.values())
    by_file = {digest.file: digest for digests in found for digest in digests}
    for shard in shards:
        for file, sha256 in shard.file_checksums().items():
            by_file[file] = Digest(file, "sha256", sha256, "the manifest")
    return [
        [by_file[file] for file in shard.file_checksums() or files if file in by_file]
        for shard, files in zip(shards, sources, strict=True)
    ]


async def _in_folder(probe: Probe, is_mds: bool, files: dict[str, File]) -> list[Digest]:
    example = next(iter(files.values()))
    claims: list[tuple[str, str, str, File]] = []
    neighbours = await probe.listing.folder(example.store, example.folder) or {}
    for listing in (file for name, file in neighbours.items() if _LISTS.fullmatch(name)):
        text = (await probe.manifest(listing)).decode("utf-8-sig", "replace")
        unnamed = listing.name.rpartition(".")[0]  # a.bin.md5 may hold a bare checksum.
        claims += [
            (name or unnamed, _BY_DIGITS[len(value)], value, listing)
            for value, name in _LINE.findall(text)
            if len(value) in _BY_DIGITS
        ]
    with suppress(DeniedError):
        if is_mds and (index := await probe.beside(example, "index.json")):
            claims += [(*claim, index) for claim in _mosaic_hashes(await probe.json(index))]
    return [
        Digest(files[name], algorithm, value, origin.url)
        for name, algorithm, value, origin in claims
        if name in files
    ]


def _mosaic_hashes(index: Any) -> Iterator[tuple[str, str, str]]:
    for shard in index.get("shards", []):
        for form in filter(None, (shard.get("raw_data"), shard.get("zip_data"))):
            for algorithm, value in (form.get("hashes") or {}).items():
                if algorithm in (*hashlib.algorithms_guaranteed, *_XXHASHES):
                    yield form["basename"], algorithm, value
