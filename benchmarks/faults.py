"""One epoch from S3 through a clean proxy and through a faulty one, checked against local disk.

The clock covers opening the corpus and every batch. Bytes are counted by the proxy.
"""

import argparse
import hashlib
import itertools
import os
import time

import streamtok as st
from benchmarks.data import random_shards
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import S3Server

BATCH_SIZE, SEQ_LEN, NUM_SHARDS = 8, 2048, 8
FAULTS = {"throttle": 0.05, "cut": 0.02, "reset": 0.02, "stall": 0.005}
RANKS = (1, 4)  # A lone rank merges its reads, and so meets few faults.
TARGET_S = 30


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=13_000_000)
    parser.add_argument("--latency-ms", type=float, default=0.0)
    parser.add_argument("--seeds", type=int, default=3, help="how many faulty epochs to run")
    args = parser.parse_args()

    with random_shards(args.tokens, NUM_SHARDS) as folder, S3Server() as s3:
        os.environ.update(s3.environment)
        url = s3.upload(folder)
        # Untimed, so that no run pays for importing s3fs.
        st.open_corpus(url, dtype="uint16", storage_options=s3.storage_options)

        shares = ", ".join(f"{share:.1%} {name}" for name, share in FAULTS.items())
        print(f"{args.tokens:,} tokens from {s3.kind}, {args.latency_ms:g} ms away")
        print(f"Faults: {shares}. Target for 13M tokens: under {TARGET_S} s")
        print("ranks  run        seconds  x clean  requests  retries  hedges  stalls  bytes/byte")
        runs = {"clean": {}} | {f"faulty {n}": FAULTS | {"seed": n} for n in range(args.seeds)}
        expected = {ranks: epoch(folder, None, ranks)[0] for ranks in RANKS}
        seconds = {}
        for ranks, (name, faults) in itertools.product(RANKS, runs.items()):
            with FaultProxy(s3.endpoint, latency_s=args.latency_ms / 1000, **faults) as proxy:
                options = s3.storage_options | {"endpoint_url": proxy.endpoint}
                started = time.perf_counter()
                digest, retries, hedges = epoch(url, options, ranks)
                seconds[name] = time.perf_counter() - started
                counts = proxy.counts()
            if digest != expected[ranks]:
                raise SystemExit(f"The {name} epoch differs from the local one.")
            bytes_per_byte = counts["body_bytes"] / (2 * args.tokens)
            print(
                f"{ranks:>5}  {name:<9}{seconds[name]:>9.2f}"
                f"{seconds[name] / seconds['clean']:>9.2f}{counts['requests']:>10,}{retries:>9,}"
                f"{hedges:>8,}{counts['stall']:>8,}{bytes_per_byte:>12.3f}"
            )
        print("Every epoch was identical to the local one.")


if __name__ == "__main__":
    main()
