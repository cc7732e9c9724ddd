"""Stores that are reached through their fsspec filesystem: Google, Azure, the Hub and any other.

It is asked only for `ls`, `info` and `cat_file`. fsspec's own `walk`, `find` and `glob` take a
folder that failed to list for an empty one, which would silently shorten a corpus.
"""

import asyncio
import inspect
import re
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.storage.failures import MissingError, TransientError
from streamtok.storage.files import File, Store, Traffic, is_skipped_folder
from streamtok.storage.options import filesystem_class, options_for
from streamtok.storage.remote.backend import MOST_AT_ONCE, RemoteBackend
from streamtok.storage.remote.http import Web, checked_range
from streamtok.storage.remote.ranges import Reply
from streamtok.storage.remote.retry import CALL_S, LOGGING_IN_S, Passes, excused

Info = Mapping[str, Any]
Instances = list[Any]
Entries = list[tuple[str, Info]]

# What filesystems call the thing that changes with the content, the most telling first.
_VERSION_FIELDS = (
    *("generation", "etag", "ETag", "blob_id", "xet_hash", "sha"),
    *("mtime", "last_modified", "LastModified", "modificationTime", "modify", "created"),
)
# A call on a thread cannot be stopped, so it gets time for all that it may do.
_LISTING_S, _SLOWEST_BYTES_PER_S = 60.0, 256 << 10
Pass = tuple[Callable[[File], str], Mapping[str, str]]
"""What lets us read the files of one bucket for a while: the URL of each, and the headers."""

_REFUSED = (400, 401, 403, 501)
_AZURE_SCOPE = "https://storage.azure.com/.default"
_HUB_PATH = re.compile(
    r"(?P<kind>(?:datasets|spaces|models|kernels|buckets)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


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
        await super()._disconnect()
        for fs in [fs for idle in self._instances.values() for fs in idle if fs.async_impl]:
            await self._close(fs)

    async def _close(self, fs: Any) -> None:
        # fsspec has no way to close a filesystem. These are the pools of gcsfs and s3fs.
        for pool in filter(None, map(vars(fs).get, ("_session", "_s3"))):
            await pool.close()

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
            return await in_thread(call_sync, nullcontext())

    def _take_instance(self, path: str, is_read: bool) -> tuple[Any, Instances]:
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


class CloudBackend(GenericBackend):
    """The library says where a file is and with which headers to ask, and we fetch the ranges.

    It would take several times the CPU, pause for seconds before it tries again, and not tell us
    which version the bytes came from.
    """

    _notices_changes = True
    _version_header = "etag"

    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic, MOST_AT_ONCE)
        self._web = Web(self._pool, {}, redirects=store.protocol == "hf")
        self._passes = Passes[Pass]()

    @abstractmethod
    async def _new_pass(self, bucket: str) -> Pass: ...

    async def _read(self, file: File, span: range) -> memoryview:
        reply = await self._get(file, span)
        version = reply.headers.get(self._version_header, "").strip('"')
        # The library may know another way, such as gRPC or a client certificate, or say why not.
        if reply.status in _REFUSED or (reply.status < 300 and not version):
            data = await super()._read(file, span)
            await self._confirm_unchanged(file)
            return data
        if reply.status == 404:  # Perhaps only this version is gone.
            await self._confirm_unchanged(file)
        return checked_range(file, span, reply, version)

    async def _get(self, file: File, span: range) -> Reply:
        bucket = file.path.partition("/")[0]
        try:
            url_of, headers = await self._passes.fresh(bucket, partial(self._new_pass, bucket))
        except Exception as error:
            if self._store.left_out and bucket not in self._passes:
                raise
            # These credentials have listed the file. gcsfs calls any failure to renew them a 401.
            reason = f"the credentials could not be renewed ({type(error).__name__})"
            raise TransientError(reason) from None
        return await self._web.get(url_of(file), span, headers)


class GoogleBackend(CloudBackend):
    _version_header = "x-goog-generation"

    async def _new_pass(self, bucket: str) -> Pass:
        fs, headers = self._shared_instance(bucket), dict[str, str]()
        await in_thread(lambda: fs.credentials.apply(headers))
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        query = f"&userProject={quote(payer)}" if payer else ""
        return lambda file: f"{fs.url(file.path)}&generation={file.version}{query}", headers

    def _make(self, options: Mapping[str, Any], is_read: bool) -> Any:
        from gcsfs.core import GCSFileSystem  # type: ignore[import-untyped]

        # The class that fsspec names speaks gRPC, which zonal buckets need for their reads. It is
        # used for nothing else, since gRPC does not survive a fork.
        fs = (self._class if is_read else GCSFileSystem)(**options)
        fs._request = partial(inspect.unwrap(GCSFileSystem._request), fs)  # Without its retries.
        return fs


