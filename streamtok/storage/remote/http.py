"""Checked ranges of URLs: the backend for `http(s)://`, and what the other stores share with it.

Logins, proxies and redirects are followed here. No header follows a redirect to another host.
"""

import asyncio
import base64
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from streamtok.errors import StorageError
from streamtok.storage.failures import StatusError, TransientError
from streamtok.storage.files import File, Store, Traffic
from streamtok.storage.options import options_for
from streamtok.storage.remote.backend import RemoteBackend
from streamtok.storage.remote.ranges import NO_BODY, Origin, Pool, Reply, proxy_for
from streamtok.storage.remote.retry import LOGGING_IN_S, excused

T = TypeVar("T")

_PASS_LIFE_S = 30  # S3 Express renews its keys 45 s before they expire, and the others sooner.
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_PLACES = 10_000
_AS_GIVEN = "%/:?#[]@!$&'()*+,;="  # Tidying the escapes of a signed URL would spoil its signature.


class HttpBackend(RemoteBackend):
    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic)
        self._web = Web(self._pool, options_for(store))

    async def _stat(self, path: str) -> File | None:
        # Not HEAD: many servers refuse it, and a URL signed for GET is not valid for it.
        reply = await self._web.get(f"{self._store.protocol}://{path}", range(1))
        if reply.status == 416:
            return File(self._store, path, 0, "")
        if reply.status not in (200, 206):
            raise StatusError(reply.status, reply.headers)
        size = _whole_size(reply)
        if size is None or (reply.status == 200 and size > 1) or _is_compressed(reply):
            raise StorageError(
                f"{self._store.url(path)} cannot be read in parts: it is a web page, or its server "
                "ignores Range or sends it compressed. Pass the URL of each data file (folders "
                "cannot be listed over HTTP), or download the files first."
            )
        return File(self._store, path, size, _version(reply))

    async def _read(self, file: File, span: range) -> memoryview:
        return checked_range(file, span, await self._web.get(file.address, span))


def checked_range(file: File, span: range, reply: Reply, version: str | None = None) -> memoryview:
    """Check that a reply holds a range of the file as it was opened, and return that range.

    `version` stands in for the reply's ETag. The backend checks the length, as for every store.
    """
    if reply.status not in (200, 206):
        raise StatusError(reply.status, reply.headers)
    if _is_compressed(reply) and not file.store.is_s3:
        raise TransientError("a range came compressed")
    if reply.status == 200 and not _whole_size(reply) == len(span) == file.size:
        raise TransientError("a web page or a whole file came in place of a range")
    file.check_unchanged(_whole_size(reply), _version(reply) if version is None else version)
    asked = f"bytes {span.start}-{span.stop - 1}/"
    if reply.status == 206 and not reply.headers.get("content-range", "").startswith(asked):
        raise TransientError("another range came than was asked for")
    return reply.body


def _is_compressed(reply: Reply) -> bool:
    return reply.headers.get("content-encoding", "identity") != "identity"


def _version(reply: Reply) -> str:
    version = reply.headers.get("etag") or reply.headers.get("last-modified", "")
    return version.removeprefix("W/").strip('"')


def _whole_size(reply: Reply) -> int | None:
    size = reply.headers.get("content-length" if reply.status == 200 else "content-range", "")
    size = size.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


class Passes(dict[str, tuple[T, float]]):
    """For each bucket, what lets us read it for a while, and since when."""

    def __init__(self) -> None:
        self._renewing = asyncio.Lock()

    async def fresh(self, bucket: str, renew: Callable[[], Awaitable[T]], refused: Any = None) -> T:
        held = self.get(bucket)
        # By the wall clock, which unlike the monotonic one runs on while the machine sleeps.
        if held is None or held[0] is refused or time.time() - held[1] >= _PASS_LIFE_S:
            with excused(LOGGING_IN_S):
                async with self._renewing:  # Of many reads that come here together, only one asks.
                    if self.get(bucket) is held:
                        self[bucket] = await renew(), time.time()
        return self[bucket][0]


