"""The hidden subfolder in which a corpus is written. No two writers ever write one shard file.

KEY.job                         what a job is. A job whose file is gone may not publish
KEY.PART.saved, KEY.PART.done   the shards that a part has completed so far, and in the end
KEY.ATTEMPT.train_00000.bin     a shard, numbered within its part
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from streamtok.formats.layout import UNFINISHED_SUFFIX
from streamtok.writer.folders import Folder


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

    def put_first(self, file: str, data: bytes) -> bytes | None:
        return self.folder.put_first(self.path(file), data)

    def remove(self, files: Collection[str]) -> None:
        self.folder.remove_all([self.path(file) for file in files])
        self.folder.remove_if_empty(self.path())

    def end_jobs(self, files: Collection[str]) -> None:
        """Stop the jobs among these files from publishing, and drop markers that nobody needs."""
        if ended := [file for file in files if file.endswith(".job")]:
            # Markers first, since these files alone say which there are.
            self.unmark(self._names_in(ended), ended)
            self.remove(ended)

    def unmark(self, names: set[str], ended: Collection[str] = ()) -> None:
        """Remove the markers of these names, unless a job that has not `ended` needs them."""
        others = [file for file in self.files() if file.endswith(".job") and file not in ended]
        self.folder.remove_all(
            [name + UNFINISHED_SUFFIX for name in names - self._names_in(others)]
        )

    def sweep(self, files: Collection[str]) -> None:
        self.end_jobs(files)
        self.remove(files)

    def _names_in(self, jobs: list[str]) -> set[str]:
        return {name for job in filter(None, map(self.load, jobs)) for name in job["names"]}
