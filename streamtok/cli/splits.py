"""Finds the splits of a folder that streamtok wrote, for commands that report on each."""

import re

from streamtok.cli.options import CorpusOptions, parse_storage_options
from streamtok.formats.layout import (
    MANIFEST_SUFFIX,
    SHARD_FILE,
    SWAPPING_SUFFIX,
    UNFINISHED_SUFFIX,
)
from streamtok.storage import File, Listing, Session, with_session

_SIGNS = (MANIFEST_SUFFIX, SWAPPING_SUFFIX, UNFINISHED_SUFFIX)


def find_splits(sources: list[str], options: CorpusOptions) -> dict[str, list[str]]:
    """Return the source of each name in a folder, if it has several and nothing else to read."""
    if len(sources) > 1 or options.split is not None:
        return {}

    async def files_of(session: Session) -> list[File]:
        stores = parse_storage_options(options.storage_options)
        match = await Listing(session, stores, options.patience_s).match(sources[0])
        is_flat = match.kind == "folder" and all(f.folder == match.root for f in match.files)
        return match.files if is_flat else []

    files = [file.name for file in with_session(files_of)]
    found: dict[str, str] = {}
    for suffix in _SIGNS:
        for file in files:
            if file.endswith(suffix) and not file.startswith("."):
                found.setdefault(file.removesuffix(suffix), file)
    for file in files:
        parts = SHARD_FILE.fullmatch(file)
        if parts and parts["kind"] == "crc":  # Its manifest may be lost, which opening reports.
            found.setdefault(parts["name"], parts["name"] + MANIFEST_SUFFIX)
    shards = [SHARD_FILE.fullmatch(file) for file in files if file.endswith(".bin")]
    # Numbered names are the parts of one corpus.
    is_one = len({re.sub(r"\d+", "", name) for name in found}) < 2
    if is_one or not all(parts and parts["name"] in found for parts in shards):
        return {}
    return {name: [f"{sources[0].rstrip('/')}/{found[name]}"] for name in sorted(found)}
