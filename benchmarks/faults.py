"""One epoch from each store, through a clean proxy and a faulty one, checked against local disk.

MinIO is a real server. The other stores are stand-ins on one small Python server, read through
their real libraries, so compare their speed with that of the S3 stand-in. The clock covers opening
the corpus and every batch. Bytes are counted by the proxy. It fails if an epoch takes over 15 s,
which is the limit for the default 52 MB.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import streamtok as st
from benchmarks.data import random_shards
from tests.support import clouds
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import ENVIRONMENT, S3Server

BATCH_SIZE, SEQ_LEN, NUM_SHARDS = 8, 2048, 8
FAULTS = {"throttle": 0.05, "cut": 0.02, "reset": 0.02, "stall": 0.005}
STAND_INS = {"S3": clouds.S3, "Google": clouds.Google, "Azure": clouds.Azure, "Hub": clouds.Hub}
STORES = [*STAND_INS, "MinIO"]
LONGEST_EPOCH_S = 15


class Served(NamedTuple):
    url: str
    endpoint: str
    options_for: Callable[[str], dict[str, str]]
    """Given the address of a proxy in front."""


def epoch(source: object, options: dict[str, str] | None, ranks: int) -> tuple[str, int, int]:
    """Run each rank in turn. Return a digest of every batch, and the retries and hedges."""
    corpus = st.open_corpus(source, dtype="uint16", storage_options=options)
    rows = st.windows(corpus, SEQ_LEN)
    digest, retries, hedges = hashlib.sha256(), 0, 0
    for rank in range(ranks):
        with st.Pipeline(rows, BATCH_SIZE, rank=rank, world_size=ranks, output="numpy") as pipeline:
            for batch in pipeline:
                digest.update(batch["inputs"])
                digest.update(batch["targets"])
            retries += pipeline.stats().retries
            hedges += pipeline.stats().hedges
    return digest.hexdigest(), retries, hedges


@contextlib.contextmanager
def serving(name: str, folder: Path) -> Iterator[Served]:
    if name == "MinIO":
        with S3Server() as s3:
            os.environ.update(s3.environment)
            options = s3.storage_options
            yield Served(s3.upload(folder), s3.endpoint, lambda at: options | {"endpoint_url": at})
        return
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(
        target=stand_in, args=(name, folder, theirs), daemon=True
    )
    server.start()
    url, endpoint, environment = ours.recv()
    os.environ.update(ENVIRONMENT | environment)

    def options_for(front: str) -> Any:
        ours.send(front)
        return ours.recv()

    try:
        yield Served(url, endpoint, options_for)
    finally:
        server.kill()


def stand_in(name: str, folder: Path, parent: Connection) -> None:
    """Serve from a process of its own, so as to share no GIL with what is measured."""
    with STAND_INS[name](folder) as cloud:
        parent.send((cloud.url, cloud.endpoint, cloud.environment))
        while True:
            cloud.front = parent.recv()
            parent.send(cloud.options(cloud.front))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=26_000_000)
    parser.add_argument("--latency-ms", type=float, default=0.0)
    parser.add_argument("--ranks", type=int, default=4, help="more ranks make more, smaller reads")
    parser.add_argument("--seeds", type=int, default=3, help="how many faulty epochs to run")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    args = parser.parse_args()

    shares = ", ".join(f"{share:.1%} {name}" for name, share in FAULTS.items())
    print(f"{args.tokens:,} tokens, {args.latency_ms:g} ms away, {args.ranks} ranks in turn")
    print(f"Faults: {shares}")
    print("store   run        seconds  requests  retries  hedges  faults  bytes/byte")
    runs = {"clean": {}} | {f"faulty {n}": FAULTS | {"seed": n} for n in range(args.seeds)}
    seconds = {}
    with random_shards(args.tokens, NUM_SHARDS) as folder:
        expected = epoch(folder, None, args.ranks)[0]
        for store in args.stores:
            with serving(store, folder) as (url, endpoint, options_for):
                # Untimed, so that no run pays for importing a library.
                st.open_corpus(url, dtype="uint16", storage_options=options_for(endpoint))
                for run, faults in runs.items():
                    with FaultProxy(endpoint, latency_s=args.latency_ms / 1000, **faults) as proxy:
                        options, started = options_for(proxy.endpoint), time.perf_counter()
                        digest, retries, hedges = epoch(url, options, args.ranks)
                        took = seconds[store, run] = time.perf_counter() - started
                        counts = proxy.counts()
                    if digest != expected:
                        raise SystemExit(
                            f"The {run} epoch from {store} differs from the local one."
                        )
                    print(
                        f"{store:<8}{run:<9}{took:>9.2f}"
                        f"{counts['requests']:>10,}{retries:>9,}{hedges:>8,}"
                        f"{sum(counts[fault] for fault in FAULTS):>8,}"
                        f"{counts['body_bytes'] / (2 * args.tokens):>12.3f}"
                    )
    slowest_s = max(seconds.values())
    print(f"Every epoch was identical to the local one. The slowest took {slowest_s:.1f} s.")
    if slowest_s > LONGEST_EPOCH_S:
        raise SystemExit(f"That is more than {LONGEST_EPOCH_S} s.")


if __name__ == "__main__":
    main()
