"""A shuffled epoch from each format beside raw shards, and its memory at ten times the input.

Every epoch runs in a process of its own, with opening inside the clock. A cached format starts
with an empty cache, so its figures include decoding.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import streamtok as st
from benchmarks.data import VOCAB_SIZE, warm
from tests.formats import writers

BATCH_SIZE, SEQ_LEN, NUM_SHARDS, MEAN_DOCUMENT_TOKENS = 32, 2048, 20, 1000
Shards = Iterator[list[np.ndarray]]


def each(write, suffix: str, folder: Path, shards: Shards) -> None:
    for number, documents in enumerate(shards):
        write(folder / f"train_{number:02}{suffix}", documents)


def mds(folder: Path, shards: Shards, compression: str | None = None) -> None:
    columns = ({"tokens": documents} for documents in shards)
    writers.mds(folder, columns, {"tokens": "ndarray:uint16"}, compression=compression)


def parquet(path: Path, documents: list[np.ndarray]) -> None:
    writers.table(path, {"input_ids": documents}, rows_per_batch=1000)


FORMATS = {
    "npy": partial(each, writers.npy, ".npy"),
    "olmo": partial(each, writers.dolma, ".npy"),
    "llmc": partial(each, writers.llmc, ".bin"),
    "megatron": partial(each, writers.megatron, ""),
    "datatrove": partial(each, writers.datatrove, ".ds"),
    "litdata": writers.litdata,
    "litpkds": partial(each, writers.litpkds, ".bin"),
    "mds": mds,
    "mds-zstd": partial(mds, compression="zstd"),
    "parquet": partial(each, parquet, ".parquet"),
}


def write(writer, folder: Path, num_tokens: int) -> Path:
    """Write the same documents, whatever the format."""

    def shards() -> Shards:
        generator, size = np.random.default_rng(0), num_tokens // NUM_SHARDS
        for _ in range(NUM_SHARDS):
            cuts = np.unique(generator.integers(1, size, size // MEAN_DOCUMENT_TOKENS))
            yield np.split(generator.integers(VOCAB_SIZE, size=size, dtype=np.uint16), cuts)

    writer(folder, shards())
    return folder


def epoch(folder: str, num_shards: int) -> dict[str, float]:
    """Read an epoch of the first few shards, in this process."""
    sidecars = (".idx", ".gz", ".index", ".metadata", ".json")
    files = [path for path in Path(folder).iterdir() if path.suffix not in sidecars]
    files.sort(key=lambda path: (len(path.name), path.name))
    dtype = "uint16" if files[0].suffix == ".raw" else None
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as cache_dir:
        started, count, checksum = time.perf_counter(), 0, 0
        corpus = st.open_corpus(files[:num_shards], dtype=dtype, cache_dir=cache_dir)
        for batch in st.Pipeline(st.windows(corpus, SEQ_LEN), BATCH_SIZE, output="numpy"):
            count += batch["inputs"].size
            checksum += int(batch["targets"][-1, -1])
        elapsed_s = time.perf_counter() - started
    # Unlike ru_maxrss, this does not start at the parent's peak.
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"speed": count / elapsed_s, "peak_mib": int(peak_kib) / 1024, "checksum": checksum}


def in_child(folder: Path, num_shards: int = NUM_SHARDS) -> dict[str, float]:
    warm(folder)
    command = [sys.executable, "-m", "benchmarks.formats", "--child", folder, str(num_shards)]
    root = Path(__file__).resolve().parents[1]
    return json.loads(subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout)


def compare(name: str, folder: Path, raw: Path, rounds: int) -> None:
    pairs = [(in_child(folder), in_child(raw)) for _ in range(rounds)]
    assert all(own["checksum"] == base["checksum"] for own, base in pairs), "the tokens differ"
    ratios = [own["speed"] / base["speed"] for own, base in pairs]
    ratio, speed = statistics.median(ratios), statistics.median(own["speed"] for own, _ in pairs)
    small = in_child(folder, NUM_SHARDS // 10)["peak_mib"]
    large = statistics.median(own["peak_mib"] for own, _ in pairs)
    print(
        f"{name:10} {speed / 1e6:5.0f} M tokens/s  {ratio:4.0%} of raw ({min(ratios):.0%} to "
        f"{max(ratios):.0%})  {small:4.0f} MiB, and {large:4.0f} MiB at ten times the input",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # A tenth of this must be two full rounds of blocks, or the buffers are not yet at their size.
    parser.add_argument("--tokens", type=int, default=2 * 10**9)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(epoch(arguments.child[0], int(arguments.child[1]))))
        return
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as raw:
        write(partial(each, writers.raw, ".raw"), Path(raw), arguments.tokens)
        for name in arguments.formats:
            with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
                write(FORMATS[name], Path(folder), arguments.tokens)
                compare(name, Path(folder), Path(raw), arguments.rounds)


if __name__ == "__main__":
    main()
