"""S3. s3fs turns options into a botocore client, which finds credentials, lists and signs.

Ranges are fetched from presigned URLs with aiohttp, for a fraction of botocore's CPU time. When
the settings rule that out, or the store refuses such a URL, the read goes through botocore.
"""

import asyncio
import contextlib
import math
import os
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.httpsession import get_cert_path
from botocore.loaders import create_loader
from botocore.utils import get_environ_proxies
from yarl import URL

from streamtok.errors import StorageError
from streamtok.storage.files import File, Store
from streamtok.storage.options import options_for
from streamtok.storage.remote import http
from streamtok.storage.remote.backend import Chunks
from streamtok.storage.remote.failures import StatusError, TransientError, as_status
from streamtok.storage.remote.retry import Retrier

# botocore renews credentials at least ten minutes before they expire, so a URL that is used for
# five never outlives the ones that signed it. It is valid for longer, to allow for clock skew.
_SIGN_EVERY_S, _URL_LIFE_S = 300, 3600
_MOST_SIGNED_URLS = 10_000
_REFUSED_FOR_S = 60
_UNAUTHORISED = (400, 401, 403)
# Shared, because parsing these is most of the time that making a client takes.
_SERVICE_MODELS = create_loader(os.environ.get("AWS_DATA_PATH"))
_BROKEN_LINKS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)


@dataclass(repr=False, eq=False)
class _Connection:
    """A botocore client, with the credentials that were in force when it was made."""

    fs: Any
    client: Any
    can_presign: bool = False
    tls: ssl.SSLContext | bool = True
    signed: dict[str, URL] = field(default_factory=dict)
    signed_since: float = -math.inf

    def arguments(self, operation: str, **given: Any) -> dict[str, Any]:
        """Add the user's standing arguments, such as requester-pays or an SSE-C key."""
        known = self.client.meta.service_model.operation_model(operation).input_shape.members
        standing = {**self.fs.s3_additional_kwargs, **self.fs.req_kw}
        return {name: value for name, value in standing.items() if name in known} | given


