"""S3: requests that botocore addresses and signs, sent on our own connections."""

import asyncio
import html
import re
import time
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.patience import TransientError
from streamtok.storage.remote.aws import Bucket, Route, Template, bucket_for, signed
from streamtok.storage.remote.connections import Pool, Reply, most_connections
from streamtok.storage.remote.failures import StatusError
from streamtok.storage.remote.http import checked_range
from streamtok.storage.remote.retry import Retrier
from streamtok.storage.remote.silence import LOGGING_IN_S, excused

_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_BUCKET_AND_KEY = re.compile(r"(arn:.*?accesspoint[:/][^/]+|[^/]*)/?(.*)", re.DOTALL)
_WRONG_REGION_OR_KEYS = (301, 302, 307, 400, 401, 403)


class _Page(NamedTuple):
    objects: list[tuple[str, int, str]]
    """The key, the size and the ETag of each."""
    next_token: str | None


class S3Client:
    def __init__(self, store: Store, retrier: Retrier, options: Mapping[str, Any]) -> None:
        self.most_at_once = most_connections()
        self._store = store
        self._retrier = retrier
        self._options = options
        self._buckets: dict[str, Bucket] = {}
        self._pool = Pool()
        self._routing = asyncio.Lock()

    async def stat(self, path: str) -> File | None:
        bucket, key = _quoted(path)
        if not key:
            return None
        headers = (await self._send("HEAD", bucket, key, {})).headers
        if not headers.get("content-length", "").isdecimal():
            raise TransientError("a reply came without the object's size")
        size, etag = int(headers["content-length"]), headers.get("etag", "")
        return File(self._store, path, size, etag.strip('"'))

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        bucket, start = _split(f"{folder}/{prefix}")
        # A directory bucket takes only a prefix that is a whole folder.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        first_query = query = quote(asked, safe="") + ("" if recursive else "&delimiter=%2F")
        files = []
        while True:
            page = await self._retrier.run(partial(self._page, bucket, query), folder)
            files += [
                File(self._store, f"{bucket}/{key}", size, etag.strip('"'))
                for key, size, etag in page.objects
                if key.startswith(start) and not key.endswith("/")  # That stands for a folder.
            ]
            if page.next_token is None:
                return files
            query = f"{first_query}&continuation-token={quote(page.next_token, safe='')}"

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        bucket, key = _quoted(file.path)
        span, headers = range(offset, offset + size), {}
        if file.version and not self._options.get("local_expiry_check"):
            headers["if-match"] = f'"{file.version}"'
        return checked_range(file, span, await self._send("GET", bucket, key, headers, span))

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _page(self, bucket: str, query: str) -> _Page:
        page = _parse_page((await self._send("GET", bucket, query, {}, is_listing=True)).body)
        if page is None:  # An empty or foreign reply would pass for a listing with nothing in it.
            raise TransientError("a page of the listing was incomplete")
        return page

    async def _send(
        self,
        method: str,
        name: str,
        filling: str,
        headers: dict[str, str],
        span: range | None = None,
        *,
        is_listing: bool = False,
    ) -> Reply:
        if (bucket := self._buckets.get(name)) is None:
            bucket = self._buckets[name] = bucket_for(name, self._options)
        route = bucket.route
        if route is None or time.time() >= route.good_until:
            route = await self._reroute(bucket, route, after_refusal=False)
        for _ in range(3):
            template = route.listing if is_listing else route.objects
            target, signature = signed(template, method, filling)
            sent = {**signature, **headers}
            reply = await self._pool.request(method, template.origin, target, sent, span)
            if reply.status < 300:
                bucket.has_worked = True
                return reply
            failure = _failure(reply, template)
            if failure.may_pass or reply.status not in _WRONG_REGION_OR_KEYS:
                break
            refused, route = route, await self._reroute(bucket, route, after_refusal=True)
            if route is refused:
                break
        raise failure

    async def _reroute(self, bucket: Bucket, old: Route | None, *, after_refusal: bool) -> Route:
        with excused(LOGGING_IN_S):
            async with self._routing:  # Of many reads that come here together, only one looks.
                is_current = bucket.route is old
                if is_current and (not after_refusal or bucket.may_reconsider):
                    await in_thread(partial(bucket.find_route, reconsider=after_refusal))
        assert bucket.route is not None
        return bucket.route


def _split(path: str) -> tuple[str, str]:
    """Return the bucket and the key.

    >>> _split("arn:aws:s3:us-west-2:123456789012:accesspoint/tokens/web/a.bin")
    ('arn:aws:s3:us-west-2:123456789012:accesspoint/tokens', 'web/a.bin')
    """
    parts = _BUCKET_AND_KEY.fullmatch(path)
    assert parts is not None
    return parts[1], parts[2]


@lru_cache(maxsize=4096)
def _quoted(path: str) -> tuple[str, str]:
    bucket, key = _split(path)
    return bucket, quote(key)


def _failure(reply: Reply, template: Template) -> StatusError:
    body = str(reply.body, "utf-8", "replace")
    code = re.search(r"<Code>([\w.]{1,64})</Code>", body)
    said = re.search(r"<Message>([^<]*)</Message>", body)
    message = html.unescape(said[1]) if said else ""
    if template.signer is not None:  # A store may quote what it was sent.
        keys = template.signer.credentials
        for secret in filter(None, (keys.token, keys.secret_key, keys.access_key)):
            message = message.replace(secret, "***")
    return StatusError(reply.status, reply.headers, code[1] if code else "", message)


def _parse_page(body: memoryview) -> _Page | None:
    """botocore's own parser reads every field and date, which is slow for a large corpus."""
    try:
        page = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return None
    space = page.tag[: page.tag.find("}") + 1]
    # Names are asked for URL-encoded, since XML cannot hold every character that they can.
    is_encoded = page.findtext(f"{space}EncodingType") == "url"
    objects = []
    for entry in page.iterfind(f"{space}Contents"):
        key, size, etag = (entry.findtext(space + tag, "") for tag in ("Key", "Size", "ETag"))
        if not key or not size.isdecimal():
            return None
        objects.append((unquote_plus(key) if is_encoded else key, int(size), etag))
    if page.findtext(f"{space}IsTruncated", "").lower() == "false":
        return _Page(objects, None)
    token = page.findtext(f"{space}NextContinuationToken")
    return _Page(objects, token) if token else None
