"""A job: corpora that are written in one or more parts, and then appear together.

Shards are written as drafts, which readers never see and which need no lock, and `swap` puts them
in place. Of two jobs for one name, the first to finish wins whole and the other is refused. Only
one that may overwrite ends the others as it starts.
"""

import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from streamtok.errors import DataError, StorageError, StreamtokError, name_some
from streamtok.formats import layout
from streamtok.formats.layout import Manifest, ShardRecord, shard_file
from streamtok.prepare.writer.existing import files_of, to_replace
from streamtok.prepare.writer.folders import Append, Folder
from streamtok.prepare.writer.shards import ShardWriter, check_num_shards
from streamtok.prepare.writer.swap import Drafts, SwapPlan, changing, swap

_log = logging.getLogger("streamtok")
_NAME = re.compile(r"\w[\w.-]{0,199}")

Record: TypeAlias = dict[str, Any]
"""The `shards` that a part has completed, by split, and the `state` to go on from."""


class OtherWriterError(StorageError):
    pass


@contextmanager
def begin(
    folder: Folder,
    splits: Sequence[Manifest],
    shard_tokens: int,
    overwrite: bool,
    settings: dict[str, Any] | None = None,
) -> Iterator["Job"]:
    """Start or join a job that writes `splits`, which are manifests with no shards yet.

    Runs with equal `settings` continue each other's work, so those must cover all that decides
    the output, the other arguments and the number of `parts` included. Without them, a job has one
    part and is like no other.
    """
    names = [split.name for split in splits]
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f'name must be letters, digits, "_", "-" and ".", not {name!r}.')
    ours: dict[str, Any] = {"names": names, "settings": json.loads(json.dumps(settings or {}))}
    num_parts = ours["settings"].get("parts", 1)
    drafts, new_key, job = Drafts(folder, names[0]), secrets.token_hex(8), None
    try:
        with changing(folder, names):
            replaced = to_replace(folder, names, overwrite, with_companions=bool(settings))
            jobs = drafts.jobs()
            key = next((key for key in jobs if settings and jobs[key] == ours), new_key)
            if not overwrite and (other := next(filter(drafts.has_saved, jobs.keys() - {key}), "")):
                raise _cannot_continue(folder, jobs[other]["settings"], ours["settings"])
            job = Job(folder, drafts, key, tuple(splits), shard_tokens, num_parts, replaced)
            drafts.set_jobs(({} if overwrite else jobs) | {key: ours})
            for name in names:
                if replaced[name] is None:  # Or the folder's other names would open without it.
                    folder.put(name + layout.UNFINISHED_SUFFIX, b"")
        yield job
    except BaseException:
        if job:
            # This also completes a swap that has begun. A job stays if others may be at work on it.
            with suppress(StreamtokError), changing(folder, names):
                can_continue = num_parts > 1 or drafts.has_saved(new_key)
                drafts.end_job(None if can_continue else new_key)
        raise


def _cannot_continue(folder: Folder, theirs: dict[str, Any], ours: dict[str, Any]) -> DataError:
    why = "it was given other options"
    if differing := next((name for name in ours if theirs.get(name) != ours[name]), None):
        why = f"its {differing} was {theirs.get(differing)!r}, not {ours[differing]!r}"
    return DataError(
        f"{folder.url()} holds an interrupted `streamtok tokenize` job, which cannot continue "
        f"because {why}. Run it as it was, or start again with overwrite=True."
    )


