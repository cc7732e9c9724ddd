"""Google, Azure and the Hub: their libraries list and log in, and we fetch the ranges.

A library's own reads would take several times the CPU, pause for seconds before they try again, and
not tell us which version the bytes came from.
"""

import asyncio
import inspect
import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread
from streamtok.storage.failures import TransientError
from streamtok.storage.files import File, Store, Traffic
from streamtok.storage.remote.backend import MOST_AT_ONCE
from streamtok.storage.remote.generic import GenericBackend, Info
from streamtok.storage.remote.http import Passes, Web, checked_range
from streamtok.storage.remote.ranges import Reply
from streamtok.storage.remote.retry import LOGGING_IN_S, excused

Pass = tuple[Callable[[File], str], Mapping[str, str]]
"""What lets us read the files of one bucket for a while: the URL of each, and the headers."""

_REFUSED = (400, 401, 403, 501)
_AZURE_SCOPE = "https://storage.azure.com/.default"
_HUB_PATH = re.compile(
    r"(?P<kind>(?:datasets|spaces|models|kernels|buckets)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


class CloudBackend(GenericBackend):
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
