"""A connection that falls silent is given up soon. A slow one, or a paused process, is not."""

import asyncio
import time
from dataclasses import replace

import pytest

from streamtok.errors import StorageError
from streamtok.storage import Store, Traffic, with_session
from streamtok.storage.failures import TransientError
from streamtok.storage.remote.retry import Attempt, Congestion, Retrier
from tests.storage.helpers import DATA, open_file, read
from tests.support.fault_proxy import FaultProxy

pytestmark = pytest.mark.usefixtures("real_timing")


@pytest.fixture
def proxy(web, monkeypatch):
    monkeypatch.setattr("streamtok.storage.remote.retry.Congestion.try_hedge", lambda *_: False)
    (web.folder / "large.bin").write_bytes(DATA * 40)
    with FaultProxy(web.endpoint) as proxy:
        yield proxy


def impatient(file):
    return replace(file, store=replace(file.store, patience_s=0))


# The time that is named includes the half of the reply that came before it hung.
@pytest.mark.parametrize(("fault", "seconds"), [("stall", "2"), ("hang", "[2-5]")])
def test_silence_is_given_up_after_two_seconds_however_large_the_read(proxy, fault, seconds):
    file = impatient(open_file(f"{proxy.endpoint}/large.bin"))
    proxy.set(script=[fault])
    with pytest.raises(StorageError, match=f"no answer for {seconds} s"):
        read(file, 0, file.size)


@pytest.mark.parametrize("by_aiohttp", [False, True])
def test_a_slow_link_is_not_taken_for_a_silent_one(proxy, by_aiohttp):
    options = {"proxy": proxy.endpoint} if by_aiohttp else {}
    file = impatient(open_file(f"{proxy.endpoint}/large.bin", options))
    proxy.set(bytes_per_s=file.size / 3)
    assert read(file, 0, file.size) == DATA * 40


def test_a_store_that_is_slow_to_answer_is_waited_for_longer(proxy):
    async def read_twice(session):
        assert await session.read(file, 0, 10) == DATA[:10]
        session.traffic.retries = 0
        return await session.read(file, 10, 20), session.traffic.retries

    file = open_file(f"{proxy.endpoint}/a.bin")
    proxy.set(latency_s=2.5)
    assert with_session(read_twice) == (DATA[10:20], 0)


@pytest.mark.asyncio
async def test_time_that_the_process_did_not_run_is_not_silence():
    async def request():
        time.sleep(2.2)
        await asyncio.sleep(0.1)
        return "answer"

    retrier = Retrier(Store("http", patience_s=0), Traffic(), Congestion(1))
    assert await retrier.run(request, "a") == "answer"


@pytest.mark.asyncio
async def test_a_drip_counts_as_silence():
    attempt = Attempt(asyncio.Event().wait, size=0, allowed_s=2)
    running = asyncio.create_task(attempt.run())
    await asyncio.sleep(0)
    for _ in range(3):
        attempt.tick(1)
        attempt.hear(10)
    with pytest.raises(TransientError, match="no answer"):
        await asyncio.wait_for(running, 30)
