"""Turns what a user typed (a file, a folder or a glob) into files, and finds their neighbours."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal

import anyio

from streamtok.concurrency import map_concurrently
from streamtok.errors import StorageError
from streamtok.storage.files import DEFAULT_PATIENCE_S, DeniedError, File, Keep, Store, split_url
from streamtok.storage.session import Session

shared_listings: ContextVar[dict[str, Any] | None] = ContextVar("shared_listings", default=None)
"""Set while many corpora are opened at one time, or each would list the folder that all lie in."""

_MATCHES_AT_ONCE = 32
_DIGITS = re.compile(r"([0-9]+)")
_GLOB = re.compile(r"[*?\[][^/]*")


@dataclass(frozen=True)
class Match:
    """The files that one source names, in natural order."""

    kind: Literal["file", "folder", "glob"]
    store: Store
    path: str = field(repr=False)  # An HTTP path may carry a password or a signature.
    root: str = field(repr=False)
    """The folder that the user named outright. Only names below it say what a file holds."""
    files: list[File]
    nearby: list[File] = field(default_factory=list, repr=False)
    """All that was seen below `root` while looking, whether it matched or not."""

    @property
    def url(self) -> str:
        return self.store.url(self.path)

    def relative(self, file: File) -> str:
        return file.name if self.kind == "file" else file.path[len(self.root) + 1 :]


def natural_key(path: str) -> tuple[list[str | int], str]:
    """Sort runs of digits as numbers, one folder level at a time.

    >>> sorted(["train_10", "train_2", "a-b/0", "a/1"], key=natural_key)
    ['a/1', 'a-b/0', 'train_2', 'train_10']
    """
    parts: list[Any] = _DIGITS.split(path.replace("/", "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts, path


def in_order(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Sort those of a set or `Path.glob()`, whose own order differs from machine to machine."""
    return sorted((os.fspath(path) for path in paths), key=natural_key)


