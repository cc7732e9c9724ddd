"""A real S3 server on loopback: MinIO where `minio` is on the PATH, otherwise moto's.

with S3Server() as s3:
    corpus = st.open_corpus(s3.upload(folder), dtype="uint16", storage_options=s3.storage_options)
"""

import contextlib
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import quote, unquote

KEY = "streamtok-test"
SECRET = "streamtok-test-secret"
REGION = "us-east-1"
BUCKET = "tokens"

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
"""With `AWS_ENDPOINT_URL` added, keeps an AWS client away from real accounts and other hosts."""

_MINIO_ENVIRONMENT = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_CI_CD": "on",  # Accepts a data folder on the root disk, and reserves less memory.
    "MINIO_API_REQUESTS_MAX": "4096",
}


def reserve_port(port=0):
    """Hold a loopback port: nobody else can take it, and connections to it are refused."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", port))
    return holder


class S3Server:
    """Runs for the length of a `with` block. `client` is a botocore client for it."""

    def __init__(self):
        self.kind = "minio" if shutil.which("minio") else "moto"
        self.bucket = BUCKET
        self._prefixes = itertools.count()
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="streamtok-s3-"))
        (self._folder / "data").mkdir()
        self._holder = reserve_port()
        self.port = self._holder.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        try:
            self.start()
            self.client = self._connect("s3")
            self.client.create_bucket(Bucket=BUCKET)
        except BaseException:
            self._clean_up()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self._clean_up()

    @property
    def storage_options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def environment(self):
        """Variables that point a process at this server, in place of `storage_options`."""
        return ENVIRONMENT | {"AWS_ENDPOINT_URL": self.endpoint}

    def new_prefix(self):
        """Return the URL of a folder that nothing has used."""
        return f"s3://{BUCKET}/data{next(self._prefixes):04}"

    def upload(self, folder):
        """Copy a local folder, with its subfolders, to a new prefix and return that URL."""
        url = self.new_prefix()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                with path.open("rb") as body:
                    self.put(f"{url}/{path.relative_to(folder).as_posix()}", body)
        return url

    def put(self, url, body):
        self.client.put_object(**_address(url), Body=body)

    def delete(self, url):
        self.client.delete_object(**_address(url))

    def temporary_credentials(self):
        """Return a new key, secret and session token that the server accepts."""
        if self.kind == "moto":  # It accepts any.
            return tuple(secrets.token_hex(10) for _ in range(3))
        with contextlib.closing(self._connect("sts")) as sts:
            role = {"RoleArn": "arn:minio:iam:::role/reader", "RoleSessionName": "reader"}
            granted = sts.assume_role(**role)["Credentials"]
        return granted["AccessKeyId"], granted["SecretAccessKey"], granted["SessionToken"]

    def kill(self):
        """End the server as `kill -9` would. `start` brings it back, same port and same data."""
        if self.kind == "moto":
            self._save_objects()
        self._end_process()
        self._holder = reserve_port(self.port)

    def start(self):
        data = str(self._folder / "data")
        if self.kind == "minio":
            command = ["minio", "server", data, "--quiet", "--address", f"127.0.0.1:{self.port}"]
            command += ["--certs-dir", str(self._folder / "certs")]
        else:
            command = [sys.executable, "-P", __file__, data, str(self.port)]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MINIO_")}
        environment |= self.environment | _MINIO_ENVIRONMENT | {"MOTO_SERVICE": "s3"}
        self._holder.close()
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                output = (self._folder / "log").read_text(errors="replace")
                raise RuntimeError(f"{self.kind} did not start:\n{output}")
            time.sleep(0.05)

    def _connect(self, service):
        import botocore.config  # Here, since tests that need no server must run without it.
        import botocore.session

        return botocore.session.Session().create_client(
            service,
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(proxies={}),
        )

    def _is_ready(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=10)
        try:
            connection.request("GET", "/minio/health/cluster" if self.kind == "minio" else "/")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def _save_objects(self):
        # moto keeps objects in memory alone.
        for stale in (self._folder / "data").iterdir():
            stale.unlink()
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET):
            for entry in page.get("Contents", []):
                body = self.client.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read()
                (self._folder / "data" / quote(entry["Key"], safe="")).write_bytes(body)

    def _end_process(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _clean_up(self):
        self._end_process()
        self._holder.close()
        shutil.rmtree(self._folder)


def _address(url):
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _serve_moto(folder, port):
    """Load the saved objects before listening, so that no reader ever finds one missing."""
    import logging

    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import run_simple

    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket(BUCKET, REGION)
    for path in Path(folder).iterdir():
        backend.put_object(BUCKET, unquote(path.name), path.read_bytes())
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", port, create_backend_app("s3"), threaded=True)


if __name__ == "__main__":
    _serve_moto(sys.argv[1], int(sys.argv[2]))
