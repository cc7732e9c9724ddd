"""Checked range reads over HTTP, for `http(s)://` files and for S3's presigned URLs."""

import logging
import re
import resource
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from streamtok.errors import StorageError
from streamtok.storage.files import File, Store
from streamtok.storage.options import options_for
from streamtok.storage.remote.backend import Chunks
from streamtok.storage.remote.failures import StatusError, TransientError

# From a server that ignores Range, every read downloads all that comes before it.
_LARGEST_WITHOUT_RANGES = 16 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")

_log = logging.getLogger("streamtok")


class HttpClient:
    def __init__(self, store: Store) -> None:
        self.most_at_once = most_connections()
        self._store = store
        self._options = options_for(store)
        self._options_by_host: dict[str, dict[str, Any]] = {}
        self._session = open_session()
        self._has_warned = False

    async def stat(self, path: str) -> File | None:
        # Not HEAD: many servers refuse it, and a URL signed for GET is not valid for it.
        async with self._get(path, 0, 1) as reply:
            status, headers = reply.status, reply.headers
        url = self._store.url(path)
        if status not in (200, 206, 416):
            raise StatusError(status, headers)
        if status == 416:
            return File(self._store, path, 0, "")
        if headers.get("content-encoding", "identity") != "identity":
            raise StorageError(f"{url} is sent compressed, so it has no ranges. Serve it as it is.")
        if status == 200 and reply.content_type == "text/html":
            raise StorageError(
                f"{url} is a web page, not a data file. Pass the URL that downloads the file; "
                "folders cannot be listed over HTTP, so pass a list for several."
            )
        size = _whole_size(status, headers)
        if size is None:
            raise StorageError(f"The server does not say how large {url} is. Download it first.")
        file = File(self._store, path, size, _version(headers))
        if status == 200 and size > 1:
            _check_small(file)
            if not self._has_warned:
                self._has_warned = True
                _log.warning("The server of %s ignores Range, so reading it will be slow.", url)
        return file

    async def list(self, folder: str, *, recursive: bool, prefix: str) -> None:
        return None

    async def read(self, file: File, offset: int, size: int) -> Chunks:
        async with self._get(file.path, offset, size) as reply:
            skip = check_reply(file, offset, size, reply.status, reply.headers)
            return await read_body(reply.content, skip, size)

    def pins(self, file: File) -> bool:
        return True

    async def aclose(self) -> None:
        await self._session.close()

    def _get(self, path: str, offset: int, size: int) -> Any:
        # Marked as encoded, since tidying the escapes of a signed URL would spoil its signature.
        text = quote(f"{self._store.protocol}://{path}", safe="%/:?#[]@!$&'()*+,;=")
        url = URL(text, encoded=True)
        host = url.host or ""
        if host not in self._options_by_host:
            # aiohttp's own `trust_env` would look this up, in a thread, for every request.
            proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
            self._options_by_host[host] = {"proxy": proxies.get(url.scheme), **self._options}
        options = self._options_by_host[host]
        headers = {**options.get("headers", {}), "Range": byte_range(offset, size)}
        return self._session.get(url, **{**options, "headers": headers})


def most_connections() -> int:
    """Leave most of the process's file descriptors to others."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 256 if allowed == resource.RLIM_INFINITY else max(4, min(256, allowed // 4))


def open_session() -> aiohttp.ClientSession:
    """Open a pool that sets no limits of its own and passes bytes on as they are stored."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        requote_redirect_url=False,
        read_bufsize=1 << 20,
    )


def byte_range(offset: int, size: int) -> str:
    return f"bytes={offset}-{offset + size - 1}"


def check_reply(file: File, offset: int, size: int, status: int, headers: Mapping[str, str]) -> int:
    """Check that a reply holds a range of the file as it was opened. Return where in the body."""
    if status not in (200, 206):
        raise StatusError(status, headers)
    whole_size = _whole_size(status, headers)
    if status == 200 and whole_size != file.size and "text/html" in headers.get("content-type", ""):
        raise TransientError("a web page came in place of the data")
    file.check_unchanged(whole_size, _version(headers))
    if status == 200:
        if whole_size is None:
            raise TransientError("a reply came with neither a range nor a length")
        _check_small(file)
        return offset
    sent = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if not sent or (int(sent[1]), int(sent[2])) != (offset, offset + size - 1):
        raise TransientError(f"another range came in place of {byte_range(offset, size)}")
    if int(headers.get("content-length", size)) != size:
        raise TransientError("a reply's length did not match its range")
    return 0


async def read_body(body: aiohttp.StreamReader, skip: int, size: int) -> Chunks:
    """Return the `size` bytes after the first `skip`, or fewer if the body ends early."""
    chunks = []
    position, stop = 0, skip + size
    while position < stop and (chunk := await body.read(stop - position)):
        chunks.append(chunk[max(0, skip - position) :])
        position += len(chunk)
    return chunks


def _version(headers: Mapping[str, str]) -> str:
    return (headers.get("etag") or headers.get("last-modified", "")).removeprefix("W/").strip('"')


def _whole_size(status: int, headers: Mapping[str, str]) -> int | None:
    size = headers.get("content-length" if status == 200 else "content-range", "")
    size = size.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _check_small(file: File) -> None:
    if file.size > _LARGEST_WITHOUT_RANGES:
        raise StorageError(
            f"The server of {file.url} ignores Range, so each read would download up to all "
            f"{file.size:,} bytes. Download the file first, or use a server that supports ranges."
        )
