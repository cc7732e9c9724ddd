"""Any other fsspec filesystem, async or not.

It is asked only for `ls`, `info` and `cat_file`. fsspec's own `walk`, `find` and `glob` take a
folder that failed to list for an empty one, which would silently shorten a corpus.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any

import anyio

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.storage.files import File, Store, is_skipped_folder
from streamtok.storage.options import filesystem_class, options_for
from streamtok.storage.remote.failures import MissingError
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.silence import CALL_S, excused

Info = Mapping[str, Any]
Instances = list[Any]
Entries = list[tuple[str, Info]]

# What filesystems call the thing that changes with the content, the most telling first.
_VERSION_FIELDS = (
    *("generation", "etag", "ETag", "blob_id", "xet_hash", "sha"),
    *("mtime", "last_modified", "LastModified", "modificationTime", "modify", "created"),
)
# A filesystem does not tell us when bytes arrive, so a call gets time for all that it may do.
_LISTING_S, _SLOWEST_BYTES_PER_S = 60.0, 256 << 10


class GenericClient:
    notices_changes = False

    def __init__(self, store: Store, retrier: Retrier) -> None:
        self._store = store
        self._retrier = retrier
        self._class = filesystem_class(store)
        self._options = options_for(store)
        self.most_at_once = 128 if self._class.async_impl else 16
        self._threads = anyio.CapacityLimiter(math.inf)
        self._instances: defaultdict[str, list[Any]] = defaultdict(list)

    async def stat(self, path: str) -> File | None:
        info = await self._call("info", path)
        return self._describe(path, info) if info["type"] == "file" else None

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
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

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        data = await self._call("cat_file", file.path, start=offset, end=offset + size)
        return memoryview(data).toreadonly()

    async def aclose(self) -> None:
        # fsspec has no way to close a filesystem. These are the pools of gcsfs, adlfs and s3fs.
        for fs in (fs for idle in self._instances.values() for fs in idle if fs.async_impl):
            for pool in filter(None, map(vars(fs).get, ("_session", "service_client", "_s3"))):
                if inspect.isawaitable(closing := pool.close()):
                    await closing
        self._instances.clear()

    async def _entries(self, folder: str) -> Entries:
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

        def start(fs: Any, name: str) -> Any:
            if method != "cat_file":
                fs.invalidate_cache(inner if method == "ls" else fs._parent(inner))
            return getattr(fs, name)(inner, **arguments)

        def call_sync() -> Any:
            # Not every filesystem is thread-safe, so an instance serves one call at a time. One
            # that failed is dropped, since its connection may be dead.
            instances, options = self._instances_for(path)
            try:
                fs = instances.pop()
            except IndexError:
                fs = self._make(options)
            result = start(fs, method)
            instances.append(fs)
            return result

        size = arguments.get("end", 0) - arguments.get("start", 0)
        with excused(_LISTING_S if method == "ls" else CALL_S + size / _SLOWEST_BYTES_PER_S):
            if self._class.async_impl:
                return await start(self._filesystem(path), f"_{method}")
            return await in_thread(call_sync, self._threads)

    def _filesystem(self, path: str) -> Any:
        """Return the one instance of an async filesystem that serves `path`."""
        instances, options = self._instances_for(path)
        if not instances:
            instances.append(self._make(options | {"asynchronous": True}))
        return instances[0]

    def _instances_for(self, path: str) -> tuple[Instances, dict[str, Any]]:
        # Some URLs carry settings, such as the host and user of sftp://.
        from_url = self._class._get_kwargs_from_urls(self._url(path))
        options = from_url | self._options | {"skip_instance_cache": True}
        return self._instances[repr(from_url)], options

    def _make(self, options: Mapping[str, Any]) -> Any:
        return self._class(**options)

    def _url(self, path: str) -> str:
        return f"{self._store.protocol}://{path}"

    def _describe(self, path: str, info: Info) -> File:
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), "")
        if isinstance(version, datetime):  # `ls` and `info` may give one time in two forms.
            version = version.timestamp()
        return File(self._store, path, int(info["size"]), str(version).strip('"'))
