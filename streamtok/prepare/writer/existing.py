"""What a write would replace. Only files that a manifest lists are ever replaced or removed."""

from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile

from streamtok.errors import DataError, name_some
from streamtok.formats import manifest_1
from streamtok.formats.layout import (
    MANIFEST_SUFFIX,
    SHARD_KINDS,
    Manifest,
    NewerManifestError,
    is_shard_file,
    shard_file,
)
from streamtok.prepare.writer.folders import Folder


@dataclass(frozen=True)
class Existing:
    files: list[str]
    """The corpus's files, with its manifest last. Empty if there is no such corpus."""
    data: bytes | None
    """Its manifest as stored."""
    manifest: Manifest | None


def find_existing(folder: Folder, name: str, listed: dict[str, int]) -> Existing:
    """Describe the corpus of this name, given the folder's files. Refuse any that is in the way."""
    manifest_file = name + MANIFEST_SUFFIX
    data = folder.read(manifest_file) if manifest_file in listed else None
    manifest = None if data is None else _decoded(folder.url(manifest_file), data)
    shard_files: list[str] = []
    if manifest and manifest.name == name:
        shard_files = [*manifest.files]
    elif data is not None:  # A damaged manifest still shows whose shards these are.
        numbers = takewhile(lambda number: shard_file(name, number, "bin") in listed, count())
        shard_files = [shard_file(name, number, kind) for number in numbers for kind in SHARD_KINDS]
    if others := sorted({file for file in listed if is_shard_file(file, name)} - set(shard_files)):
        raise DataError(
            f"{folder.url()} already holds {name_some(others, 3)}, which would pass for part of "
            f"{name!r} but which no manifest lists. Choose another folder or name, or move that "
            "away: overwriting replaces only what streamtok wrote."
        )
    files = [file for file in (*shard_files, manifest_file) if file in listed]
    return Existing(files, data, manifest)


def left_behind(folder: Folder, first: Manifest, names: list[str]) -> list[str]:
    """Return the splits that were written along with `first`, and that `names` do not replace."""
    if manifest_1.applies(first):
        manifest_1.refuse_possible_companion(folder.url(), first, names, partial(_find, folder))
    others = {name: _find(folder, name) for name in first.companions if name not in names}
    return [
        name for name, other in others.items() if other and other.checksum == first.companions[name]
    ]


def _find(folder: Folder, name: str) -> Manifest | None:
    data = folder.read(name + MANIFEST_SUFFIX)
    return None if data is None else _decoded(folder.url(name + MANIFEST_SUFFIX), data)


def _decoded(url: str, data: bytes) -> Manifest | None:
    try:
        return Manifest.decode(url, data)
    except NewerManifestError:
        raise
    except DataError:
        return None
