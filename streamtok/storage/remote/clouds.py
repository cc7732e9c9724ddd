"""Google Cloud Storage, Azure and the Hugging Face Hub.

Each store's own library finds credentials, lists, and says where a file is and with which headers
to ask for it. We fetch the ranges: the libraries would add retries of their own, with pauses of up
to minutes, and would not tell us which version the bytes came from.
"""

import asyncio
import contextlib
import re
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.remote.connections import Reply, most_connections
from streamtok.storage.remote.generic import GenericClient, Info
from streamtok.storage.remote.http import Web, checked_range
from streamtok.storage.remote.retry import Retrier

_PASS_LIFE_S = 60  # The libraries renew tokens minutes before they expire.
_REFUSED = (400, 401, 403, 501)
_HUB_PATH = re.compile(
    r"(?P<kind>(?:datasets|spaces|models|kernels)/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<rest>/.*)?",
    re.DOTALL,
)


class _Pass(NamedTuple):
    """What lets us read the files of one bucket for a while."""

    root: str
    query: str
    headers: Mapping[str, str]


class _CloudClient(GenericClient):
    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        self.most_at_once = most_connections()
        self._web = Web({})
        self._passes: dict[str, tuple[float, _Pass]] = {}
        self._renewing = asyncio.Lock()
        self._needs_library: set[str] = set()

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        bucket, span = file.path.partition("/")[0], range(offset, offset + size)
        if bucket not in self._needs_library:
            allowed = await self._pass(bucket)
            reply = await self._web.get(self._address(allowed, file), span, allowed.headers)
            if reply.status == 404:  # Or only this version of it is gone.
                await self._check(file)
            if reply.status not in _REFUSED:
                data = checked_range(file, span, reply, version := self._version(reply))
                if not version:  # As from an emulator, which may ignore the one that was asked for.
                    await self._check(file)
                return data
            self._passes.pop(bucket, None)
        # The library may know another way, such as gRPC or a client certificate, or say why not.
        data = await super().read(file, offset, size)
        await self._check(file)
        if bucket not in self._needs_library:
            allowed = await self._pass(bucket)
            reply = await self._web.get(self._address(allowed, file), range(1), allowed.headers)
            self._needs_library.update([bucket] * (reply.status in _REFUSED))
        return data

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._web.aclose()
        await super().aclose()

    async def _check(self, file: File) -> None:
        if (now := await self.stat(file.path)) is None:
            raise file.changed("it is no longer a file")
        file.check_unchanged(now.size, now.version)

    async def _pass(self, bucket: str) -> _Pass:
        if time.time() >= self._passes.get(bucket, (0,))[0]:
            async with self._renewing:
                if time.time() >= self._passes.get(bucket, (0,))[0]:
                    self._passes[bucket] = time.time() + _PASS_LIFE_S, await self._new_pass(bucket)
        return self._passes[bucket][1]

    async def _new_pass(self, bucket: str) -> _Pass:
        raise NotImplementedError

    def _address(self, allowed: _Pass, file: File) -> str:
        raise NotImplementedError

    def _version(self, reply: Reply) -> str:
        raise NotImplementedError


class GoogleClient(_CloudClient):
    async def _new_pass(self, bucket: str) -> _Pass:
        fs, headers = await self._filesystem(bucket), dict[str, str]()
        await in_thread(lambda: fs.credentials.apply(headers))
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        root = fs.url(f"{bucket}/x").partition("/o/x?")[0]
        return _Pass(root, f"&userProject={quote(payer)}" if payer else "", headers)

    def _address(self, allowed: _Pass, file: File) -> str:
        name = quote(file.path.partition("/")[2], safe="")
        return f"{allowed.root}/o/{name}?alt=media&generation={file.version}{allowed.query}"

    def _version(self, reply: Reply) -> str:
        return reply.headers.get("x-goog-generation", "")


