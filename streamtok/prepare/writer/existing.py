"""The corpora that a folder already holds, and which of its files a write may replace."""

from itertools import count, takewhile
from typing import Any

from streamtok.errors import DataError, name_some
from streamtok.formats import layout
from streamtok.formats.layout import MANIFEST_SUFFIX, SHARD_KINDS, Manifest, shard_file
from streamtok.prepare.writer.folders import Folder


def to_replace(
    folder: Folder, names: list[str], overwrite: bool, *, with_companions: bool
) -> dict[str, bytes | None]:
    """Return the manifest that each name has, then those of the splits written along with them."""
    listed = folder.files()
    files = [file for name in names for file in files_of(folder, name, listed)]
    if files and not overwrite:
        raise DataError(
            f"{folder.url()} already holds {name_some(files, 3)}. Choose another folder or name, "
            "or replace it with overwrite=True."
        )
    if with_companions and (first := read_manifest(folder, names[0])):
        # Version 1 recorded no companions.
        val = read_manifest(folder, "val") if first.version == 1 and "val" not in names else None
        if val and val.version == 1 and val.tokenizer and val.tokenizer == first.tokenizer:
            raise DataError(
                f"{folder.url()} also holds 'val', whose files do not say whether it was held out "
                "from the data that is replaced. Write both again, or move it away meanwhile."
            )
        for name, checksum in first.companions.items():
            if (other := read_manifest(folder, name)) and other.checksum == checksum:
                names = [*names, name]
    return {name: folder.read(name + MANIFEST_SUFFIX) for name in names}


def files_of(folder: Folder, name: str, listed: dict[str, int]) -> list[str]:
    """Return this corpus's files, which alone may be replaced. Refuse any other in the way."""
    manifest = read_manifest(folder, name)
    ours: list[str] = []
    if manifest and manifest.name == name:
        ours = [*manifest.files]
    elif name + MANIFEST_SUFFIX in listed:  # A damaged manifest still shows whose shards these are.
        numbers = takewhile(lambda number: shard_file(name, number, "bin") in listed, count())
        ours = [shard_file(name, number, kind) for number in numbers for kind in SHARD_KINDS]
    if others := sorted({file for file in listed if layout.is_shard_file(file, name)} - set(ours)):
        raise DataError(
            f"{folder.url()} already holds {name_some(others, 3)}, which no manifest lists. It "
            f"would pass for part of {name!r}, so move it away, or choose another folder or name."
        )
    return [file for file in (*ours, name + MANIFEST_SUFFIX) if file in listed]


def read_manifest(folder: Folder, name: str) -> Manifest | None:
    """Return None if it is missing or damaged."""
    file = name + MANIFEST_SUFFIX
    try:
        return Manifest.decode(folder.url(file), folder.read(file) or b"")
    except layout.NewerManifestError:
        raise
    except DataError:
        return None


def summary(manifest: Manifest) -> dict[str, Any]:
    trained = [shard.num_trained for shard in manifest.shards if shard.num_trained is not None]
    return {
        "name": manifest.name,
        "dtype": manifest.dtype,
        "num_shards": len(manifest.shards),
        "num_tokens": manifest.num_tokens,
        "num_documents": manifest.num_documents,
        "eos_id": manifest.eos_id,
    } | ({"num_trained": sum(trained)} if trained else {})
