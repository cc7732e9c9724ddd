"""One shuffled epoch from warm local tokens, beside a nanoGPT-style loop and the floor.

Each contender makes the same number of int64 torch batches, with its start-up inside the clock.
streamtok also runs with batches of 4 rows, which is a GPU's usual share.
"""

import argparse
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import streamtok as st
from benchmarks.data import random_shards, warm

BATCH_SIZE, SMALL_BATCH_SIZE, SEQ_LEN = 32, 4, 2048
Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]
WORK = {
    "MainThread": "the training loop",
    "streamtok-batch": "writing batches",
    "streamtok-plan": "planning",
    "streamtok-worker": "mapping blocks",
    "streamtok": "the event loop",
}


def streamtok_epoch(path: Path, num_batches: int, batch_size: int = BATCH_SIZE) -> Pairs:
    corpus = st.open_corpus(path, dtype="uint16")
    for batch in st.Pipeline(st.windows(corpus, SEQ_LEN)[: num_batches * BATCH_SIZE], batch_size):
        yield batch["inputs"], batch["targets"]


def small_batches(path: Path, num_batches: int) -> Pairs:
    return streamtok_epoch(path, num_batches, SMALL_BATCH_SIZE)


def memmap_loop(path: Path, num_batches: int) -> Pairs:
    """Random offsets into a memmap that stays open, which is faster than reopening it."""
    tokens = np.memmap(path, np.uint16, "r")

    def stack(starts: list[int]) -> torch.Tensor:
        rows = [tokens[start : start + SEQ_LEN].astype(np.int64) for start in starts]
        return torch.stack([torch.from_numpy(row) for row in rows])

    for _ in range(num_batches):
        starts = torch.randint(len(tokens) - SEQ_LEN, (BATCH_SIZE,)).tolist()
        yield stack(starts), stack([start + 1 for start in starts])


def floor(path: Path, num_batches: int) -> Pairs:
    """No reading or shuffling: only widening one batch into the same two arrays."""
    rows = np.fromfile(path, np.uint16, BATCH_SIZE * (SEQ_LEN + 1)).reshape(BATCH_SIZE, -1)
    inputs, targets = np.empty((2, BATCH_SIZE, SEQ_LEN), np.int64)
    for _ in range(num_batches):
        np.copyto(inputs, rows[:, :-1])
        np.copyto(targets, rows[:, 1:])
        yield torch.from_numpy(inputs), torch.from_numpy(targets)


def tokens_per_s(pairs: Pairs, num_batches: int) -> float:
    started, num_tokens = time.perf_counter(), 0
    for inputs, targets in pairs:  # noqa: B007
        num_tokens += inputs.numel()
    elapsed_s = time.perf_counter() - started
    assert num_tokens == num_batches * BATCH_SIZE * SEQ_LEN
    assert inputs.shape == targets.shape and inputs.dtype == targets.dtype == torch.int64
    return num_tokens / elapsed_s


def cpu_s_by_thread(path: Path, num_batches: int) -> Counter[str]:
    """Read each thread's own clock after an epoch of an endless loop, which keeps them alive."""
    seconds = Counter({WORK["MainThread"]: -time.thread_time()})
    rows = st.windows(st.open_corpus(path, dtype="uint16"), SEQ_LEN)
    with st.Pipeline(rows, BATCH_SIZE, repeat=True) as pipeline:
        batches = iter(pipeline)
        deque(islice(batches, num_batches), maxlen=1)
        for thread in threading.enumerate():
            clock = time.pthread_getcpuclockid(thread.ident)
            seconds[WORK.get(thread.name, thread.name)] += time.clock_gettime(clock)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**9)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    num_batches = (arguments.tokens - 1) // SEQ_LEN // BATCH_SIZE
    speeds: dict[str, list[float]] = {}
    profiles = []
    with random_shards(arguments.tokens, 1) as folder:
        for _ in range(arguments.rounds):
            for contender in (memmap_loop, streamtok_epoch, small_batches, floor):
                warm(folder)
                speed = tokens_per_s(contender(folder / "train_0.bin", num_batches), num_batches)
                speeds.setdefault(contender.__name__, []).append(speed)
            profiles.append(cpu_s_by_thread(folder / "train_0.bin", num_batches))
    for name, rounds in speeds.items():
        to_loop, to_streamtok = (
            np.divide(rounds, speeds[other]) for other in ("memmap_loop", "streamtok_epoch")
        )
        print(
            f"{name:16} {np.median(rounds) / 1e6:6.0f} M tokens/s  {np.median(to_loop):5.1f}x the "
            f"loop ({min(to_loop):.1f} to {max(to_loop):.1f}), {np.median(to_streamtok):4.0%} of "
            f"streamtok's ({min(to_streamtok):.0%} to {max(to_streamtok):.0%})"
        )
    for work in profiles[0]:
        print(f"{np.median([profile[work] for profile in profiles]):5.2f} CPU s an epoch: {work}")


if __name__ == "__main__":
    main()
