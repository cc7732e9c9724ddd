"""What an epoch fetches: counted at a proxy in front of S3, and computed for large clusters."""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np

import streamtok as st
from benchmarks.data import random_shards
from streamtok.engine import Buffering, Job, Meter
from streamtok.engine.plan import plans
from streamtok.order import Pace, Ranks, Timeline
from streamtok.storage import with_session
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import S3Server

SEQ_LEN = 2048


def epoch_digests(source: object, world_size: int, **options: object) -> tuple[list[str], int]:
    """Return a hash of each rank's batches, and how many rows they hold together."""
    digests, num_rows = [], 0
    for rank in range(world_size):
        rows = st.windows(st.open_corpus(source, dtype="uint16", **options), SEQ_LEN)
        digest = hashlib.sha1()
        for batch in st.Pipeline(rows, 32, rank=rank, world_size=world_size, output="numpy"):
            digest.update(batch["inputs"])
            digest.update(batch["targets"])
            num_rows += len(batch["inputs"])
        digests.append(digest.hexdigest())
    return digests, num_rows


def measure_from_s3(num_tokens: int) -> None:
    with random_shards(num_tokens, 7) as folder, S3Server() as s3:
        os.environ.update(s3.environment)
        url = s3.upload(folder)
        for world_size in (4, 7):
            local, num_rows = epoch_digests(folder, world_size)
            with FaultProxy(s3.endpoint) as proxy, tempfile.TemporaryDirectory() as scratch:
                options = s3.storage_options | {"endpoint_url": proxy.endpoint}
                os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = scratch
                remote, _ = epoch_digests(url, world_size, storage_options=options)
                tempfile.tempdir = None
                counts, written = proxy.counts(), len(list(Path(scratch).rglob("*")))
            print(
                f"{world_size} ranks from {s3.kind}: same batches as from disk: {remote == local}, "
                f"{counts['body_bytes'] / (2 * num_tokens):.3f} bytes fetched per byte, "
                f"{num_rows / counts['requests']:.1f} rows per request, "
                f"{written} files in the cache and temporary folders"
            )


def planned_traffic(rows: st.Rows, ranks: Ranks, num_rows: int) -> tuple[int, int, int]:
    """Run the real planner for `num_rows` of one rank. Return its rows, tokens and requests."""
    timeline = Timeline(len(rows), (Pace(0, 0, 4 * ranks.world_size, "drop"),))
    order, buffering = rows.order(st.Lanes(), 0), Buffering(None, 0, None, 1)
    job = Job(rows, order, timeline, ranks, 4, 0, None, False, 0, (), buffering)
    totals = np.zeros(3, np.int64)

    async def plan_ahead(session: object) -> None:
        async for plan in plans(job, job.sizes(), session, Meter()):
            totals[:] += plan.num_rows, plan.places[:, 3].sum(), len(plan.places)
            if totals[0] >= num_rows:
                break

    with_session(plan_ahead)
    return tuple(totals.tolist())


def compute_for_clusters() -> None:
    rows = st.windows(st.synthetic(15 * 10**12, vocab_size=50_257), SEQ_LEN)
    for world_size in (5, 7, 40, 64, 512, 640, 1000, 1024, 1280, 2048):
        sampled = np.unique(np.linspace(0, world_size - 1, 12).astype(int)).tolist()
        totals = [planned_traffic(rows, Ranks(rank, world_size), 4000) for rank in sampled]
        num_rows, num_tokens, requests = np.sum(totals, axis=0)
        print(
            f"{world_size:5} ranks, planned for 15T tokens: "
            f"{num_tokens / (num_rows * SEQ_LEN):.3f} bytes fetched per byte, "
            f"{num_rows / requests:.1f} rows per request"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=150_000_000)
    measure_from_s3(parser.parse_args().tokens)
    compute_for_clusters()


if __name__ == "__main__":
    main()
