"""Single GET requests: plain ranges on our own connections, and the rest through aiohttp."""

import asyncio
import functools
import os
import ssl
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from streamtok.storage.remote.ranges import STANDING_HEADERS, RangeServer, Reply
from streamtok.storage.remote.retry import current_attempt

NO_BODY = range(0)
"""As a span, asks for no range and reads only the head of the reply."""
_ODD_FOR_S = 60


class Origin(NamedTuple):
    """Where a connection goes, and how."""

    url: str
    """The scheme, the host and perhaps a port."""
    tls: ssl.SSLContext | str | bool = True
    """A file or folder of authorities to trust, True for the system's, or False to check none."""
    proxy: str | None = None


class Pool:
    """Keeps connections open between requests. It sets no limits, and follows no redirects."""

    def __init__(self) -> None:
        self._servers: dict[Origin, RangeServer] = {}
        self._odd_until: dict[Origin, float] = {}
        self._session: Any = None

    async def get(self, origin: Origin, target: str, headers: dict[str, str], span: range) -> Reply:
        """Ask for a span of `target`, a path and a query. A refusal's body is not read."""
        if span and not origin.proxy and time.monotonic() >= self._odd_until.get(origin, 0):
            if origin not in self._servers:
                self._servers[origin] = RangeServer(origin.url, _tls_context(origin))
            reply = await self._servers[origin].get(target, headers, span)
            if reply.body or reply.status >= 300:
                return reply
            self._odd_until[origin] = time.monotonic() + _ODD_FOR_S  # It is likely to do so again.
        return await self._by_aiohttp(origin, target, headers, span)

    async def aclose(self) -> None:
        for server in self._servers.values():
            server.close()
        await asyncio.sleep(0)  # Sockets close on the loop's next turn.
        if self._session is not None:
            await self._session.close()

    async def _by_aiohttp(
        self, origin: Origin, target: str, headers: dict[str, str], span: range
    ) -> Reply:
        import aiohttp  # Slow to import, and a loop over plain ranges never needs it.
        from yarl import URL

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=1 << 20,
        )
        headers = STANDING_HEADERS | headers
        if span:
            headers["range"] = f"bytes={span.start}-{span.stop - 1}"
        async with self._session.get(
            URL(origin.url + target, encoded=True),
            headers={name.title(): value for name, value in headers.items()},
            proxy=origin.proxy,
            ssl=_tls_context(origin) or origin.tls is not False,
            allow_redirects=False,
        ) as reply:
            said = {name.lower(): value for name, value in reply.headers.items()}
            return Reply(reply.status, said, await _read_body(reply.content, reply.status, span))


async def _read_body(stream: Any, status: int, span: range) -> memoryview:
    """Read as much of a body as can be of use. One byte more shows a range that is too long."""
    chunks, room = [], len(span) + 1 if span and status in (200, 206) else 0
    while room and (chunk := await stream.read(room)):
        chunks.append(chunk)
        room -= len(chunk)
        if attempt := current_attempt.get(None):
            attempt.hear(len(chunk))
    return memoryview(b"".join(chunks))


def proxy_for(url: str, proxies: Mapping[str, str] | None = None) -> str | None:
    """Return the proxy that `proxies`, or else the environment, names for `url`, if any."""
    import urllib.request  # Slow to import, and needed only once for each host.

    parts = urlsplit(url)
    if proxies is None:
        proxies = {} if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies()
    if not (proxy := proxies.get(parts.scheme)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _tls_context(origin: Origin) -> ssl.SSLContext | None:
    if not origin.url.startswith("https:"):
        return None
    if isinstance(origin.tls, ssl.SSLContext):
        return origin.tls
    return _shared_tls_context(origin.tls, os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=8)  # Loading the authorities takes tens of milliseconds.
def _shared_tls_context(trust: str | bool, *_environment: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if trust is True:
        context.load_default_certs()
    elif trust is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        path = os.path.expanduser(trust)
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
        except OSError as error:
            raise ValueError(f"no certificates could be read from {path} ({error})") from None
    return context
