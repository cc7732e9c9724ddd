"""The same warm local files as one source and as a mixture of many: speed, memory and fetching.

Each run has a process of its own, so that its peak memory is its own. The clock includes building
the pipeline, and the bytes fetched include what was prefetched when the loop stopped.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import streamtok as st
from benchmarks.data import VOCAB_SIZE, random_shards, warm

BATCH_SIZE, SEQ_LEN, TOKEN_BYTES = 32, 2048, 2
LATE_STEP = 10_000_000


def run(folder: Path, is_mixed: bool, tokens: int, world_size: int) -> dict[str, float]:
    import torch  # noqa: F401  (so that the import is outside the clock and the memory)

    def rows_of(path: Path) -> st.Rows:
        return st.windows(st.open_corpus(path, dtype="uint16"), SEQ_LEN)

    if is_mixed:
        rows = st.mix({path.stem: rows_of(path) for path in folder.iterdir()})
    else:
        rows = rows_of(folder)
    idle, started, cpu_started = peak_memory(), time.perf_counter(), time.process_time()
    pipeline = st.Pipeline(rows, BATCH_SIZE, repeat=True, rank=0, world_size=world_size)
    for batch in itertools.islice(pipeline, max(1, tokens // (BATCH_SIZE * SEQ_LEN))):
        assert batch["inputs"].shape == (BATCH_SIZE, SEQ_LEN)
    stats = pipeline.stats()
    return {
        "M tokens/s": stats.tokens / (time.perf_counter() - started) / 1e6,
        "M tokens per CPU second": stats.tokens / (time.process_time() - cpu_started) / 1e6,
        "peak MiB above idle": (peak_memory() - idle) / 1024,
        "bytes fetched per byte": stats.bytes_fetched / (stats.tokens * TOKEN_BYTES),
    }


def peak_memory() -> int:
    """In KiB, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def late_step_ms(num_sources: int) -> dict[str, float]:
    """Time arithmetic far into a run on 15T tokens, whose weights have changed ten times."""
    corpora = (
        st.synthetic(15 * 10**12 // num_sources, vocab_size=VOCAB_SIZE, seed=seed)
        for seed in range(num_sources)
    )
    sources = {f"source {i}": st.windows(corpus, SEQ_LEN) for i, corpus in enumerate(corpora)}
    schedule = {
        phase * 200_000_000: {name: 1 + (i + phase) % 7 for i, name in enumerate(sources)}
        for phase in range(11)
    }
    rows = st.mix(sources, schedule)
    pipeline = st.Pipeline(rows, BATCH_SIZE, rank=3, world_size=8, output="numpy")
    origin = pipeline.locate(LATE_STEP + 1)[0]
    calls = {
        "locate": lambda: pipeline.locate(LATE_STEP),
        "seek": lambda: pipeline.seek(LATE_STEP),
        "find": lambda: pipeline.find(origin.token_offset + 1, source=origin.source),
    }
    times = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(9), calls.items()):
        started = time.perf_counter()
        call()
        times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**9, help="in all the files together")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--sources", type=int, default=200)
    parser.add_argument("--world-size", type=int, default=1, help="of which rank 0 runs")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tokens = arguments.tokens * arguments.epochs // arguments.world_size
    runs = {False: [], True: []}
    with random_shards(arguments.tokens, arguments.sources) as folder:
        for _, is_mixed in itertools.product(range(arguments.rounds), runs):
            warm(folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(run, folder, is_mixed, tokens, arguments.world_size)
                runs[is_mixed].append(result.result())
    print(f"{'':24} {'1 source':>10} {f'{arguments.sources} sources':>12} {'ratio':>7}")
    for name in runs[False][0]:
        one, many = (statistics.median(result[name] for result in own) for own in runs.values())
        print(f"{name:24} {one:10.2f} {many:12.2f} {many / max(one, 1e-9):7.2f}")
    for name, milliseconds in late_step_ms(arguments.sources).items():
        print(f"{name} at step {LATE_STEP:,}: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
