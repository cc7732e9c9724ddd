"""S3: requests that we sign ourselves, or through s3fs where the settings are unusual."""

import asyncio
import re
from collections.abc import Mapping
from functools import partial
from typing import Protocol
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from streamtok.concurrency import in_thread
from streamtok.storage.files import File, Store
from streamtok.storage.remote import http
from streamtok.storage.remote.aws import Account, Keys, Page, Route, account_for, signed_headers
from streamtok.storage.remote.connections import Pool, Reply, most_connections
from streamtok.storage.remote.failures import StatusError, TransientError
from streamtok.storage.remote.retry import Retrier

_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
# These have endpoints and signatures of their own.
_UNUSUAL_BUCKETS = (*_DIRECTORY_BUCKETS, "--op-s3", "--ol-s3", ".mrap")
_BUCKET = re.compile(r"[\w.-]+", re.ASCII)
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_REGION = re.compile(r"<Region>([^<]+)</Region>|<Endpoint>[^<]*\bs3[.-]([a-z0-9-]+)\.amazonaws\.")


class Requests(Protocol):
    """Single requests, which raise unless they succeed."""

    async def head(self, bucket: str, key: str) -> Mapping[str, str]: ...

    async def page(self, bucket: str, query: Mapping[str, str]) -> Page: ...

    async def get(self, bucket: str, key: str, headers: dict[str, str], span: range) -> Reply: ...

    async def aclose(self) -> None: ...


class S3Client:
    def __init__(self, store: Store, retrier: Retrier) -> None:
        self.most_at_once = most_connections()
        self._store = store
        self._retrier = retrier
        self._account = account_for(store)
        self._signed = SignedRequests(self._account)
        self._botocore: Requests | None = None

    async def stat(self, path: str) -> File | None:
        bucket, _, key = path.partition("/")
        if not key:
            return None
        headers = await self._requests(bucket).head(bucket, key)
        self._account.has_worked = True
        if not headers.get("content-length", "").isdecimal():
            raise TransientError("a reply came without the object's size")
        size, etag = int(headers["content-length"]), headers.get("etag", "")
        return File(self._store, path, size, etag.strip('"'))

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> list[File]:
        bucket, _, start = f"{folder}/{prefix}".partition("/")
        # A directory bucket takes only a prefix that is a whole folder.
        asked = start[: start.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKETS) else start
        query = {"prefix": asked} | ({} if recursive else {"delimiter": "/"})
        files = []
        while True:
            page = await self._retrier.run(partial(self._page, bucket, query), folder)
            files += [
                File(self._store, f"{bucket}/{key}", size, etag.strip('"'))
                for key, size, etag in page.objects
                if key.startswith(start) and not key.endswith("/")  # That stands for a folder.
            ]
            if not page.is_truncated:
                return files
            query["continuation-token"] = page.next_token or ""

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        bucket, _, key = file.path.partition("/")
        span, headers = range(offset, offset + size), {}
        if file.version and not self._account.options.get("local_expiry_check"):
            headers["if-match"] = f'"{file.version}"'
        reply = await self._requests(bucket).get(bucket, key, headers, span)
        self._account.has_worked = True
        return http.checked_range(file, span, reply)

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._signed.aclose()
        if self._botocore is not None:
            await self._botocore.aclose()

    async def _page(self, bucket: str, query: Mapping[str, str]) -> Page:
        page = await self._requests(bucket).page(bucket, query)
        # An empty or foreign reply would pass for a listing with nothing in it.
        if page.is_truncated is None or (page.is_truncated and not page.next_token):
            raise TransientError("a page of the listing was incomplete")
        self._account.has_worked = True
        return page

    def _requests(self, bucket: str) -> Requests:
        if self._account.is_ordinary and not bucket.endswith(_UNUSUAL_BUCKETS):
            return self._signed
        if self._botocore is None:
            from streamtok.storage.remote.s3_botocore import BotocoreRequests  # A slow import.

            self._botocore = BotocoreRequests(self._account)
        return self._botocore


