"""Nothing stays behind. A fresh interpreter shows any stray thread, socket or warning."""

import asyncio
import gc
import subprocess
import sys
import weakref

import pytest

from streamtok.storage import Listing, Session
from tests.storage.helpers import wait_until
from tests.support.fault_proxy import FaultProxy

SCRIPT = """
import gc, multiprocessing, os, sys, threading, time

from streamtok.concurrency.threads import LoopThread
from streamtok.storage import Listing, Session, with_session
from streamtok.storage.remote import backend, retry

# No time-out helps, so whatever ends here ends because it was stopped, however busy the machine.
retry._LONGEST_TICK_S, backend._CLOSE_TIMEOUT_S = 0, 600

def wait_until_alone():
    deadline = time.monotonic() + 20
    while threading.enumerate() != [threading.main_thread()]:
        assert time.monotonic() < deadline
        time.sleep(0.01)

def read(file, start=0):
    return with_session(lambda session: session.read(file, start, start + 10))

def stall(files):
    async def main():
        async with Session() as session:
            await session.read_many([(file, 777, 800) for file in files] * 4)

    print("stalling", flush=True)
    thread = LoopThread(main, name="stalled")
    thread.start()
    input()
    return thread

if __name__ == "__main__":
    url, endpoint, web_url = sys.argv[1:]
    files = [
        with_session(lambda session: Listing(session, options).match(source)).files[0]
        for source, options in [
            (url, {"endpoint_url": endpoint}),
            (url, {"endpoint_url": endpoint, "max_paths": 9}),
            (web_url, {}),
        ]
    ]
    expected = list(map(read, files))
    wait_until_alone()
    descriptors = len(os.listdir("/dev/fd"))

    stall(files).stop()
    wait_until_alone()
    assert len(os.listdir("/dev/fd")) == descriptors
    gc.collect()

    stall(files)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(read, files) == expected
    # Exits with the reads still stalled.
"""


def test_stalled_reads_end_silently_and_leave_children_working(tmp_path, proxy, s3_url, web):
    (tmp_path / "script.py").write_text(SCRIPT)
    with FaultProxy(web.endpoint) as web_proxy:
        arguments = [s3_url, proxy.endpoint, f"{web_proxy.endpoint}/a.bin"]
        strict = ["-W", "always", "-W", "ignore:This process:DeprecationWarning"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        for each in (proxy, web_proxy):
            each.set(only="bytes=777-", stall=1)
        command = [sys.executable, *strict, tmp_path / "script.py", *arguments]
        with subprocess.Popen(command, text=True, **pipes) as child:
            for _ in range(2):
                if not child.stdout.readline():
                    break
                wait_until(lambda: proxy.counts()["connections"] >= 8)
                wait_until(lambda: web_proxy.counts()["connections"] >= 4)
                print(file=child.stdin, flush=True)
            _, errors = child.communicate(timeout=180)
    assert (child.returncode, errors) == (0, "")


@pytest.mark.asyncio
async def test_a_reply_is_freed_once_its_reader_drops_it_without_a_garbage_collection(web):
    gc.disable()
    try:
        async with Session() as session:
            (file,) = (await Listing(session).match(f"{web.endpoint}/a.bin")).files
            views = await session.view([(file, start, start + 100) for start in range(20)])
            buffers = [weakref.ref(view.obj) for view in views]
            del views
            await asyncio.sleep(0)
            assert [buffer() for buffer in buffers] == [None] * 20
    finally:
        gc.enable()
