"""What checking checksums costs: an epoch of written shards, beside the same files as raw ones."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import streamtok as st
from benchmarks.compare.bucket import Bucket
from benchmarks.data import random_shards, warm


def tokens_per_s(source: str) -> float:
    started = time.perf_counter()
    rows = st.windows(st.open_corpus(source, dtype="uint16"), 2048)
    num_tokens = sum(batch["inputs"].size for batch in st.Pipeline(rows, 32, output="numpy"))
    return num_tokens / (time.perf_counter() - started)


def compare(place: str, root: str, rounds: int) -> None:
    ratios = []
    for number in range(rounds):
        names = ("checked", "raw")[:: -1 if number % 2 else 1]
        speeds = {name: tokens_per_s(f"{root}/{name}") for name in names}
        ratios.append(speeds["checked"] / speeds["raw"])
    low, median, high = min(ratios), statistics.median(ratios), max(ratios)
    print(f"{place:16} {median:.0%} of the raw speed ({low:.0%} to {high:.0%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=500_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as root:
        checked, raw = Path(root, "checked"), Path(root, "raw")
        with random_shards(arguments.tokens, 1) as source:
            tokens = st.open_corpus(source, dtype="uint16")
            st.write(checked, tokens, dtype="uint16", shard_tokens=10**8)
        raw.mkdir()
        for path in checked.glob("*.bin"):
            os.link(path, raw / path.name)
        warm(checked)
        compare("local, warm", root, arguments.rounds)
        with Bucket(root, delay_s=0.03) as bucket:
            os.environ.update(bucket.environment)
            compare("S3 behind 30 ms", bucket.url, arguments.rounds)


if __name__ == "__main__":
    main()
