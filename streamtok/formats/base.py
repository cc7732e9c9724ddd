"""The interface that every format implements, and what formats have in common.

A format that is known by its neighbours has `claim(files, probe)`. It is shown the files that no
earlier format took, and returns those it recognises. One that a JSON file lists has `parse`. One
that is known by its first bytes has `open_file`, which returns None for another's file. A file that
a format recognises but cannot read is an error, so that it is never read as raw tokens.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import anyio
import numpy as np
from numpy.typing import DTypeLike

from streamtok.errors import DataError
from streamtok.formats.layout import Manifest
from streamtok.formats.shard import Shard, StoredArray
from streamtok.limits import MAX_MANIFEST_BYTES
from streamtok.storage import File, Listing, Match
from streamtok.storage.kept import kept_as

HEAD_BYTES = 1024

Claim: TypeAlias = dict[File, list[Shard]]
"""For each file that a format takes, the shards that stand in its place: none for a sidecar."""


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """What the user told `open_corpus` about the files."""

    dtype: np.dtype[Any] | None = None
    column: str | None = None
    mask: str | tuple[str, ...] | Literal[False] | None = None
    document_index: bool | str = True
    cache_dir: Path | None = None
    check_dtype: bool = True
    check_files: bool = True
    vocab_size: int | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    bos_id: int | None = None


class Probe:
    """What a format may consult: the user's arguments, and any file, selected or not."""

    def __init__(self, listing: Listing, matches: list[Match], options: OpenOptions) -> None:
        self.listing = listing
        self.session = listing.session
        self.matches = matches
        self.options = options
        self.named = {file for match in matches if match.kind == "file" for file in match.files}
        """The files that the user named one by one, rather than by a folder or a pattern."""
        self.forbidden: dict[File, list[str]] = {}
        """For a file, the sidecars that the store would neither serve nor call absent."""
        self.decoders = anyio.Semaphore(4)
        """Bounds how many files are decoded at once."""
        self._written: dict[File, Manifest] = {}

    async def beside(self, file: File, name: str) -> File | None:
        """Return the file called `name` in the same folder, if there is one."""
        found = await self.listing.beside(file, name)
        if found is None and (file.store, file.folder, name) in self.listing.forbidden:
            self.forbidden.setdefault(file, []).append(name)
        return found

    async def head(self, file: File) -> bytes:
        return bytes(await self.session.read(file, 0, min(file.size, HEAD_BYTES)))

    async def manifest(self, file: File) -> bytes:
        """Return the whole of a file that describes others, unless it is too large to be one."""
        if file.size > MAX_MANIFEST_BYTES:
            raise damaged(file, f"it is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
        # Never kept on disk: damage on the way here could leave it well formed, and wrong for good.
        return bytes(await self.session.read(kept_as(file, None), 0, file.size))

    async def written(self, file: File) -> Manifest:
        """Return a manifest that `st.write` stored."""
        if file not in self._written:
            self._written[file] = Manifest.decode(file.url, await self.manifest(file))
        return self._written[file]

    async def json(self, file: File) -> Any:
        try:
            return json.loads(await self.manifest(file))
        except (ValueError, RecursionError) as error:
            raise damaged(file, f"it is not JSON ({error})") from error


def damaged(file: File, how: str) -> DataError:
    return DataError(f"{file.url} is damaged or incomplete: {how}. Copy or write it again.")


def orphaned(sidecar: File) -> DataError:
    return DataError(f"{sidecar.url} is a sidecar whose tokens are missing. Copy or choose them.")


def check_size(file: File, expected_bytes: int, source: str) -> None:
    """Raise unless a file is exactly as long as `source`, such as "its header", says."""
    if file.size != expected_bytes:
        raise damaged(file, f"it has {file.size:,} bytes, but {source} implies {expected_bytes:,}")


def contiguous(format: str, file: File, head: bytes, dtype: DTypeLike, start: int = 0) -> Shard:
    """Describe a file that is all tokens from byte `start` on. `head` identifies it."""
    tokens = StoredArray(file, np.dtype(dtype), start)
    return Shard(
        url=file.url,
        format=format,
        dtype=tokens.dtype.newbyteorder("="),
        num_tokens=(file.size - start) // tokens.dtype.itemsize,
        signature=zlib.crc32(head),
        tokens=tokens,
    )
