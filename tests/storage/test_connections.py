"""Ranges against replies written out by hand, which arrive in every kind of fragment."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtok.storage.failures import TransientError
from streamtok.storage.remote.ranges import Origin, Pool, RangeServer
from tests.storage.helpers import DATA
from tests.support.http_server import HttpServer, self_signed

BODY = b"\r\n\r\nHTTP/1.1 206 OK\r\n\r\n" + DATA[:19_977]
SPAN = range(5, 20_005)
HEAD = b"HTTP/1.1 206 OK\r\ncontent-RANGE:bytes 5-20004/99999\r\nContent-Length: 20000\r\n"
PLAIN = HEAD + b"\r\n" + BODY
CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n4e20\r\n%b\r\n0\r\n\r\n" % BODY
UNUSUAL = {
    "chunked": HEAD.replace(b"Content-Length: 20000\r\n", CHUNKS),
    "after hints": b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + PLAIN,
    "a long head": HEAD + b"Policy: %b\r\n" % (b"x" * 6_000) * 3 + b"\r\n" + BODY,
}
WRONG = {
    "another range": PLAIN.replace(b"5-20004", b"6-20005"),
    "another length": PLAIN.replace(b"20000", b"20001") + b"x",
    "two lengths": PLAIN.replace(b"Content-Length", b"Content-Length: 1\r\nContent-Length"),
    "chunked with a length": HEAD + CHUNKS,
    "compressed": HEAD + b"Content-Encoding: gzip\r\n\r\n" + BODY,
    "the whole file": PLAIN.replace(b"206", b"200", 1),
    "not HTTP": b"SSH-2.0\r\n\r\n",
}


@contextlib.asynccontextmanager
async def serving(handle, tls=None):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await handle(reader, writer)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    async with server, contextlib.aclosing(Pool()) as pool, asyncio.timeout(20):
        port = server.sockets[0].getsockname()[1]
        yield pool, f"{'https' if tls else 'http'}://127.0.0.1:{port}"


def answering(reply, connections, cuts=(), then_close=False):
    async def answer(reader, writer):
        connections.append(writer)
        while await reader.readuntil(b"\r\n\r\n"):
            edges = [0, *sorted(cut % len(reply) for cut in cuts), len(reply)]
            for start, stop in itertools.pairwise(edges):
                writer.write(reply[start:stop])
                await asyncio.sleep(0.001)
            if then_close:
                return

    return answer


def ask_twice(reply, tls=None, **how):
    """Return the bodies of two requests, and the number of connections that they took."""
    connections = []

    async def main():
        async with serving(answering(reply, connections, **how), tls) as (pool, url):
            replies = []
            for _ in range(2):
                replies.append(await pool.get(Origin(url, False), "/", {}, SPAN))
                await asyncio.sleep(0.005)
        return [bytes(reply.body) for reply in replies], len(connections)

    return asyncio.run(main())


@pytest.fixture(scope="module", params=["plain", "tls"])
def tls(request, tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls") / "ca") if request.param == "tls" else None


@settings(max_examples=25)
@given(cuts=some.lists(some.integers(-30, 100), max_size=6))
def test_a_range_is_the_same_however_it_arrives_and_its_connection_is_kept(tls, cuts):
    assert ask_twice(PLAIN, tls, cuts=cuts) == ([BODY, BODY], 1)


@pytest.mark.parametrize("stop", [0, 10, len(HEAD) + 2, 5_000, -1])
def test_a_reply_that_ends_early_is_a_failure(tls, stop):
    with pytest.raises((TransientError, OSError)):
        ask_twice(PLAIN[:stop], tls, then_close=True)


def test_a_server_may_close_after_each_reply(tls):
    reply = HEAD + b"Connection: close\r\n\r\n" + BODY
    assert ask_twice(reply, tls, then_close=True) == ([BODY, BODY], 2)


def test_bytes_that_nobody_asked_for_never_pass_for_the_next_reply(tls):
    assert ask_twice(PLAIN + PLAIN[:-1] + b"!", tls) == ([BODY, BODY], 2)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_a_server_with_unusual_replies_is_left_to_aiohttp_after_one(kind):
    assert ask_twice(UNUSUAL[kind]) == ([BODY, BODY], 2)


@pytest.mark.asyncio
@pytest.mark.parametrize("kind", WRONG)
async def test_no_bytes_are_taken_from_a_reply_that_is_not_plainly_the_range(kind):
    async with serving(answering(WRONG[kind], [])) as (_, url):
        assert (await RangeServer(url, None).get("/", {}, SPAN)).body == b""


@pytest.mark.asyncio
@pytest.mark.parametrize("sent", [0, 30, 5_000])
async def test_the_reply_to_a_cancelled_request_never_passes_for_the_next(tls, sent):
    has_asked, old = asyncio.Event(), PLAIN[:-1] + b"!"

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if has_asked.is_set():
            return writer.write(PLAIN)
        writer.write(old[:sent])
        has_asked.set()
        await reader.readuntil(b"\r\n\r\n")
        return writer.write(old[sent:])

    async with serving(answer, tls) as (pool, url):
        first = asyncio.create_task(pool.get(Origin(url, False), "/", {}, SPAN))
        await has_asked.wait()
        first.cancel()
        await asyncio.wait([first])
        assert (await pool.get(Origin(url, False), "/", {}, SPAN)).body == BODY


@pytest.mark.asyncio
async def test_a_line_break_in_a_header_is_refused_and_not_shown():
    async with serving(None) as (pool, url):
        with pytest.raises(ValueError, match=r"^a header or a key holds a line break$"):
            await pool.get(Origin(url), "/", {"x-key": "secret\n"}, SPAN)


@pytest.mark.asyncio
async def test_https_goes_through_a_proxy_that_asks_for_a_password(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    tunnels = []

    async def pump(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def tunnel(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if b"Basic bWU6cHc=" not in head:
            return writer.write(b"HTTP/1.1 407 No\r\n\r\n")
        tunnels.append(head.split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", web.server_port)
        writer.write(b"HTTP/1.0 200 Connected\r\n\r\n")
        return await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    with HttpServer(tmp_path, tls=self_signed(tmp_path / "ca.pem")) as web:
        async with serving(tunnel) as (pool, proxy):
            origin = Origin(web.endpoint, str(tmp_path / "ca.pem"), proxy)
            with pytest.raises(Exception, match="407"):
                await pool.get(origin, "/a.bin", {}, range(len(DATA)))
            origin = origin._replace(proxy=proxy.replace("//", "//me:pw@"))
            for _ in range(2):
                assert (await pool.get(origin, "/a.bin", {}, range(len(DATA)))).body == DATA
    assert tunnels == [[b"CONNECT", b"127.0.0.1:%d" % web.server_port]]
    assert "bWU6cHc" not in str(web.requests)


@pytest.mark.asyncio
async def test_memory_is_used_again_only_once_no_view_of_it_is_left(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)

    async def get(start):
        span = range(start, start + 70_000)
        reply = await pool.get(Origin(web.endpoint), "/a.bin", {}, span)
        return np.frombuffer(reply.body[10:], np.uint8)[5:]

    with HttpServer(tmp_path) as web:
        async with contextlib.aclosing(Pool()) as pool:
            kept = await get(0)
            addresses = {(await get(start)).ctypes.data for start in range(1, 20)}
    assert kept.tobytes() == DATA[15:70_000]
    assert len(addresses) <= 2
