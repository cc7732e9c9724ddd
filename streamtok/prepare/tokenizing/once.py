"""Does a job once: not again if its result is there, and on one rank while the others wait.

A manifest says nothing of the input, so a hidden receipt beside it does.
Ranks meet through a file and not a collective, since a program may call on one rank only.
"""

import json
import logging
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

from streamtok.errors import DataError, StorageError
from streamtok.formats.layout import MANIFEST_SUFFIX, SWAPPING_SUFFIX, Manifest
from streamtok.prepare.writer.folders import Folder

_log = logging.getLogger("streamtok")

RECEIPT_SUFFIX, LEASE_SUFFIX = ".tokenized", ".tokenizing"
POLL_S, BEAT_S, ABANDONED_S = 0.5, 5.0, 30.0


class Outcome(NamedTuple):
    manifests: Sequence[Manifest]
    """Empty while parts are missing."""
    states: list[dict[str, Any]]
    missing_parts: list[int]


class Receipt(NamedTuple):
    folder: Folder
    name: str
    settings: str
    inputs: str | None
    """Digests of all that decides the corpus. None if nothing would show a change."""

    def save(self, outcome: Outcome) -> Outcome:
        if outcome.manifests:
            stored = {
                "settings": self.settings,
                "inputs": self.inputs or secrets.token_hex(8),
                "manifests": {manifest.name: manifest.checksum for manifest in outcome.manifests},
                "states": outcome.states,
            }
            self.folder.put(f".{self.name}{RECEIPT_SUFFIX}", json.dumps(stored).encode())
        return outcome

    def stored(self) -> dict[str, Any]:
        with suppress(ValueError):
            return json.loads(self.folder.read(f".{self.name}{RECEIPT_SUFFIX}") or b"{}")
        return {}

    def outcome(self, stored: dict[str, Any]) -> Outcome | None:
        """Return what a receipt describes, if it has our settings and its files are all there."""
        if stored.get("settings") != self.settings:
            return None
        sizes, manifests = self.folder.files(), []
        for name, checksum in stored["manifests"].items():
            try:
                manifest = Manifest.decode(name, self.folder.read(name + MANIFEST_SUFFIX) or b"")
            except DataError:
                return None
            is_whole = all(sizes.get(n) == file["bytes"] for n, file in manifest.files.items())
            if not is_whole or manifest.checksum != checksum or name + SWAPPING_SUFFIX in sizes:
                return None
            manifests.append(manifest)
        return Outcome(manifests, stored["states"], [])


def once(
    work: Callable[[], Outcome], receipt: Receipt, *, overwrite: bool, is_shared: bool
) -> Outcome:
    """Return the outcome of `work`. With `is_shared`, other processes may be asking for it too."""
    if receipt.inputs is None and not is_shared:
        return work()
    # A rank that comes late cannot tell `overwrite` from replacing what the others are reading.
    if overwrite and not is_shared:
        return receipt.save(work())
    inputs_before = receipt.stored().get("inputs")

    def finished() -> Outcome | None:
        stored = receipt.stored()
        if receipt.inputs is None:  # Then only what another rank has just done counts.
            return receipt.outcome(stored) if stored.get("inputs") != inputs_before else None
        return receipt.outcome(stored) if stored.get("inputs") == receipt.inputs else None

    lease = _Lease(receipt.folder, f".{receipt.name}{LEASE_SUFFIX}")
    while not (outcome := finished()):
        if not is_shared:
            return receipt.save(work())
        if lease.take():
            with lease.held():
                return finished() or receipt.save(work())
        time.sleep(POLL_S)
    _log.info("%s already holds this input, tokenized in this way.", receipt.folder.url())
    return outcome


class _Lease:
    """A file that its holder keeps changing. If it stops changing, the holder was killed."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._ours = folder, name, secrets.token_hex(8).encode()
        self._files = {name}
        self._seen: bytes | None = None
        self._seen_at = 0.0

    def take(self) -> bool:
        holder = self._folder.read(self._name) or self._folder.put_first(self._name, self._ours)
        if holder != self._seen:
            self._seen, self._seen_at = holder, time.monotonic()
        elif holder and (attempt := (time.monotonic() - self._seen_at) // ABANDONED_S):
            # One rank wins each attempt. If that one is killed too, there is another attempt.
            self._files.add(claim := f"{self._name}.{zlib.crc32(holder):08x}-{attempt:.0f}")
            if self._folder.put_first(claim, self._ours) == self._ours:
                self._folder.put(self._name, holder := self._ours)
        return holder == self._ours

    @contextmanager
    def held(self) -> Iterator[None]:
        is_over = threading.Event()

        def beat() -> None:
            for number in count():
                if is_over.wait(BEAT_S):
                    return
                with suppress(StorageError):  # The job itself will say if the folder has gone.
                    self._folder.put(self._name, b"%s %d" % (self._ours, number))

        thread = threading.Thread(target=beat, name="streamtok-lease")
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            self._folder.remove_all(self._files)


def has_other_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")
