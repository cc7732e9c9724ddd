"""Loopback stand-ins for Google Cloud Storage, Azure, the Hugging Face Hub and S3.

Each serves a folder, read-only, with as much of its protocol as the real client library uses for
listing and reading. They ask for credentials, but check no signature.

    with Google(folder) as cloud:
        os.environ.update(cloud.environment)
        corpus = st.open_corpus(cloud.url, storage_options=cloud.options(cloud.endpoint))
"""

import base64
import hashlib
import io
import json
import re
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.http_server import HttpServer, range_of

TOKEN = "streamtok-test-token"
PAGE = 4


class _Cloud(HttpServer):
    def __init__(self, folder, tls=None):
        super().__init__(Path(folder), tls=tls)
        self.front = self.endpoint
        """Where links and redirects point. Set it to the address of a proxy in front."""
        # These keep the libraries from looking for a metadata service or calling home.
        self.environment = {
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "GCE_METADATA_HOST": self.endpoint.partition("//")[2],
            "GCE_METADATA_IP": self.endpoint.partition("//")[2],
            "NO_GCE_CHECK": "true",
            "FETCH_RAW_TOKEN_EXPIRY": "false",
            "HF_ENDPOINT": self.endpoint,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def reply(self, request):
        url = urlsplit(request.path)
        return self.answer(request, unquote(url.path), dict(parse_qsl(url.query)))

    def files(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path for path in paths}

    def file(self, name):
        path = self.folder / name
        return path if ".." not in name.split("/") and path.is_file() else None

    def page(self, prefix, delimiter, after):
        """Return a page of names, folders' with a slash at the end, and the next page's token."""
        names = [name for name in self.files() if name.startswith(prefix)]
        if delimiter:
            names = [prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names]
        names = sorted({name for name in names if name > after})
        return names[:PAGE], names[PAGE - 1] if len(names) > PAGE else ""


class Google(_Cloud):
    url = "gs://bucket"

    def options(self, endpoint):
        return {"endpoint_url": endpoint, "token": TOKEN}

    def answer(self, request, path, query):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return _json({"error": {"code": 403, "message": "No access."}}, 403)
        if path.rstrip("/") == "/storage/v1/b/bucket/o":
            asked = (query.get(name, "") for name in ("prefix", "delimiter", "pageToken"))
            names, token = self.page(*asked)
            items = [self._describe(name) for name in names if not name.endswith("/")]
            prefixes = [name for name in names if name.endswith("/")]
            more = {"nextPageToken": token} if token else {}
            return _json({"kind": "storage#objects", "items": items, "prefixes": prefixes} | more)
        file = self.file(name := path.partition("/b/bucket/o/")[2])
        if not file or query.get("generation", _stamp(file)) != _stamp(file):
            return _json({"error": {"code": 404, "message": "No such object."}}, 404)
        if query.get("alt") != "media":
            return _json(self._describe(name))
        return range_of(file, request, {"X-Goog-Generation": _stamp(file), "ETag": "unrelated"})

    def _describe(self, name):
        file = self.file(name)
        size = str(file.stat().st_size)
        return {"bucket": "bucket", "name": name, "size": size, "generation": _stamp(file)}


class Azure(_Cloud):
    url = "az://bucket"

    def options(self, endpoint):
        key = base64.b64encode(TOKEN.encode()).decode()
        account = f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}/account"
        return {"connection_string": f"DefaultEndpointsProtocol=http;{account}"}

    def answer(self, request, path, query):
        if "sig" not in query and "Authorization" not in request.headers:
            return 403, {"x-ms-error-code": "AuthenticationFailed"}, b""
        if query.get("comp") == "list":
            asked = (query.get(name, "") for name in ("prefix", "delimiter", "marker"))
            names, token = self.page(prefix := next(asked), *asked)
            listed = f"<Blobs>{''.join(map(self._describe, names))}</Blobs>"
            place = f'ServiceEndpoint="{self.front}" ContainerName="bucket"'
            fields = _tags(Prefix=prefix, Delimiter="/") + listed + _tags(NextMarker=token)
            return _xml(f"<EnumerationResults {place}>{fields}</EnumerationResults>")
        if not (file := self.file(path.removeprefix("/account/bucket/"))):
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        return range_of(
            file, request, {"ETag": f'"0x{_stamp(file)}"', "x-ms-blob-type": "BlockBlob"}
        )

    def _describe(self, name):
        if name.endswith("/"):
            return f"<BlobPrefix>{_tags(Name=name)}</BlobPrefix>"
        file = self.file(name)
        fields = {
            "Content-Length": file.stat().st_size,
            "Last-Modified": formatdate(0, usegmt=True),
        }
        fields |= {"Etag": f"0x{_stamp(file)}", "BlobType": "BlockBlob"}
        return f"<Blob>{_tags(Name=name)}<Properties>{_tags(**fields)}</Properties></Blob>"