class Listing:
    """Looks files up through a session, listing no folder more often than it must."""

    def __init__(
        self,
        session: Session,
        storage_options: Mapping[str, Any] | None = None,
        patience_s: float = DEFAULT_PATIENCE_S,
        keep: Keep | None = None,
        shared: dict[str, Any] | None = None,
    ) -> None:
        self.session = session
        self.forbidden: set[tuple[Store, str, str]] = set()
        """The store, folder and name of each file that was not found since access was denied.

        A store that may not be listed says that of a missing file too.
        """
        options = dict(storage_options or {})
        self._new_store = partial(Store, options=options, patience_s=patience_s, keep=keep)
        self._stores: dict[str, Store] = {"file": Store(patience_s=patience_s)}
        self._folders: dict[tuple[Store, str], dict[str, File] | None] = {}
        if shared is not None:
            key = repr((options, patience_s, keep and (keep.cache_dir, keep.most_bytes)))
            self._stores, self._folders = shared.setdefault(key, (self._stores, self._folders))
        self._named: dict[tuple[Store, str, str], File] = {}
        self._locks: defaultdict[tuple[Store, str], anyio.Lock] = defaultdict(anyio.Lock)

    async def match(self, source: str | os.PathLike[str], *, among_many: bool = False) -> Match:
        """Find what `source` names, which may be nothing. A real name wins over a pattern."""
        protocol, path = split_url(source)
        store = self._stores.setdefault(protocol, self._new_store(protocol))
        if store.is_http:
            if (file := await self.session.backend(store).stat(path)) is None:
                return Match("file", store, path, path.rpartition("/")[0], [])
            self._named[store, file.folder, file.name] = file
            return Match("file", store, path, file.folder, [file])
        starts = [level.start() for level in _GLOB.finditer("".join(path.partition("*")[:2]))]
        if starts and "/" not in path[: starts[0]]:
            raise ValueError(f"{store.url(path)} has a pattern in its bucket. Name the bucket.")
        if "*" not in path and (match := await self._literal(store, path, among_many)).files:
            return match
        # In run[1]/*.bin, the brackets may be part of a folder's name.
        for start in reversed(starts):
            if (match := await self._glob(store, path, start)).nearby:
                break
        return match

    async def match_all(self, sources: list[str | os.PathLike[str]]) -> list[Match]:
        match = partial(self.match, among_many=len(sources) > _MATCHES_AT_ONCE)
        return await map_concurrently(match, sources, at_once=_MATCHES_AT_ONCE)

    async def find(self, store: Store, folder: str, name: str, query: str = "") -> File | None:
        """Return the file called `name` in `folder`, if there is one."""
        files = await self.folder(store, folder)
        if files is not None:
            return files.get(name)
        named = self._named.get((store, folder, name))
        return named or await self._stat(store, folder, name + query)

    async def beside(self, file: File, name: str) -> File | None:
        """Return the sidecar called `name` in the same folder as `file`, if there is one."""
        # A token in the query of an HTTP URL is often good for the whole folder.
        query = "".join(file.path.partition("?")[1:]) if file.store.is_http else ""
        return await self.find(file.store, file.folder, name, query)

    async def folder(self, store: Store, folder: str) -> dict[str, File] | None:
        """Return the files directly in `folder` by name, or None if it cannot be listed."""
        key = (store, folder)
        if key not in self._folders:
            async with self._locks[key]:
                if key not in self._folders:
                    files = await self.session.backend(store).list(folder, recursive=False)
                    self._folders[key] = None if files is None else {f.name: f for f in files}
        return self._folders[key]

    async def _literal(self, store: Store, path: str, among_many: bool) -> Match:
        folder, _, name = path.rpartition("/")
        root, files = path.rstrip("/"), []
        # A name with no suffix is most likely a folder's, so trying that first saves a round trip.
        if "." not in name and not among_many:
            with suppress(DeniedError):  # A file may be readable where nothing can be listed.
                files = await self._walk(store, root)
        # One listing serves many files, but a folder's parent may be vast.
        look_up = self.find if among_many else self._stat
        if not files and name and "/" in path and (file := await look_up(store, folder, name)):
            return Match("file", store, path, folder, [file])
        files = files or await self._walk(store, root)
        return Match("folder", store, path, root, files, files)

    async def _glob(self, store: Store, path: str, pattern_start: int) -> Match:
        root, _, prefix = path[:pattern_start].rpartition("/")
        levels = path[len(root) + 1 :].rstrip("/").split("/")
        found = await self._walk(store, root, prefix)
        if named := [file for file in found if file.path == path]:
            return Match("file", store, path, named[0].folder, named)
        files = [file for file in found if _matches(file.path[len(root) + 1 :].split("/"), levels)]
        # Sidecars need not start with the prefix, so the folder is listed whole as well.
        beside = await self.folder(store, root) if prefix else None
        return Match("glob", store, path, root, files, [*{*found, *(beside or {}).values()}])

    async def _stat(self, store: Store, folder: str, name: str) -> File | None:
        try:
            return await self.session.backend(store).stat(f"{folder}/{name}")
        except DeniedError:
            self.forbidden.add((store, folder, name.partition("?")[0] if store.is_http else name))
            return None

    async def _walk(self, store: Store, root: str, prefix: str = "") -> list[File]:
        files = await self.session.backend(store).list(root, recursive=True, prefix=prefix)
        if files is None:
            raise StorageError(f"{store.url(root)} cannot be listed. Pass a list of its files.")
        whole: defaultdict[tuple[Store, str], dict[str, File]] = defaultdict(dict)
        for file in files:
            if not prefix or file.folder != root:
                whole[store, file.folder][file.name] = file
        self._folders.update(whole)
        return sorted(files, key=lambda file: natural_key(file.path))


def _matches(names: list[str], levels: list[str]) -> bool:
    """Match a path level by level. A pattern that matches a folder takes all that is in it."""
    if not levels:
        return True
    if levels[0] == "**":
        return any(_matches(names[skip:], levels[1:]) for skip in range(len(names)))
    return bool(names) and fnmatchcase(names[0], levels[0]) and _matches(names[1:], levels[1:])
