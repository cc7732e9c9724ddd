import base64
import os
import ssl
import time

import aiohttp
import pytest

from streamtok.errors import StorageError
from streamtok.storage import Listing, with_session
from tests.storage.helpers import DATA, everything_shown, match, open_file, read, read_in_parts
from tests.support.http_server import HttpServer, self_signed

SIGNATURE = "sig=Top%2fSecret%3D"


def signed(web, name="a.bin"):
    return f"{web.endpoint.replace('//', '//me:hunter2@')}/{name}?{SIGNATURE}"


def test_a_signature_and_a_password_reach_the_server_untouched_and_nobody_else(web):
    found = match(signed(web))
    assert read(found.files[0]) == DATA[1_000:3_000]
    path, headers = web.requests[-1]
    assert path == f"/a.bin?{SIGNATURE}"
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    assert found.url == found.files[0].url == f"{web.endpoint}/a.bin"
    assert "hunter2" not in repr(found)
    assert "Secret" not in repr(found)


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (403, {}, "HTTP 403"),
        (503, {}, "Gave up"),
        (302, {"Location": f"/a.bin?{SIGNATURE}"}, "too many redirects"),
        (206, {"Content-Length": "many"}, "Gave up"),
    ],
)
def test_errors_and_warnings_show_no_secret(web, caplog, status, headers, words):
    caplog.set_level("DEBUG")
    file = open_file(signed(web), patience_s=0.2)
    web.tamper = lambda *_: (status, {"Content-Length": 0, **headers}, b"")
    with pytest.raises(StorageError, match=words) as error:
        read(file)
    shown = everything_shown(error.value, caplog)
    assert f"{web.endpoint}/a.bin" in shown
    assert "hunter2" not in shown
    assert "Secret" not in shown


BAD_REPLIES = {
    "another range": lambda h, b: (206, h | {"Content-Range": "bytes 0-1999/100000"}, DATA[:2000]),
    "no range": lambda h, b: (206, {"Content-Length": 2000}, DATA[:2000]),
    "too long": lambda h, b: (206, h | {"Content-Length": 2001}, b"x" + b),
    "too long with no length": lambda h, b: (206, {"Content-Range": h["Content-Range"]}, DATA),
    "cut": lambda h, b: (206, h, b[:999]),
    "cut with no length": lambda h, b: (206, {"Content-Range": h["Content-Range"]}, b[:999]),
    "all with no length": lambda h, b: (200, {}, bytes(5000)),
    "the whole file": lambda h, b: (200, {"Content-Length": len(DATA)}, DATA),
    "a login page": lambda h, b: (200, {"Content-Type": "text/html", "Content-Length": 1}, b"x"),
    "too many requests": lambda h, b: (429, {"Content-Length": 0, "Retry-After": "0"}, b""),
}


@pytest.mark.parametrize("kind", BAD_REPLIES)
def test_a_bad_reply_is_asked_for_again(web, kind):
    file = open_file(f"{web.endpoint}/a.bin")

    def once(_request, _status, headers, body):
        web.tamper = None
        return BAD_REPLIES[kind](headers, body)

    web.tamper = once
    assert read(file) == DATA[1_000:3_000]
    assert len(web.requests) == 3


def test_a_server_that_ignores_ranges_is_refused_when_opened(web):
    web.ranges = False
    with pytest.raises(StorageError, match=r"ignores Range.*download"):
        match(f"{web.endpoint}/a.bin")


def test_a_whole_file_may_come_as_such_if_all_of_it_was_asked_for(web):
    file = open_file(f"{web.endpoint}/a.bin")
    web.ranges = False
    assert read(file, 0, file.size) == DATA


@pytest.mark.parametrize(
    ("validator", "new"), [("Last-Modified", DATA[::-1]), (None, DATA * 2)], ids=["time", "size"]
)
def test_a_change_is_noticed_without_an_etag(web, tmp_path, validator, new):
    web.validator = validator
    file = open_file(f"{web.endpoint}/a.bin")
    assert read(file) == DATA[1_000:3_000]
    (tmp_path / "a.bin").write_bytes(new)
    os.utime(tmp_path / "a.bin", (1e9, 1e9))
    with pytest.raises(StorageError, match="changed"):
        read(file)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # aiohttp 4 will drop `auth`.
@pytest.mark.parametrize("login", ["url", "headers", "cookies", "auth"])
def test_a_key_follows_a_redirect_within_its_host_and_never_to_another(web, tmp_path, login):
    options = {
        "headers": {"headers": {"X-Api-Key": "hunter2"}},
        "cookies": {"cookies": {"id": "hunter2"}},
        "auth": {"auth": aiohttp.BasicAuth("me", "hunter2")},
    }.get(login)

    def redirect(asked, *_):
        place = f"{web.endpoint}/a.bin" if "moved" in asked.path else "/moved"
        return 302, {"Location": place, "Content-Length": 0}, b""

    def has_key(request):
        return "hunter2" in str(request) or base64.b64encode(b"me:hunter2").decode() in str(request)

    with HttpServer(tmp_path, tamper=redirect) as front:
        url = signed(front) if login == "url" else f"{front.endpoint}/a.bin"
        assert read_in_parts(open_file(url, options), 5) == DATA
    assert all(map(has_key, front.requests))
    assert not any(map(has_key, web.requests))