@dataclass(frozen=True)
class Job:
    """Write each `part`, here or in any process that is sent this object, then `publish`."""

    folder: Folder
    drafts: Drafts
    key: str
    splits: tuple[Manifest, ...]
    shard_tokens: int
    num_parts: int
    replaced: dict[str, bytes | None]
    """The manifests that this job replaces or removes, as they were when it began."""

    @contextmanager
    def part(self, number: int = 0, saved: Record | None = None) -> Iterator["Part"]:
        """Write one part, going on from what it `saved`. An exception drops the rest."""
        try:
            with ExitStack() as writers:
                yield Part(self, number, saved["shards"] if saved else {}, writers)
        except StorageError:
            self.check_current()  # A rival may have removed the drafts.
            raise

    def record(self, number: int, kind: str = "done") -> Record:
        return self.drafts.load(f"{self.key}.{number}.{kind}")

    def forget_part(self, number: int) -> None:
        for kind in ("done", "saved"):
            self.folder.remove(self.drafts.path(f"{self.key}.{number}.{kind}"))

    def missing_parts(self) -> list[int]:
        files = self.drafts.files()
        self.check_current()
        return [n for n in range(self.num_parts) if f"{self.key}.{n}.done" not in files]

    def publish(
        self,
        records: Sequence[Record],
        receipt: Callable[[list[Manifest]], dict[str, str]] = lambda manifests: {},
        why_empty: str = "If it is a generator, check that nothing has used it up.",
    ) -> list[Manifest]:
        """Put the corpora that all the parts' records describe in place, with their `receipt`."""
        with changing(self.folder, [*self.replaced]):
            self.check_current()
            listed, old_files = self.folder.files(), []
            for name, data in self.replaced.items():
                if self.folder.read(name + layout.MANIFEST_SUFFIX) not in (None, data):
                    raise self._lost(name)
                old_files += files_of(self.folder, name, listed)
            manifests, moves = self._joined(records)
            if empty := [manifest.name for manifest in manifests if not manifest.num_tokens]:
                self.drafts.end_job(self.key)
                raise DataError(
                    f"The input has no tokens for {name_some(empty)}, so there is nothing to store "
                    f"or learn. {why_empty}"
                )
            texts = {manifest.file_name: manifest.encode().decode() for manifest in manifests}
            texts |= receipt(manifests)
            removed = sorted({*old_files} - {*moves.values(), *texts})
            swap(self.folder, SwapPlan([*self.replaced], moves, removed, texts))
        for name in [*self.replaced][len(manifests) :]:
            _log.warning("Removed %r, which was written along with the replaced data.", name)
        return manifests

    def check_current(self) -> None:
        if self.key not in self.drafts.jobs():
            raise self._lost(self.drafts.name)

    def _lost(self, name: str) -> StorageError:
        return OtherWriterError(
            f"Another writer is writing {name!r} in {self.folder.url()}, or has just done so. "
            "Write from one rank only, or give each writer a name of its own."
        )

    def _joined(self, records: Sequence[Record]) -> tuple[list[Manifest], dict[str, str]]:
        """Return the manifests of all the parts' shards in order, and each draft's final name."""
        sizes, moves = self.drafts.files(), {}
        shards: dict[str, list[ShardRecord]] = {split.name: [] for split in self.splits}
        for number, record in enumerate(records):
            for name, drafted in record["shards"].items():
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
    """One share of a job. `splits` has the writer of each corpus, by name."""

    def __init__(self, job: Job, number: int, saved: dict[str, Any], writers: ExitStack) -> None:
        self.job, self.number = job, number
        self.splits: dict[str, ShardWriter] = {}
        for split in job.splits:
            shards = tuple(ShardRecord(**shard) for shard in saved.get(split.name, []))
            name = f"{job.key}.{secrets.token_hex(8)}.{split.name}"
            draft = replace(split, name=name, shards=shards)
            writer = ShardWriter(draft, job.shard_tokens, self._create)
            self.splits[split.name] = writers.enter_context(writer)

    def save(self, state: Any, kind: str = "saved") -> Record:
        """Return the part's record. With a `state`, store it for a later run to go on from."""
        self.job.check_current()
        shards = {name: [*map(asdict, writer.shards)] for name, writer in self.splits.items()}
        record = {"state": state, "shards": shards}
        if state is not None:
            self.job.drafts.save(f"{self.job.key}.{self.number}.{kind}", record)
        return record

    def finish(self, state: Any = None) -> Record:
        for writer in self.splits.values():
            writer.close_shard()
        # The settings of a lone part do not cover its input, so no other run may take it as done.
        return self.save(state, "done" if self.job.num_parts > 1 else "saved")

    def _create(self, name: str) -> AbstractContextManager[Append]:
        if name.endswith(".bin"):  # So that a job that has lost stops within a shard.
            self.job.check_current()
        return self.job.folder.create(self.job.drafts.path(name))
