"""The drafts of a corpus, and how they move into place: all or none, whenever we stop.

A corpus changes only under the lock of its name. The writer stores its plan as `NAME.swapping`
for each name, which keeps readers out, carries it out, and removes those markers. Every step can
be repeated. So the next to hold the locks completes a plan whose markers are all there, and drops
one that lacks some, since that has either not begun or ended.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from streamtok.errors import DataError
from streamtok.formats.layout import SWAPPING_SUFFIX, UNFINISHED_SUFFIX
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.locks import locked


class Drafts(NamedTuple):
    """The hidden subfolder in which a corpus is written, by any number of jobs.

    .jobs                           each job's names and settings, by KEY. Changed under the lock
    KEY.PART.saved, KEY.PART.done   the shards that a part has completed so far, and in the end
    KEY.ATTEMPT.train_00000.bin     a shard, numbered within its part

    No key or attempt is used twice, so a writer that has lost its job can harm no other's files.
    """

    folder: Folder
    name: str
    """The corpus, or the first of those that are written together."""

    def path(self, file: str = "") -> str:
        return f".{self.name}.drafts/{file}".removesuffix("/")

    def files(self) -> dict[str, int]:
        return self.folder.files(self.path())

    def load(self, file: str) -> dict[str, Any]:
        """Return the content of a JSON file, or nothing if it is not there."""
        return json.loads(self.folder.read(self.path(file)) or "{}")

    def save(self, file: str, content: dict[str, Any]) -> None:
        self.folder.put(self.path(file), json.dumps(content).encode())

    def has_saved(self, key: str) -> bool:
        return any(re.fullmatch(rf"{key}\.\d+\.(saved|done)", file) for file in self.files())

    def jobs(self) -> dict[str, Any]:
        return self.load(".jobs")

    def end_job(self, key: str | None) -> None:
        """Also remove what any writer that has lost its job has left."""
        self.set_jobs({other: job for other, job in self.jobs().items() if other != key})

    def set_jobs(self, jobs: dict[str, Any]) -> None:
        """End every other job, and remove all trace of it."""
        # Markers first, since the list alone says which there are.
        marked = {name for job in self.jobs().values() for name in job["names"]}
        ended = marked - {name for job in jobs.values() for name in job["names"]}
        self.folder.remove_all(name + UNFINISHED_SUFFIX for name in ended)
        if jobs:  # Before the records go, or finished parts would seem to be missing.
            self.save(".jobs", jobs)
        else:  # This needs no room on a full disk.
            self.folder.remove(self.path(".jobs"))
        in_use = (".", *jobs) if jobs else ()
        self.folder.remove_all(self.path(f) for f in self.files() if not f.startswith(in_use))
        self.folder.remove_if_empty(self.path())


class SwapPlan(NamedTuple):
    names: list[str]
    """The corpora that change. The first has the drafts."""
    moves: dict[str, str]
    """The name that each draft gets."""
    removed: list[str]
    """The old files that no draft replaces."""
    texts: dict[str, str]
    """Small files that come last, such as the manifests."""


@contextmanager
def changing(folder: Folder, names: Sequence[str]) -> Iterator[None]:
    """Hold the locks of these names, at a time when none is in the middle of a swap."""
    while True:
        with _locks(folder, names):
            if all(folder.read(marker) is None for marker in _markers(names)):
                yield
                return
        complete_swaps(folder, names)


def swap(folder: Folder, plan: SwapPlan) -> None:
    """Carry out a plan, while `changing` its names."""
    for marker in _markers(plan.names):
        folder.put(marker, json.dumps(plan).encode())
    _carry_out(folder, plan, _markers(plan.names))


def complete_swaps(folder: Folder, names: Sequence[str]) -> None:
    """Complete any swap of these names that was interrupted."""
    for marker in _markers(names):
        if (stored := folder.read(marker)) is None:
            continue
        try:
            plan = SwapPlan(*json.loads(stored if stored.startswith(b"[") else b""))
        except (ValueError, TypeError):
            raise DataError(
                f"{folder.url(marker)} is damaged, or marks a write that another version of "
                "streamtok left half done. Run it again with that version, which completes it."
            ) from None
        with _locks(folder, plan.names):
            marked = [file for file in _markers(plan.names) if folder.read(file) == stored]
            _carry_out(folder, plan, marked)


def _carry_out(folder: Folder, plan: SwapPlan, marked: list[str]) -> None:
    if len(marked) == len(plan.names):
        drafts = Drafts(folder, plan.names[0])
        folder.for_each(folder.move, map(drafts.path, plan.moves), plan.moves.values())
        folder.remove_all(plan.removed)
        for file, text in plan.texts.items():
            folder.put(file, text.encode())
        drafts.set_jobs({})
    for marker in reversed(marked):  # The first goes last, for a second run to find the rest by.
        folder.remove(marker)


@contextmanager
def _locks(folder: Folder, names: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in sorted(names):  # In one order, so that no two writers wait for each other.
            stack.enter_context(locked(folder, f".{name}.lock"))
        yield


def _markers(names: Sequence[str]) -> list[str]:
    return [name + SWAPPING_SUFFIX for name in names]
