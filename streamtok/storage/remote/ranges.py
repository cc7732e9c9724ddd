"""Single GET requests: plain ranges on our own connections, and the rest through aiohttp.

In the plain case a range is asked for, and a 206 brings exactly that range. Its body is received
straight into the buffer that is handed on. General clients, native ones included, copy a body two
or three times, which was most of the CPU time of a loop over a bucket. Of any other reply only the
head is read, and its connection is closed.
"""

import asyncio
import functools
import os
import re
import socket
import ssl
import time
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import aiohappyeyeballs
import numpy as np

from streamtok.concurrency import in_thread
from streamtok.concurrency.threads import Outcome, resolve, unwrap
from streamtok.storage.failures import TransientError
from streamtok.storage.remote.retry import Attempt, current_attempt

NO_BODY = range(0)
"""As a span, asks for no range and reads only the head of the reply."""
_ODD_FOR_S = 60
_STANDING_HEADERS = {"user-agent": "streamtok", "accept-encoding": "identity"}
_MOST_HEAD_BYTES = 16 << 10
# The engine lets go of a whole round at once. Spare ones never outnumber those that were in use.
_MOST_SPARE_BUFFERS, _SPARE_BYTES = 4096, range(64 << 10, (1 << 20) + 1)
_IDLE_S = 15.0  # Firewalls forget a quiet connection without telling either end.
_ADDRESS_LIFE_S = 10.0
_AS_STORED = ("identity", "", "aws-chunked")  # Some uploads to S3 leave the last two.
_STATUS_LINE = re.compile(r"HTTP/1\.1 ([0-9]{3})\b")


class Origin(NamedTuple):
    """Where a connection goes, and how."""

    url: str
    """The scheme, the host and perhaps a port."""
    tls: ssl.SSLContext | str | bool = True
    """A file or folder of authorities to trust, True for the system's, or False to check none."""
    proxy: str | None = None


class Reply(NamedTuple):
    status: int
    """Zero if the head could not be understood."""
    headers: Mapping[str, str]
    """By lower-case name."""
    body: memoryview = memoryview(b"")
    """From a `RangeServer`, empty unless the reply is plainly the range."""


class Pool:
    """Keeps connections open between requests. It sets no limits, and follows no redirects."""

    def __init__(self) -> None:
        self._servers: dict[Origin, RangeServer] = {}
        self._session: Any = None

    async def get(self, origin: Origin, target: str, headers: dict[str, str], span: range) -> Reply:
        """Ask for a span of `target`, a path and a query. A refusal's body is not read."""
        if (server := self._servers.get(origin)) is None:
            server = self._servers[origin] = RangeServer(origin.url, _tls_context(origin))
        if span and not origin.proxy and time.monotonic() >= server.odd_until:
            reply = await server.get(target, headers, span)
            if reply.body or reply.status >= 300:
                return reply
            server.odd_until = time.monotonic() + _ODD_FOR_S  # It is likely to do so again.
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
        headers = _STANDING_HEADERS | headers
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


class RangeServer:
    """Connections to one server, kept open between requests. It sets no limits or deadlines."""

    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        self._url = urlsplit(url)
        self._tls = tls
        self._idle: list[_Connection] = []
        self._spare: deque[Any] = deque(maxlen=_MOST_SPARE_BUFFERS)
        self._addresses: list[Any] = []
        self._resolve_at = self.odd_until = 0.0
        self._resolving = asyncio.Lock()

    async def get(self, target: str, headers: Mapping[str, str], span: range) -> Reply:
        head = _request_head(self._url.netloc, target, tuple(headers.items()))
        request = b"%bRange: bytes=%d-%d\r\n\r\n" % (head, span.start, span.stop - 1)
        connection = self._take_idle() or await self._connect()
        try:
            answer: Reply = unwrap(await connection.ask(request, span))
        except BaseException:
            connection.transport.abort()  # The rest of this reply would pass for the next.
            raise
        if not answer.body or "close" in answer.headers.get("connection", "").lower():
            connection.transport.abort()
        else:
            connection.used_at = time.monotonic()
            self._idle.append(connection)
        return answer

    def close(self) -> None:
        self._spare.clear()
        while self._idle:
            self._idle.pop().transport.abort()

    def _take_idle(self) -> "_Connection | None":
        while self._idle:
            connection = self._idle.pop()
            is_recent = time.monotonic() - connection.used_at < _IDLE_S
            if is_recent and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self) -> "_Connection":
        host, port = self._url.hostname, self._url.port or (443 if self._tls else 80)
        async with self._resolving:  # One lookup serves a burst of new connections.
            if time.monotonic() >= self._resolve_at:
                look_up = functools.partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
                self._addresses = await in_thread(look_up)
                self._resolve_at = time.monotonic() + _ADDRESS_LIFE_S
        # Rotated, to spread connections over a store's servers.
        self._addresses = self._addresses[1:] + self._addresses[:1]
        link = await aiohappyeyeballs.start_connection(self._addresses, happy_eyeballs_delay=0.25)
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._spare),
            sock=link,
            ssl=self._tls,
            server_hostname=host if self._tls else None,
        )
        return connection


