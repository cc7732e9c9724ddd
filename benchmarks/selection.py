"""What `corpus.select` costs: to choose among many documents, and then to read the selection.

Choosing runs in a new process, whose peak memory is given whole. Reading is one shuffled epoch of
windows from warm files, beside the same of the whole corpus, with start-up inside the clock.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import streamtok as st
from benchmarks.compare.bucket import Bucket
from benchmarks.data import VOCAB_SIZE, warm

BATCH_SIZE, SEQ_LEN, EOS_ID = 32, 2048, VOCAB_SIZE - 1
SHARES = {"whole": 1.0, "1% left out": 0.99, "half left out": 0.5}


def write_documents(folder: Path, lengths: np.ndarray, repeats: int) -> None:
    """Write raw shards in which each document ends with EOS. They are all alike."""
    ends = np.cumsum(lengths)
    tokens = np.random.default_rng(1).integers(EOS_ID, size=ends[-1], dtype=np.uint16)
    tokens[ends - 1] = EOS_ID
    folder.mkdir()
    for number in range(repeats):
        tokens.tofile(folder / f"train_{number}.bin")


def choose(folder: Path, cache_dir: Path, share: float) -> tuple[float, float]:
    """Return the seconds that selecting takes, and the process's peak memory in MiB."""
    corpus = st.open_corpus(folder, dtype="uint16", eos_id=EOS_ID, cache_dir=cache_dir)
    random, began = np.random.default_rng(0), time.perf_counter()
    corpus.select(lambda chunk: random.random(len(chunk["length"])) < share)
    elapsed_s = time.perf_counter() - began
    return elapsed_s, int(
        Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    ) / 1024


def choosing(work: Path, millions: int) -> None:
    lengths = np.random.default_rng(0).integers(2, 6, 1_000_000)
    for count in (millions // 10, millions):
        write_documents(folder := work / f"short_{count}", lengths, count)
        for name, share in list(SHARES.items())[1:]:
            with (
                tempfile.TemporaryDirectory(dir=work) as cache_dir,
                multiprocessing.get_context("spawn").Pool(1) as pool,
            ):
                elapsed_s, peak = pool.apply(choose, (folder, Path(cache_dir), share))
            print(f"{count:4}M documents, {name:14} {elapsed_s:6.2f} s {peak:5.0f} MiB", flush=True)


def epoch(corpus: st.Corpus) -> tuple[float, float, float]:
    """Return tokens a second, bytes fetched for each one used, and KiB a request."""
    began = time.perf_counter()
    with st.Pipeline(st.windows(corpus, SEQ_LEN), BATCH_SIZE) as pipeline:
        tokens = sum(batch["inputs"].numel() for batch in pipeline)
        speed, stats = tokens / (time.perf_counter() - began), pipeline.stats()
    return speed, stats.bytes_fetched / (2 * tokens), stats.bytes_fetched / stats.requests / 1024


def reading(source: str | Path, cache_dir: Path, rounds: int) -> None:
    whole = st.open_corpus(source, dtype="uint16", eos_id=EOS_ID, cache_dir=cache_dir)
    draws = np.random.default_rng(0).random(len(whole.document_lengths()))
    corpora = {name: whole.select(draws < s) if s < 1 else whole for name, s in SHARES.items()}
    epoch(whole[: 10 * BATCH_SIZE * SEQ_LEN])  # Imports are not start-up.
    found = [{name: epoch(corpus) for name, corpus in corpora.items()} for _ in range(rounds)]
    for name in SHARES:
        speed, fetched, size = map(statistics.median, zip(*(f[name] for f in found), strict=True))
        ratio = statistics.median(own[name][0] / own["whole"][0] for own in found)
        print(
            f"  {name:14} {speed / 1e6:6.0f}M tokens/s {ratio:5.0%}, {fetched:.3f} bytes fetched "
            f"for each, {size:.0f} KiB a request"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["choosing", "disk", "bucket"])
    parser.add_argument("--million-documents", type=int, default=100, help="To choose among.")
    parser.add_argument("--shards", type=int, default=10, help="To read: 100M tokens each.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as name:
        work = Path(name)
        if arguments.part == "choosing":
            return choosing(work, arguments.million_documents)
        lengths = np.random.default_rng(0).lognormal(6, 1.1, 135_000).astype(np.int64) + 2
        write_documents(folder := work / "data", lengths, arguments.shards)
        warm(folder)
        if arguments.part == "disk":
            return reading(folder, work / "cache", arguments.rounds)
        with Bucket(folder, delay_s=0.03) as bucket:
            os.environ.update(bucket.environment)
            return reading(bucket.url, work / "cache", arguments.rounds)


if __name__ == "__main__":
    main()
