"""Finds the splits of a folder that streamtok wrote, for commands that report on each."""

import re

from streamtok.cli.options import CorpusOptions, parse_storage_options
from streamtok.corpus.files import splits_in
from streamtok.formats.layout import (
    MANIFEST_SUFFIX,
    SHARD_FILE,
    SWAPPING_SUFFIX,
    UNFINISHED_SUFFIX,
)
from streamtok.storage import Listing, with_session

_SIGNS = (MANIFEST_SUFFIX, SWAPPING_SUFFIX, UNFINISHED_SUFFIX)
_TOKEN_SUFFIXES = (".bin", ".npy", ".ds", ".parquet", ".arrow", ".mds")


def find_splits(sources: list[str], options: CorpusOptions) -> dict[str, list[str]]:
    """Return the source of each name in a folder, if it has several and nothing else to read."""
    if len(sources) > 1 or options.split is not None or options.splits or options.one_split:
        return {}

    stores = parse_storage_options(options.storage_options)
    match = with_session(
        lambda session: Listing(session, stores, options.patience_s).match(sources[0])
    )
    paths = [*map(match.relative, match.files)] if match.kind == "folder" else []
    paths = [path for path in paths if "/." not in f"/{path}"]
    found: dict[str, str] = {}
    for suffix in _SIGNS:
        for path in paths:
            if path.endswith(suffix):
                found.setdefault(path.removesuffix(suffix), path)
    for parts in filter(None, map(SHARD_FILE.fullmatch, paths)):
        if parts["kind"] == "crc":  # Its manifest may be lost, which opening reports.
            found.setdefault(parts["name"], parts[0].removesuffix("crc") + "bin")
    shards = [SHARD_FILE.fullmatch(path) for path in paths if path.endswith(_TOKEN_SUFFIXES)]
    # Numbered names are the parts of one corpus, and so is one name in several folders.
    kinds = {(re.sub(r".*/|\d+", "", name), splits_in(name)) for name in found}
    if len(kinds) < 2 or not all(parts and parts["name"] in found for parts in shards):
        return {}
    return {name: [f"{sources[0].rstrip('/')}/{found[name]}"] for name in sorted(found)}
