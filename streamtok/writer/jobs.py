"""A job: corpora that are written in one or more parts, and then appear together.

Shards are written as drafts, which readers never see, and `swap` puts them in place. Of two jobs
for one name, the first to get there wins whole and the other is refused.
"""

import contextlib
import hashlib
import json
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from streamtok.errors import DataError, StreamtokError, name_some
from streamtok.formats.layout import (
    MANIFEST_SUFFIX,
    UNFINISHED_SUFFIX,
    Manifest,
    ShardRecord,
    shard_file,
)
from streamtok.limits import MAX_SHARDS
from streamtok.writer.drafts import Drafts
from streamtok.writer.existing import Existing, find_existing, left_behind
from streamtok.writer.folders import Append, Folder, OtherWriterError
from streamtok.writer.shards import ShardWriter
from streamtok.writer.swap import Plan, is_swapping, settle, swap

_log = logging.getLogger("streamtok")
_NAME = re.compile(r"\w[\w.-]{0,199}")


class OtherJobError(DataError):
    """The folder holds the saved work of a job whose settings were `theirs`."""

    def __init__(self, folder: Folder, ours: dict[str, Any] | None, theirs: dict[str, Any]) -> None:
        self.theirs = theirs
        why = "it was given other options"
        for key, value in (ours or {}).items():
            if theirs.get(key) != value:
                why = f"its --{key.replace('_', '-')} was {theirs.get(key)!r}, not {value!r}"
                break
        super().__init__(
            f"{folder.url()} holds an interrupted `streamtok tokenize` job, which cannot continue "
            f"because {why}. Run it as it was, or start again with overwrite=True (--overwrite)."
        )


class EmptySplitError(DataError):
    def __init__(self, names: list[str]) -> None:
        self.names = names
        super().__init__(
            f"There are no tokens to write for {name_some(names)}. If the input is a generator, "
            "check that nothing has used it up."
        )


class _ReplacedError(OtherWriterError):
    """Another job has written one of our names since we began."""


class Published(NamedTuple):
    manifests: list[Manifest]
    states: list[Any]
    """What each part gave `finish`."""
    removed: list[str]
    """The splits of the job before, if this one has none of their name."""


