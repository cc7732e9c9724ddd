"""The hidden subfolder in which a corpus is written, by one job at a time.

job                             its KEY, names and settings. It changes only under the name's lock
KEY.PART.saved, KEY.PART.done   the shards that a part has completed so far, and in the end
ATTEMPT.train_00000.bin         a shard, numbered within its part

No key or attempt is used twice, so a writer that has lost its job can harm no other's files.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from streamtok.formats.layout import UNFINISHED_SUFFIX
from streamtok.prepare.writer.folders import Folder


class Drafts(NamedTuple):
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

    def remove(self, files: Iterable[str]) -> None:
        self.folder.remove_all(map(self.path, files))

    def clear(self) -> None:
        """End the job, and remove all trace of it."""
        # Markers first, since the job alone says which there are.
        names = self.load("job").get("names", [])
        self.folder.remove_all(name + UNFINISHED_SUFFIX for name in names)
        self.remove(["job"])  # Before its records, or finished parts would seem to be missing.
        self.remove(self.files())
        self.folder.remove_if_empty(self.path())
