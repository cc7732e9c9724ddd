"""Requests to S3 through s3fs's own client: slower than ours, but it knows every setting."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.loaders import create_loader

from streamtok.storage.remote.aws import Account, Page
from streamtok.storage.remote.connections import Reply, byte_range, most_connections, read_body
from streamtok.storage.remote.failures import TransientError, as_status

# Shared, because parsing these is most of the time that making a client takes.
_SERVICE_MODELS = create_loader(os.environ.get("AWS_DATA_PATH"))
_BROKEN_LINKS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_PARAMETERS = {
    "if-match": "IfMatch",
    "prefix": "Prefix",
    "delimiter": "Delimiter",
    "continuation-token": "ContinuationToken",
}


@dataclass(repr=False, eq=False)
class _Connection:
    """A botocore client, with the credentials that were in force when it was made."""

    fs: Any
    client: Any

    async def call(self, method: str, **given: Any) -> Any:
        """Add the user's standing arguments, such as requester-pays or an SSE-C key."""
        meta = self.client.meta
        known = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape
        standing = {**self.fs.s3_additional_kwargs, **self.fs.req_kw}
        arguments = {name: value for name, value in standing.items() if name in known.members}
        arguments |= {_PARAMETERS.get(name, name): value for name, value in given.items()}
        return await getattr(self.client, method)(**arguments)


class BotocoreRequests:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._connecting = asyncio.Lock()
        self._current: _Connection | None = None
        self._retired: _Connection | None = None
        self._stale: _Connection | None = None

    async def head(self, bucket: str, key: str) -> Mapping[str, str]:
        reply = await self._call("head_object", Bucket=bucket, Key=key)
        return reply["ResponseMetadata"]["HTTPHeaders"]

    async def page(self, bucket: str, query: Mapping[str, str]) -> Page:
        page = await self._call("list_objects_v2", Bucket=bucket, **query)
        objects = [(o["Key"], o["Size"], o.get("ETag", "")) for o in page.get("Contents", [])]
        return Page(objects, page.get("IsTruncated"), page.get("NextContinuationToken"))

    async def get(self, bucket: str, key: str, headers: dict[str, str], span: range) -> Reply:
        asked = {"Bucket": bucket, "Key": key, "Range": byte_range(span), **headers}
        reply = await self._call("get_object", **asked)
        status, said = map(reply["ResponseMetadata"].get, ("HTTPStatusCode", "HTTPHeaders"))
        with self._explained():
            async with reply["Body"]:
                return Reply(status, said, await read_body(reply["Body"], status, span))

    async def aclose(self) -> None:
        for s3 in filter(None, (self._current, self._retired)):
            await s3.client.close()

    async def _call(self, method: str, **arguments: Any) -> Any:
        with self._explained():
            s3 = await self._connection()
            try:
                return await s3.call(method, **arguments)
            except boto.NoCredentialsError:
                self._stale = s3  # A client that found none never looks again.
                raise
            except boto.ClientError as error:
                refused = (reply := as_status(error)) and reply.status in (400, 401, 403)
                if not refused or method != "get_object":
                    raise
            # botocore reads a credentials file only once, and it may have been rewritten since.
            if s3 is self._current:
                self._stale = s3
            return await (await self._connection()).call(method, **arguments)

    async def _connection(self) -> _Connection:
        async with self._connecting:
            if self._current is None or self._current is self._stale:
                new = await _connect(self._account.options)
                # Reads may be using the old one still, so it is closed next time.
                older, self._retired, self._current = self._retired, self._current, new
                if older is not None:
                    await older.client.close()
            return self._current

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Recast botocore's own errors as ones that `diagnose` knows."""
        try:
            yield
        except boto.SSLError as error:
            raise error from error.kwargs.get("error")
        except _BROKEN_LINKS as error:
            raise TransientError(f"{type(error).__name__}: {error}") from None
        except boto.BotoCoreError as error:
            raise self._account.explain(error) from None


async def _connect(given: Mapping[str, Any]) -> _Connection:
    config = {"max_pool_connections": 2 * most_connections()} | (given.get("config_kwargs") or {})
    options = dict(given) | {
        # botocore's retries would multiply with ours.
        "config_kwargs": config | {"retries": {"total_max_attempts": 1, "mode": "standard"}},
        "cache_regions": False,
        "asynchronous": True,
        "skip_instance_cache": True,
    }
    fs = s3fs.S3FileSystem(**options)
    if fs.session is None:
        fs.session = AioSession(**fs.kwargs)
        fs.session.register_component("data_loader", _SERVICE_MODELS)
    return _Connection(fs, await fs.set_session())
