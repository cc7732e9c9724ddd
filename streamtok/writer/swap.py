"""Moves finished drafts into place, all or none, whoever else is writing and whenever we stop.

It rests on one thing that disks and buckets share: creating a file only if there is none.

1. The writer creates `NAME.swapping` for each name. That keeps out other writers, and readers.
2. It checks that it may still go ahead, and creates its plan beside the drafts.
3. It carries out the plan, every step of which can be repeated, and removes those files.

A writer that finds `NAME.swapping` as it starts cannot know whether the other is alive. It creates
an empty plan, which calls the swap off. If the real plan was first, it carries that out.
"""

import contextlib
import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from streamtok.errors import DataError, StreamtokError
from streamtok.formats.layout import SWAPPING_SUFFIX
from streamtok.writer.drafts import Drafts
from streamtok.writer.folders import Folder, OtherWriterError


@dataclass(frozen=True)
class Plan:
    moves: dict[str, str]
    """The name that each draft file gets."""
    manifests: dict[str, str]
    """The same for the manifests, which come last."""
    removed: list[str]
    """The old files that no new one replaces."""
    job: dict[str, Any]
    """What the job needs to know if it is run again."""


def swap(drafts: Drafts, key: str, names: Iterable[str], make_plan: Callable[[], Plan]) -> None:
    """Change the corpora of these names, unless another writer calls that off.

    `make_plan` runs once nobody else can change them.
    """
    # The job's own name is claimed first and given up last, so a rerun finds what is left.
    claim = _Claim(key + secrets.token_hex(4), [drafts.name, *sorted({*names} - {drafts.name})])
    folder = drafts.folder
    try:
        for name in claim.names:
            if folder.put_first(name + SWAPPING_SUFFIX, claim.encode()) != claim.encode():
                raise OtherWriterError(folder, name)
        drafts.put_first(claim.plan_file, json.dumps(asdict(make_plan())).encode())
        claim.settle(folder)
    except BaseException:
        # Even after Ctrl-C, leave the old data or the new, and no swap for a later write to find.
        with contextlib.suppress(StreamtokError):
            claim.settle(folder)
        raise


def is_swapping(drafts: Drafts, key: str) -> bool:
    """Whether the job with this key has begun a swap that has not ended."""
    return key.encode() in (drafts.folder.read(drafts.name + SWAPPING_SUFFIX) or b"")


def settle(folder: Folder, name: str) -> Plan | None:
    """Complete or call off any swap of this name, and return its plan if it was completed."""
    if (data := folder.read(name + SWAPPING_SUFFIX)) is None:
        return None
    try:
        claim = _Claim(**json.loads(data))
    except (ValueError, TypeError):
        raise DataError(
            f"{folder.url(name + SWAPPING_SUFFIX)} is damaged. Delete it, and write again."
        ) from None
    return claim.settle(folder)


@dataclass(frozen=True)
class _Claim:
    """What `NAME.swapping` holds."""

    id: str
    names: list[str]

    @property
    def plan_file(self) -> str:
        return f"{self.id}.plan"

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def settle(self, folder: Folder) -> Plan | None:
        drafts = Drafts(folder, self.names[0])
        decided = drafts.put_first(self.plan_file, b"")
        # Listed while the claim stands, so that it holds nothing of a writer who comes after.
        left = [file for file in drafts.files() if file != self.plan_file]
        plan = None
        if decided and self._held(folder) == self.names:
            plan = Plan(**json.loads(decided))
            # If another writer gets there first, the drafts are gone and moves do nothing.
            folder.move_all({drafts.path(old): new for old, new in plan.moves.items()})
            if self._held(folder) == self.names:
                folder.remove_all(plan.removed)
            folder.move_all({drafts.path(old): new for old, new in plan.manifests.items()})
            drafts.sweep([file for file in left if file not in plan.moves])
        for name in reversed(self._held(folder)):
            folder.remove(name + SWAPPING_SUFFIX)
        drafts.remove([self.plan_file])
        return plan

    def _held(self, folder: Folder) -> list[str]:
        return [n for n in self.names if folder.read(n + SWAPPING_SUFFIX) == self.encode()]
