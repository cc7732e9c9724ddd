import json
import random
from types import SimpleNamespace

import botocore.credentials
import pytest

from streamtok.errors import StorageError
from streamtok.storage import File, Listing, Store, Traffic, with_session
from streamtok.storage.remote.s3 import Account
from tests.storage.helpers import (
    DATA,
    everything_shown,
    match,
    open_file,
    read,
    read_in_parts,
)
from tests.support.http_server import HttpServer, self_signed
from tests.support.s3_server import KEY, SECRET


@pytest.fixture(autouse=True)
def _no_account_from_an_earlier_test(monkeypatch):
    """It remembers regions and keys, and a new server may get the port of an old one."""
    monkeypatch.setattr("streamtok.storage.remote.s3._accounts", {})


def logged(caplog):
    """Collecting an earlier test's garbage may make asyncio log too."""
    return [record.levelname for record in caplog.records if record.name == "streamtok"]


def test_each_range_is_one_request(proxy, s3_url):
    file, traffic = open_file(s3_url, proxy.options), Traffic()
    before = proxy.counts()
    assert read_in_parts(file, 40, traffic) == DATA
    counts = proxy.counts() - before
    assert counts["requests"] == traffic.requests == 40


def test_passing_faults_cost_one_request_each_and_change_nothing(proxy, s3_url, caplog):
    file, state = open_file(s3_url, proxy.options), random.getstate()
    proxy.set(script=["throttle", "throttle", "cut", "cut", "reset"])
    assert read(file) == DATA[1_000:3_000]
    assert proxy.counts()["ranges"] == 6
    assert random.getstate() == state
    assert not logged(caplog)


@pytest.mark.usefixtures("real_timing")
def test_a_reply_that_stops_half_way_is_overtaken_by_a_hedge(proxy, s3_url, monkeypatch):
    monkeypatch.setattr("streamtok.storage.remote.retry._LEAST_SILENCE_S", 30)
    file, traffic = open_file(s3_url, proxy.options), Traffic()
    proxy.set(script=["hang"])
    assert read_in_parts(file, 1, traffic) == DATA
    assert (proxy.counts()["ranges"], traffic.hedges, traffic.retries) == (2, 1, 0)


def test_an_outage_warns_once_then_ends_in_an_error_without_secrets(proxy, s3_url, caplog):
    secrets = {"token": "session-token", "secret": "secret-access-key"}
    file = open_file(s3_url, proxy.options)
    file = File(Store("s3", proxy.options | secrets, 0.6), file.path, file.size, "v")
    proxy.set(throttle=0.5, reset=0.5)
    with pytest.raises(StorageError, match=rf"Gave up on {s3_url}.*patience_s") as error:
        read_in_parts(file, 8)
    assert logged(caplog) == ["WARNING"]
    shown = everything_shown(error.value, caplog)
    assert not [secret for secret in [*secrets.values(), "X-Amz"] if secret in shown]


@pytest.mark.usefixtures("real_timing")
def test_a_store_that_stops_answering_is_an_error_and_not_a_missing_file(proxy, s3_url):
    proxy.set(stall=1)
    with pytest.raises(StorageError, match="no answer for"):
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
    assert "Set AWS_ACCESS_KEY_ID" in message(s3_url, {"endpoint_url": s3.endpoint})


@pytest.mark.parametrize("unset", [None, ""])
def test_options_with_no_value_leave_it_to_the_environment(s3, s3_url, monkeypatch, unset):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    options = dict.fromkeys(["key", "secret", "token", "profile", "endpoint_url"], unset)
    assert read(open_file(s3_url, options)) == DATA[1_000:3_000]


def test_a_public_bucket_is_read_without_credentials(s3):
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    s3.client.create_bucket(Bucket="public")
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    s3.client.put_bucket_policy(Bucket="public", Policy=policy)
    s3.put("s3://public/a.bin", DATA)
    file = open_file("s3://public", {"endpoint_url": s3.endpoint, "anon": True})
    assert read(file) == DATA[1_000:3_000]


def stand_in(server, **options):
    """A web server's `a.bin` as an S3 object, for what a loopback S3 server cannot act out."""
    (server.folder / "bucket").mkdir(exist_ok=True)
    (server.folder / "bucket" / "a.bin").write_bytes(DATA)
    store = Store("s3", {"endpoint_url": server.endpoint, **options}, 10)
    return File(store, "bucket/a.bin", len(DATA), "")


MOVED = {
    "a header": (301, {"x-amz-bucket-region": "eu-west-1"}, b""),
    "the region": (
        400,
        {},
        b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>",
    ),
}