class AzureBackend(CloudBackend):
    async def _new_pass(self, bucket: str) -> Pass:
        from azure.storage.blob import generate_container_sas

        service = self._shared_instance(bucket).service_client
        name, credential = bucket.partition("@")[0], service.credential
        root, _, query = service.get_container_client(name).url.partition("?")
        headers = {"x-ms-version": service.api_version}
        if key := getattr(credential, "account_key", None):
            until = datetime.now(UTC) + timedelta(hours=1)
            query = generate_container_sas(
                service.account_name, name, key, permission="r", expiry=until
            )
        elif hasattr(credential, "get_token"):
            # In a thread, since a synchronous credential blocks.
            grant = await in_thread(lambda: credential.get_token(_AZURE_SCOPE))
            grant = await grant if inspect.isawaitable(grant) else grant
            headers["authorization"] = f"Bearer {grant.token}"
        return lambda file: f"{root}/{quote(file.path.partition('/')[2])}?{query}", headers

    def _make(self, options: Mapping[str, Any], is_read: bool) -> Any:
        fs = self._class(**options)
        with suppress(AttributeError):  # Its first pause is 15 s, and ours come on top.
            fs.service_client._config.retry_policy.total_retries = 0
        # Its finalizers keep it alive until exit, and then print a traceback for want of a loop.
        for finalizer in [*weakref.finalize._registry]:  # type: ignore[attr-defined]
            if (pending := finalizer.peek()) and pending[0] is fs:
                finalizer.detach()
        return fs

    async def _close(self, fs: Any) -> None:
        await fs.service_client.close()
        if fs.sync_credential is not None:  # Only then is the credential not the user's own.
            await fs.credential.close()


class HubBackend(CloudBackend):
    """A repository's file is always read from the commit at which it was listed."""

    _notices_changes = False  # In a bucket, which has no commits.

    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic)
        from huggingface_hub import HfApi

        endpoint, token = map(self._options.get, ("endpoint", "token"))
        self._api: Any = HfApi(endpoint=endpoint, token=token)
        self._commits: dict[tuple[str, ...], str] = {}
        self._pinning = asyncio.Lock()

    async def _stat(self, path: str) -> File | None:
        is_a_repository = not _hub_parts(path)[3].strip("/")
        return None if is_a_repository else await super()._stat(path)

    async def _read(self, file: File, span: range) -> memoryview:
        # The server that holds the file has its own name for the version.
        return checked_range(file, span, await self._get(file, span), version="")

    async def _new_pass(self, bucket: str) -> Pass:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        def url_of(file: File) -> str:
            kind, repo, commit, rest = _hub_parts(file.pinned_path or file.path)
            inner = f"{commit}{quote(rest)}".removeprefix("/")
            return f"{self._api.endpoint}/{kind}{repo}/resolve/{inner}"

        return url_of, await in_thread(partial(build_hf_headers, token=self._api.token))

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        if not path.startswith("buckets/"):
            with excused(LOGGING_IN_S):
                await self._pin(*_hub_parts(path)[:3])
        if method == "info":
            arguments["refresh"] = True  # Or it lists the whole folder.
        return await super()._call(method, path, **arguments)

    async def _pin(self, kind: str, repo: str, revision: str) -> None:
        async with self._pinning:
            if (kind, repo, revision) not in self._commits:
                asked = {"revision": revision or None, "repo_type": kind.removesuffix("s/") or None}
                found = await in_thread(partial(self._api.repo_info, repo, expand=["sha"], **asked))
                self._commits[kind, repo, revision] = found.sha

    def _url(self, path: str) -> str:
        kind, repo, revision, rest = _hub_parts(path)
        commit = self._commits.get((kind, repo, revision))
        return f"hf://{kind}{repo}@{commit}{rest}" if commit else f"hf://{path}"

    def _describe(self, path: str, info: Info) -> File:
        # Its version is its blob's, which a push of other files leaves alone.
        pinned_path = "" if path.startswith("buckets/") else self._url(path).removeprefix("hf://")
        return replace(super()._describe(path, info), pinned_path=pinned_path)


def _hub_parts(path: str) -> tuple[str, str, str, str]:
    """Split the path of something in a repository or a bucket.

    >>> _hub_parts("datasets/org/name@refs/pr/1/data/a.bin")
    ('datasets/', 'org/name', 'refs/pr/1', '/data/a.bin')
    """
    if not (found := _HUB_PATH.fullmatch(path)):
        raise ValueError("name a repository, as in hf://datasets/org/name, or download the files")
    kind, repo, revision, rest = found.groups("")
    return kind.removeprefix("models/"), repo, unquote(revision), rest
