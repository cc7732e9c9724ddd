import datetime
import ipaddress
import json
import random
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from streamtok.errors import StorageError
from streamtok.storage import File, Listing, Store, Traffic, with_session
from streamtok.storage.remote import s3 as s3_client
from tests.storage.helpers import DATA, everything_shown, match, open_file, read, read_in_pieces
from tests.support.http_server import HttpServer

both_paths = pytest.mark.parametrize("extra", [{}, {"requester_pays": True}], ids=["url", "boto"])


def test_each_range_is_one_request_to_a_presigned_url(proxy, s3_url):
    file, traffic = open_file(s3_url, proxy.options), Traffic()
    before = proxy.counts()
    assert read_in_pieces(file, 40, traffic) == DATA
    counts = proxy.counts() - before
    assert counts["requests"] == counts["presigned"] == traffic.requests == 40 + traffic.hedges


@both_paths
def test_passing_faults_cost_one_request_each_and_change_nothing(proxy, s3_url, extra, caplog):
    file, state = open_file(s3_url, proxy.options | extra), random.getstate()
    proxy.set(script=["throttle", "throttle", "cut", "cut", "hang"])
    assert read(file) == DATA[1_000:3_000]
    assert proxy.counts()["ranges"] == 6
    assert random.getstate() == state
    assert not caplog.text


@both_paths
def test_an_outage_warns_once_then_ends_in_an_error_without_secrets(proxy, s3_url, extra, caplog):
    secrets = {"token": "session-token", "secret": "secret-access-key"}
    file = open_file(s3_url, proxy.options)
    file = File(Store("s3", proxy.options | extra | secrets, 0.6), file.path, file.size, "v")
    proxy.set(throttle=0.5, reset=0.5)
    with pytest.raises(StorageError, match=rf"Gave up on {s3_url}.*patience_s") as error:
        read_in_pieces(file, 8)
    assert [(record.name, record.levelname) for record in caplog.records] == [
        ("streamtok", "WARNING")
    ]
    shown = everything_shown(error.value, caplog)
    assert not [secret for secret in [*secrets.values(), "X-Amz"] if secret in shown]


def test_a_store_that_stops_answering_is_an_error_and_not_a_missing_file(proxy, s3_url):
    proxy.set(stall=1)
    with pytest.raises(StorageError, match="no full answer"):
        match(s3_url, proxy.options, patience_s=0)


def test_a_listing_is_whole_or_an_error(s3, proxy, tmp_path):
    for index in range(5):
        (tmp_path / f"{index}.bin").write_bytes(b"xx")
    url = s3.upload(tmp_path)
    s3.put(f"{url}/marker/", b"")
    options = proxy.options | {"s3_additional_kwargs": {"MaxKeys": 2}}
    proxy.set(only="continuation-token", script=["throttle", "cut", "reset"])
    assert [file.name for file in match(f"{url}/*", options).files] == [
        f"{i}.bin" for i in range(5)
    ]
    for faults in ({"throttle": 1}, {"throttle": 0, "forbid": 1}):
        proxy.set(**faults)
        with pytest.raises(StorageError, match=url):
            match(f"{url}/*", options, patience_s=0.2)


def test_a_reply_that_is_no_listing_is_not_an_empty_folder(web):
    web.tamper = lambda *_: (200, {"Content-Length": 0}, b"")
    with pytest.raises(StorageError, match="incomplete"):
        match("s3://bucket/*", {"endpoint_url": web.endpoint}, patience_s=0)


def test_a_named_file_opens_without_the_right_to_list(proxy, s3_url):
    proxy.set(only=r"list-type|a\.idx", forbid=1)

    async def look(session):
        listing = Listing(session, proxy.options)
        (file,) = (await listing.match(s3_url)).files
        return await session.read(file, 0, 10), await listing.beside(file, "a.idx")

    assert with_session(look) == (DATA[:10], None)


