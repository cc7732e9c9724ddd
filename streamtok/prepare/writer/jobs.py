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
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from streamtok.errors import DataError, StreamtokError, name_some
from streamtok.formats.layout import Manifest, ShardRecord, shard_file
from streamtok.limits import MAX_SHARDS
from streamtok.prepare.writer.drafts import Drafts, ListedJob, key_of
from streamtok.prepare.writer.existing import Existing, find_existing, left_behind
from streamtok.prepare.writer.folders import Append, Folder, OtherWriterError
from streamtok.prepare.writer.shards import ShardWriter
from streamtok.prepare.writer.swap import SwapPlan, settle, swap

_log = logging.getLogger("streamtok")
_NAME = re.compile(r"\w[\w.-]{0,199}")


class OtherJobError(DataError):
    """The folder holds the saved work of a job whose settings were `theirs`."""

    def __init__(self, folder: Folder, ours: dict[str, Any] | None, theirs: dict[str, Any]) -> None:
        why = "it was given other options"
        for key, value in (ours or {}).items():
            if theirs.get(key) != value:
                why = f"its {key} was {theirs.get(key)!r}, not {value!r}"
                break
        super().__init__(
            f"{folder.url()} holds an interrupted `streamtok tokenize` job, which cannot continue "
            f"because {why}. Run it as it was, or start again with overwrite=True."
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
    _check_names([split.name for split in splits])
    settings = json.loads(json.dumps(settings))
    identity = [settings, [asdict(split) for split in splits], shard_tokens, num_parts]
    key = secrets.token_hex(8)
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
    if settings is None:
        digest = key
    job = Job(folder, tuple(splits), shard_tokens, overwrite, settings, num_parts, digest, key)
    # A lone part's settings do not cover its input, which may be new and meant to replace that.
    starts_over = overwrite and num_parts == 1
    for plan in settle(folder, job.names):
        if plan.outcome["digest"] == digest and not starts_over:
            yield replace(job, published=_published(folder, plan))
            return
    job.drafts.tidy()
    existing = job._to_replace()
    rivals = job._rivals()
    try:
        key = job.drafts.join(ListedJob(digest, key, job.names, settings))
        job = replace(job, key=key, replaced={name: old.data for name, old in existing.items()})
        # Or the folder's other names would open without these.
        job.drafts.mark([name for name in job.names if not existing[name].files])
        if rivals and starts_over:  # Killed jobs would fill the disk.
            job.drafts.end_jobs(rivals)
            job.drafts.tidy()
        yield job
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
    digest: str
    """Equal for runs that continue each other's work."""
    key: str
    """Starts the names of its drafts. The same settings get another once the job has ended."""
    replaced: dict[str, bytes | None] = field(default_factory=dict)
    """The manifests that this job replaces or removes, as they were when it began."""
    published: Published | None = None
    """Set if the job had finished before, all but the swap. Its parts can add nothing."""
    finished_here: list[dict[str, Any]] = field(default_factory=list)
    """The record of a lone part. The stored one may be a rival's, from a generator of its own."""

    @property
    def names(self) -> list[str]:
        return [split.name for split in self.splits]

    @property
    def drafts(self) -> Drafts:
        return Drafts(self.folder, self.names[0])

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
        return missing if self._is_wanted() else []

    def publish(self) -> Published | None:
        """Put the corpora in place. Return None if that falls to another part's process."""
        if self.published:
            return self.published
        if self.missing_parts():
            self._rivals()
            return None
        try:
            return self._publish()
        except OtherWriterError as error:
            # Parts that finish together all get here, and all but one find the job taken or over.
            if self.num_parts == 1 or isinstance(error, _ReplacedError):
                raise
        return None

    def check_wanted(self) -> None:
        if not self._is_wanted():
            raise OtherWriterError(self.folder, self.names[0])

    def check_drafts(self, saved: dict[str, Any], drafted: dict[str, int]) -> None:
        for file, size in _sizes(saved).items():
            if drafted.get(file) != size:
                self.forget_part(saved["number"])
                raise DataError(
                    f"{self.folder.url(self.drafts.path(file))} is missing or has another size. "
                    "Run the same write again, which will do that part from its start."
                )

    def forget_part(self, number: int) -> None:
        self.drafts.remove([f"{self.key}.{number}.{kind}" for kind in ("done", "saved")])

    def _is_wanted(self) -> bool:
        listed = self.drafts.job(self.digest)
        return listed is not None and listed.key == self.key

    def _to_replace(self) -> dict[str, Existing]:
        """Describe what has our names, and the splits that would go with it."""
        existing = self._existing(self.names)
        files = [file for old in existing.values() for file in old.files]
        if files and not self.overwrite:
            raise DataError(
                f"{self.folder.url()} already holds {name_some(files, 3)}. Choose another folder "
                "or name, or replace it with overwrite=True."
            )
        if self.settings is not None and (first := existing[self.names[0]].manifest):
            existing |= self._existing(left_behind(self.folder, first, self.names))
        return existing

    def _existing(self, names: list[str]) -> dict[str, Existing]:
        listed = self.folder.files()
        return {name: find_existing(self.folder, name, listed) for name in names}

    def _rivals(self) -> list[str]:
        """Return the keys of other jobs, and refuse to cost them their saved work unasked."""
        rivals = [job for job in self.drafts.jobs() if job.digest != self.digest]
        for rival in rivals:
            if rival.settings is not None and not self.overwrite and self._has_saved(rival.key):
                raise OtherJobError(self.folder, self.settings, rival.settings)
        return [rival.key for rival in rivals]

    def _has_saved(self, key: str) -> bool:
        records = (file for file in self.drafts.files() if file.endswith((".saved", ".done")))
        return key in map(key_of, records)

    def _publish(self) -> Published:
        stored = (self.drafts.load(f"{self.key}.{n}.done") for n in range(self.num_parts))
        parts = self.finished_here or [*stored]
        self.check_wanted()
        manifests, moves = _joined(self.splits, parts)
        if empty := [manifest.name for manifest in manifests if not manifest.num_tokens]:
            self._end()
            raise EmptySplitError(empty)
        texts = {manifest.file_name: manifest.encode().decode() for manifest in manifests}
        removed = [name for name in self.replaced if name not in self.names]
        states = [part["state"] for part in parts]

        def make_plan() -> SwapPlan:
            drafted = self.drafts.files()
            self.check_wanted()
            old_files = self._old_files()
            for part in parts:
                self.check_drafts(part, drafted)
            new_files = {*moves.values(), *texts}
            return SwapPlan(
                moves=moves,
                manifests=texts,
                removed=[file for file in old_files if file not in new_files],
                ended=[job.key for job in self.drafts.jobs()],
                outcome={"digest": self.digest, "states": states, "removed": removed},
            )

        swap(self.folder, self.key, [*self.replaced], make_plan)
        for name in removed:
            _log.warning(
                "Removed %r, which was written along with the data that is replaced.", name
            )
        return Published(manifests, states, removed)

    def _old_files(self) -> list[str]:
        """Return the files of the corpora to replace, which must be those that we began with."""
        existing = self._existing([*self.replaced])
        for name, old in existing.items():
            if old.data not in (None, self.replaced[name]):
                raise _ReplacedError(self.folder, name)
        return [file for old in existing.values() for file in old.files]

    def _give_up(self) -> None:
        """Remove all trace of the job, unless it can be continued."""
        if self.num_parts == 1 and (self.settings is None or not self._has_saved(self.key)):
            self._end()

    def _end(self) -> None:
        self.drafts.end_jobs([self.key])
        self.drafts.unmark({*self.names})  # We may have marked them after a rival ended the job.
        self.drafts.tidy()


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
            self._start_from(None, job.published.manifests)
            self.is_done, self.state = True, job.published.states[number]
            return
        done = job.drafts.load(self._file("done"))
        saved = done or job.drafts.load(self._file("saved"))
        if saved and not done:
            job.check_drafts(saved, job.drafts.files())
        self._start_from(saved, job.splits)
        self.is_done = done is not None

    def restart(self) -> None:
        """Forget what earlier runs did."""
        self._job.forget_part(self._number)
        self._start_from(None, self._job.splits)
        self.is_done = False

    def save(self, state: Any) -> None:
        """Keep the shards that are complete, and what is needed to go on after them."""
        self._record("saved", state)

    def finish(self, state: Any = None) -> None:
        for writer in self.splits.values():
            writer.close_shard()
        if self._job.published:
            return
        record = self._record("done", state)
        if self._job.num_parts == 1:
            self._job.finished_here[:] = [record]
        self.is_done = True

    def _file(self, kind: str) -> str:
        return f"{self._job.key}.{self._number}.{kind}"

    def _start_from(self, saved: dict[str, Any] | None, splits: Sequence[Manifest]) -> None:
        self.state = saved and saved["state"]
        self.splits: dict[str, ShardWriter] = {}
        prefix = f"{self._job.key}.{secrets.token_hex(6)}."
        for split in splits:
            shards = _shards(saved, split.name) if saved else split.shards
            draft = replace(split, name=prefix + split.name, shards=tuple(shards))
            writer = ShardWriter(draft, self._job.shard_tokens, self._create)
            self.splits[split.name] = self.writers.enter_context(writer)

    def _create(self, name: str) -> contextlib.AbstractContextManager[Append]:
        if name.endswith(".bin"):  # So that a job that has lost stops within a shard.
            self._job.check_wanted()
        self.unsaved.add(name)
        return self._job.folder.create(self._job.drafts.path(name))

    def _record(self, kind: str, state: Any) -> dict[str, Any]:
        self._job.check_wanted()
        shards = {name: [*map(asdict, writer.shards)] for name, writer in self.splits.items()}
        saved = {"number": self._number, "state": state, "shards": shards}
        self.unsaved -= _sizes(saved).keys()
        self._job.drafts.save(self._file(kind), saved)
        self.state = state
        return saved


def _check_names(names: list[str]) -> None:
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                'name must be a word such as "train", of letters, digits, "_", "-" and ".", not '
                f"{name!r}."
            )
    if len(set(names)) < len(names):
        raise ValueError(f"Each split needs a name of its own, but they are {name_some(names)}.")