@pytest.mark.parametrize("named_by", MOVED)
def test_a_bucket_in_another_region_is_found_once(web, named_by):
    status, headers, body = MOVED[named_by]
    moved = status, headers | {"Content-Length": len(body)}, body
    web.tamper = lambda asked, *reply: reply if "/eu-west-1/" in str(asked.headers) else moved
    file = stand_in(web)
    assert read(file) == read(file) == DATA[1_000:3_000]
    assert ["/eu-west-1/" in str(h) for _, h in web.requests[-3:]] == [True] * 3
    assert len(web.requests) <= 6


@pytest.mark.parametrize(
    ("bucket", "options", "expected"),
    [
        ("data", {}, "https://data.s3.ap-east-1.amazonaws.com"),
        (
            "data",
            {"endpoint_url": "https://s3-accelerate.amazonaws.com"},
            "https://data.s3-accelerate.amazonaws.com",
        ),
        ("my.data", {}, "https://s3.ap-east-1.amazonaws.com/my.data"),
        ("data", {"endpoint_url": "https://r2.example:443/"}, "https://r2.example/data"),
        (
            "data",
            {"client_kwargs": {"region_name": "cn-north-1"}},
            "https://data.s3.cn-north-1.amazonaws.com.cn",
        ),
        (
            "data",
            {
                "endpoint_url": "https://cw.example",
                "config_kwargs": {"s3": {"addressing_style": "virtual"}},
            },
            "https://data.cw.example",
        ),
    ],
)
def test_buckets_are_addressed_in_their_region(monkeypatch, bucket, options, expected):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "ap-east-1")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert address(bucket, options) == f"{expected}/a.bin"


