"""A corpus in the making. Readers see the old corpus, an error or the new one, whenever we stop.

New data is written in place, behind a `NAME.unfinished` marker that makes readers refuse it until
the manifest is there. Data that replaces a corpus is written in a hidden subfolder, and swapped in
only once its manifest is safely there too. The next writer completes a swap that was cut short.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamtok.errors import DataError, StreamtokError, name_some
from streamtok.formats.layout import (
    MANIFEST_SUFFIX,
    UNFINISHED_SUFFIX,
    Manifest,
    ShardRecord,
    is_shard_file,
)
from streamtok.limits import MAX_SHARDS
from streamtok.writer.folders import Append, Folder

_NAME = re.compile(r"\w[\w.-]{0,199}")


@contextlib.contextmanager
def open_draft(folder: Folder, manifest: Manifest) -> Iterator["Draft"]:
    """Take charge of the corpus that `manifest`, still without shards, names in `folder`."""
    if not isinstance(manifest.name, str) or not _NAME.fullmatch(manifest.name):
        raise ValueError(
            'name must be a word such as "train", of letters, digits, "_", "-" and ".", not '
            f"{manifest.name!r}."
        )
    with folder.locked(manifest.name):
        yield Draft(folder, manifest)


class Draft:
    """Call `begin` or `resume`, add shards, then `publish` or `discard`.

    Attributes:
        manifest: Describes the shards that are complete so far.
        existing: The files of finished data that has this name.
        job: What an interrupted job saved in order to continue, if one did.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.manifest = manifest
        self.folder = folder
        self._manifest_name = manifest.name + MANIFEST_SUFFIX
        self._marker = manifest.name + UNFINISHED_SUFFIX
        self._staging = f".{manifest.name}.new"
        self._finish_swap()

        files = folder.files()
        self.existing = [name for name in sorted(files) if self._is_ours(name)]
        if self._marker in files and self._manifest_name not in files:
            self.existing = []
        self._prefix = f"{self._staging}/" if self.existing else ""
        self._found = folder.files(self._staging) if self.existing else files
        self._saved: tuple[ShardRecord, ...] = ()
        self.job: dict[str, Any] | None = None
        if marker := self._found.get(self._marker):
            saved, fields = Manifest.decode(marker.url, folder.read(marker))
            self._saved, self.job = saved.shards, fields.get("job")

    def refuse_existing(self) -> None:
        if self.existing:
            raise DataError(
                f"{self.folder.url()} already holds {name_some(self.existing, 3)}. Choose another "
                "folder or name, or replace it with overwrite=True (--overwrite)."
            )

    def begin(self) -> None:
        """Start from nothing, dropping what an interrupted write left."""
        self.manifest = replace(self.manifest, shards=())
        self.folder.remove_subfolder(self._staging)
        self.save(None)
        if not self.existing:
            self._remove_shards_but({})

    def resume(self) -> None:
        """Keep the shards that the interrupted job saved."""
        self.manifest = replace(self.manifest, shards=self._saved)
        for name, expected in self.manifest.files.items():
            if name not in self._found or self._found[name].size != expected["bytes"]:
                raise DataError(
                    f"The interrupted job cannot continue: {self.folder.url(self._prefix + name)} "
                    "is missing or has another size. Put it back, or start again with --overwrite."
                )
        for name in self._found.keys() - self.manifest.files.keys():
            if is_shard_file(name, self.manifest.name):
                self.folder.remove(self._prefix + name)

    def save(self, job: dict[str, Any] | None) -> None:
        """Record the complete shards, and what a job needs in order to continue after them."""
        self.folder.put(self._prefix + self._marker, self.manifest.encode(job=job))
        self.job = job

    def create(self, name: str) -> contextlib.AbstractContextManager[Append]:
        return self.folder.create(self._prefix + name)

    def add(self, shard: ShardRecord) -> None:
        if len(self.manifest.shards) == MAX_SHARDS:
            raise DataError(f"That makes over {MAX_SHARDS:,} shards. Raise shard_tokens.")
        self.manifest = replace(self.manifest, shards=(*self.manifest.shards, shard))

    def publish(self) -> None:
        self.folder.put(self._prefix + self._manifest_name, self.manifest.encode())
        if self.existing:
            self._finish_swap()
        else:
            self.folder.remove(self._marker)

    def discard(self) -> None:
        """Remove what was written, as far as the store allows. Finished data is never touched."""
        with contextlib.suppress(StreamtokError):
            if self._manifest_name in self.folder.files(self._prefix.rstrip("/")):
                return
            if self.existing:
                self.folder.remove_subfolder(self._staging)
            else:
                self._remove_shards_but({})
                self.folder.remove(self._marker)

    def _finish_swap(self) -> None:
        staged = self.folder.files(self._staging)
        if self._manifest_name not in staged:
            return
        file = staged[self._manifest_name]
        manifest, _ = Manifest.decode(file.url, self.folder.read(file))
        self.folder.put(self._marker, manifest.encode(job=None))
        self.folder.remove(self._manifest_name)
        for name in manifest.files:
            if name in staged:
                self.folder.move(f"{self._staging}/{name}", name)
        self._remove_shards_but(manifest.files)
        self.folder.remove(f"{self._staging}/{self._marker}")
        self.folder.move(f"{self._staging}/{self._manifest_name}", self._manifest_name)
        self.folder.remove(self._marker)
        self.folder.remove_subfolder(self._staging)

    def _is_ours(self, file_name: str) -> bool:
        return file_name == self._manifest_name or is_shard_file(file_name, self.manifest.name)

    def _remove_shards_but(self, kept: dict[str, Any]) -> None:
        for name in self.folder.files():
            if is_shard_file(name, self.manifest.name) and name not in kept:
                self.folder.remove(name)
