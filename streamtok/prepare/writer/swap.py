"""The drafts of a corpus, and how they move into place: all or none, whenever we stop.

A corpus changes only under the lock of its name. The writer stores its plan as `NAME.swapping`
for each name, which keeps readers out, carries it out, and removes those markers. Every step can
be repeated. So the next to hold the locks completes a plan whose markers are all there, and drops
one that lacks some, since that has either not begun or ended.
"""

import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from streamtok.errors import DataError, StorageError
from streamtok.formats.layout import SWAPPING_SUFFIX, UNFINISHED_SUFFIX
from streamtok.prepare.writer.folders import Folder

POLL_S, BEAT_S, SILENT_S = 0.5, 5.0, 30.0
_tokens_in_use: set[str] = set()
_UNKNOWN_MACHINE = secrets.token_hex(8)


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
        folder.move_all({drafts.path(draft): file for draft, file in plan.moves.items()})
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


@contextmanager
def locked(folder: Folder, file: str, *, is_advisory: bool = False) -> Iterator[None]:
    """Hold a lock: a file that is created only if there is none, which its holder keeps changing.

    A holder that falls silent may only have stalled, and no store can refuse what it does on
    waking. So its lock is removed only if its process is known to have ended, or else by the user.
    One that `is_advisory` only saves work, so it is taken from a silent holder.
    """
    token, is_over = secrets.token_hex(8), threading.Event()
    ours = f"{_machine()}\n{os.getpid()}\n{token}\n"

    def beat() -> None:
        while not is_over.wait(BEAT_S):
            with suppress(StorageError):  # The work itself will say if the folder has gone.
                folder.put(file, f"{ours}{time.ctime()}".encode())

    with ExitStack() as stack:
        _tokens_in_use.add(token)
        stack.callback(_tokens_in_use.remove, token)
        _take(folder, file, ours.encode(), is_advisory)
        stack.callback(folder.remove, file)
        thread = threading.Thread(target=beat, name="streamtok-lock", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_over.set)
        yield


def _take(folder: Folder, file: str, ours: bytes, is_advisory: bool) -> None:
    seen, seen_at = None, time.monotonic()
    while (holder := folder.read(file) or folder.put_first(file, ours)) != ours:
        if holder != seen:
            seen, seen_at = holder, time.monotonic()
        is_silent = time.monotonic() - seen_at > SILENT_S
        if holder is not None and (_has_ended(holder) or (is_silent and is_advisory)):
            # One at a time, or the second to remove it would remove the lock of the first.
            with locked(folder, f"{file}~", is_advisory=is_advisory):
                if folder.read(file) == holder:
                    folder.remove(file)
        elif is_silent:
            raise StorageError(
                f"{folder.url(file)} is the lock of a writer that has stalled or was killed. Make "
                "sure that it is no longer running, delete that file, and run this write again."
            )
        else:
            time.sleep(POLL_S)


def _has_ended(holder: bytes) -> bool:
    match holder.decode(errors="replace").split("\n"):
        case [machine, pid, token, _] if machine == _machine():
            if int(pid) == os.getpid():
                return token not in _tokens_in_use
            try:
                os.kill(int(pid), 0)
            except OSError as error:
                return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Name the processes that this one can see. Machines and containers may share a host name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return _UNKNOWN_MACHINE
