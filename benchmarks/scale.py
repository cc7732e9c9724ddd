"""Time and memory to the first batch of a vast corpus, and flatness over a million batches.

Each case runs in a fresh process, which imports torch before the clock starts.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

import streamtok as st
from benchmarks.data import random_shards

MIB = 1 << 20


def peak_mib() -> float:
    # Not getrusage, whose peak is inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def first_batch(folder: str, name: str) -> None:
    before, started = peak_mib(), time.perf_counter()
    corpus = st.open_corpus(folder, dtype="uint16")
    with st.Pipeline(st.windows(corpus, 2048), 32, rank=5, world_size=64) as pipeline:
        pipeline.seek(len(pipeline) * 9 // 10)
        batches = iter(pipeline)
        assert next(batches)["inputs"].dtype == torch.int64
        seconds = time.perf_counter() - started
        for _ in range(500):
            next(batches)
    print(
        f"{name}, rank 5 of 64, at 90%: first batch {seconds:.2f} s after open_corpus began; peak "
        f"after 500 more {peak_mib():.0f} MiB, {peak_mib() - before:.0f} above the imports"
    )


def soak(folder: str, num_batches: int) -> None:
    process, rows = psutil.Process(), st.windows(st.open_corpus(folder, dtype="uint16"), 512)
    pipeline = st.Pipeline(rows, 8, repeat=True)
    for _ in pipeline:
        if pipeline.step % (num_batches // 10) == 0:
            print(
                f"batch {pipeline.step:9,}, epoch {pipeline.epoch:2}: "
                f"{process.memory_info().rss / MIB:4.0f} MiB, {threading.active_count()} threads, "
                f"{process.num_fds()} descriptors, state of "
                f"{len(pipeline.state_dict()['streamtok'])} bytes"
            )
        if pipeline.step == num_batches:
            break
    for loops in range(1, 301):
        next(iter(pipeline))
        if loops % 100 == 0:
            pipeline.close()
            print(
                f"{loops} loops broken off: {process.memory_info().rss / MIB:4.0f} MiB, "
                f"{threading.active_count()} threads, {process.num_fds()} descriptors"
            )


def in_fresh_process(function: object, *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    num_batches = parser.parse_args().batches
    for num_shards in (3000, 100_000):
        with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
            for number in range(num_shards):
                with open(Path(folder, f"train_{number}.bin"), "wb") as file:
                    file.truncate(2 * 15 * 10**12 // num_shards)
            in_fresh_process(first_batch, folder, f"15T tokens in {num_shards:,} sparse files")
    with random_shards(300_000_000, 30) as shards:
        in_fresh_process(soak, str(shards), num_batches)


if __name__ == "__main__":
    main()