class SignedRequests:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._pool = Pool()
        self._looking_up = asyncio.Lock()

    async def head(self, bucket: str, key: str) -> Mapping[str, str]:
        return (await self._send("HEAD", bucket, f"/{quote(key)}", {}, None)).headers

    async def page(self, bucket: str, query: Mapping[str, str]) -> Page:
        # Names are asked for URL-encoded, since XML cannot hold every character that they can.
        fields = sorted({**query, "list-type": "2", "encoding-type": "url"}.items())
        target = f"?{urlencode(fields, quote_via=quote)}"
        return _parse_page((await self._send("GET", bucket, target, {}, None)).body)

    async def get(self, bucket: str, key: str, headers: dict[str, str], span: range) -> Reply:
        return await self._send("GET", bucket, f"/{quote(key)}", headers, span)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _send(
        self, method: str, bucket: str, target: str, headers: dict[str, str], span: range | None
    ) -> Reply:
        account = self._account
        if account.needs_keys or bucket not in account.routes:
            await self._look_up(bucket)
        # A refusal is followed up only if the bucket's region or the keys turn out to be others.
        for _ in range(3):
            route, keys = account.routes[bucket], account.keys
            reply = await self._ask(route, keys, method, target, headers, span)
            if reply.status < 300:
                return reply
            code = _CODE.search(str(reply.body, "latin-1"))
            failure = StatusError(reply.status, reply.headers, code[1] if code else "")
            if failure.may_pass or reply.status not in (301, 302, 307, 400, 401, 403):
                break
            await self._reconsider(bucket, route, keys, reply)
            if (account.routes[bucket], account.keys) == (route, keys):
                break
        raise failure

    async def _ask(
        self,
        route: Route,
        keys: Keys | None,
        method: str,
        target: str,
        headers: dict[str, str],
        span: range | None,
    ) -> Reply:
        target = route.path + target
        target = target if target.startswith("/") else f"/{target}"
        pays = bool(self._account.options.get("requester_pays"))
        headers = headers | signed_headers(keys, route, method, target, pays)
        return await self._pool.request(method, route.origin, target, headers, span)

    async def _look_up(self, bucket: str) -> None:
        if not _BUCKET.fullmatch(bucket):
            raise ValueError("a bucket's name may hold only letters, digits, '.', '-' and '_'")
        async with self._looking_up:
            if bucket not in self._account.routes:
                await in_thread(partial(self._account.find_route, bucket))
            if self._account.needs_keys:
                await in_thread(self._account.renew)

    async def _reconsider(self, bucket: str, route: Route, keys: Keys | None, reply: Reply) -> None:
        account, region = self._account, _region(reply)
        if region is None and (reply.status < 400 or (reply.status == 400 and not reply.body)):
            # A refusal to list says more, as one of HEAD has no body.
            target = "?list-type=2&max-keys=0"
            region = _region(await self._ask(route, keys, "GET", target, {}, None))
        async with self._looking_up:  # Of many reads refused together, only the first looks.
            if region not in (None, route.region):
                if account.routes[bucket] is route:
                    await in_thread(partial(account.find_route, bucket, region))
            elif keys is not None and account.keys is keys:
                await in_thread(partial(account.renew, from_scratch=True))


def _region(reply: Reply) -> str | None:
    said = _REGION.search(str(reply.body, "latin-1"))
    region = reply.headers.get("x-amz-bucket-region") or (said and (said[1] or said[2]))
    return region if region and re.fullmatch(r"[A-Za-z0-9_-]+", region) else None


def _parse_page(body: memoryview) -> Page:
    try:
        page = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return Page([], None, None)
    space = page.tag[: page.tag.find("}") + 1]
    is_encoded = page.findtext(f"{space}EncodingType") == "url"
    objects = []
    for entry in page.iterfind(f"{space}Contents"):
        key, size, etag = (entry.findtext(space + tag, "") for tag in ("Key", "Size", "ETag"))
        if not key or not size.isdecimal():
            return Page([], None, None)
        objects.append((unquote_plus(key) if is_encoded else key, int(size), etag))
    is_truncated = {"true": True, "false": False}.get(
        page.findtext(f"{space}IsTruncated", "").lower()
    )
    return Page(objects, is_truncated, page.findtext(f"{space}NextContinuationToken"))