def _published(folder: Folder, plan: SwapPlan) -> Published:
    manifests = [
        Manifest.decode(folder.url(file), text.encode()) for file, text in plan.manifests.items()
    ]
    return Published(manifests, plan.outcome["states"], plan.outcome["removed"])


def _shards(saved: dict[str, Any], name: str) -> list[ShardRecord]:
    return [ShardRecord(**shard) for shard in saved["shards"][name]]


def _sizes(saved: dict[str, Any]) -> dict[str, int]:
    shards = [shard for name in saved["shards"] for shard in _shards(saved, name)]
    return {file: record["bytes"] for shard in shards for file, record in shard.files.items()}


def _joined(
    splits: Sequence[Manifest], parts: list[dict[str, Any]]
) -> tuple[list[Manifest], dict[str, str]]:
    """Return the manifests of all the parts' shards in order, and each draft's final name."""
    manifests = []
    moves: dict[str, str] = {}
    for split in splits:
        drafts = [shard for part in parts for shard in _shards(part, split.name)]
        if len(drafts) > MAX_SHARDS:
            raise DataError(f"That makes over {MAX_SHARDS:,} shards. Raise shard_tokens.")
        shards = []
        for number, shard in enumerate(drafts):
            files = {}
            for draft, record in shard.files.items():
                moves[draft] = shard_file(split.name, number, kind=draft.rpartition(".")[2])
                files[moves[draft]] = record
            shards.append(replace(shard, files=files))
        manifests.append(replace(split, shards=tuple(shards)))
    companions = {manifest.name: manifest.checksum for manifest in manifests[1:]}
    return [replace(manifests[0], companions=companions), *manifests[1:]], moves