class S3Client:
    def __init__(self, store: Store, retrier: Retrier) -> None:
        self.most_at_once = http.most_connections()
        self._store = store
        self._retrier = retrier
        self._session = http.open_session()
        self._connecting = asyncio.Lock()
        self._connections: dict[str | None, _Connection] = {}
        self._retired: dict[str | None, _Connection] = {}
        self._regions: dict[str, str] = {}
        self._refused_until: dict[str, float] = {}

    async def stat(self, path: str) -> File | None:
        bucket, _, key = path.partition("/")
        if not key:
            return None
        with self._explained(path):
            s3 = await self._connection(bucket)
            head = await s3.client.head_object(**s3.arguments("HeadObject", Bucket=bucket, Key=key))
        return File(self._store, path, head["ContentLength"], head.get("ETag", "").strip('"'))

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        bucket, _, start = f"{folder}/{prefix}".partition("/")
        query = {"Bucket": bucket, "Prefix": start} | ({} if recursive else {"Delimiter": "/"})
        files = []
        while True:
            page = await self._retrier.run(partial(self._list_page, folder, query), folder)
            files += [
                File(self._store, f"{bucket}/{o['Key']}", o["Size"], o.get("ETag", "").strip('"'))
                for o in page.get("Contents", [])
                if not o["Key"].endswith("/")  # A marker that stands for a folder.
            ]
            if not page["IsTruncated"]:
                return files
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def read(self, file: File, offset: int, size: int) -> Chunks:
        bucket = file.path.partition("/")[0]
        with self._explained(file.path, has_worked=True):
            s3 = await self._connection(bucket)
            try:
                return await self._read(s3, file, offset, size)
            except boto.ClientError as error:
                if not (reply := as_status(error)) or reply.status not in _UNAUTHORISED:
                    raise
            # botocore reads a credentials file only once, and it may have been rewritten since.
            return await self._read(await self._connection(bucket, stale=s3), file, offset, size)

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._session.close()
        for s3 in (*self._connections.values(), *self._retired.values()):
            await s3.client.close()

    async def _list_page(self, folder: str, query: dict[str, str]) -> Any:
        with self._explained(folder):
            s3 = await self._connection(query["Bucket"])
            page = await s3.client.list_objects_v2(**s3.arguments("ListObjectsV2", **query))
        # botocore parses an empty or foreign reply as a listing with nothing in it.
        if "IsTruncated" not in page or (
            page["IsTruncated"] and "NextContinuationToken" not in page
        ):
            raise TransientError("a page of the listing was incomplete")
        return page

    async def _read(self, s3: _Connection, file: File, offset: int, size: int) -> Chunks:
        bucket = file.path.partition("/")[0]
        if not s3.can_presign or time.monotonic() < self._refused_until.get(bucket, 0):
            return await self._read_by_botocore(s3, file, offset, size)
        for _ in range(2):  # A second time with a new signature.
            try:
                return await self._read_presigned(s3, file, offset, size)
            except StatusError as reply:
                if reply.may_pass or reply.status in (404, 412, 416):
                    raise
                s3.signed.pop(file.path, None)
                region = reply.headers.get("x-amz-bucket-region")
            if region and region != s3.client.meta.region_name:
                self._regions[bucket] = region
                s3 = await self._connection(bucket)
        chunks = await self._read_by_botocore(s3, file, offset, size)
        self._refused_until[bucket] = time.monotonic() + _REFUSED_FOR_S
        return chunks

    async def _read_presigned(self, s3: _Connection, file: File, offset: int, size: int) -> Chunks:
        now = time.time()  # Unlike the monotonic clock, it runs on while the machine sleeps.
        if now - s3.signed_since > _SIGN_EVERY_S or len(s3.signed) > _MOST_SIGNED_URLS:
            s3.signed, s3.signed_since = {}, now
        if (url := s3.signed.get(file.path)) is None:
            bucket, _, key = file.path.partition("/")
            address = {"Bucket": bucket, "Key": key}
            text = await s3.client.generate_presigned_url("get_object", address, _URL_LIFE_S)
            url = s3.signed[file.path] = URL(text, encoded=True)
        headers = {"Range": http.byte_range(offset, size)}
        if file.version and not s3.fs.local_expiry_check:
            headers["If-Match"] = f'"{file.version}"'
        async with self._session.get(
            url, headers=headers, ssl=s3.tls, allow_redirects=False
        ) as reply:
            if reply.status >= 300:
                await reply.content.read(1 << 16)  # Draining it lets the connection be reused.
            skip = http.check_reply(file, offset, size, reply.status, reply.headers)
            return await http.read_body(reply.content, skip, size)

    async def _read_by_botocore(
        self, s3: _Connection, file: File, offset: int, size: int
    ) -> Chunks:
        bucket, _, key = file.path.partition("/")
        request = s3.arguments("GetObject", Bucket=bucket, Key=key)
        if file.version and not s3.fs.local_expiry_check:
            request["IfMatch"] = f'"{file.version}"'
        reply = await s3.client.get_object(**request, Range=http.byte_range(offset, size))
        metadata = reply["ResponseMetadata"]
        async with reply["Body"]:
            status, headers = metadata["HTTPStatusCode"], metadata["HTTPHeaders"]
            skip = http.check_reply(file, offset, size, status, headers)
            return await http.read_body(reply["Body"], skip, size)

    async def _connection(self, bucket: str, stale: _Connection | None = None) -> _Connection:
        region = self._regions.get(bucket)
        if self._connections.get(region) in (None, stale):
            async with self._connecting:
                if (old := self._connections.get(region)) in (None, stale):
                    self._connections[region] = await _connect(self._store, region)
                    if old is not None:  # Reads may be using it still, so it is closed next time.
                        older, self._retired[region] = self._retired.get(region), old
                        if older is not None:
                            await older.client.close()
        return self._connections[region]

    @contextlib.contextmanager
    def _explained(self, path: str, *, has_worked: bool = False) -> Iterator[None]:
        """Recast botocore's own errors as ones that `diagnose` knows."""
        try:
            yield
        except boto.SSLError as error:
            raise error from error.kwargs.get("error")
        except _BROKEN_LINKS:
            raise
        except (boto.CredentialRetrievalError, boto.MetadataRetrievalError) as error:
            # Its text is whatever a credential process or service printed, so it is left out.
            reason = f"the credentials could not be fetched ({type(error).__name__})"
            raise (TransientError if has_worked else ValueError)(reason) from None
        except (boto.NoCredentialsError, boto.PartialCredentialsError):
            raise StorageError(
                f"Could not read {self._store.url(path)}: no credentials were found. Set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or pass key and "
                "secret in storage_options. For a public bucket, pass {'anon': True}."
            ) from None
        except boto.BotoCoreError as error:
            raise ValueError(str(error)) from None


async def _connect(store: Store, region: str | None) -> _Connection:
    options = options_for(store)
    config = {"max_pool_connections": 2 * http.most_connections()}
    config |= options.get("config_kwargs") or {}
    client_kwargs = (options.get("client_kwargs") or {}) | (
        {"region_name": region} if region else {}
    )
    options |= {
        # botocore's retries would multiply with ours.
        "config_kwargs": config | {"retries": {"total_max_attempts": 1, "mode": "standard"}},
        "client_kwargs": client_kwargs,
        "cache_regions": False,
        "asynchronous": True,
        "skip_instance_cache": True,
    }
    fs = s3fs.S3FileSystem(**options)
    if fs.session is None:
        fs.session = AioSession(**fs.kwargs)
        fs.session.register_component("data_loader", _SERVICE_MODELS)
    client = await fs.set_session()
    client.meta.events.register("choose-signer.s3.GetObject", _presign_with_v4)
    s3 = _Connection(fs, client)
    s3.can_presign = not (
        s3.arguments("GetObject")
        or client.meta.config.client_cert
        or client.meta.config.proxies
        or get_environ_proxies(client.meta.endpoint_url).keys() & {"http", "https"}
    )
    if s3.can_presign and client.meta.endpoint_url.startswith("https:"):
        s3.tls = _tls_like_botocore(fs)
    return s3


def _tls_like_botocore(fs: Any) -> ssl.SSLContext | bool:
    verify = fs.client_kwargs.get("verify")
    if verify is None:
        bundle = fs.session.get_config_variable("ca_bundle")
        verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE", True)
    return bool(verify) and ssl.create_default_context(cafile=get_cert_path(verify))


def _presign_with_v4(signature_version: object, **_: object) -> str | None:
    # Left alone, botocore presigns with version 2 in older regions, which newer buckets refuse.
    return "s3v4-query" if signature_version in ("s3v4-query", "v4-query") else None
