"""The benchmarks' bucket answers real S3 clients as S3 would."""

import contextlib
import shutil
import sys
import time

import botocore.config
import botocore.session
import pytest
import s3fs
from botocore.exceptions import ClientError

from benchmarks.compare.bucket import Bucket
from tests.support.s3_server import BUCKET, ENVIRONMENT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nginx"), reason="needs nginx"),
]
BODY = bytes(range(256)) * 40
KEYS = ["a/1.bin", "a/b/2.bin", "a/c/3.bin", "a/é & +.bin", "ab.bin"]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    for key in KEYS:
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(BODY)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with Bucket(tmp_path, delay_s=0.03) as bucket:
        yield bucket


@pytest.fixture
def client(bucket):
    config, session = botocore.config.Config(proxies={}), botocore.session.Session()
    with contextlib.closing(
        session.create_client("s3", endpoint_url=bucket.endpoint, config=config)
    ) as client:
        yield client


def status(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(Bucket=BUCKET, **arguments)
    return caught.value.response["ResponseMetadata"]["HTTPStatusCode"]


def test_a_listed_version_pins_a_range(client):
    listed = client.list_objects_v2(Bucket=BUCKET)["Contents"]
    assert [entry["Key"] for entry in listed] == KEYS
    for entry in listed:
        address = {"Bucket": BUCKET, "Key": entry["Key"]}
        head = client.head_object(**address)
        assert (head["ETag"], head["LastModified"]) == (entry["ETag"], entry["LastModified"])
        reply = client.get_object(**address, Range="bytes=5-299", IfMatch=entry["ETag"])
        assert reply["Body"].read() == BODY[5:300]
    assert status(client.get_object, Key="ab.bin", IfMatch='"other"') == 412


def test_listings_group_and_page(client):
    pages = client.get_paginator("list_objects_v2").paginate(
        Bucket=BUCKET, Prefix="a/", Delimiter="/", PaginationConfig={"PageSize": 1}
    )
    found = pages.build_full_result()
    assert [entry["Key"] for entry in found["Contents"]] == ["a/1.bin", "a/é & +.bin"]
    assert [entry["Prefix"] for entry in found["CommonPrefixes"]] == ["a/b/", "a/c/"]


def test_folders_are_no_objects_and_nothing_is_written(client, tmp_path):
    assert [status(client.get_object, Key=key) for key in ("a", "a/", "none")] == [404] * 3
    assert status(client.delete_object, Key="ab.bin") == 405
    assert (tmp_path / "ab.bin").read_bytes() == BODY


def test_s3fs_and_obstore_read_it(bucket):
    files = s3fs.S3FileSystem(**bucket.storage_options, skip_instance_cache=True)
    assert files.find(bucket.url) == [f"{BUCKET}/{key}" for key in KEYS]
    assert files.cat_file(f"{bucket.url}/a/1.bin", start=-10) == BODY[-10:]
    store = pytest.importorskip("obstore.store").S3Store(
        BUCKET, endpoint=bucket.endpoint, client_options={"allow_http": True}
    )
    (entry,) = store.list("a/b").collect()
    reply = store.get(entry["path"], options={"range": (3, 9), "if_match": entry["e_tag"]})
    assert reply.bytes() == BODY[3:9]


def test_every_request_is_delayed_and_counted(bucket, client):
    started = time.monotonic()
    for _ in range(5):
        client.get_object(Bucket=BUCKET, Key="ab.bin", Range="bytes=0-99")["Body"].read()
    assert time.monotonic() - started > 5 * 0.028  # nginx counts whole milliseconds.
    assert bucket.counts() == {"requests": 5, "body_bytes": 500}
