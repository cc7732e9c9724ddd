"""A folder served as a read-only S3 bucket by nginx, so that the server is not what is measured.

    with Bucket(folder, delay_s=0.03) as bucket:
        os.environ.update(bucket.environment)
        corpus = st.open_corpus(bucket.url, dtype="uint16")

It checks no signature, has no TLS, and limits no bandwidth.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from http.client import HTTPConnection
from pathlib import Path
from string import Template
from typing import Self

from benchmarks.compare import listing, processes
from tests.support.s3_server import BUCKET, ENVIRONMENT, KEY, SECRET, reserve_port

# Stock nginx has one timer that holds back every request: the pause before it refuses a password.
# No S3 client sends a password, so each request waits there, and the "error page" is the answer.
_CONFIG = Template("""
daemon off;
master_process off;
$user
pid "$work/pid";
events { worker_connections 4096; }
http {
    log_format sizes $$body_bytes_sent;
    access_log "$work/sizes" sizes;
    client_body_temp_path "$work/temp";
    proxy_temp_path "$work/temp";
    fastcgi_temp_path "$work/temp";
    uwsgi_temp_path "$work/temp";
    scgi_temp_path "$work/temp";
    sendfile on;
    tcp_nopush on;
    keepalive_requests 1000000000;
    default_type application/octet-stream;
    server {
        listen 127.0.0.1:$port backlog=4096;
        root "$work/root";
        auth_basic_user_file /dev/null;
        auth_delay ${delay_ms}ms;
        location = /.ping { access_log off; return 204; }
        location ~ ^/$bucket/?$$ { auth_basic delay; error_page 401 = @listing; }
        location / { auth_basic delay; error_page 401 = @object; }
        location @listing { proxy_pass http://127.0.0.1:$listing_port; }
        location @object { try_files $$uri @missing; }
        location @missing {
            default_type application/xml;
            return 404 "<Error><Code>NoSuchKey</Code><Message>No such key.</Message></Error>";
        }
    }
}
""")


class Bucket:
    """Runs for the length of a `with` block. Every request is answered after `delay_s`."""

    url = f"s3://{BUCKET}"

    def __init__(self, folder: Path | str, *, delay_s: float = 0) -> None:
        self._folder, self._delay_s = Path(folder).resolve(strict=True), delay_s

    def __enter__(self) -> Self:
        program = _program()
        with contextlib.ExitStack() as stack:
            self._work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="st-nginx-")))
            (self._work / "root").mkdir()
            (self._work / "root" / BUCKET).symlink_to(self._folder)
            listing_port = stack.enter_context(listing.served(self._folder))
            with reserve_port() as holder:
                self._port = holder.getsockname()[1]
            self.endpoint = f"http://127.0.0.1:{self._port}"
            config = _CONFIG.substitute(
                # Under root, nginx wants a group called nobody, which Debian lacks.
                user="user root root;" if os.geteuid() == 0 else "",
                work=self._work,
                port=self._port,
                listing_port=listing_port,
                bucket=BUCKET,
                delay_ms=round(self._delay_s * 1000),
            )
            (self._work / "config").write_text(config)
            command = [program, "-e", self._work / "errors", "-c", self._work / "config"]
            self._nginx = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(self._nginx.kill)
            self._wait_until_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def environment(self) -> dict[str, str]:
        """Variables that point a process at this server, in place of `storage_options`."""
        return ENVIRONMENT | {"AWS_ENDPOINT_URL": self.endpoint}

    @property
    def storage_options(self) -> dict[str, str]:
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    def counts(self) -> Counter[str]:
        """Return the `requests` that have ended so far, and the `body_bytes` sent for them."""
        self._ping()  # nginx has one thread, so it has now logged all that it answered before.
        sizes = (self._work / "sizes").read_bytes().split()
        return Counter(requests=len(sizes), body_bytes=sum(map(int, sizes)))

    def cpu_s(self) -> float:
        """Return the CPU time that nginx has used so far."""
        return processes.cpu_s(self._nginx.pid)

    def _ping(self) -> None:
        with contextlib.closing(HTTPConnection("127.0.0.1", self._port, timeout=10)) as connection:
            connection.request("GET", "/.ping")
            connection.getresponse()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + 30
        while self._nginx.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                return self._ping()
            time.sleep(0.01)
        raise RuntimeError(f"nginx did not start:\n{(self._work / 'errors').read_text()}")


def version() -> str:
    """Return the server's name and version, such as "nginx 1.31.1"."""
    said = subprocess.run([_program(), "-v"], capture_output=True, text=True, check=True).stderr
    return f"nginx {said.partition('/')[2].split()[0]}"


def _program() -> str:
    if program := shutil.which("nginx"):
        return program
    raise FileNotFoundError(
        "The benchmarks' bucket needs nginx 1.20 or later on the PATH. Install it from "
        "conda-forge or with your system's package manager."
    )
