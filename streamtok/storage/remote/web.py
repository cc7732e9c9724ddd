"""Ranges of URLs, with logins, proxies and redirects. No header follows one to another host."""

import asyncio
import base64
import weakref
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from streamtok.storage.remote.connections import NO_BODY, Origin, Pool, proxy_for
from streamtok.storage.remote.failures import StatusError
from streamtok.storage.remote.ranges import Reply

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_PLACES = 10_000
_AS_GIVEN = "%/:?#[]@!$&'()*+,;="  # Tidying the escapes of a signed URL would spoil its signature.


class Web:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._headers = _standing_headers(options)
        self._pool = Pool()
        self._origins: dict[tuple[str, str], Origin] = {}
        self._redirecting: set[tuple[Origin, int]] = set()
        """Each with the number of redirects that led to it. Where they end, none is expected."""
        self._places: dict[str, str] = {}
        """Where each URL leads, perhaps to itself. Hubs ration their redirects."""
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def get(self, url: str, span: range, login: Mapping[str, str] | None = None) -> Reply:
        """Ask for a range. `login` holds more headers for the URL's host."""
        headers = self._headers | {name.lower(): value for name, value in (login or {}).items()}
        return await self._get(url, span, headers, hops=0)

    def expect_redirects(self, url: str) -> None:
        """Spare the first reads from `url`'s host a redirect each."""
        self._redirecting.add((self._split(url)[0], 0))

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _get(self, url: str, span: range, headers: dict[str, str], hops: int) -> Reply:
        origin, target, login = self._split(url)
        headers = headers | login
        ask = partial(self._pool.get, origin, target, headers)

        async def go_on(place: str) -> Reply:
            if hops == _MOST_REDIRECTS:
                raise ValueError("there are too many redirects")
            # Keys may follow from HTTP to HTTPS, and nowhere else.
            trusted = origin.url, origin.url.replace("http://", "https://")
            is_same = self._split(place)[0].url in trusted
            return await self._get(place, span, headers if is_same else {}, hops + 1)

        known = self._places.get(url)
        if known not in (None, url):
            reply = await go_on(known)
            if not 400 <= reply.status < 500 or reply.status == 429:  # Else it has expired.
                return reply
        # A host that redirects one of our files will do so with the others.
        is_expected = (origin, hops) in self._redirecting and known != url
        if is_expected and (place := await self._locate(url, known, ask)) != url:
            return await go_on(place)
        reply = await ask(span)
        if (moved_to := _moved_to(url, reply)) is None:
            return reply
        self._redirecting.add((origin, hops))
        self._places.pop(url, None)
        return await go_on(moved_to)

    async def _locate(
        self, url: str, expired: str | None, ask: Callable[[range], Awaitable[Reply]]
    ) -> str:
        """Ask where `url` leads. With a range, the Hub would sign the answer for that one alone."""
        async with self._locks.setdefault(url, asyncio.Lock()):
            if self._places.get(url) in (None, expired):  # Or another read has just asked.
                reply = await ask(NO_BODY)
                if (failure := StatusError(reply.status, reply.headers)).may_pass:
                    raise failure
                if len(self._places) >= _MOST_PLACES:
                    self._places.clear()
                self._places[url] = _moved_to(url, reply) or url
            return self._places[url]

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


def _moved_to(url: str, reply: Reply) -> str | None:
    if reply.status in _REDIRECTS and (location := reply.headers.get("location")):
        return urljoin(url, location)
    return None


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
