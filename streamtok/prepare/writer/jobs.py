"""A job: corpora that are written in one or more parts, and then appear together.

Shards are written as drafts, which readers never see and which need no lock, and `swap` puts them
in place. Of two jobs for one name, the later to start wins, and the other is refused.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from streamtok.errors import DataError, StorageError, StreamtokError, name_some
from streamtok.formats import layout
from streamtok.formats.layout import Manifest, ShardRecord, shard_file
from streamtok.prepare.writer.drafts import Drafts
from streamtok.prepare.writer.existing import files_of, to_replace
from streamtok.prepare.writer.folders import Append, Folder
from streamtok.prepare.writer.shards import ShardWriter, check_num_shards
from streamtok.prepare.writer.swap import SwapPlan, changing, complete_swaps, swap

_log = logging.getLogger("streamtok")
_NAME = re.compile(r"\w[\w.-]{0,199}")


class EmptySplitError(DataError):
    def __init__(self, names: list[str]) -> None:
        self.names = names
        super().__init__(
            f"There are no tokens to write for {name_some(names)}. If the input is a generator, "
            "check that nothing has used it up."
        )


@contextmanager
def begin(
    folder: Folder,
    splits: Sequence[Manifest],
    *,
    shard_tokens: int,
    overwrite: bool,
    settings: dict[str, Any] | None = None,
    num_parts: int = 1,
) -> Iterator["Job"]:
    """Start or join a job that writes `splits`, which are manifests with no shards yet.

    Runs with equal `settings` continue each other's work, so those must cover all that decides
    the output, the other arguments included. Without them, a job is like no other.
    """
    names = [split.name for split in splits]
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f'name must be a word of letters, digits, "_", "-" and ".", not {name!r}.'
            )
    settings = json.loads(json.dumps(settings or {}))
    drafts, job = Drafts(folder, names[0]), None
    try:
        with changing(folder, names):
            replaced = to_replace(folder, names, overwrite, with_companions=bool(settings))
            key = _start(drafts, names, settings, overwrite, num_parts)
            job = Job(drafts, key, tuple(splits), shard_tokens, num_parts, replaced)
            for name in names:
                if replaced[name] is None:  # Or the folder's other names would open without it.
                    folder.put(name + layout.UNFINISHED_SUFFIX, b"")
        yield job
    except BaseException:
        if job:
            with suppress(StreamtokError):
                job.give_up()
        raise


def _start(
    drafts: Drafts, names: list[str], settings: dict[str, Any], overwrite: bool, num_parts: int
) -> str:
    """Make ours the job of the drafts, and return its key."""
    key, old = secrets.token_hex(8), drafts.load("job")
    if not settings or settings != old.get("settings"):
        if old.get("settings") and not overwrite and _has_saved(drafts):
            theirs, why = old["settings"], "it was given other options"
            if differing := next((k for k in settings if theirs.get(k) != settings[k]), None):
                why = f"its {differing} was {theirs.get(differing)!r}, not {settings[differing]!r}"
            raise DataError(
                f"{drafts.folder.url()} holds an interrupted `streamtok tokenize` job, which "
                f"cannot continue because {why}. Run it as it was, or start again with "
                "overwrite=True."
            )
        drafts.clear()
    elif num_parts > 1:
        return old["key"]
    elif saved := drafts.load(f"{old['key']}.0.done") or drafts.load(f"{old['key']}.0.saved"):
        # Under a new key, since the earlier run may be alive, with a generator of its own.
        drafts.save(f"{key}.0.saved", saved)
    drafts.save("job", {"key": key, "names": names, "settings": settings})
    return key


def _has_saved(drafts: Drafts) -> bool:
    return any(file.endswith((".saved", ".done")) for file in drafts.files())


@dataclass(frozen=True)
class Job:
    """Write each `part`, here or in any process that is sent this object, then `publish`."""

    drafts: Drafts
    key: str
    splits: tuple[Manifest, ...]
    shard_tokens: int
    num_parts: int
    replaced: dict[str, bytes | None]
    """The manifests that this job replaces or removes, as they were when it began."""

    @property
    def folder(self) -> Folder:
        return self.drafts.folder

    @contextmanager
    def part(self, number: int = 0) -> Iterator["Part"]:
        """Write one part, going on from what it last saved. An exception drops the rest."""
        try:
            with ExitStack() as writers:
                yield Part(self, number, writers)
        except StorageError:
            self.check_current()  # A rival may have removed the drafts.
            raise

    def record(self, number: int, kind: str = "done") -> dict[str, Any]:
        """Return the `state` and `shards` that a part has stored, if any."""
        return self.drafts.load(f"{self.key}.{number}.{kind}")

    def forget_part(self, number: int) -> None:
        self.drafts.remove([f"{self.key}.{number}.{kind}" for kind in ("done", "saved")])

    def missing_parts(self) -> list[int]:
        files = self.drafts.files()
        missing = [n for n in range(self.num_parts) if f"{self.key}.{n}.done" not in files]
        return missing if self.is_current() else []

    def publish(
        self, receipt: Callable[[list[Manifest]], dict[str, str]] = lambda manifests: {}
    ) -> list[Manifest]:
        """Put the corpora in place with their `receipt`, unless parts are missing."""
        with changing(self.folder, [*self.replaced]):
            # Parts that finish together all get here, and all but one find the job over.
            if self.num_parts > 1 and (self.missing_parts() or not self.is_current()):
                return []
            self.check_current()
            listed, old_files = self.folder.files(), []
            for name, data in self.replaced.items():
                if self.folder.read(name + layout.MANIFEST_SUFFIX) not in (None, data):
                    raise self._lost(name)
                old_files += files_of(self.folder, name, listed)
            manifests, moves = self._joined()
            if empty := [manifest.name for manifest in manifests if not manifest.num_tokens]:
                self.drafts.clear()
                raise EmptySplitError(empty)
            texts = {manifest.file_name: manifest.encode().decode() for manifest in manifests}
            removed = sorted({*old_files} - {*moves.values(), *texts})
            swap(
                self.folder, SwapPlan([*self.replaced], moves, removed, texts | receipt(manifests))
            )
        for name in [*self.replaced][len(manifests) :]:
            _log.warning("Removed %r, which was written along with the replaced data.", name)
        return manifests

    def give_up(self) -> None:
        """Complete a swap that has begun. Otherwise remove the job, unless it can be continued."""
        complete_swaps(self.folder, [self.drafts.name])
        if self.num_parts == 1:
            with changing(self.folder, [self.drafts.name]):
                job = self.drafts.load("job")
                can_continue = job.get("settings") and _has_saved(self.drafts)
                if not job or (job["key"] == self.key and not can_continue):
                    self.drafts.clear()

    def is_current(self) -> bool:
        return self.drafts.load("job").get("key") == self.key

    def check_current(self) -> None:
        if not self.is_current():
            raise self._lost(self.drafts.name)

    def _lost(self, name: str) -> StorageError:
        return StorageError(
            f"Another writer is writing {name!r} in {self.folder.url()}, or has just done so. "
            "Write from one rank only, or give each writer a name of its own."
        )

    def _joined(self) -> tuple[list[Manifest], dict[str, str]]:
        """Return the manifests of all the parts' shards in order, and each draft's final name."""
        sizes, moves = self.drafts.files(), {}
        shards: dict[str, list[ShardRecord]] = {split.name: [] for split in self.splits}
        for number in range(self.num_parts):
            for name, drafted in self.record(number)["shards"].items():
                for shard in drafted:
                    files = {}
                    for draft, file in shard["files"].items():
                        if sizes.get(draft) != file["bytes"]:
                            self.forget_part(number)
                            raise DataError(
                                f"{self.folder.url(self.drafts.path(draft))} is missing or has "
                                f"another size. Run part {number} of the write again."
                            )
                        moves[draft] = shard_file(name, len(shards[name]), draft.split(".")[-1])
                        files[moves[draft]] = file
                    shards[name].append(ShardRecord(**shard | {"files": files}))
                check_num_shards(len(shards[name]))
        first, *others = [replace(split, shards=(*shards[split.name],)) for split in self.splits]
        companions = {other.name: other.checksum for other in others}
        return [replace(first, companions=companions), *others], moves


class Part:
    """One share of a job.

    Attributes:
        splits: The writer of each corpus, by name.
        state: What an earlier run last gave `save` or `finish`, if anything.
    """

    def __init__(self, job: Job, number: int, writers: ExitStack) -> None:
        self._job, self._number = job, number
        saved = job.record(number) or job.record(number, "saved")
        self.state = saved.get("state")
        self.splits: dict[str, ShardWriter] = {}
        for split in job.splits:
            shards = [ShardRecord(**shard) for shard in saved.get("shards", {}).get(split.name, [])]
            draft = replace(split, name=f"{secrets.token_hex(8)}.{split.name}", shards=(*shards,))
            writer = ShardWriter(draft, job.shard_tokens, self._create)
            self.splits[split.name] = writers.enter_context(writer)

    def save(self, state: Any, kind: str = "saved") -> None:
        """Keep the shards that are complete, and what is needed to go on after them."""
        self._job.check_current()
        shards = {name: [*map(asdict, writer.shards)] for name, writer in self.splits.items()}
        record = {"state": state, "shards": shards}
        self._job.drafts.save(f"{self._job.key}.{self._number}.{kind}", record)

    def finish(self, state: Any = None) -> None:
        for writer in self.splits.values():
            writer.close_shard()
        self.save(state, "done")

    def _create(self, name: str) -> AbstractContextManager[Append]:
        if name.endswith(".bin"):  # So that a job that has lost stops within a shard.
            self._job.check_current()
        return self._job.folder.create(self._job.drafts.path(name))
