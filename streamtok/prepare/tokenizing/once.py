"""Does a job once: not again if its result is there, and on one rank while the others wait.

A manifest says nothing of the input, so a hidden receipt beside it does.
Ranks meet through a file and not a collective, since a program may call on one rank only.
"""

import hashlib
import json
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from streamtok.formats.layout import SWAPPING_SUFFIX, Manifest
from streamtok.prepare.tokenizing.inputs import LEASE_SUFFIX, RECEIPT_SUFFIX, Input, opened
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.sources import Given, Source
from streamtok.prepare.writer.documents import is_dataset
from streamtok.prepare.writer.existing import read_manifest, summary
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.jobs import OtherWriterError
from streamtok.prepare.writer.locks import locked
from streamtok.prepare.writer.swap import complete_swaps
from streamtok.storage import File

_log = logging.getLogger("streamtok")
MOST_HASHED_BYTES = 128 << 20
"""More than this in local files is known by their times, so that the answer comes at once."""

Outcome: TypeAlias = dict[str, Any]
"""Those fields of the report that only the work can tell."""


class Receipt(NamedTuple):
    folder: Folder
    name: str
    identity: str | None
    """A digest of all that decides the corpus. None if nothing would show a change."""

    def files(self, outcome: Outcome, manifests: list[Manifest]) -> dict[str, str]:
        """Return what to store along with the corpora."""
        checksums = {manifest.name: manifest.checksum for manifest in manifests}
        stored = {"identity": self.identity, "manifests": checksums, "outcome": outcome}
        return {f".{self.name}{RECEIPT_SUFFIX}": json.dumps(stored)} if self.identity else {}

    def outcome(self) -> Outcome | None:
        """Return what the stored receipt describes, if it is this one and no file is lacking."""
        complete_swaps(self.folder, [self.name])
        try:
            stored = json.loads(self.folder.read(f".{self.name}{RECEIPT_SUFFIX}") or "{}")
        except ValueError:  # A damaged receipt vouches for nothing.
            return None
        if not stored or stored["identity"] != self.identity:
            return None
        # A swap may have begun since, and it stores the receipt before it lets readers in.
        sizes, corpora = self.folder.files(), []
        for name, checksum in stored["manifests"].items():
            manifest = read_manifest(self.folder, name)
            if not manifest or manifest.checksum != checksum or name + SWAPPING_SUFFIX in sizes:
                return None
            if any(sizes.get(file) != record["bytes"] for file, record in manifest.files.items()):
                return None
            corpora.append(summary(manifest))
        _log.info("%s already holds this input, tokenized in this way.", self.folder.url())
        return stored["outcome"] | {"corpora": corpora}


def once(work: Callable[[], Outcome], receipt: Receipt, options: Options) -> Outcome:
    """Return the outcome of `work`, which another process may have done or be doing."""
    # A rank that comes late cannot tell `overwrite` from replacing what the others are reading.
    if (options.is_shared or not options.overwrite) and (outcome := receipt.outcome()):
        return outcome
    try:
        if not options.is_shared:
            return work()
        with locked(receipt.folder, f".{receipt.name}{LEASE_SUFFIX}", is_advisory=True):
            return receipt.outcome() or work()
    except OtherWriterError:
        if outcome := receipt.outcome():  # Parts that finish together all try to publish.
            return outcome
        raise


def digest_of(sources: Sequence[Source], *, reads_streams: bool) -> str | None:
    """Return None if nothing would show a change of the input, as for a stream that is not read."""
    digest = hashlib.sha256()
    is_small = sum(source.size for source in sources) <= MOST_HASHED_BYTES
    for source in sources:
        digest.update(repr(source.split).encode())
        if isinstance(source, Input):
            if not (source.file.store.is_local or source.file.version or reads_streams):
                return None
            digest.update(ascii(_stamp(source.file, is_small)).encode())
        elif source.can_slice or reads_streams:
            try:
                _add(source, digest.update)
            except (pickle.PickleError, TypeError, ValueError, AttributeError):
                return None
        else:
            return None
    return digest.hexdigest()


def _stamp(file: File, is_small: bool) -> object:
    if file.version and not file.store.is_local:
        return file.size, file.version
    if is_small or not file.store.is_local:
        with opened(file) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    status = os.stat(file.path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # No tool can set the last.


def _add(source: Given, add: Callable[[Any], None]) -> None:
    if is_dataset(records := source.records) and records.format["type"] != "custom":
        # A Dataset's own fingerprint is of the steps that made it, which may give another result.
        add(repr(records.features).encode())
        for table in records.with_format("arrow").iter(10_000):
            for batch in table.combine_chunks().to_batches():
                add(batch.serialize())
    else:
        pickler = pickle.Pickler(SimpleNamespace(write=add), protocol=4)
        pickler.fast = True  # Or equal values would differ by which of them are one object.
        for record in source:
            pickler.dump(record)
