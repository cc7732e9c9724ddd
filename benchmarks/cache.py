"""How fast rows come that are read through the cache, and how long a warm start takes.

It uses only the public API, so that it can be run on two versions: python -m benchmarks.cache
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamtok as st

CASES = {
    "Parquet, windows": ("parquet", lambda corpus: st.windows(corpus, 2048)),
    "Parquet, packed": ("parquet", lambda corpus: st.packed(corpus, 2048, pad_id=0)),
    "written, packed": ("written", lambda corpus: st.packed(corpus, 2048, pad_id=0)),
    "written, selected": ("written", lambda corpus: st.windows(corpus.select(is_long), 2048)),
}


def is_long(documents):
    return documents["length"] > 200


def write_data(folder, num_tokens):
    generator = np.random.default_rng(0)
    edges = np.r_[0, np.cumsum(generator.integers(2, 2000, num_tokens // 1000))]
    tokens = generator.integers(0, 50_000, edges[-1], np.uint16)
    column = pa.LargeListArray.from_arrays(edges, tokens)
    (folder / "parquet").mkdir()
    pq.write_table(pa.table({"input_ids": column}), folder / "parquet" / "a.parquet", 10_000)
    st.write(folder / "written", np.split(tokens, edges[1:-1]), dtype="uint16")


def measure(source, cache_dir, make_rows):
    """Return the seconds until there are rows, and the tokens a second over an epoch."""
    began = time.perf_counter()
    rows = make_rows(st.open_corpus(source, cache_dir=cache_dir))
    opened = time.perf_counter()
    num_tokens = sum(batch["inputs"].size for batch in st.Pipeline(rows, 32, output="numpy"))
    return opened - began, num_tokens / (time.perf_counter() - opened)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_data(folder := Path(name), options.tokens)
        for title, (source, make_rows) in CASES.items():
            # The first round fills the cache.
            _, *rounds = [
                measure(folder / source, folder / "cache", make_rows)
                for _ in range(1 + options.rounds)
            ]
            start_s, rate = map(statistics.median, zip(*rounds, strict=True))
            print(f"{title:20} starts in {start_s:.3f} s, {rate / 1e6:,.0f} M tokens/s")


if __name__ == "__main__":
    main()
