"""A small web server on loopback for the files of a folder, with switches for bad habits."""

import datetime
import ipaddress
import re
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class HttpServer(ThreadingHTTPServer):
    """Runs for the length of a `with` block. Like many real servers, it refuses HEAD.

    `tamper(request, status, headers, body)`, if set, returns the three to send in their place.
    """

    request_queue_size = 512

    def __init__(self, folder, *, ranges=True, validator="ETag", tamper=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.ranges, self.validator, self.tamper = folder, ranges, validator, tamper
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.server_close()

    def reply(self, request):
        folder = Path(self.folder).resolve()
        path = (folder / unquote(urlsplit(request.path).path).lstrip("/")).resolve()
        if request.command != "GET":
            return 501, {}, b""
        if not path.is_relative_to(folder) or not path.exists():
            return 404, {}, b""
        if path.is_dir():
            return 200, {"Content-Type": "text/html"}, b"<h1>Index</h1>"
        status = path.stat()
        validators = {
            "ETag": {"ETag": f'"{status.st_mtime_ns}"'},
            "Last-Modified": {"Last-Modified": request.date_time_string(status.st_mtime)},
            None: {},
        }
        return range_of(path, request, validators[self.validator], ranges=self.ranges)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Clients hang up on purpose.
            super().handle_error(request, client_address)


def self_signed(path):
    """Write a new certificate for 127.0.0.1 to `path`, and return a server's context for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = certificate.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    return tls


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, body = self.server.reply(self)
        headers["Content-Length"] = len(body)
        if self.server.tamper:
            status, headers, body = self.server.tamper(self, status, headers, body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        self.close_connection = headers.get("Content-Length") != len(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def range_of(path, request, headers, *, ranges=True):
    """Return the status, the headers and the body that answer a request for a file."""
    size, asked = path.stat().st_size, request.headers["Range"] or request.headers["x-ms-range"]
    wanted = ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", asked or "")
    start, stop = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
    if wanted and start >= size:
        return 416, {"Content-Range": f"bytes */{size}"}, b""
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
    with path.open("rb") as file:
        file.seek(start)
        return 206 if wanted else 200, headers, file.read(stop - start)