@pytest.mark.parametrize(
    ("file", "setting", "expected"),
    [
        ("SHARED_CREDENTIALS", "endpoint_url = https://private.example", "private.example/data"),
        ("SHARED_CREDENTIALS", "region = cn-north-1", "data.s3.cn-north-1.amazonaws.com.cn"),
        ("CONFIG", "s3 =\n  use_accelerate_endpoint = true", "data.s3-accelerate.amazonaws.com"),
        ("CONFIG", "use_fips_endpoint = true", "data.s3-fips.us-east-1.amazonaws.com"),
    ],
)
def test_either_of_aws_s_files_may_say_where_a_bucket_is(
    tmp_path, monkeypatch, file, setting, expected
):
    (tmp_path / "file").write_text(f"[default]\n{setting}")
    monkeypatch.setenv(f"AWS_{file}_FILE", str(tmp_path / "file"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert address("data", {}) == f"https://{expected}/a.bin"


def address(bucket, options):
    account = Account(options)
    account.log_in()
    origin, sign = account.template(bucket)  # Sends nothing.
    return origin.url + sign("a.bin", "")[0]


def test_a_bucket_in_an_opt_in_region_is_found(web):
    refusal = b"<Error><Code>IllegalLocationConstraintException</Code></Error>"

    def tamper(asked, *reply):
        if asked.command == "HEAD":
            return 200, {"x-amz-bucket-region": "af-south-1", "Content-Length": 0}, b""
        is_right = "/af-south-1/" in str(asked.headers)
        return reply if is_right else (400, {"Content-Length": len(refusal)}, refusal)

    web.tamper = tamper
    assert read(stand_in(web)) == DATA[1_000:3_000]


@pytest.mark.parametrize(
    ("status", "code"), [(400, "KMS.DisabledException"), (403, "RequestTimeTooSkewed")]
)
def test_s3_s_own_reason_is_shown_without_keys(web, status, code):
    body = f"<Error><Code>{code}</Code><Message>It&apos;s no good, {KEY}.</Message></Error>"
    web.tamper = lambda *_: (status, {"Content-Length": len(body)}, body.encode())
    with pytest.raises(StorageError, match=rf"{code}: It's no good, \*\*\*\. Check") as error:
        read(stand_in(web))
    assert "anon" not in str(error.value)


def test_s3_express_signs_with_the_keys_of_its_session(web):
    keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
    keys += "<SessionToken>granted</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
    grant = f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>".encode()
    web.tamper = lambda asked, *reply: (
        (200, {"Content-Length": len(grant)}, grant) if "?session" in asked.path else reply
    )
    file, bucket = stand_in(web), "b--use1-az4--x-s3"
    (web.folder / "bucket").rename(web.folder / bucket)
    assert read(File(file.store, f"{bucket}/a.bin", file.size, "")) == DATA[1_000:3_000]
    assert web.requests[-1][1]["X-Amz-S3Session-Token"] == "granted"


def test_a_profile_gives_the_keys_and_the_endpoint(s3, s3_url, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
    (tmp_path / "config").write_text(f"[profile training]\nendpoint_url = {s3.endpoint}\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another account's")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Were the profile's endpoint missed, the request would stop at this proxy.
    monkeypatch.setenv("https_proxy", s3.endpoint)
    assert read(open_file(s3_url, {"profile": "training"})) == DATA[1_000:3_000]


@pytest.fixture
def lookups(monkeypatch):
    """Counts searches for credentials. Those that are listed in `misses` find none."""
    lookups = SimpleNamespace(count=0, misses=[])

    def look_up(_):
        lookups.count += 1
        keys = botocore.credentials.Credentials(KEY, SECRET)
        return lookups.misses.pop() if lookups.misses else keys

    monkeypatch.setattr("botocore.credentials.CredentialResolver.load_credentials", look_up)
    return lookups


def test_a_lookup_of_credentials_that_fails_in_mid_run_is_repeated(
    proxy, s3_url, lookups, monkeypatch
):
    monkeypatch.setattr("streamtok.storage.remote.s3._LOG_IN_AGAIN_AFTER_S", 0)
    file = open_file(s3_url, {"endpoint_url": proxy.endpoint})
    lookups.misses.append(None)
    proxy.set(script=["forbid"] * 4)  # Each refusal is asked for again, to learn its reason.
    assert read(file) == DATA[1_000:3_000]
    assert (lookups.misses, lookups.count) == ([], 3)


def test_refusals_that_are_meant_do_not_each_fetch_new_keys(proxy, s3_url, lookups):
    file = open_file(s3_url, {"endpoint_url": proxy.endpoint})
    proxy.set(forbid=1)
    for _ in range(5):
        with pytest.raises(StorageError, match="AccessDenied"):
            read(file)
    assert lookups.count == 2


def test_a_signature_is_renewed_before_it_expires(web, monkeypatch):
    keys = botocore.credentials.Credentials(KEY, SECRET)
    monkeypatch.setattr("botocore.credentials.CredentialResolver.load_credentials", lambda _: keys)
    monkeypatch.setattr("streamtok.storage.remote.http._PASS_LIFE_S", 0)
    file = stand_in(web)

    async def read_with_two_keys(session):
        for key in ("first", "second"):
            keys.access_key = key
            await session.read(file, 0, 1)
            assert f"Credential={key}/" in web.requests[-1][1]["Authorization"]

    with_session(read_with_two_keys)


def test_a_directory_bucket_is_asked_only_for_whole_folders(web):
    entries = [
        f"<Contents><Key>d/{n}.bin</Key><Size>2</Size></Contents>" for n in ("val", "train_0")
    ]
    page = (
        f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>"
    )

    def tamper(asked, *_):
        status, body = (200, page) if "prefix=d%2F&" in f"{asked.path}&" else (400, "")
        return status, {"Content-Length": len(body)}, body.encode()

    web.tamper = tamper
    found = match("s3://b--use1-az4--x-s3/d/train_*", {"endpoint_url": web.endpoint, "anon": True})
    assert [file.name for file in found.files] == ["train_0.bin"]


def test_odd_names_are_listed_and_signed_as_they_are(s3):
    url, names = s3.new_prefix(), ["a b+c.bin", "é&<%41>.bin", "x=1/~'(y)!.bin"]
    for name in names:
        s3.put(f"{url}/ {name}", name.encode())
    files = match(f"{url}/ *", s3.storage_options).files
    assert {read(file, 0, file.size).decode() for file in files} == set(names)


def test_requester_pays_and_customer_keys_are_sent(web):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    assert read(stand_in(web, requester_pays=True, s3_additional_kwargs=key)) == DATA[1_000:3_000]
    sent = {name.lower() for name in web.requests[0][1]}
    assert {"x-amz-request-payer", "x-amz-server-side-encryption-customer-key"} <= sent
    assert read(stand_in(web, requester_pays=True)) == DATA[1_000:3_000]
    assert web.requests[-1][1]["X-Amz-Request-Payer"] == "requester"


def test_a_configured_proxy_is_used(web, tmp_path):
    with HttpServer(tmp_path) as middle:
        file = stand_in(web, config_kwargs={"proxies": {"http": middle.endpoint}})
        assert read(file) == DATA[1_000:3_000]
    assert (len(middle.requests), web.requests) == (1, [])


def test_certificates_are_checked_against_the_authority_given(tmp_path):
    tls = self_signed(tmp_path / "ca.pem")
    with HttpServer(tmp_path, tls=tls) as server:
        for verify in (str(tmp_path / "ca.pem"), False):
            file = stand_in(server, client_kwargs={"verify": verify})
            assert read(file) == DATA[1_000:3_000]
        with pytest.raises(StorageError, match="AWS_CA_BUNDLE"):
            read(stand_in(server))
        with pytest.raises(StorageError, match="AWS_CA_BUNDLE"):
            match("s3://bucket/*", {"endpoint_url": server.endpoint})
