"""Bytes fetched by the ranks of one machine over several epochs, with and without `keep_bytes`.

Each rank is a process of its own, and all run at once. Bytes are counted by the server, opening
included. Every batch is checked against the same rank's from the local disk.
"""

import argparse
import hashlib
import multiprocessing
import os
import tempfile
from functools import partial
from typing import Any

import streamtok as st
from benchmarks.compare.bucket import Bucket
from benchmarks.data import random_shards


def digest(source: object, options: dict[str, Any], epochs: int, ranks: int, rank: int) -> str:
    rows = st.windows(st.open_corpus(source, dtype="uint16", **options), 2048)
    seen = hashlib.sha256()
    with st.Pipeline(rows, 8, rank=rank, world_size=ranks, output="numpy") as pipeline:
        for _ in range(epochs):
            for batch in pipeline:
                seen.update(batch["inputs"].astype("uint16"))
    return seen.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    stored = 2 * args.tokens
    print(f"{args.tokens:,} tokens, {args.ranks} ranks, {args.epochs} epochs, 30 ms away")
    print("keep_bytes / stored  fetched / stored  disk / keep_bytes")
    with random_shards(args.tokens, 8) as folder, Bucket(folder, delay_s=0.03) as bucket:
        os.environ.update(bucket.environment)

        def run(source: object, **options: Any) -> list[str]:
            work = partial(digest, source, options, args.epochs, args.ranks)
            with multiprocessing.get_context("spawn").Pool(args.ranks) as pool:
                return pool.map(work, range(args.ranks), chunksize=1)

        expected = run(folder)
        for share in (0, 0.5, 1.01):
            keep_bytes, before = int(share * stored), bucket.counts()["body_bytes"]
            with tempfile.TemporaryDirectory() as cache_dir:
                if run(bucket.url, keep_bytes=keep_bytes, cache_dir=cache_dir) != expected:
                    raise SystemExit("The batches differ from the local ones.")
                paths = [f"{top}/{name}" for top, _, names in os.walk(cache_dir) for name in names]
                disk = sum(os.stat(path).st_blocks * 512 for path in paths)
            fetched = bucket.counts()["body_bytes"] - before
            print(f"{share:>19.2f}{fetched / stored:>18.3f}{disk / max(keep_bytes, 1):>19.3f}")
    print("Every batch was identical to the local one.")


if __name__ == "__main__":
    main()