class Hub(_Cloud):
    """Any change to the folder is a new commit, and older ones stay readable.

    Where a request for a range is redirected to, only that range may be read.
    """

    url = "hf://datasets/org/name"

    def __init__(self, folder):
        super().__init__(folder)
        self.commits = {}

    def options(self, endpoint):
        return {"endpoint": endpoint, "token": TOKEN}

    def answer(self, request, path, query):
        if path.startswith("/cdn/"):
            if query["Range"] not in ("any", request.headers["Range"]):
                return 403, {}, b"Auth failed: invalid range"
            commit, _, name = path.removeprefix("/cdn/").partition("/")
            return range_of(self.commits[commit][name], request, {"ETag": "unrelated"})
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "/buckets/org/name" in path:
            return self._answer_as_bucket(request, path.partition("/buckets/org/name")[2])
        asked = re.fullmatch(r"(?:/api)?/datasets/org/name(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        action, revision, name = asked.groups("") if asked else ("", "none", "")
        commit = self._commit() if revision in ("", "main") else revision
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound" if asked else "RepoNotFound"}, b""
        if action in ("", "revision"):
            return _json({"id": "org/name", "sha": commit})
        if action == "resolve" and name in files:
            place = request.path.partition(f"/resolve/{revision}")[2]
            signed = f"Range={request.headers['Range'] or 'any'}&Signature=x"
            return 302, {"Location": f"{self.front}/cdn/{commit}{place}?{signed}"}, b""
        folders = {str(parent) for file in files for parent in Path(file).parents} - {"."}
        entries = [{"type": "directory", "path": folder, "oid": "0"} for folder in folders]
        for file, stored in files.items():
            size = stored.stat().st_size
            entries.append({"type": "file", "path": file, "size": size, "oid": stored.blob_id})
        if action == "paths-info":
            wanted = dict(parse_qsl(request.body.decode()))["paths"]
            return _json([entry for entry in entries if entry["path"] == wanted])
        if action == "tree" and (not name or name in folders):
            return _json([entry for entry in entries if entry["path"].rpartition("/")[0] == name])
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def _answer_as_bucket(self, request, rest):
        if rest.startswith("/resolve/"):
            return range_of(self.file(rest.removeprefix("/resolve/")), request, {})
        if not rest:
            facts = {"private": True, "createdAt": "2020-01-01T00:00:00.000Z", "size": 0}
            return _json(facts | {"id": "org/name", "totalFiles": 0})
        files = self.commits[self._commit()].items()
        entries = [(name, file.stat().st_size, file.blob_id) for name, file in files]
        return _json([{"type": "file", "path": n, "size": s, "xetHash": h} for n, s, h in entries])

    def _commit(self):
        files = self.files()
        commit = hashlib.sha1(repr([(n, _stamp(f)) for n, f in files.items()]).encode()).hexdigest()
        if commit not in self.commits:
            self.commits[commit] = {name: _Kept(file) for name, file in files.items()}
        return commit


class _Kept:
    """A file as it was at a commit."""

    def __init__(self, path):
        self._data, self._status = path.read_bytes(), path.stat()
        self.blob_id = hashlib.sha1(self._data).hexdigest()

    def stat(self):
        return self._status

    def open(self, _mode):
        return io.BytesIO(self._data)


class S3(_Cloud):
    """For comparing the others with S3 on the same server. Tests use a real one."""

    url = "s3://bucket"

    def options(self, endpoint):
        return {"endpoint_url": endpoint, "key": "streamtok-test", "secret": TOKEN}

    def answer(self, request, path, query):
        if file := self.file(path.removeprefix("/bucket").lstrip("/")):
            return range_of(file, request, {"ETag": _stamp(file)})
        if "list-type" not in query:
            return 404, {}, b""
        names, token = self.page(
            *(query.get(n, "") for n in ("prefix", "delimiter", "continuation-token"))
        )
        fields = _tags(IsTruncated=str(bool(token)).lower(), NextContinuationToken=token)
        for name in names:
            if file := self.file(name):
                entry = _tags(Key=name, Size=file.stat().st_size, ETag=_stamp(file))
                fields += f"<Contents>{entry}</Contents>"
        return _xml(f"<ListBucketResult>{fields}</ListBucketResult>")


def _stamp(file):
    return str(file.stat().st_mtime_ns)


def _tags(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _xml(text):
    return 200, {"Content-Type": "application/xml"}, text.encode()


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()
