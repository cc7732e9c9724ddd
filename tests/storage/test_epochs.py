"""Whole epochs through a `Pipeline`, from stores that misbehave."""

import json
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pytest

import streamtok as st
from tests.storage.helpers import CLOUDS, cloud_at, wait_until
from tests.support.fault_proxy import FaultProxy
from tests.support.http_server import HttpServer
from tests.support.s3_server import S3Server

TOKENS, SEQ_LEN, SHARDS = 900_000, 1_024, 6
# Little memory to fetch into, so that reads go on all through an epoch.
FRUGAL = {"shuffle": st.Lanes(4, block_rows=8), "prefetch": 1, "memory_bytes": 1 << 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for index, tokens in enumerate(np.array_split(np.arange(TOKENS, dtype=np.uint32), SHARDS)):
        tokens.tofile(folder / f"train_{index}.bin")
    return folder


@pytest.fixture(scope="module")
def url(s3, folder):
    return s3.upload(folder)


def pipeline(source, options=None, patience_s=60, **settings):
    corpus = st.open_corpus(source, dtype="uint32", storage_options=options, patience_s=patience_s)
    return st.Pipeline(st.windows(corpus, SEQ_LEN), 16, output="numpy", **settings)


def epoch(pipeline, at_step=None):
    """Return every input of an epoch, calling `at_step[n]` after batch `n`."""
    batches = []
    with pipeline:
        for step, batch in enumerate(pipeline):
            batches.append(batch["inputs"])
            (at_step or {}).get(step, lambda: None)()
    return np.stack(batches)


@pytest.mark.usefixtures("real_timing")
@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_an_epoch_through_every_fault_equals_the_local_one(s3, url, folder, protocol):
    shares = {"throttle": 0.05, "cut": 0.02, "reset": 0.02, "stall": 0.005}
    settings = {"shuffle": "exact", "rank": 0, "world_size": 4}  # Many small reads.
    with (
        HttpServer(folder) as web,
        FaultProxy((s3 if protocol == "s3" else web).endpoint) as proxy,
    ):
        if protocol == "s3":
            source, options = url, s3.storage_options | {"endpoint_url": proxy.endpoint}
        else:
            source, options = [f"{proxy.endpoint}/train_{i}.bin" for i in range(SHARDS)], None
        remote = pipeline(source, options, **settings)
        proxy.set(**shares, script=list(shares))  # The script makes sure that each is met.
        inputs = epoch(remote)
        counts = proxy.counts()
    assert np.array_equal(inputs, epoch(pipeline(folder, **settings)))
    assert all(counts[fault] for fault in shares)


@pytest.mark.usefixtures("real_timing")
@pytest.mark.parametrize("protocol", CLOUDS)
def test_an_epoch_from_each_cloud_through_every_fault_equals_the_local_one(folder, protocol):
    shares = {"throttle": 0.05, "cut": 0.02, "reset": 0.02, "stall": 0.005}
    settings = {"shuffle": "exact", "rank": 0, "world_size": 4}
    with cloud_at(protocol, folder) as cloud, FaultProxy(cloud.endpoint) as proxy:
        cloud.front = proxy.endpoint
        proxy.set(script=["throttle", "ok", "reset", "ok", "cut"])
        remote = pipeline(cloud.url, cloud.options(proxy.endpoint), **settings)
        proxy.set(**shares, script=list(shares))
        inputs = epoch(remote)
        counts = proxy.counts()
    assert np.array_equal(inputs, epoch(pipeline(folder, **settings)))
    assert all(counts[fault] for fault in shares)


@pytest.mark.usefixtures("real_timing")
def test_killing_the_server_in_mid_epoch_loses_nothing(folder):
    with S3Server() as server:
        remote = pipeline(server.upload(folder), server.storage_options, **FRUGAL)

        def restart():
            wait_until(lambda: remote.stats().retries > 0)
            server.start()

        restarter = threading.Thread(target=restart)
        inputs = epoch(remote, {5: lambda: (server.kill(), restarter.start())})
        restarter.join()
    assert remote.stats().retries > 0
    assert np.array_equal(inputs, epoch(pipeline(folder, **FRUGAL)))


def test_a_lasting_outage_stops_at_the_failed_batch_and_goes_on_from_it(proxy, url, folder):
    expected, seen = epoch(pipeline(folder, **FRUGAL)), []
    with pipeline(url, proxy.options, patience_s=0.5, **FRUGAL) as remote:
        with pytest.raises(st.StreamtokError, match=rf"{url}/train_\d\.bin.*503"):
            for batch in remote:
                seen.append(batch["inputs"])
                proxy.set(throttle=1)
        assert 0 < remote.step == len(seen) < len(expected)
        resumed = pipeline(folder, **FRUGAL)
        resumed.load_state_dict(remote.state_dict())
        assert np.array_equal(epoch(resumed), expected[len(seen) :])
        proxy.set(throttle=0)
        seen += [batch["inputs"] for batch in remote]
    assert np.array_equal(seen, expected)


@pytest.mark.parametrize("kept_in", ["a credential process", "the credentials file"])
def test_credentials_that_rotate_keep_working(
    s3, proxy, url, folder, tmp_path, monkeypatch, kept_in
):
    old, new = s3.temporary_credentials(), s3.temporary_credentials()
    keys = tmp_path / "keys"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    if kept_in == "the credentials file":
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    else:
        command = shlex.join([sys.executable, "-S", "-c", f"print(open({str(keys)!r}).read())"])
        (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def issue(key, secret, token):
        if kept_in == "the credentials file":
            lines = f"aws_access_key_id={key}\naws_secret_access_key={secret}"
            keys.write_text(f"[default]\n{lines}\naws_session_token={token}")
        else:  # Near enough to expiry for botocore to ask again.
            expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
            fields = {"AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token}
            keys.write_text(json.dumps({"Version": 1, "Expiration": expiry, **fields}))

    def rotate():
        issue(*new)
        proxy.set(only=old[0], forbid=1)

    issue(*old)
    inputs = epoch(pipeline(url, {"endpoint_url": proxy.endpoint}, **FRUGAL), {5: rotate})
    assert proxy.counts()["forbid"] > 0
    assert np.array_equal(inputs, epoch(pipeline(folder, **FRUGAL)))


def test_with_keep_bytes_what_eight_ranks_fetched_serves_later_epochs(proxy, url, folder, tmp_path):
    def run(source, rank, epochs=3, **options):
        rows = st.windows(st.open_corpus(source, dtype="uint32", **options), SEQ_LEN)
        with st.Pipeline(rows, 4, rank=rank, world_size=8, output="numpy") as batches:
            return [batch["inputs"] for _ in range(epochs) for batch in batches]

    options = {"storage_options": proxy.options, "keep_bytes": 4e6, "cache_dir": tmp_path}
    with ThreadPoolExecutor(8) as ranks:
        list(ranks.map(partial(run, url, epochs=1, **options), range(8)))
        first = proxy.counts()["body_bytes"]
        seen = list(ranks.map(partial(run, url, **options), range(8)))
    assert proxy.counts()["body_bytes"] - first <= 0.05 * 4 * TOKENS
    assert np.array_equal(seen, [run(folder, rank) for rank in range(8)])
    with pytest.raises(ValueError, match="keep_bytes"):
        run(url, 0, keep_bytes=-1)
