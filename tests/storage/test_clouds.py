"""Google Cloud Storage, Azure and the Hub, through their real libraries, on loopback."""

import asyncio
import os
import pickle
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from streamtok.errors import StorageError
from streamtok.formats.support.identity import read_stamp
from streamtok.storage import Listing, Store, Traffic, open_filesystem, with_session
from streamtok.storage.files import DeniedError
from tests.storage.helpers import (
    CLOUDS,
    DATA,
    cloud_at,
    everything_shown,
    match,
    open_file,
    read,
    read_in_parts,
)
from tests.support.clouds import TOKEN, Azure
from tests.support.fault_proxy import FaultProxy
from tests.support.http_server import range_of, self_signed

EMPTY = {"Content-Length": 0}


@pytest.fixture(params=CLOUDS)
def cloud(request, tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    with cloud_at(request.param, tmp_path) as cloud:
        cloud.file_url, cloud.given = f"{cloud.url}/a.bin", cloud.options(cloud.endpoint)
        yield cloud


def only(*protocols):
    return pytest.mark.parametrize("cloud", protocols, indirect=True)


def is_abandoned(path):
    """gcsfs starts a listing beside each `info` and drops it, so it may arrive among the reads."""
    return path.startswith("/storage/v1/b/bucket/o?")


def one_by_one(file, count):
    async def work(session):
        return b"".join([await session.read(file, start, start + 1) for start in range(count)])

    return with_session(work)


def test_each_range_is_one_request(cloud):
    file, traffic = open_file(cloud.file_url, cloud.given), Traffic()
    assert read_in_parts(file, 20, traffic) == DATA
    assert traffic.requests == 20
    assert sum("/resolve/" in path for path, _ in cloud.requests) < 10
    cloud.requests.clear()
    assert one_by_one(file, 20) == DATA[:20]
    assert 20 <= len(cloud.requests) <= 23  # The Hub is asked once where the file lies.


def test_a_refusal_ends_a_read_or_a_listing_at_once_and_shows_no_secret(cloud, caplog):
    file = open_file(cloud.file_url, cloud.given)
    cloud.tamper = lambda *_: (403, EMPTY, b"")
    for refused in (lambda: read(file), lambda: match(f"{cloud.url}/*.bin", cloud.given)):
        with pytest.raises(DeniedError, match="403") as error:
            refused()
        assert TOKEN not in everything_shown(error.value, caplog)


def test_a_pickle_holds_no_token(cloud):
    saved = pickle.dumps(open_file(cloud.file_url, cloud.given))
    assert TOKEN.encode() not in saved
    assert b"AccountKey" not in saved
    assert cloud.endpoint.encode() in saved or "connection_string" in cloud.given


def test_a_rate_limit_is_waited_out_and_named(cloud, caplog):
    file, times = open_file(cloud.file_url, cloud.given, patience_s=3), []

    def limit(asked, *reply):
        if is_abandoned(asked.path):
            return reply
        times.append(time.monotonic())
        return reply if times[1:] else (429, EMPTY | {"RateLimit": '"resolvers";r=0;t=1'}, b"")

    cloud.tamper = limit
    assert read(file) == DATA[1_000:3_000]
    assert times[1] - times[0] >= 1
    assert "a rate limit that ends in 1 s" in caplog.text


@only("gs", "az")
def test_a_bucket_that_only_its_library_can_read_is_read_and_still_checked(cloud):
    file = open_file(cloud.file_url, cloud.given)
    ours = lambda headers: headers["User-Agent"] == "streamtok"  # noqa: E731
    cloud.tamper = lambda asked, *reply: (400, EMPTY, b"") if ours(asked.headers) else reply
    assert one_by_one(file, 10) == DATA[:10]
    with pytest.raises(StorageError, match="changed"):
        read(replace(file, version="1"))


@only("gs", "az")
def test_a_reply_that_names_no_version_is_not_taken_on_trust(cloud):
    file = open_file(cloud.file_url, cloud.given)

    def tamper(asked, *reply):
        is_ours = asked.headers["User-Agent"] == "streamtok"
        return (
            range_of(cloud.folder / "a.bin", asked, {"Content-Length": 2000}) if is_ours else reply
        )

    cloud.tamper = tamper
    assert read(file) == DATA[1_000:3_000]
    with pytest.raises(StorageError, match="changed"):
        read(replace(file, version="1"))


@only("gs", "az")
@pytest.mark.parametrize("by_library", [False, True])
def test_a_file_that_changes_between_two_ranges_gives_no_bytes(cloud, by_library):
    def change_after_one_range(asked, *reply):
        if by_library and asked.headers["User-Agent"] == "streamtok":
            return 400, EMPTY, b""
        if reply[0] == 206 and not changes:
            changes.append((cloud.folder / "new").replace(cloud.folder / "a.bin"))
        return reply

    async def work(session):  # In one session, whose library remembers the listing.
        (file,) = (await Listing(session, cloud.given).match(f"{cloud.url}/*.bin")).files
        (cloud.folder / "new").write_bytes(DATA[::-1])
        os.utime(cloud.folder / "new", (1e9, 1e9))
        cloud.tamper = change_after_one_range
        return await session.read(file, 0, 10), await session.read(file, 10, 20)

    changes = []
    with pytest.raises(StorageError, match="changed"):
        with_session(work)


@only("hf")
def test_a_bucket_of_the_hub_is_read_and_a_change_in_it_is_noticed(cloud):
    files = [open_file(f"hf://buckets/org/name{end}", cloud.given) for end in ("", "/a.bin")]
    assert [read_in_parts(file, 5) for file in files] == [DATA, DATA]
    (cloud.folder / "a.bin").write_bytes(DATA[::-1])
    with pytest.raises(StorageError, match="changed"):
        read(files[0])


@only("gs")
def test_the_project_that_pays_is_named(cloud):
    file = open_file(cloud.file_url, cloud.given | {"requester_pays": "payer"})
    assert read(file) == DATA[1_000:3_000]
    *_, last = [path for path, _ in cloud.requests if not is_abandoned(path)]
    assert last.endswith(f"generation={file.version}&userProject=payer")


@only("az")
@pytest.mark.parametrize("is_async", [True, False])
def test_azure_is_read_with_a_shared_access_signature_or_a_token(cloud, monkeypatch, is_async):
    signed = f"BlobEndpoint={cloud.endpoint}/account;SharedAccessSignature=sv=1&sig=mine"
    assert read(open_file(cloud.file_url, {"connection_string": signed})) == DATA[1_000:3_000]
    assert all("sv=1&sig=mine" in path for path, _ in cloud.requests)

    class Login:
        def get_token(self, *_, **__):
            grant = SimpleNamespace(token=TOKEN, expires_on=time.time() + 3600)
            return asyncio.sleep(0, grant) if is_async else grant

        async def close(self):
            pass

    # Azure's library sends tokens only over HTTPS.
    file = open_file(cloud.file_url, cloud.given)
    with Azure(cloud.folder, self_signed(cloud.folder / "ca.pem")) as secure:
        monkeypatch.setenv("SSL_CERT_FILE", str(cloud.folder / "ca.pem"))
        host = f"{secure.endpoint.removeprefix('https://')}/account"
        options = {"account_name": "account", "account_host": host, "credential": Login()}
        assert read(replace(file, store=Store("az", options, 5))) == DATA[1_000:3_000]
    assert {headers["Authorization"] for _, headers in secure.requests} == {f"Bearer {TOKEN}"}


@only("hf")
def test_the_hubs_token_is_not_sent_on_to_where_a_file_lies(cloud):
    file = open_file(cloud.file_url, cloud.given)
    with FaultProxy(cloud.endpoint) as elsewhere:
        cloud.front = elsewhere.endpoint
        assert one_by_one(file, 3) == DATA[:3]
    sent = [headers for path, headers in cloud.requests if path.startswith("/cdn/")]
    assert len(sent) >= 3
    assert TOKEN not in str(sent)


@only("hf")
def test_a_commit_of_the_hub_may_be_named_and_a_missing_token_is_a_refusal(cloud):
    first = open_file(f"{cloud.url}@main/a.bin", cloud.given)
    (cloud.folder / "a.bin").write_bytes(b"xx")
    assert open_file(first.address.replace("a.bin", "*.bin"), cloud.given).size == len(DATA)
    assert open_filesystem(first.store).cat_file(first.address) == DATA
    with pytest.raises(DeniedError, match="401"):
        match(f"{cloud.url}/*.bin", cloud.given | {"token": False})


@only("hf")
def test_a_hub_file_keeps_its_identity_until_its_own_content_changes(cloud):
    def stamp():
        return with_session(partial(read_stamp, open_file(cloud.file_url, cloud.given)))

    first = stamp()
    (cloud.folder / "README.md").write_text("A new card.")
    assert stamp() == first
    (cloud.folder / "a.bin").write_bytes(DATA[::-1])
    assert stamp() != first


@only("hf")
@pytest.mark.parametrize("protocol", ["hf", "http"])
def test_the_hub_is_asked_once_where_a_file_lies_whatever_the_ranges(cloud, protocol):
    if protocol == "hf":
        file = open_file(cloud.file_url, cloud.given)
    else:
        url = f"{cloud.endpoint}/datasets/org/name/resolve/main/a.bin"
        file = open_file(url, {"headers": {"Authorization": f"Bearer {TOKEN}"}})
    cloud.requests.clear()
    assert one_by_one(file, 30) == DATA[:30]
    resolves = [headers.get("Range") for path, headers in cloud.requests if "/resolve/" in path]
    assert len(cloud.requests) == 30 + len(resolves)
    assert resolves == ([None] if protocol == "hf" else ["bytes=0-0", None])


@only("gs")
def test_a_token_that_fails_to_renew_is_asked_for_again(cloud, monkeypatch):
    from gcsfs.credentials import GoogleCredentials
    from gcsfs.retry import HttpError

    file, failures = open_file(cloud.file_url, cloud.given), [HttpError({"code": 401})] * 2
    apply = GoogleCredentials.apply

    def renew(credentials, headers):
        if failures:
            raise failures.pop()
        apply(credentials, headers)

    monkeypatch.setattr(GoogleCredentials, "apply", renew)
    assert (read(file), failures) == (DATA[1_000:3_000], [])
