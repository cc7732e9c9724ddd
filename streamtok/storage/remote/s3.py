"""S3: botocore lists, and addresses and signs the reads that we send on our own connections."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
import fsspec.config

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store, Traffic
from streamtok.storage.options import options_for
from streamtok.storage.patience import TransientError
from streamtok.storage.remote.aws import CALLS_AT_ONCE, CLIENT_ARGUMENTS, Template, account_for
from streamtok.storage.remote.backend import RemoteBackend
from streamtok.storage.remote.connections import Pool
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.retry import CALL_S, LOGGING_IN_S, excused

_TEMPLATE_LIFE_S = 30  # S3 Express renews its keys 45 s before they expire, and the others sooner.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_WRONG_REGION_OR_KEYS = (301, 302, 307, 400, 401, 403)
_KNOWN_OPTIONS = {
    *CLIENT_ARGUMENTS,
    *("anon", "profile", "requester_pays", "local_expiry_check", "client_kwargs", "config_kwargs"),
    "s3_additional_kwargs",
    # These change nothing that we do.
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("fixed_upload_size", "use_listings_cache", "listings_expiry_time", "skip_instance_cache"),
    *("cache_regions", "version_aware"),
}
_CONFIG_FOR_S3FS = {"client_cert", "proxies_config", "connector_args", "http_session_cls"}


class S3Backend(RemoteBackend):
    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic)
        options = _options_of(store)
        self._has_if_match = not options.get("local_expiry_check")
        self._account = account_for(options)
        self._templates: dict[str, Template] = {}
        self._pool = Pool()
        self._threads = anyio.CapacityLimiter(CALLS_AT_ONCE)
        self._logging_in, self._renewing = asyncio.Lock(), asyncio.Lock()

    async def _stat(self, path: str) -> File | None:
        bucket, _, key = path.partition("/")
        if not key:
            return None
        head = await self._call("HeadObject", Bucket=bucket, Key=key)
        return File(self._store, path, head["ContentLength"], head.get("ETag", "").strip('"'))

    async def _list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        bucket, _, start = f"{folder}/{prefix}".partition("/")
        # A directory bucket takes only a prefix that is a whole folder.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        query = {"Bucket": bucket, "Prefix": asked} | ({} if recursive else {"Delimiter": "/"})
        files = []
        while True:
            page = await self._retrier.run(partial(self._page, query), folder)
            for entry in page.get("Contents", ()):
                key, etag = entry["Key"], entry.get("ETag", "").strip('"')
                if key.startswith(start) and not key.endswith("/"):  # That stands for a folder.
                    files.append(File(self._store, f"{bucket}/{key}", entry["Size"], etag))
            if page.get("IsTruncated") is False:
                return files
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def _read(self, file: File, span: range) -> memoryview:
        bucket, _, key = file.path.partition("/")
        etag = file.version if self._has_if_match else ""
        template = self._templates.get(bucket)
        if template is None or time.time() - template.made_at >= _TEMPLATE_LIFE_S:
            template = await self._renew(bucket, template)
        for _ in range(2):
            reply = await self._pool.get(template.origin, *template.sign(key, etag), span)
            if reply.status not in _WRONG_REGION_OR_KEYS:
                return checked_range(file, span, reply)
            template = await self._renew(bucket, template, refused_key=key)
        raise TransientError(f"HTTP {reply.status}, though botocore can read the file")

    async def _disconnect(self) -> None:
        self._account.hang_up()
        await self._pool.aclose()

    async def _page(self, query: Mapping[str, str]) -> Any:
        page = await self._call("ListObjectsV2", **query)
        # An empty or foreign reply would pass for a listing with nothing in it.
        if page.get("IsTruncated") is not False and not page.get("NextContinuationToken"):
            raise TransientError("a page of the listing was incomplete")
        return page

    async def _renew(self, bucket: str, old: Template | None, refused_key: str = "") -> Template:
        with excused(LOGGING_IN_S):
            async with self._renewing:  # Of many reads that come here together, only one asks.
                if self._templates.get(bucket) is old:
                    await self._log_in()
                    renew = partial(self._account.template, bucket, refused_key)
                    self._templates[bucket] = await in_thread(renew)
        return self._templates[bucket]

    async def _call(self, operation: str, **arguments: str) -> Any:
        with excused(LOGGING_IN_S):
            await self._log_in()
        with excused(CALL_S):
            call = partial(self._account.call, operation, **arguments)
            return await in_thread(call, self._threads)

    async def _log_in(self) -> None:
        async with self._logging_in:
            await in_thread(self._account.log_in)


def needs_s3fs(store: Store) -> bool:
    """Whether a setting is one that only s3fs's own connections can honour, or a misspelt one."""
    config = (options := _options_of(store)).get("config_kwargs", {})
    return bool(options.keys() - _KNOWN_OPTIONS or config.keys() & _CONFIG_FOR_S3FS)


def _options_of(store: Store) -> dict[str, Any]:
    standing = fsspec.config.conf
    given = {**standing.get("s3", {}), **standing.get("s3a", {}), **options_for(store)}
    return {name: value for name, value in given.items() if value is not None}