def test_a_folder_page_or_a_compressed_body_is_not_taken_for_tokens(web):
    with pytest.raises(StorageError, match="web page"):
        match(f"{web.endpoint}/")
    web.tamper = lambda _, status, head, body: (status, head | {"Content-Encoding": "gzip"}, body)
    with pytest.raises(StorageError, match="compressed"):
        match(f"{web.endpoint}/a.bin")


def test_sidecars_are_sought_with_the_token_of_their_file_or_their_own(web, tmp_path):
    for name in ("a.idx", "a.mask", "a.private"):
        (tmp_path / name).write_bytes(b"xx")
    allowed = {f"/a.bin?{SIGNATURE}", f"/a.idx?{SIGNATURE}", "/a.mask?own"}
    denied = (403, {"Content-Length": 0}, b"")
    web.tamper = lambda request, *reply: reply if request.path in allowed else denied

    async def look(session):
        listing = Listing(session)
        found, _ = await listing.match_all(
            [signed(web), signed(web, "a.mask").replace(SIGNATURE, "own")]
        )
        return [await listing.beside(found.files[0], f"a.{n}") for n in ("idx", "mask", "private")]

    assert [file and file.name for file in with_session(look)] == ["a.idx", "a.mask", None]


@pytest.mark.parametrize("statuses", [[403], [618], [302, 200], [302, 401]], ids=str)
def test_where_a_redirect_led_is_used_until_it_expires(web, tmp_path, statuses):
    token = ["first"]
    empty = {"Content-Length": 0}

    def expire(asked, *reply):
        status = statuses[asked.path == "/login"]
        return reply if token[0] in asked.path else (status, empty | {"Location": "/login"}, b"")

    web.tamper = expire

    def redirect(*_):
        return 302, empty | {"Location": f"{web.endpoint}/a.bin?{token[0]}"}, b""

    async def work(session):
        (file,) = (await Listing(session).match(f"{front.endpoint}/a.bin")).files
        before = await session.read(file, 0, 5) + await session.read(file, 5, 10)
        token[0] = "second"
        return before + await session.read(file, 10, 15) + await session.read(file, 15, 20)

    with HttpServer(tmp_path, tamper=redirect) as front:
        assert with_session(work) == DATA[:20]
    assert len(front.requests) == 1 + 2  # The first shows that it redirects.


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_failure_where_a_redirect_led_costs_no_new_redirect(web, tmp_path, status):
    empty = {"Content-Length": 0}
    moved = 302, empty | {"Location": f"{web.endpoint}/a.bin"}, b""

    async def work(session):
        (file,) = (await Listing(session).match(f"{front.endpoint}/a.bin")).files
        front.requests.clear()
        failures = [(status, empty, b"")]
        web.tamper = lambda _, *reply: failures.pop() if failures else reply
        return await session.read(file, 0, 5), session.traffic.retries

    with HttpServer(tmp_path, tamper=lambda *_: moved) as front:
        assert with_session(work) == (DATA[:5], 1)
    assert front.requests == []


def test_https_checks_the_certificate_unless_told_whom_to_trust(tmp_path, monkeypatch):
    (tmp_path / "a.bin").write_bytes(DATA)
    with HttpServer(tmp_path, tls=self_signed(tmp_path / "ca.pem")) as server:
        url = f"{server.endpoint}/a.bin"
        with pytest.raises(StorageError, match="SSL_CERT_FILE"):
            match(url)
        for trust in (False, ssl.create_default_context(cafile=tmp_path / "ca.pem")):
            assert read(open_file(url, {"ssl": trust})) == DATA[1_000:3_000]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert read_in_parts(open_file(url), 7) == DATA


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # aiohttp 4 will drop `auth`.
def test_a_login_and_a_proxy_are_taken_from_the_options_or_the_environment(
    web, tmp_path, monkeypatch
):
    url = f"{web.endpoint}/a.bin"
    with HttpServer(tmp_path) as middle:
        open_file(url, {"auth": aiohttp.BasicAuth("me", "p@ss/:"), "proxy": middle.endpoint})
        monkeypatch.setenv("http_proxy", middle.endpoint)
        open_file(url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        open_file(url)
    assert ([path for path, _ in middle.requests], len(web.requests)) == ([url, url], 1)
    assert middle.requests[0][1]["Authorization"].endswith(base64.b64encode(b"me:p@ss/:").decode())


def test_a_rate_limit_is_left_alone_for_as_long_as_it_asks(web):
    file, times = open_file(f"{web.endpoint}/a.bin"), []

    def limit(_, *reply):
        times.append(time.monotonic())
        return reply if times[1:] else (429, {"Content-Length": 0, "Retry-After": 1}, b"")

    web.tamper = limit
    assert read(file) == DATA[1_000:3_000]
    assert times[1] - times[0] >= 1
