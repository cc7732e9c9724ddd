"""Checked range reads over HTTP: the client for `http(s)://`, and checks that S3 shares."""

import logging
from collections.abc import Mapping

from streamtok.errors import StorageError
from streamtok.storage.files import URL_SECRET, File, Store
from streamtok.storage.options import options_for
from streamtok.storage.patience import TransientError
from streamtok.storage.remote import connections
from streamtok.storage.remote.failures import StatusError
from streamtok.storage.remote.ranges import Reply
from streamtok.storage.remote.web import Web

_log = logging.getLogger("streamtok")


class HttpClient:
    notices_changes = True

    def __init__(self, store: Store) -> None:
        self.most_at_once = connections.most_connections()
        self._store = store
        self._web = Web(options_for(store))
        self._has_warned = False

    async def stat(self, path: str) -> File | None:
        # Not HEAD: many servers refuse it, and a URL signed for GET is not valid for it.
        status, headers, _ = await self._web.get(f"{self._store.protocol}://{path}", range(1))
        url = self._store.url(path)
        if status not in (200, 206, 416):
            raise StatusError(status, headers)
        if status == 416:
            return File(self._store, path, 0, "")
        if headers.get("content-encoding", "identity") != "identity":
            raise StorageError(f"{url} is sent compressed, so it has no ranges. Serve it as it is.")
        if status == 200 and "text/html" in headers.get("content-type", ""):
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

    async def read(self, file: File, offset: int, size: int) -> memoryview:
        if not file.version and URL_SECRET in self._store.left_out:
            raise StorageError(f"{file.url} has no ETag to show that it is still the same file.")
        span = range(offset, offset + size)
        return checked_range(file, span, await self._web.get(file.address, span))

    async def aclose(self) -> None:
        await self._web.aclose()


def checked_range(file: File, span: range, reply: Reply, version: str | None = None) -> memoryview:
    """Check that a reply holds a range of the file as it was opened, and return that range.

    The backend checks its length, as for every client.
    `version` is the one that the reply names, where that is not its ETag or time.
    """
    status, headers, body = reply
    if status not in (200, 206):
        raise StatusError(status, headers)
    if headers.get("content-encoding", "identity") != "identity" and not file.store.is_s3:
        raise TransientError("a range came compressed")
    whole_size = _whole_size(status, headers)
    if status == 200 and whole_size != file.size and "text/html" in headers.get("content-type", ""):
        raise TransientError("a web page came in place of the data")
    file.check_unchanged(whole_size, _version(headers) if version is None else version)
    if status == 200:
        if whole_size is None:
            raise TransientError("a reply came with neither a range nor a length")
        _check_small(file)
        return body[span.start : span.stop]
    if not headers.get("content-range", "").startswith(f"bytes {span.start}-{span.stop - 1}/"):
        raise TransientError(f"another range came in place of {connections.byte_range(span)}")
    return body


def _version(headers: Mapping[str, str]) -> str:
    return (headers.get("etag") or headers.get("last-modified", "")).removeprefix("W/").strip('"')


def _whole_size(status: int, headers: Mapping[str, str]) -> int | None:
    size = headers.get("content-length" if status == 200 else "content-range", "")
    size = size.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _check_small(file: File) -> None:
    if file.size > connections.LARGEST_WITHOUT_RANGES:
        raise StorageError(
            f"The server of {file.url} ignores Range, so each read would download up to all "
            f"{file.size:,} bytes. Download the file first, or use a server that supports ranges."
        )
