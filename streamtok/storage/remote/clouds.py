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
from collections.abc import Mapping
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
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.silence import LOGGING_IN_S, excused
from streamtok.storage.remote.web import Web

_PASS_LIFE_S = 60  # The libraries renew tokens minutes before they expire.
_REFUSED = (400, 401, 403, 501)
_AZURE_SCOPE = "https://storage.azure.com/.default"


class Pass(NamedTuple):
    """What lets us read the files of one bucket for a while."""

    root: str
    query: str
    headers: Mapping[str, str]


class CloudClient(GenericClient):
    version_header = "etag"

    def __init__(self, store: Store, retrier: Retrier) -> None:
        super().__init__(store, retrier)
        self.most_at_once = most_connections()
        self._web = Web({})
        self._passes: dict[str, tuple[float, Pass | None]] = {}
        """Each with the time when it ends. None once it has been refused."""
        self._renewing = asyncio.Lock()

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        bucket, span = file.path.partition("/")[0], range(offset, offset + size)
        if allowed := await self._pass(bucket):
            reply = await self._web.get(self._address(allowed, file), span, allowed.headers)
            if reply.status not in _REFUSED:
                version = reply.headers.get(self.version_header, "").strip('"')
                # Only this version may be gone, and an emulator may ignore the one asked for.
                if reply.status == 404 or (reply.status < 300 and not version):
                    await confirm_unchanged(self, file)
                return checked_range(file, span, reply, version)
            self._passes[bucket] = self._passes[bucket][0], None
        # The library may know another way, such as gRPC or a client certificate, or say why not.
        data = await self._read_by_library(file, offset, size)
        await confirm_unchanged(self, file)
        return data

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._web.aclose()
        await super().aclose()

    async def _pass(self, bucket: str) -> Pass | None:
        if self._needs_pass(bucket):
            with excused(LOGGING_IN_S):
                async with self._renewing:
                    if self._needs_pass(bucket):
                        await self._renew(bucket)
        return self._passes[bucket][1]

    def _needs_pass(self, bucket: str) -> bool:
        return bucket not in self._passes or time.time() >= self._passes[bucket][0]

    async def _renew(self, bucket: str) -> None:
        try:
            self._passes[bucket] = time.time() + _PASS_LIFE_S, await self._new_pass(bucket)
        except Exception as error:
            if self._store.left_out and bucket not in self._passes:
                raise
            # These credentials have listed the file. gcsfs calls any failure to renew them a 401.
            reason = f"the credentials could not be renewed ({type(error).__name__})"
            raise TransientError(reason) from None

    async def _new_pass(self, bucket: str) -> Pass:
        raise NotImplementedError

    def _address(self, allowed: Pass, file: File) -> str:
        raise NotImplementedError


class GoogleClient(CloudClient):
    version_header = "x-goog-generation"

    async def _new_pass(self, bucket: str) -> Pass:
        fs, headers = self._filesystem(bucket), dict[str, str]()
        await in_thread(lambda: fs.credentials.apply(headers))
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        root = fs.url(f"{bucket}/x").partition("/o/x?")[0]
        return Pass(root, f"&userProject={quote(payer)}" if payer else "", headers)

    def _address(self, allowed: Pass, file: File) -> str:
        name = quote(file.path.partition("/")[2], safe="")
        return f"{allowed.root}/o/{name}?alt=media&generation={file.version}{allowed.query}"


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
        return Pass(root, query, headers)

    def _address(self, allowed: Pass, file: File) -> str:
        return f"{allowed.root}/{quote(file.path.partition('/')[2])}?{allowed.query}"
