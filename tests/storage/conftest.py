import os
import uuid
from dataclasses import dataclass
from typing import Any

import fsspec
import pytest

from tests.storage.helpers import CLOUDS, DATA, THROUGH_S3FS, FakeAsyncFileSystem, cloud_at
from tests.support.fault_proxy import FaultProxy
from tests.support.http_server import HttpServer


@dataclass
class Place:
    """An empty folder on some store."""

    url: str
    put: Any
    delete: Any
    options: dict | None = None


@pytest.fixture
def fake():
    yield FakeAsyncFileSystem
    FakeAsyncFileSystem.objects.clear()
    FakeAsyncFileSystem.before = None


@pytest.fixture
def web(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.endpoint) as proxy:
        proxy.options = s3.storage_options | {"endpoint_url": proxy.endpoint}
        yield proxy


@pytest.fixture(scope="session")
def s3_url(s3):
    url = f"{s3.new_prefix()}/a.bin"
    s3.put(url, DATA)
    return url


@pytest.fixture(params=["local", "s3", "s3 through s3fs", "http", "memory", "fake", *CLOUDS])
def place(request, tmp_path):
    def write(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        written_at = path.stat().st_mtime + 5 if path.exists() else 1e9
        path.write_bytes(data)
        os.utime(path, (written_at, written_at))  # A file's clock ticks slower than a test runs.

    def remove(name):
        (tmp_path / name).unlink()

    if request.param == "local":
        yield Place(str(tmp_path), write, remove)
    elif request.param == "http":
        with HttpServer(tmp_path) as server:
            yield Place(server.endpoint, write, remove)
    elif request.param in CLOUDS:
        with cloud_at(request.param, tmp_path) as cloud:
            yield Place(cloud.url, write, remove, cloud.options(cloud.endpoint))
    elif request.param == "memory":
        fs, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4()}"
        yield Place(
            url,
            lambda n, data: fs.pipe_file(f"{url}/{n}", data),
            lambda n: fs.rm_file(f"{url}/{n}"),
        )
    elif request.param == "fake":
        fake = request.getfixturevalue("fake")
        yield Place(
            "fake://b",
            lambda n, data: fake.store(f"b/{n}", data),
            lambda n: fake.objects.pop(f"b/{n}"),
        )
    else:
        s3 = request.getfixturevalue("s3")
        url = s3.new_prefix()
        options = s3.storage_options | ({} if request.param == "s3" else THROUGH_S3FS)
        yield Place(
            url,
            lambda n, data: s3.put(f"{url}/{n}", data),
            lambda n: s3.delete(f"{url}/{n}"),
            options,
        )