@contextlib.contextmanager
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

    Runs with equal arguments are one job, and continue each other's work. So `settings` must
    cover all else that decides the output. Without them, a job is like no other.
    """
    names = [split.name for split in splits]
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                'name must be a word such as "train", of letters, digits, "_", "-" and ".", not '
                f"{name!r}."
            )
    if len(set(names)) < len(names):
        raise ValueError(f"Each split needs a name of its own, but they are {name_some(names)}.")
    settings = json.loads(json.dumps(settings))
    identity = [settings, [asdict(split) for split in splits], shard_tokens, num_parts]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    key = secrets.token_hex(8) if settings is None else digest[:16]
    job = Job(folder, tuple(splits), shard_tokens, overwrite, settings, num_parts, key, {})
    with folder.locked(names[0]) if num_parts == 1 else contextlib.nullcontext():
        try:
            yield job._start()
        except BaseException:
            with contextlib.suppress(StreamtokError):
                job._give_up()
            raise


@dataclass(frozen=True)
class Job:
    """Write each `part`, here or in any process that is sent this object, then `publish`."""

    folder: Folder
    splits: tuple[Manifest, ...]
    shard_tokens: int
    overwrite: bool
    settings: dict[str, Any] | None
    num_parts: int
    key: str
    replaced: dict[str, bytes | None]
    """The manifests that this job replaces or removes, as they were when it began."""
    published: Published | None = None
    """Set if the job had finished before, all but the swap."""

    @contextlib.contextmanager
    def part(self, number: int = 0) -> Iterator["Part"]:
        """Write one part, going on from what it last saved. An exception drops the rest."""
        part = Part(self, number)
        try:
            with part.writers:
                yield part
        except BaseException as error:
            with contextlib.suppress(StreamtokError):
                self.drafts.remove(part.unsaved)
            if isinstance(error.__cause__, FileNotFoundError):  # A rival may have tidied up.
                self.check_wanted()
            raise

    def missing_parts(self) -> list[int]:
        files = self.drafts.files()
        missing = [n for n in range(self.num_parts) if f"{self.key}.{n}.done" not in files]
        return missing if f"{self.key}.job" in files else []

    def publish(self) -> Published | None:
        """Put the corpora in place. Return None if that falls to another part's process."""
        if self.published:
            return self.published
        if self.missing_parts():
            self._other_jobs()
            return None
        try:
            return self._publish()
        except OtherWriterError as error:
            # Parts that finish together all get here, and all but one find the job taken or over.
            if self.num_parts == 1 or isinstance(error, _ReplacedError):
                raise
        return None

    @property
    def drafts(self) -> Drafts:
        return Drafts(self.folder, self.splits[0].name)

    def check_wanted(self) -> None:
        if self.drafts.load(f"{self.key}.job") is None:
            raise OtherWriterError(self.folder, self.drafts.name)

    def _start(self) -> "Job":
        names = [split.name for split in self.splits]
        if published := self._settle(names):
            return replace(self, published=published)
        existing = self._existing(names)
        files = [file for own in existing.values() for file in own.files]
        if files and not self.overwrite:
            raise DataError(
                f"{self.folder.url()} already holds {name_some(files, 3)}. Choose another folder "
                "or name, or replace it with overwrite=True (--overwrite)."
            )
        if self.settings is not None and (first := existing[names[0]].manifest):
            existing |= self._existing(left_behind(self.folder, first, names))
        others = self._other_jobs()
        if others and self.num_parts == 1 and self.folder.store.is_local:
            # Killed jobs would fill the disk. The lock may not reach other machines, so this is
            # done in an order that is safe if they are alive: they cannot publish, then they go.
            self.drafts.end_jobs(others)
            self._settle(names)
            self.drafts.remove(others)
        self.drafts.save(f"{self.key}.job", {"names": names, "settings": self.settings})
        for name in names:
            if not existing[name].files:  # Or the folder's other names would open without it.
                self.folder.put(name + UNFINISHED_SUFFIX, b"")
        return replace(self, replaced={name: own.data for name, own in existing.items()})

    def _settle(self, names: list[str]) -> Published | None:
        """Deal with any swap that was cut short. Return what it published, if it was ours."""
        for plan in [settle(self.folder, name) for name in names]:
            if plan and plan.job["key"] == self.key:
                manifests = [
                    Manifest.decode(self.folder.url(file), self.folder.read(file) or b"")
                    for file in plan.manifests.values()
                ]
                return Published(manifests, plan.job["states"], plan.job["removed"])
        return None

    def _existing(self, names: list[str]) -> dict[str, Existing]:
        listed = self.folder.files()
        return {name: find_existing(self.folder, name, listed) for name in names}

    def _other_jobs(self) -> list[str]:
        """Return the files of other jobs, and refuse to cost them their saved work unasked."""
        files = [file for file in self.drafts.files() if not file.endswith(".plan")]
        others = [file for file in files if not file.startswith((self.key, "."))]
        for key in {file.partition(".")[0] for file in others if _is_saved_work(file)}:
            job = self.drafts.load(f"{key}.job")
            if job and job["settings"] is not None and not self.overwrite:
                raise OtherJobError(self.folder, self.settings, job["settings"])
        return others

    def _publish(self) -> Published:
        parts = [self.drafts.load(f"{self.key}.{n}.done") for n in range(self.num_parts)]
        self.check_wanted()
        manifests, moves = _joined(self.splits, parts)
        if empty := [manifest.name for manifest in manifests if not manifest.num_tokens]:
            self.drafts.sweep([file for file in self.drafts.files() if file.startswith(self.key)])
            raise EmptySplitError(empty)
        texts = {manifest.file_name: manifest.encode() for manifest in manifests}
        removed = [name for name in self.replaced if name + MANIFEST_SUFFIX not in texts]
        states = [part["state"] for part in parts]

        def make_plan() -> Plan:
            drafted = self.drafts.files()
            self.check_wanted()
            existing = self._existing([*self.replaced])
            for name, own in existing.items():
                if own.data not in (None, self.replaced[name]):
                    raise _ReplacedError(self.folder, name)
            for part in parts:
                self.check_drafts(part, drafted)
            new = {*moves.values(), *texts}
            old = [file for own in existing.values() for file in own.files if file not in new]
            staged = {f"{self.key}.{secrets.token_hex(6)}.json": file for file in texts}
            for draft, file in staged.items():
                self.folder.put(self.drafts.path(draft), texts[file])
            return Plan(moves, staged, old, {"key": self.key, "states": states, "removed": removed})

        swap(self.drafts, self.key, self.replaced, make_plan)
        if any(self.folder.read(file) != text for file, text in texts.items()):
            raise OtherWriterError(self.folder, self.drafts.name)
        for name in removed:
            _log.warning(
                "Removed %r, which was written along with the data that is replaced.", name
            )
        return Published(manifests, states, removed)

    def check_drafts(self, saved: dict[str, Any], drafted: dict[str, int]) -> None:
        for name, size in _sizes(saved).items():
            if drafted.get(name) != size:
                self.drafts.remove([f"{self.key}.{saved['number']}.{k}" for k in ("saved", "done")])
                raise DataError(
                    f"{self.folder.url(self.drafts.path(name))} is missing or has another size. "
                    "Run the same write again, which will do that part from its start."
                )

    def _give_up(self) -> None:
        """Remove all trace of the job, unless it can be continued or its swap must be."""
        own = [file for file in self.drafts.files() if file.startswith(self.key)]
        may_continue = self.settings is not None and any(map(_is_saved_work, own))
        if self.num_parts == 1 and not may_continue and not is_swapping(self.drafts, self.key):
            self.drafts.sweep(own)
            self.drafts.unmark({s.name for s in self.splits if self.folder.read(s.file_name)})