@functools.lru_cache(maxsize=4096)  # A file's reads differ only in their range.
def _request_head(host: str, target: str, headers: tuple[tuple[str, str], ...]) -> bytes:
    fields = {"host": host, **_STANDING_HEADERS, **dict(headers)}
    lines = [f"GET {target} HTTP/1.1", *[f"{k.title()}: {v}" for k, v in fields.items()]]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header or a key holds a line break")
    return "".join(f"{line}\r\n" for line in lines).encode()


def _borrow(spare: deque[Any], size: int) -> memoryview:
    """Use memory again once nothing refers to it: fresh pages cost as much as receiving does."""
    if size not in _SPARE_BYTES:
        return np.empty(size, np.uint8).data
    memory = spare.pop() if spare else None
    if memory is None or not size <= len(memory) <= size + size // 8:
        memory = np.empty(size + size // 16, np.uint8)  # Blocks differ a little in size.
    loan = memory[:size]  # Every view of the result keeps this array alive.
    weakref.finalize(loan, spare.append, memory).atexit = False
    return loan.data


class _Connection(asyncio.BufferedProtocol):
    """Carries one request at a time. Bytes go to `_head` until that is whole, then to the body."""

    transport: asyncio.Transport
    used_at = 0.0

    def __init__(self, spare: deque[Any]) -> None:
        self._spare = spare
        self._head = bytearray(_MOST_HEAD_BYTES)
        self._head_view = memoryview(self._head)
        self._filled = 0
        self._span = range(0)
        self._headers: dict[str, str] = {}
        self._body: memoryview | None = None
        self._answer: Outcome | None = None
        self._attempt: Attempt[Any] | None = None

    def ask(self, request: bytes, span: range) -> Outcome:
        self._span, self._answer = span, asyncio.get_running_loop().create_future()
        self._attempt = current_attempt.get(None)
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(None, exc or TransientError("the connection closed before the reply ended"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._body or self._head_view)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._answer is None:  # Nothing was asked, so the next reply could not be trusted.
            self.transport.abort()
            return
        self._filled += nbytes
        if self._attempt is not None:
            self._attempt.hear(nbytes)
        if self._body is None:
            if (end := self._head.find(b"\r\n\r\n", 0, self._filled)) >= 0:
                self._start_body(end)
            elif self._filled == len(self._head):
                self._finish(Reply(0, {}))
        if self._body is not None and self._filled == len(self._body):
            self._finish(Reply(206, self._headers, self._body.toreadonly()))

    def _start_body(self, head_end: int) -> None:
        first, *lines = self._head[:head_end].decode("latin-1").split("\r\n")
        status = int(found[1]) if (found := _STATUS_LINE.match(first)) else 0
        headers = self._headers = _parse_headers(lines)
        early, span = self._head_view[head_end + 4 : self._filled], self._span
        if (
            status == 206
            and headers.get("content-range", "").startswith(f"bytes {span.start}-{span.stop - 1}/")
            and headers.get("content-length") == str(len(span))
            and "transfer-encoding" not in headers
            and headers.get("content-encoding", "identity") in _AS_STORED
            and len(early) <= len(span)
        ):
            self._body = _borrow(self._spare, len(span))
            self._body[: len(early)], self._filled = early, len(early)
        else:
            self._finish(Reply(status, headers))

    def _finish(self, reply: Reply | None, error: Exception | None = None) -> None:
        if self._answer is not None:
            resolve(self._answer, (reply, error))
        self._answer, self._attempt, self._body, self._filled = None, None, None, 0


def _parse_headers(lines: list[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in map(_parse_header, lines):
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


@functools.lru_cache(maxsize=1024)  # Most lines are the same in every reply.
def _parse_header(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name.lower(), value.strip()
