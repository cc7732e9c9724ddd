"""An epoch from a real S3 server, with its traffic counted at a proxy."""

import asyncio

import numpy as np
import pytest

import streamtok as st
from benchmarks.traffic import planned_traffic
from streamtok.order import Ranks
from streamtok.storage import Session
from tests.support.counting import pipeline, take, write_shards
from tests.support.fault_proxy import FaultProxy


def test_four_ranks_fetch_each_byte_once_in_large_requests_and_use_no_disk(
    s3, tmp_path, monkeypatch
):
    tokens = np.arange(40_000 * 128 + 1, dtype=np.uint32)
    folder = write_shards(tmp_path / "data", tokens, [1_000_001, 3_333_333])
    url = s3.upload(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def epoch(source, **options):
        rows = st.windows(st.open_corpus(source, dtype="uint32", **options), 128)
        lanes = st.Lanes(96)
        return [take(pipeline(rows, 100, shuffle=lanes, rank=r, world_size=4)) for r in range(4)]

    with FaultProxy(s3.endpoint) as proxy:
        options = s3.storage_options | {"endpoint_url": proxy.endpoint}
        remote = epoch(f"{url}/train_*.bin", storage_options=options)
        counts = proxy.counts()
    assert list(tmp_path.iterdir()) == [folder]
    assert remote == epoch(folder)
    assert tokens.nbytes <= counts["body_bytes"] <= 1.05 * tokens.nbytes
    assert counts["requests"] <= 40_000 / 16


@pytest.mark.parametrize("world_size", [1, 5, 7, 40, 512, 1024])
def test_the_plan_fetches_each_byte_about_once_on_any_cluster(world_size):
    rows = st.windows(st.synthetic(15 * 10**12, vocab_size=9), 2048)
    for rank in {0, world_size // 3}:
        num_rows, num_tokens, requests = planned_traffic(rows, Ranks(rank, world_size), 3000)
        assert num_tokens <= 1.05 * 2048 * num_rows
        assert requests <= num_rows / 15


def test_the_first_batch_waits_for_its_own_reads_only(tmp_path, monkeypatch):
    with open(tmp_path / "train.bin", "wb") as file:
        file.truncate(2 * 10**8)
    rows = st.windows(st.open_corpus(tmp_path, dtype="uint16"), 2048)
    counts, view = [], Session.view

    async def stall_after_the_first(session, ranges):
        counts.append(len(ranges))
        return await (view(session, ranges) if len(counts) == 1 else asyncio.sleep(20))

    monkeypatch.setattr(Session, "view", stall_after_the_first)
    with st.Pipeline(rows, 8, rank=0, world_size=8, output="numpy") as pipeline:
        next(iter(pipeline))
        assert pipeline.stats().requests == counts[0] == 8
