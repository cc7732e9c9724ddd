"""Any store that has an fsspec filesystem.

It is asked only for `ls`, `info` and `cat_file`. fsspec's own `walk`, `find` and `glob` take a
folder that failed to list for an empty one, which would silently shorten a corpus.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.concurrency.threads import UNLIMITED
from streamtok.storage.failures import MissingError
from streamtok.storage.files import File, Store, Traffic, is_skipped_folder
from streamtok.storage.options import filesystem_class, options_for
from streamtok.storage.remote.backend import RemoteBackend
from streamtok.storage.remote.retry import CALL_S, excused

Info = Mapping[str, Any]

# What filesystems call the thing that changes with the content, the most telling first.
_VERSION_FIELDS = (
    *("generation", "etag", "ETag", "blob_id", "xet_hash", "sha"),
    *("mtime", "last_modified", "LastModified", "modificationTime", "modify", "created"),
)
# A call on a thread cannot be stopped, so it gets time for all that it may do.
_LISTING_S, _SLOWEST_BYTES_PER_S = 60.0, 256 << 10


class GenericBackend(RemoteBackend):
    _notices_changes = False

    def __init__(self, store: Store, traffic: Traffic, most_at_once: int = 0) -> None:
        self._class = filesystem_class(store)
        super().__init__(store, traffic, most_at_once or (128 if self._class.async_impl else 16))
        self._options = options_for(store)
        self._instances: defaultdict[tuple[str, bool], list[Any]] = defaultdict(list)

    async def _stat(self, path: str) -> File | None:
        info = await self._call("info", path)
        return self._describe(path, info) if info["type"] == "file" else None

    async def _list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        try:
            entries = await self._entries(folder)
        except MissingError:
            return []
        level = [(path, info) for path, info in entries if path.startswith(f"{folder}/{prefix}")]
        files = []
        while level:
            files += [self._describe(path, info) for path, info in level if info["type"] == "file"]
            folders = [
                path
                for path, info in level
                if recursive and info["type"] == "directory"
                if not is_skipped_folder(path.rpartition("/")[2])
            ]
            listings = await map_concurrently(self._entries, folders, at_once=16)
            level = [entry for listing in listings for entry in listing]
        return files

    async def _read(self, file: File, span: range) -> memoryview:
        data = await self._call("cat_file", file.path, start=span.start, end=span.stop)
        return memoryview(data).toreadonly()

    async def _disconnect(self) -> None:
        for fs in [fs for idle in self._instances.values() for fs in idle if fs.async_impl]:
            await self._close(fs)

    async def _close(self, fs: Any) -> None:
        # fsspec has no way to close a filesystem. These are the pools of gcsfs and s3fs.
        for pool in filter(None, map(vars(fs).get, ("_session", "_s3"))):
            await pool.close()

    async def _entries(self, folder: str) -> list[tuple[str, Info]]:
        listing = await self._retrier.run(partial(self._call, "ls", folder, detail=True), folder)
        # Filesystems respell paths, so only the last part of each name is taken from them.
        itself = self._class._strip_protocol(self._url(folder)).strip("/")
        entries: dict[tuple[str, str], Info] = {}
        for info in listing:
            name = info["name"].strip("/")
            if name != itself:
                path = f"{folder}/{name.rpartition('/')[2]}"
                if info["type"] not in ("file", "directory"):  # A link: ask what it leads to.
                    info = await self._retrier.run(partial(self._call, "info", path), path)
                entries[path, info["type"]] = info  # adlfs lists a folder twice if a blob marks it.
        return [(path, info) for (path, _), info in entries.items()]

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        inner = self._class._strip_protocol(self._url(path))
        is_read = method == "cat_file"

        def start(fs: Any, name: str) -> Any:
            if not is_read:
                fs.invalidate_cache(inner if method == "ls" else fs._parent(inner))
            return getattr(fs, name)(inner, **arguments)

        def call_sync() -> Any:
            # Not every filesystem is thread-safe, so an instance serves one call at a time. One
            # that failed is dropped, since its connection may be dead.
            fs, idle = self._take_instance(path, is_read)
            result = start(fs, method)
            idle.append(fs)
            return result

        allowed_s = _LISTING_S if method == "ls" else CALL_S
        if self._class.async_impl:
            with excused(allowed_s):
                return await start(self._shared_instance(path, is_read), f"_{method}")
        size = arguments.get("end", 0) - arguments.get("start", 0)
        with excused(allowed_s + size / _SLOWEST_BYTES_PER_S):
            return await in_thread(call_sync, UNLIMITED)

    def _take_instance(self, path: str, is_read: bool) -> tuple[Any, list[Any]]:
        """Return a filesystem that serves `path`, and the list to put it back on."""
        # Some URLs carry settings, such as the host and user of sftp://.
        from_url = self._class._get_kwargs_from_urls(self._url(path))
        idle = self._instances[repr(from_url), is_read]
        with suppress(IndexError):
            return idle.pop(), idle
        ours = {"skip_instance_cache": True}
        if self._class.async_impl:
            ours["asynchronous"] = True
        return self._make(from_url | self._options | ours, is_read), idle

    def _shared_instance(self, path: str, is_read: bool = False) -> Any:
        fs, idle = self._take_instance(path, is_read)
        idle.append(fs)  # An async filesystem serves many calls at once.
        return fs

    def _make(self, options: Mapping[str, Any], is_read: bool) -> Any:
        return self._class(**options)

    def _url(self, path: str) -> str:
        return f"{self._store.protocol}://{path}"

    def _describe(self, path: str, info: Info) -> File:
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), "")
        if isinstance(version, datetime):  # `ls` and `info` may give one time in two forms.
            version = version.timestamp()
        return File(self._store, path, int(info["size"]), str(version).strip('"'))
