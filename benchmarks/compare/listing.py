"""S3's ListObjectsV2 over a folder: the one request of the bucket's that nginx cannot answer."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

from tests.support.s3_server import BUCKET

PAGE_KEYS = 1000


@contextlib.contextmanager
def served(folder: Path) -> Iterator[int]:
    """Answer listings from a thread, and yield the loopback port."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            self.send_response(200)
            self.end_headers()

        def do_GET(self) -> None:
            query = dict(parse_qsl(urlsplit(self.path).query))
            if query.get("list-type") != "2":
                self.send_error(501, "Only ListObjectsV2 is served")
                return
            body = _page(folder, query).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/xml")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _page(folder: Path, query: dict[str, str]) -> str:
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    after = query.get("continuation-token") or query.get("start-after", "")
    is_group = {}
    for key in _keys(folder, "", prefix):
        rest = key.removeprefix(prefix)
        head, mark, _ = rest.partition(delimiter) if delimiter else (rest, "", "")
        is_group[prefix + head + mark] = bool(mark)
    names = sorted(name for name in is_group if name > after)
    shown = names[: min(int(query.get("max-keys", PAGE_KEYS)), PAGE_KEYS)]
    is_truncated = 0 < len(shown) < len(names)
    parts = [_tags(Name=BUCKET, Prefix=prefix, KeyCount=len(shown))]
    parts.append(_tags(IsTruncated=str(is_truncated).lower()))
    if is_truncated:
        parts.append(_tags(NextContinuationToken=shown[-1]))
    parts += [_object(folder, name) for name in shown if not is_group[name]]
    parts += [f"<CommonPrefixes>{_tags(Prefix=n)}</CommonPrefixes>" for n in shown if is_group[n]]
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"


def _keys(folder: Path, below: str, prefix: str) -> Iterator[str]:
    for entry in list(os.scandir(folder / below)):
        key = below + entry.name + "/" * entry.is_dir()
        if entry.is_file() and key.startswith(prefix):
            yield key
        elif entry.is_dir() and (key.startswith(prefix) or prefix.startswith(key)):
            yield from _keys(folder, key, prefix)


def _object(folder: Path, key: str) -> str:
    stat = (folder / key).stat()
    changed_s = stat.st_mtime_ns // 10**9
    fields = _tags(
        Key=key,
        LastModified=time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(changed_s)),
        ETag=f'"{changed_s:x}-{stat.st_size:x}"',  # As nginx makes it.
        Size=stat.st_size,
        StorageClass="STANDARD",
    )
    return f"<Contents>{fields}</Contents>"


def _tags(**fields: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
