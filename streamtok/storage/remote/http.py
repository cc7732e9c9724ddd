"""Checked range reads over HTTP: the backend for `http(s)://`, and checks that S3 shares."""

from streamtok.errors import StorageError
from streamtok.storage.files import File, Store, Traffic
from streamtok.storage.options import options_for
from streamtok.storage.patience import TransientError
from streamtok.storage.remote.backend import RemoteBackend
from streamtok.storage.remote.failures import StatusError
from streamtok.storage.remote.ranges import Reply
from streamtok.storage.remote.web import Web


class HttpBackend(RemoteBackend):
    def __init__(self, store: Store, traffic: Traffic) -> None:
        super().__init__(store, traffic)
        self._web = Web(options_for(store))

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

    async def _disconnect(self) -> None:
        await self._web.aclose()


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