class AzureClient(_CloudClient):
    def _make(self, options: Mapping[str, Any]) -> Any:
        fs = super()._make(options)
        with contextlib.suppress(AttributeError):  # Its first pause is 15 s, and ours come on top.
            fs.service_client._config.retry_policy.total_retries = 0
        # Its finalizers keep it alive until exit, and then print a traceback for want of a loop.
        for finalizer in [*weakref.finalize._registry]:  # type: ignore[attr-defined]
            if (pending := finalizer.peek()) and pending[0] is fs:
                finalizer.detach()
        return fs

    async def aclose(self) -> None:
        made = [fs for instances in self._instances.values() for fs in instances]
        await super().aclose()
        for fs in made:
            if fs.sync_credential is not None:  # Only then is the credential not the user's own.
                await fs.credential.close()

    async def _new_pass(self, bucket: str) -> _Pass:
        from azure.storage.blob import generate_container_sas

        service = (await self._filesystem(bucket)).service_client
        name, credential = bucket.partition("@")[0], service.credential
        root, _, query = service.get_container_client(name).url.partition("?")
        headers = {"x-ms-version": service.api_version}
        if key := getattr(credential, "account_key", None):
            until = datetime.now(UTC) + timedelta(hours=1)
            query = generate_container_sas(
                service.account_name, name, key, permission="r", expiry=until
            )
        elif hasattr(credential, "get_token"):
            granted = await credential.get_token("https://storage.azure.com/.default")
            headers["authorization"] = f"Bearer {granted.token}"
        return _Pass(root, query, headers)

    def _address(self, allowed: _Pass, file: File) -> str:
        return f"{allowed.root}/{quote(file.path.partition('/')[2])}?{allowed.query}"

    def _version(self, reply: Reply) -> str:
        return reply.headers.get("etag", "").strip('"')


class HubClient(_CloudClient):
    """A file is always read from the commit at which it was listed."""

    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        self._web.expects_redirects = True
        self._commits: dict[tuple[str, ...], str] = {}
        self._resolving = asyncio.Lock()

    async def stat(self, path: str) -> File | None:
        is_a_repository = (parts := _hub_parts(path)) and not parts[3].strip("/")
        return None if is_a_repository else await super().stat(path)

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        if not file.pinned_path:  # The Hub's buckets have no commits.
            data = await self._call(
                "cat_file", file.path, start=offset, end=offset + size, cache_type="none"
            )
            return memoryview(data).toreadonly()
        allowed, span = await self._pass(""), range(offset, offset + size)
        reply = await self._web.get(self._address(allowed, file), span, allowed.headers)
        return checked_range(file, span, reply, "")

    def pins(self, file: File) -> bool:
        return bool(file.pinned_path)

    async def _new_pass(self, bucket: str) -> _Pass:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        api = self._api()
        return _Pass(api.endpoint, "", await in_thread(lambda: build_hf_headers(token=api.token)))

    def _address(self, allowed: _Pass, file: File) -> str:
        kind, repo, commit, rest = _hub_parts(file.pinned_path) or ("",) * 4
        return f"{allowed.root}/{kind}{repo}/resolve/{commit}{quote(rest)}"

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        if parts := _hub_parts(path):
            kind, repo, revision, _ = parts
            async with self._resolving:
                if parts[:3] not in self._commits:
                    repo_type, api = kind.removesuffix("s/") or None, self._api()
                    found = await in_thread(
                        lambda: api.repo_info(
                            repo, revision=revision or None, repo_type=repo_type, expand=["sha"]
                        )
                    )
                    self._commits[parts[:3]] = found.sha
        if method == "info":
            arguments["refresh"] = True  # Or it lists the whole folder.
        return await super()._call(method, path, **arguments)

    def _url(self, path: str) -> str:
        if (parts := _hub_parts(path)) is None:
            return super()._url(path)
        return f"hf://{parts[0]}{parts[1]}@{self._commits[parts[:3]]}{parts[3]}"

    def _describe(self, path: str, info: Info) -> File:
        file = super()._describe(
            path, info
        )  # Its version is the blob's, which follows the content.
        pinned_path = self._url(path).removeprefix("hf://") if _hub_parts(path) else ""
        return replace(file, pinned_path=pinned_path)

    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(endpoint=self._options.get("endpoint"), token=self._options.get("token"))


def _hub_parts(path: str) -> tuple[str, str, str, str] | None:
    """Split the path of something in a repository. Any other path gives None.

    >>> _hub_parts("datasets/org/name@refs/pr/1/data/a.bin")
    ('datasets/', 'org/name', 'refs/pr/1', '/data/a.bin')
    """
    if path.startswith("buckets/") or not (found := _HUB_PATH.fullmatch(path)):
        return None
    kind, repo, revision, rest = found.groups("")
    return kind.removeprefix("models/"), repo, unquote(revision), rest


CLIENTS: dict[str, type[_CloudClient]] = {
    **dict.fromkeys(("gs", "gcs"), GoogleClient),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureClient),
    "hf": HubClient,
}
