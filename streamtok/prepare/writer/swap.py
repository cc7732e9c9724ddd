"""Moves finished drafts into place, all or none, whoever else is writing and whenever we stop.

A corpus changes only under the lock of its name. The writer stores its plan as `NAME.swapping`
for each name, which keeps readers out, carries it out, and removes those markers. Every step can
be repeated. So the next to hold the locks completes a plan whose markers are all there, and drops
one that lacks some, since that has either not begun or ended.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from streamtok.errors import DataError
from streamtok.formats.layout import SWAPPING_SUFFIX
from streamtok.prepare.writer.drafts import Drafts
from streamtok.prepare.writer.folders import Folder
from streamtok.prepare.writer.locks import locked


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
    _carry_out(folder, plan)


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
            if len(marked) == len(plan.names):
                _carry_out(folder, plan)
            else:
                _unmark(folder, marked)


def _carry_out(folder: Folder, plan: SwapPlan) -> None:
    drafts = Drafts(folder, plan.names[0])
    folder.move_all({drafts.path(draft): file for draft, file in plan.moves.items()})
    folder.remove_all(plan.removed)
    for file, text in plan.texts.items():
        folder.put(file, text.encode())
    drafts.clear()
    _unmark(folder, _markers(plan.names))


def _unmark(folder: Folder, markers: list[str]) -> None:
    for marker in reversed(markers):  # The first goes last, for a second run to find the rest by.
        folder.remove(marker)


@contextmanager
def _locks(folder: Folder, names: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in sorted(names):  # In one order, so that no two writers wait for each other.
            stack.enter_context(locked(folder, f".{name}.lock"))
        yield


def _markers(names: Sequence[str]) -> list[str]:
    return [name + SWAPPING_SUFFIX for name in names]
