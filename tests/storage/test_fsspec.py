import asyncio
import sys
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations

from streamtok.errors import StorageError
from streamtok.storage import Read, Session, Store, with_session
from streamtok.storage.options import filesystem_class
from tests.storage.helpers import DATA, everything_shown, match, open_file, read, read_in_parts


@pytest.fixture
def register(monkeypatch):
    registry = sys.modules["fsspec.registry"]._registry
    return lambda protocol, cls: monkeypatch.setitem(registry, protocol, cls)


def fail(fake, method, path, errors):
    errors = iter(errors)

    async def before(*call):
        if call == (method, path) and (error := next(errors, None)):
            raise error

    fake.before = before


def test_a_subfolder_that_fails_to_list_is_retried_or_an_error_never_empty(fake):
    for name in ("b/x/1.bin", "b/y/2.bin"):
        fake.store(name, DATA)
    fail(fake, "ls", "b/y", [OSError("busy")] * 2)
    assert len(match("fake://b/*/*.bin").files) == 2
    for error in (OSError("busy"), FileNotFoundError(), PermissionError()):
        fail(fake, "ls", "b/y", [error] * 100)
        with pytest.raises(StorageError, match="fake://b/y"):
            match("fake://b/*/*.bin", patience_s=0.1)


def test_an_outage_dressed_as_a_missing_file_is_retried(fake):
    fake.store("b/a.bin", DATA)
    missing = FileNotFoundError()
    missing.__cause__ = Exception()
    missing.__cause__.status = 503
    fail(fake, "cat_file", "b/a.bin", [missing])
    assert read(open_file("fake://b/a.bin")) == DATA[1_000:3_000]


def test_a_cancellation_from_inside_a_filesystem_does_not_pass_for_a_read(fake):
    fake.store("b/a.bin", DATA)
    fail(fake, "cat_file", "b/a.bin", [asyncio.CancelledError()])
    assert read(open_file("fake://b/a.bin")) == DATA[1_000:3_000]


def test_a_cancellation_from_inside_a_filesystem_does_not_pass_for_a_check(fake):
    fake.store("b/a.bin", DATA)
    file = open_file("fake://b/a.bin")
    fake.store("b/a.bin", DATA[::-1])
    fail(fake, "info", "b/a.bin", [asyncio.CancelledError()])
    with pytest.raises(StorageError):
        read(file)


def test_options_and_passwords_are_kept_out_of_errors(fake, caplog):
    url, options = "fake://me:hunter2@host/a.bin", {"login": {"token": "t0ps3cret"}}
    fake.store(url.removeprefix("fake://"), DATA)
    file = open_file(url, options)
    fail(fake, "cat_file", file.path, [PermissionError(f"t0ps3cret is no good for {url}")])
    with pytest.raises(StorageError, match=r"fake://host/a\.bin") as error:
        read(file)
    shown = everything_shown(error.value, caplog) + repr(file) + repr(file.store)
    assert "hunter2" not in shown
    assert "t0ps3cret" not in shown


def test_a_missing_package_is_named(monkeypatch):
    entry = {"class": "no_such_package.FileSystem", "err": "Install no_such_package"}
    monkeypatch.setitem(known_implementations, "absent", entry)
    with pytest.raises(StorageError, match=r"absent://.*Install no_such_package"):
        filesystem_class(Store("absent"))


def test_files_at_the_root_of_memory_are_found():
    fsspec.filesystem("memory").pipe_file("/rooted_1.bin", DATA)
    for source in ("memory://rooted_1.bin", "memory:///rooted_1.bin", "memory://rooted_*.bin"):
        assert open_file(source).url == "memory://rooted_1.bin"
    fsspec.filesystem("memory").rm_file("/rooted_1.bin")


def test_a_folder_that_is_listed_twice_gives_its_files_once(fake, register):
    class Twice(fake):
        async def _ls(self, path, **_):
            entries = await super()._ls(path)
            return entries + [entry for entry in entries if entry["type"] == "directory"]

    register("fake", Twice)
    fake.store("b/x/1.bin", DATA)
    assert len(match("fake://b").files) == 1


def test_a_blocking_filesystem_is_never_shared_between_threads(register):
    class OneSocket(MemoryFileSystem):
        def cat_file(self, path, start, end):
            self.asked = start, end
            time.sleep(0.005)
            return super().cat_file(path, *self.asked)

    register("memory", OneSocket)
    OneSocket().pipe_file("/threads/a.bin", DATA)
    assert read_in_parts(open_file("memory://threads/a.bin"), 50) == DATA


@pytest.mark.usefixtures("real_timing")
def test_a_read_that_lost_to_its_hedge_never_touches_the_buffer(register):
    release, returned = threading.Event(), threading.Event()

    class StallsOnce(MemoryFileSystem):
        stalls = iter([True])

        def cat_file(self, path, **range_):
            if next(self.stalls, False):
                release.wait(30)
                returned.set()
            return super().cat_file(path, **range_)

    register("memory", StallsOnce)
    StallsOnce().pipe_file("/hedged/a.bin", DATA)
    file, buffer = open_file("memory://hedged/a.bin"), bytearray(100)

    async def work(session):
        await session.fill([Read(file, 0, memoryview(buffer))])
        assert (buffer, session.traffic.hedges) == (DATA[:100], 1)
        buffer[:] = bytes(100)
        release.set()
        await asyncio.to_thread(returned.wait)
        await session.read(file, 0, 1)

    with_session(work)
    assert buffer == bytes(100)


@pytest.mark.asyncio
async def test_earlier_calls_are_served_first(fake, monkeypatch):
    monkeypatch.setattr("streamtok.storage.remote.retry._AT_FIRST", 128)  # So it never rises.
    started = []

    async def note(method, path):
        started.extend([path] * (method == "cat_file"))

    paths = [f"b/{i}.bin" for i in range(4)]
    for path in paths:
        fake.store(path, DATA)
    files = match("fake://b").files
    fake.before = note
    async with Session() as session:
        await asyncio.gather(*(session.read_many([(file, 0, 10)] * 150) for file in files))
    assert started == [path for path in paths for _ in range(150)]


@pytest.mark.asyncio
async def test_a_read_whose_caller_has_left_is_not_tried_again(fake):
    fake.store("b/a.bin", DATA)
    file, attempts = open_file("fake://b/a.bin"), []

    async def fail_and_leave(method, path):
        attempts.append(method)
        caller.cancel()
        raise OSError("busy")

    fake.before = fail_and_leave
    async with Session() as session:
        await asyncio.wait([caller := asyncio.create_task(session.read(file, 0, 10))])
        await asyncio.wait_for(asyncio.gather(*session.backend(file.store)._workers), 10)
    assert attempts == ["cat_file"]
