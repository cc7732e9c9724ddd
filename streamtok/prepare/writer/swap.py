"""Moves finished drafts into place, all or none, whoever else is writing and whenever we stop.

It rests on one thing that disks and buckets share: creating a file only if there is none.

1. The writer stores a claim to its names, and settles every other claim to them.
2. It checks that it may still go ahead, keeps readers out with `NAME.swapping`, and creates its
   plan beside the drafts.
3. It carries out the plan, every step of which can be repeated, and removes those files.

Nobody can know whether a claim's writer is alive. To settle it is to create an empty plan for it,
which calls the swap off, or to carry out the real plan if that was first.

So a writer may stall before any step, and wake when others have finished its swap and made their
own. A late move does nothing, since its draft is gone. For a late removal, see `_remove_old`.
"""

import contextlib
import json
import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from streamtok.errors import DataError, StorageError, StreamtokError, name_some
from streamtok.formats.layout import SWAPPING_SUFFIX
from streamtok.prepare.writer.drafts import CLAIM_SUFFIX, Drafts
from streamtok.prepare.writer.folders import Folder

_log = logging.getLogger("streamtok")
_NOTICE_SUFFIX = ".removing"
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.1, 60.0


@dataclass(frozen=True)
class SwapPlan:
    moves: dict[str, str]
    """The name that each draft file gets."""
    manifests: dict[str, str]
    """The text of each new manifest, by file name. They come last."""
    removed: list[str]
    """The old files that no new one replaces."""
    ended: list[str]
    """The keys of the jobs that are over once this is done: the writer's, and its rivals'."""
    outcome: dict[str, Any]
    """What the job needs to know if it is run again."""


def swap(folder: Folder, key: str, names: list[str], make_plan: Callable[[], SwapPlan]) -> None:
    """Change the corpora of these names, the first of which has the drafts.

    `make_plan` runs once nobody else can change them, and again if the swap is called off.
    """
    wait_s = _FIRST_WAIT_S
    while not _Claim(folder, f"{key}.{secrets.token_hex(6)}", names).attempt(make_plan):
        # Two writers can call each other off. Ranks may share a seed, so `random` would not do.
        time.sleep(secrets.SystemRandom().uniform(0, wait_s))
        wait_s = min(2 * wait_s, _LONGEST_WAIT_S)


def settle(folder: Folder, names: list[str]) -> list[SwapPlan]:
    """Complete or call off any swap of these names. Return the plans that were completed."""
    plans = [claim.settle() for claim in _claims(folder, names)]
    for notice in _notices(folder):
        _log.warning(
            "%s shows that a write is removing old files, or was killed while it did. If no other "
            "write is running, delete it, or this one may be refused at its end.",
            folder.url(notice),
        )
    return [plan for plan in plans if plan]