def test_mistakes_fail_at_once_and_say_what_to_try(s3, proxy, s3_url, monkeypatch):
    def message(source, options):
        with pytest.raises(StorageError) as error:
            match(source, options)
        assert "Gave up" not in str(error.value)
        return str(error.value)

    assert "NoSuchBucket" in message("s3://no-such-bucket/a.bin", s3.storage_options)
    assert "storage_options" in message(s3_url, s3.storage_options | {"endpont": "typo"})
    assert "nobody" in message(s3_url, {"endpoint_url": s3.endpoint, "profile": "nobody"})
    file = open_file(s3_url, proxy.options)
    proxy.set(forbid=1)
    assert "403 AccessDenied" in message(s3_url, proxy.options)
    with pytest.raises(StorageError, match=rf"{s3_url}: HTTP 403.*credentials"):
        read(file)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no credentials" in message(s3_url, {"endpoint_url": s3.endpoint})


def test_a_public_bucket_is_read_without_credentials(s3):
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    s3.client.create_bucket(Bucket="public")
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.client.put_bucket_policy(Bucket="public", Policy=policy)
    s3.put("s3://public/a.bin", DATA)
    file = open_file("s3://public", {"endpoint_url": s3.endpoint, "anon": True})
    assert read(file) == DATA[1_000:3_000]


def test_a_bucket_that_refuses_presigned_urls_is_not_sent_them_for_every_read(proxy, s3_url):
    file = open_file(s3_url, proxy.options)
    proxy.set(only="X-Amz-Signature", forbid=1)

    async def work(session):
        return [await session.read(file, start, start + 1) for start in range(10)]

    assert b"".join(with_session(work)) == DATA[:10]
    assert proxy.counts()["presigned"] == 2


def stand_in(server, **options):
    """A web server's `a.bin` as an S3 object, for what a loopback S3 server cannot act out."""
    (server.folder / "bucket").mkdir(exist_ok=True)
    (server.folder / "bucket" / "a.bin").write_bytes(DATA)
    store = Store("s3", {"endpoint_url": server.endpoint, **options}, 10)
    return File(store, "bucket/a.bin", len(DATA), "")


def test_a_bucket_in_another_region_is_still_read_by_presigned_url(web):
    moved = (301, {"x-amz-bucket-region": "eu-west-1", "Content-Length": 0}, b"")
    web.tamper = lambda request, *reply: reply if "eu-west-1" in request.path else moved
    assert read(stand_in(web)) == DATA[1_000:3_000]
    assert ["X-Amz-Signature" in path for path, _ in web.requests] == [True, True]


def test_urls_are_signed_once_and_again_before_they_expire(web, monkeypatch):
    file, signed, real_url = stand_in(web), [], s3_client.URL
    monkeypatch.setattr(s3_client, "URL", lambda *a, **k: signed.append(1) or real_url(*a, **k))

    async def work(session):
        await session.read_many([(file, 0, 10)] * 5)
        at_first, later = len(signed), time.time() + 600
        monkeypatch.setattr(time, "time", lambda: later)
        await session.read_many([(file, 0, 10)] * 5)
        return at_first, len(signed)

    assert with_session(work) == (1, 2)


def test_requester_pays_and_customer_keys_are_sent(web):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    assert read(stand_in(web, requester_pays=True, s3_additional_kwargs=key)) == DATA[1_000:3_000]
    sent = {name.lower() for name in web.requests[0][1]}
    assert {"x-amz-request-payer", "x-amz-server-side-encryption-customer-key"} <= sent


def test_a_configured_proxy_is_used(web, tmp_path):
    with HttpServer(tmp_path) as middle:
        file = stand_in(web, config_kwargs={"proxies": {"http": middle.endpoint}})
        assert read(file) == DATA[1_000:3_000]
    assert (len(middle.requests), web.requests) == (1, [])


@both_paths
def test_certificates_are_checked_against_the_authority_given(tmp_path, extra):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = certificate.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem) + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem")

    with HttpServer(tmp_path, tls=tls) as server:
        for verify in (str(tmp_path / "ca.pem"), False):
            file = stand_in(server, client_kwargs={"verify": verify}, **extra)
            assert read(file) == DATA[1_000:3_000]
        with pytest.raises(StorageError, match="AWS_CA_BUNDLE"):
            read(stand_in(server, **extra))
