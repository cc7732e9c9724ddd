"""Small blocking wrappers around `Listing` and `Session`, and a store to misbehave on demand."""

import asyncio
import contextlib
import random
import sys
import time
import traceback
from typing import ClassVar

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem

from streamtok.storage import Listing, Traffic, with_session
from tests.support import clouds

DATA = random.Random(0).randbytes(100_000)
THROUGH_S3FS = {"config_kwargs": {"connector_args": {"keepalive_timeout": 10}}}
"""A setting that only s3fs knows, so that it makes the requests."""
CLOUDS = {"gs": clouds.Google, "az": clouds.Azure, "hf": clouds.Hub}


@contextlib.contextmanager
def cloud_at(protocol, folder):
    """Serve `folder` as that cloud, whose library is kept from asking any other host."""
    with CLOUDS[protocol](folder) as cloud, pytest.MonkeyPatch.context() as patch:
        for name, value in cloud.environment.items():
            patch.setenv(name, value)
        pytest.importorskip({"gs": "gcsfs", "az": "adlfs", "hf": "huggingface_hub"}[protocol])
        if protocol == "gs":  # Not its subclass for gRPC, which the stand-in does not speak.
            plain = sys.modules["gcsfs.core"].GCSFileSystem
            patch.setitem(sys.modules["fsspec.registry"]._registry, "gs", plain)
        if protocol == "hf":  # It reads the environment only when it is imported.
            patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
            patch.setattr("huggingface_hub.constants.ENDPOINT", cloud.endpoint)
            downloads = cloud.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            patch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        yield cloud


def match(source, options=None, patience_s=20):
    return with_session(lambda session: Listing(session, options, patience_s).match(source))


def open_file(source, options=None, patience_s=20):
    (file,) = match(source, options, patience_s).files
    return file


def read(file, start=1_000, stop=3_000):
    return with_session(lambda session: session.read(file, start, stop))


def read_in_parts(file, count, traffic=None):
    """Read a whole file as `count` concurrent ranges."""
    edges = [file.size * i // count for i in range(count + 1)]

    async def work(session):
        session.traffic = traffic or Traffic()
        return await session.read_many([(file, edges[i], edges[i + 1]) for i in range(count)])

    return b"".join(with_session(work))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def everything_shown(error, caplog):
    return "".join(traceback.format_exception(error)) + repr(error) + caplog.text


class FakeAsyncFileSystem(AsyncFileSystem):
    """`fake://`. A test may set `async before(method, path)` to delay or fail calls."""

    protocol = "fake"
    objects: ClassVar[dict] = {}
    before = None

    @classmethod
    def store(cls, path, data):
        cls.objects[path] = {"data": data, "etag": f'"{hash(data)}"'}

    async def _enter(self, method, path):
        await asyncio.sleep(0)
        if type(self).before is not None:
            await type(self).before(method, path)

    def _describe(self, path):
        if path in self.objects:
            data, etag = self.objects[path].values()
            return {"name": path, "type": "file", "size": len(data), "etag": etag}
        if any(name.startswith(f"{path}/") for name in self.objects):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    async def _info(self, path, **_):
        await self._enter("info", path)
        return self._describe(path)

    async def _ls(self, path, detail=True, **_):
        await self._enter("ls", path)
        if (info := self._describe(path))["type"] == "file":
            return [info]
        below = [name[len(path) + 1 :] for name in self.objects if name.startswith(f"{path}/")]
        return [self._describe(f"{path}/{n}") for n in {name.split("/")[0] for name in below}]

    async def _cat_file(self, path, start=None, end=None, **_):
        await self._enter("cat_file", path)
        self._describe(path)
        return self.objects[path]["data"][start:end]


fsspec.register_implementation("fake", FakeAsyncFileSystem, clobber=True)