class Web:
    def __init__(self, pool: Pool, options: Mapping[str, Any], *, redirects: bool = False) -> None:
        self._options = options
        self._headers = _standing_headers(options)
        self._pool = pool
        self._origins: dict[tuple[str, str], Origin] = {}
        self._redirects = redirects
        """Whether redirects are expected. Where one of our files has one, the others will too."""
        self._places: dict[str, str] = {}
        """Where each URL leads, perhaps to itself. Hubs ration their redirects."""
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def get(self, url: str, span: range, login: Mapping[str, str] | None = None) -> Reply:
        """Ask for a range. `login` holds more headers for the URL's host."""
        home, _, url_login = self._split(url)
        given = {name.lower(): value for name, value in (login or {}).items()}

        async def ask(place: str, span: range) -> Reply:
            origin, target, headers = self._split(place)
            # Keys may follow from HTTP to HTTPS, and nowhere else.
            if origin.url in (home.url, home.url.replace("http://", "https://")):
                headers = self._headers | given | url_login | headers
            return await self._pool.get(origin, target, headers, span)

        async def move_on(stale: str | None, start: str) -> str:
            """See where `start` leads. The Hub would sign for one range alone, so none is named."""
            async with self._locks.setdefault(url, asyncio.Lock()):
                if self._places.get(url) in (None, stale):  # Or another read has just asked.
                    status, headers, _ = await ask(start, NO_BODY)
                    if (failure := StatusError(status, headers)).may_pass:
                        raise failure
                    if len(self._places) >= _MOST_PLACES:
                        self._places.clear()
                    location = headers.get("location") if status in _REDIRECTS else None
                    self._places[url] = urljoin(start, location) if location else start
                return self._places[url]

        known = self._places.get(url)
        place = known or (await move_on(None, url) if self._redirects else url)
        for _ in range(_MOST_REDIRECTS):
            reply = await ask(place, span)
            if reply.status in _REDIRECTS:
                self._redirects, place = True, await move_on(place, place)
            elif reply.status == 206 or known in (None, url) or StatusError(*reply[:2]).may_pass:
                return reply
            else:  # It has expired. Hosts say so with a 403, a login page or GitHub's 618.
                known, place = None, await move_on(place, url)
        raise ValueError("there are too many redirects")

    def _split(self, url: str) -> tuple[Origin, str, dict[str, str]]:
        """Return the origin, the path and query, and a header for any login in the URL."""
        scheme, login_and_host, path, query, _ = urlsplit(url)
        login, _, host = login_and_host.rpartition("@")
        if (scheme, host) not in self._origins:
            if not host or scheme not in ("http", "https"):
                raise ValueError("the URL, or a redirect from it, names no web server")
            root = f"{scheme}://{host if host.isascii() else host.encode('idna').decode()}"
            tls, proxy = self._options.get("ssl"), self._options.get("proxy")
            proxy = str(proxy) if proxy else proxy_for(root)
            self._origins[scheme, host] = Origin(root, True if tls is None else tls, proxy)
        target = quote((path or "/") + (f"?{query}" if query else ""), _AS_GIVEN)
        return self._origins[scheme, host], target, _basic_login(login) if login else {}


def _standing_headers(options: Mapping[str, Any]) -> dict[str, str]:
    given = dict(options.get("headers") or {})
    headers = {name.lower(): str(value) for name, value in given.items()}
    if auth := options.get("auth"):
        headers["authorization"] = auth.encode()  # aiohttp's `BasicAuth`.
    if cookies := options.get("cookies"):
        headers["cookie"] = "; ".join(f"{name}={value}" for name, value in dict(cookies).items())
    return headers


def _basic_login(login: str) -> dict[str, str]:
    user, _, password = map(unquote, login.partition(":"))
    return {"authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}
