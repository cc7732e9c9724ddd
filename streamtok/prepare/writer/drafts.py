"""The hidden subfolder in which a corpus is written, and the list of jobs that are writing it.

DIGEST.job                      a job, by the digest of its settings. It holds the job's KEY
KEY.PART.saved, KEY.PART.done   the shards that a part has completed so far, and in the end
KEY.ATTEMPT.train_00000.bin     a shard, numbered within its part

A key is never used twice, and only a job that is listed can begin a swap. So the files of a key
that has no job and no swap are of no use to anyone, however late they are removed.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamtok.formats.layout import UNFINISHED_SUFFIX
from streamtok.prepare.writer.folders import Folder, OtherWriterError

CLAIM_SUFFIX = ".claim"
"""`.KEY.ATTEMPT.claim` lies in the corpus's own folder for as long as a swap lasts."""


class ListedJob(NamedTuple):
    digest: str
    key: str
    names: list[str]
    settings: dict[str, Any] | None


@dataclass(frozen=True)
class Drafts:
    folder: Folder
    name: str
    """The corpus, or the first of those that are written together."""

    def path(self, file: str = "") -> str:
        return f".{self.name}.drafts/{file}".removesuffix("/")

    def files(self) -> dict[str, int]:
        return self.folder.files(self.path())

    def load(self, file: str) -> Any:
        """Return the content of a JSON file, or None if it is not there."""
        return json.loads(self.folder.read(self.path(file)) or "null")

    def save(self, file: str, value: Any) -> None:
        self.folder.put(self.path(file), json.dumps(value).encode())

    def remove(self, files: Collection[str]) -> None:
        self.folder.remove_all([self.path(file) for file in files])

    def job(self, digest: str) -> ListedJob | None:
        if (stored := self.load(f"{digest}.job")) is None:
            return None
        # The files of a job that 0.2.0 began are named after its digest.
        return ListedJob(digest, stored.get("key", digest), stored["names"], stored["settings"])

    def jobs(self) -> list[ListedJob]:
        digests = [file.removesuffix(".job") for file in self.files() if file.endswith(".job")]
        return [job for job in map(self.job, digests) if job]

    def join(self, job: ListedJob) -> str:
        """List a job, unless one of its digest is there. Return the key of the one that is."""
        self.folder.put_first(self.path(f"{job.digest}.job"), json.dumps(job._asdict()).encode())
        if (listed := self.job(job.digest)) is None:
            raise OtherWriterError(self.folder, self.name)
        return listed.key

    def end_jobs(self, keys: Collection[str]) -> None:
        ended = [job for job in self.jobs() if job.key in keys]
        # Markers first, since the jobs alone say which there are.
        self.unmark({name for job in ended for name in job.names}, keys)
        self.remove([f"{job.digest}.job" for job in ended])

    def mark(self, names: Collection[str]) -> None:
        """Make readers refuse the folder while these names have no manifest."""
        for name in names:
            self.folder.put(name + UNFINISHED_SUFFIX, b"")

    def unmark(self, names: set[str], ended: Collection[str] = ()) -> None:
        """Remove the markers of these names, unless a job that has not `ended` needs them."""

        def needed() -> set[str]:
            return {name for job in self.jobs() if job.key not in ended for name in job.names}

        unneeded = names - needed()
        self.folder.remove_all([name + UNFINISHED_SUFFIX for name in unneeded])
        self.mark(unneeded & needed())  # For a job that began in the meantime.

    def tidy(self) -> None:
        """Remove the files of jobs that have ended."""
        # Listed in this order, since a job comes before its files, and a swap before its job ends.
        files = [file for file in self.files() if not file.endswith(".job") and file[0] != "."]
        in_use = {job.key for job in self.jobs()}
        in_use |= {key_of(file) for file in self.folder.files() if file.endswith(CLAIM_SUFFIX)}
        self.remove([file for file in files if key_of(file) not in in_use])
        self.folder.remove_if_empty(self.path())


def key_of(file: str) -> str:
    return file.removeprefix(".").partition(".")[0]