class Part:
    """One share of a job.

    Attributes:
        splits: The writer of each corpus, by name.
        state: What an earlier run last gave `save` or `finish`, if anything.
        is_done: Whether this part is finished.
    """

    def __init__(self, job: Job, number: int) -> None:
        if not 0 <= number < job.num_parts:
            raise ValueError(f"There is no part {number} among {job.num_parts}, counted from 0.")
        self._job, self._number = job, number
        self.writers = contextlib.ExitStack()
        self.unsaved: set[str] = set()
        if job.published:
            self.is_done, self.state = True, job.published.states[number]
            return
        done = job.drafts.load(self._file("done"))
        saved = done or job.drafts.load(self._file("saved"))
        if saved and not done:
            job.check_drafts(saved, job.drafts.files())
        self._start_from(saved)
        self.is_done = done is not None

    def restart(self) -> None:
        """Forget what earlier runs did."""
        self._job.drafts.remove([self._file("done"), self._file("saved")])
        self._start_from(None)
        self.is_done = False

    def save(self, state: Any) -> None:
        """Keep the shards that are complete, and what is needed to go on after them."""
        self._record("saved", state)

    def finish(self, state: Any = None) -> None:
        for writer in self.splits.values():
            writer.close_shard()
        self._record("done", state)
        self.is_done = True

    def _file(self, kind: str) -> str:
        return f"{self._job.key}.{self._number}.{kind}"

    def _start_from(self, saved: dict[str, Any] | None) -> None:
        self.state = saved and saved["state"]
        self.splits: dict[str, ShardWriter] = {}
        prefix = f"{self._job.key}.{secrets.token_hex(6)}."
        for split in self._job.splits:
            shards = [ShardRecord(**s) for s in saved["shards"][split.name]] if saved else []
            draft = replace(split, name=prefix + split.name, shards=tuple(shards))
            writer = ShardWriter(draft, self._job.shard_tokens, self._create)
            self.splits[split.name] = self.writers.enter_context(writer)

    def _create(self, name: str) -> contextlib.AbstractContextManager[Append]:
        if name.endswith(".bin"):  # So that a job that has lost stops within a shard.
            self._job.check_wanted()
        self.unsaved.add(name)
        return self._job.folder.create(self._job.drafts.path(name))

    def _record(self, kind: str, state: Any) -> None:
        self._job.check_wanted()
        shards = {name: [*map(asdict, writer.shards)] for name, writer in self.splits.items()}
        saved = {"number": self._number, "state": state, "shards": shards}
        self.unsaved -= _sizes(saved).keys()
        self._job.drafts.save(self._file(kind), saved)
        self.state = state


def _is_saved_work(file: str) -> bool:
    return file.endswith((".saved", ".done"))


def _sizes(saved: dict[str, Any]) -> dict[str, int]:
    shards = [shard for own in saved["shards"].values() for shard in own]
    return {name: file["bytes"] for shard in shards for name, file in shard["files"].items()}


def _joined(
    splits: Sequence[Manifest], parts: list[dict[str, Any]]
) -> tuple[list[Manifest], dict[str, str]]:
    """Return the manifests of all the parts' shards in order, and each draft's final name."""
    manifests = []
    moves: dict[str, str] = {}
    for split in splits:
        drafts = [ShardRecord(**shard) for part in parts for shard in part["shards"][split.name]]
        if len(drafts) > MAX_SHARDS:
            raise DataError(f"That makes over {MAX_SHARDS:,} shards. Raise shard_tokens.")
        shards = []
        for number, shard in enumerate(drafts):
            final = partial(shard_file, split.name, number)
            moves |= {name: final(name.rpartition(".")[2]) for name in shard.files}
            shards.append(replace(shard, files={moves[n]: f for n, f in shard.files.items()}))
        manifests.append(replace(split, shards=tuple(shards)))
    companions = {manifest.name: manifest.checksum for manifest in manifests[1:]}
    return [replace(manifests[0], companions=companions), *manifests[1:]], moves