class _Claim:
    def __init__(self, folder: Folder, id: str, names: list[str]) -> None:
        self.id, self._folder, self._names = id, folder, names
        self._drafts = Drafts(folder, names[0])
        self._file = f".{id}{CLAIM_SUFFIX}"
        self._plan_file = self._drafts.path(f"{id}.plan")
        self._staging = self._drafts.path(id)
        self._notice = f".{secrets.token_hex(8)}{_NOTICE_SUFFIX}"
        self._markers = [name + SWAPPING_SUFFIX for name in names]

    def attempt(self, make_plan: Callable[[], SwapPlan]) -> bool:
        """Make the swap. Return False if another writer called it off."""
        try:
            plan = self._propose(make_plan)
            self.settle()
        except BaseException:
            # Even after Ctrl-C, leave the old data or the new, and no swap for a later write.
            with contextlib.suppress(StreamtokError):
                self.settle()
            raise
        return plan is not None and all(
            self._folder.read(file) == text.encode() for file, text in plan.manifests.items()
        )

    def settle(self) -> SwapPlan | None:
        """Complete the swap or call it off, and return its plan if it was completed."""
        decided = self._folder.put_first(self._plan_file, b"")
        # A plan outlasts its claim. So while the claim stands, this is the first that was made.
        plan = SwapPlan(**json.loads(decided)) if decided and self._stands() else None
        if plan:
            self._carry_out(plan)
        self._withdraw()
        return plan

    def _propose(self, make_plan: Callable[[], SwapPlan]) -> SwapPlan | None:
        folder = self._folder
        folder.put(self._file, json.dumps(self._names).encode())
        for rival in _claims(folder, self._names):
            if rival.id != self.id:
                rival.settle()
        try:
            plan = make_plan()
            _refuse_late_removals(folder, {*plan.moves.values(), *plan.manifests})
        except StreamtokError:
            if self._stands():
                raise
            return None  # It may have seen another's swap half done.
        # Markers and manifests are moved too, so that nobody can store one late.
        for file, text in (dict.fromkeys(self._markers, self.id) | plan.manifests).items():
            folder.put(self._staged(file), text.encode())
        if folder.read(self._plan_file) is not None or not self._stands():
            return None
        folder.move_all({self._staged(marker): marker for marker in self._markers})
        decided = folder.put_first(self._plan_file, json.dumps(asdict(plan)).encode())
        return None if decided == b"" else plan

    def _carry_out(self, plan: SwapPlan) -> None:
        folder = self._folder
        folder.move_all({self._drafts.path(draft): file for draft, file in plan.moves.items()})
        # While the claim stands, no move to these names is a later swap's.
        folder.cancel_moves(plan.moves.values(), self._stands)
        self._remove_old(plan.removed)
        folder.move_all({self._staged(file): file for file in plan.manifests})
        self._drafts.end_jobs(plan.ended)

    def _withdraw(self) -> None:
        folder = self._folder
        folder.remove_all(map(self._staged, self._markers))
        # In a bucket this could remove a later swap's marker. No writer depends on that, and a
        # reader's checksums would still show a mixture.
        self._discard([file for file in self._markers if folder.read(file) == self.id.encode()])
        folder.remove_all(map(self._staged, folder.files(self._staging)))
        folder.remove_if_empty(self._staging)
        folder.remove(self._file)
        self._drafts.tidy()

    def _remove_old(self, files: list[str]) -> None:
        """Remove files, but never those that a later swap has put in their place.

        A bucket cannot be made to refuse a late removal: MinIO ignores `If-Match` on one, and on
        S3 a later file with the same bytes can have the same ETag. So a notice lists the files
        meanwhile, and no swap brings files of those names while it is there.
        """
        if self._folder.store.is_local or not files:
            self._discard(files)
            return
        try:
            self._folder.put(self._notice, json.dumps(files).encode())
            self._discard(files)
        finally:
            self._folder.remove(self._notice)

    def _discard(self, files: list[str]) -> None:
        if self._folder.store.is_local:
            # That subfolder goes before the claim does, and a late move into it does nothing.
            self._folder.move_all({file: self._staged(f"{file}.old") for file in files})
        elif self._stands():
            self._folder.remove_all(files)

    def _staged(self, file: str) -> str:
        return f"{self._staging}/{file}"

    def _stands(self) -> bool:
        return self._folder.read(self._file) is not None


def _claims(folder: Folder, names: list[str]) -> list[_Claim]:
    """Return the claims to any of these names."""
    sizes = folder.files()
    for marker in (name + SWAPPING_SUFFIX for name in names):
        if marker in sizes and (folder.read(marker) or b"").startswith(b"{"):
            raise DataError(
                f"{folder.url(marker)} marks a write that streamtok 0.2.0 has left half done. "
                "Nothing is lost: run it again with that version, which completes it."
            )
    return [
        _Claim(folder, file[1:].removesuffix(CLAIM_SUFFIX), its_names)
        for file, its_names in _read_lists(folder, sizes, CLAIM_SUFFIX).items()
        if set(its_names) & set(names)
    ]


def _notices(folder: Folder) -> dict[str, list[str]]:
    return _read_lists(folder, folder.files(), _NOTICE_SUFFIX)


def _refuse_late_removals(folder: Folder, new_files: set[str]) -> None:
    for notice, files in _notices(folder).items():
        if at_risk := sorted(new_files.intersection(files)):
            raise StorageError(
                f"Another writer began to remove {name_some(at_risk, 3)}, and could remove this "
                f"write's in their place. If it is no longer running, delete {folder.url(notice)}. "
                "Then run this write again."
            )


def _read_lists(folder: Folder, listed: dict[str, int], suffix: str) -> dict[str, list[str]]:
    """Return the names in each claim, or each notice. One that has just gone has none."""
    lists = {}
    for file in filter(re.compile(rf"\.[0-9a-f.]+\{suffix}").fullmatch, listed):
        try:
            lists[file] = json.loads(folder.read(file) or "[]")
        except ValueError:
            raise DataError(f"{folder.url(file)} is damaged. Delete it, and write again.") from None
    return lists
