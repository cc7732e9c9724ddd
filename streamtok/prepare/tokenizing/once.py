"""Does a job once: not again if its result is there, and on one rank while the others wait.

A manifest says nothing of the input, so a hidden receipt beside it does.
Ranks meet through a file and not a collective, since a program may call on one rank only.
"""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from streamtok.formats.layout import Manifest
from streamtok.prepare.writer.existing import read_manifest
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.locks import locked
from streamtok.prepare.writer.swap import complete_swaps

_log = logging.getLogger("streamtok")

RECEIPT_SUFFIX, LEASE_SUFFIX = ".tokenized", ".tokenizing"


class Outcome(NamedTuple):
    manifests: list[Manifest]
    """Empty while parts are missing."""
    states: list[dict[str, Any]]
    missing_parts: list[int]


class Receipt(NamedTuple):
    folder: Folder
    name: str
    identity: str | None
    """A digest of all that decides the corpus. None if nothing would show a change."""

    def files(self, states: list[dict[str, Any]], manifests: list[Manifest]) -> dict[str, str]:
        """Return what to store along with the corpora."""
        checksums = {manifest.name: manifest.checksum for manifest in manifests}
        stored = {"identity": self.identity, "manifests": checksums, "states": states}
        return {f".{self.name}{RECEIPT_SUFFIX}": json.dumps(stored)} if self.identity else {}

    def outcome(self) -> Outcome | None:
        """Return what the stored receipt describes, if it is this one and no file is lacking."""
        complete_swaps(self.folder, [self.name])
        try:
            stored = json.loads(self.folder.read(f".{self.name}{RECEIPT_SUFFIX}") or b"")
        except ValueError:
            return None
        if stored.get("identity") != self.identity:
            return None
        sizes, manifests = self.folder.files(), []
        for name, checksum in stored["manifests"].items():
            manifest = read_manifest(self.folder, name)
            if not manifest or manifest.checksum != checksum:
                return None
            if any(sizes.get(file) != record["bytes"] for file, record in manifest.files.items()):
                return None
            manifests.append(manifest)
        _log.info("%s already holds this input, tokenized in this way.", self.folder.url())
        return Outcome(manifests, stored["states"], [])


def once(
    work: Callable[[], Outcome], receipt: Receipt, *, overwrite: bool, is_shared: bool
) -> Outcome:
    """Return the outcome of `work`. With `is_shared`, other processes may be asking for it too."""
    # A rank that comes late cannot tell `overwrite` from replacing what the others are reading.
    if receipt.identity is None or (overwrite and not is_shared):
        return work()
    if (outcome := receipt.outcome()) or not is_shared:
        return outcome or work()
    with locked(receipt.folder, f".{receipt.name}{LEASE_SUFFIX}", is_advisory=True):
        return receipt.outcome() or work()
