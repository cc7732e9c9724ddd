"""Google Cloud Storage and Azure.

Each store's own library finds credentials, lists, and says where a file is and with which headers
to ask for it. We fetch the ranges: the libraries would add retries of their own, with pauses of up
to minutes, and would not tell us which version the bytes came from.
"""

import asyncio
import contextlib
import inspect
import time
import weakref
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.patience import TransientError
from streamtok.storage.remote.backend import confirm_unchanged
from streamtok.storage.remote.connections import most_connections
from streamtok.storage.remote.generic import GenericClient
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.ranges import Reply
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.silence import LOGGING_IN_S, excused
from streamtok.storage.remote.web import Web

_PASS_LIFE_S = 60  # The libraries renew tokens minutes before they expire.
_REFUSED = (400, 401, 403, 501)
_AZURE_SCOPE = "https://storage.azure.com/.default"


class Pass(NamedTuple):
    """What lets us read the files of one bucket for a while."""

    url_of: Callable[[File], str]
    headers: Mapping[str, str]


class CloudClient(GenericClient):
    notices_changes = True
    version_header = "etag"

    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        self.most_at_once = most_connections()
        self._web = Web({})
        self._passes: dict[str, Pass] = {}
        self._good_until: dict[str, float] = {}
        self._renewing = asyncio.Lock()

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        span = range(offset, offset + size)
        reply = await self._get(file, span)
        version = reply.headers.get(self.version_header, "").strip('"')
        # The library may know another way, such as gRPC or a client certificate, or say why not.
        if reply.status in _REFUSED or (reply.status < 300 and not version):
            return await self._read_by_library(file, offset, size)
        if reply.status == 404:  # Perhaps only this version is gone.
            await confirm_unchanged(self, file)
        return checked_range(file, span, reply, version)

    async def aclose(self) -> None:
        await self._web.aclose()
        await super().aclose()

    async def _read_by_library(self, file: File, offset: int, size: int) -> memoryview:
        data = await super().read(file, offset, size)
        await confirm_unchanged(self, file)
        return data

    async def _get(self, file: File, span: range) -> Reply:
        bucket = file.path.partition("/")[0]
        if time.time() >= self._good_until.get(bucket, 0):
            with excused(LOGGING_IN_S):
                async with self._renewing:
                    await self._renew(bucket)
        url_of, headers = self._passes[bucket]
        return await self._web.get(url_of(file), span, headers)

    async def _renew(self, bucket: str) -> None:
        try:
            if time.time() >= self._good_until.get(bucket, 0):  # Or another read has just done it.
                self._passes[bucket] = await self._new_pass(bucket)
                self._good_until[bucket] = time.time() + _PASS_LIFE_S
        except Exception as error:
            if self._store.left_out and bucket not in self._passes:
                raise
            # These credentials have listed the file. gcsfs calls any failure to renew them a 401.
            reason = f"the credentials could not be renewed ({type(error).__name__})"
            raise TransientError(reason) from None

    async def _new_pass(self, bucket: str) -> Pass:
        raise NotImplementedError


class GoogleClient(CloudClient):
    version_header = "x-goog-generation"

    async def _new_pass(self, bucket: str) -> Pass:
        fs, headers = self._filesystem(bucket), dict[str, str]()
        await in_thread(lambda: fs.credentials.apply(headers))
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        query = f"&userProject={quote(payer)}" if payer else ""
        return Pass(lambda file: f"{fs.url(file.path)}&generation={file.version}{query}", headers)


class AzureClient(CloudClient):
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

    async def _new_pass(self, bucket: str) -> Pass:
        from azure.storage.blob import generate_container_sas

        service = self._filesystem(bucket).service_client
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
        return Pass(lambda file: f"{root}/{quote(file.path.partition('/')[2])}?{query}", headers)
