"""What streaming costs the training process: its speed, its time spent waiting, and its memory.

The bucket, which is 30 ms away, runs on this machine, so on few cores it competes with the step as
a real one would not. The CPU time of the loader's own threads is shown beside it.
"""

import argparse
import importlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.compare import bucket, machine, processes
from benchmarks.compare.settings import FAR_DELAY_S
from benchmarks.data import random_shards
from tests.support.fault_proxy import FaultProxy

SEQ_LEN, STEP_S = 2048, 0.01
BATCH_SIZE, WORLD_SIZE = 8, 8
READS_PER_STALL = 500
ROUND_ROWS = 768 * 64
ROUND_STEPS = ROUND_ROWS // (BATCH_SIZE * WORLD_SIZE)
BASELINE_STEPS, TAIL_STEPS = 250, 50
MIB = 1 << 20
Batch = dict[str, torch.Tensor]


class Spell(NamedTuple):
    seconds: float
    step_cpu_s: float
    others_cpu_s: float


def endless(source: str, batch_size: int, world_size: int, **options: Any) -> Any:
    """Return rank 0's pipeline."""
    import streamtok as st  # Not above, so that the memory figure can include importing it.

    rows = st.windows(st.open_corpus(source, dtype="uint16", **options), SEQ_LEN)
    return st.Pipeline(rows, batch_size, repeat=True, rank=0, world_size=world_size)


def launch_bound_step() -> Callable[[Batch], None]:
    """Make a step of tiny torch calls, each of which lets go of the GIL and must win it back."""

    def step(batch: Batch, calls: int) -> None:
        value = batch["inputs"][0, :8].float()
        for _ in range(calls):
            value = value.neg()

    batch, timings = {"inputs": torch.zeros(BATCH_SIZE, SEQ_LEN, dtype=torch.int64)}, []
    for _ in range(200):
        started = time.perf_counter()
        step(batch, 5000)
        timings.append(time.perf_counter() - started)
    calls = round(5000 * STEP_S / statistics.median(timings))
    return lambda batch: step(batch, calls)


def slowdown(url: str, pairs: int) -> dict[str, Any]:
    """Time the step streaming, with a baseline on one held batch before and after.

    A streaming spell is a whole round of blocks, as reads come in bursts once a round. It ends
    with some steps on the held batch, during which the reads it set off finish: what they cost is
    charged to streaming, and the next baseline starts beside an idle loader.

    A shared machine's speed drifts by more than the cost. So there is a second figure, the time
    for which the step was not running. Drift cancels out of it, but it misses a colder cache.
    """
    step, batches = launch_bound_step(), iter(endless(url, BATCH_SIZE, WORLD_SIZE))
    held = next(batches)

    def spell(streamed_steps: int, held_steps: int) -> Spell:
        source = itertools.chain(itertools.islice(batches, streamed_steps), [held] * held_steps)
        started, others_before = time.perf_counter(), time.process_time() - time.thread_time()
        step_cpu_s = 0.0
        for batch in source:
            step_cpu_s -= time.thread_time()
            step(batch)
            step_cpu_s += time.thread_time()
        others_cpu_s = time.process_time() - time.thread_time() - others_before
        return Spell(time.perf_counter() - started, step_cpu_s, others_cpu_s)

    spell(0, 200)  # The buffers fill.
    baselines, spells = [spell(0, BASELINE_STEPS)], []
    for _ in range(pairs):
        spells.append(spell(ROUND_STEPS, TAIL_STEPS))
        baselines.append(spell(0, BASELINE_STEPS))
    batches.close()
    steps_s = [baseline.seconds / BASELINE_STEPS for baseline in baselines]
    idle_stretch = statistics.median(b.seconds / b.step_cpu_s for b in baselines)
    around = map(statistics.mean, itertools.pairwise(steps_s))
    return {
        "step_s": statistics.median(steps_s),
        "slowdowns": [
            (timing.seconds / step_s - TAIL_STEPS) / ROUND_STEPS - 1
            for timing, step_s in zip(spells, around, strict=True)
        ],
        "not_running": [
            (timing.seconds / timing.step_cpu_s - idle_stretch) * (1 + TAIL_STEPS / ROUND_STEPS)
            for timing in spells
        ],
        "baseline_noise": statistics.stdev(steps_s) / statistics.mean(steps_s),
        "loader_cpu_s_per_step": statistics.mean(s.others_cpu_s for s in spells) / ROUND_STEPS,
        "idle_cpu_s_per_step": statistics.mean(b.others_cpu_s for b in baselines) / BASELINE_STEPS,
    }


def timed_steps(batches: Iterator[Batch], count: int) -> tuple[list[float], float]:
    """Return the time in each `next`, and in all. A step sleeps, as if waiting for a GPU."""
    started, in_next = time.perf_counter(), []
    for _ in range(count):
        asked = time.perf_counter()
        next(batches)
        in_next.append(time.perf_counter() - asked)
        time.sleep(STEP_S)
    return in_next, time.perf_counter() - started


def waiting(url: str, rounds: int, **options: Any) -> dict[str, Any]:
    """Measure the time with no batch ready, and all the time in `next`."""
    started = time.perf_counter()
    with endless(url, BATCH_SIZE, WORLD_SIZE, **options) as pipeline:
        next(batches := iter(pipeline))
        first_batch_s, first_wait_s = time.perf_counter() - started, pipeline.stats().wait_s
        time.sleep(STEP_S)
        in_next, elapsed_s = timed_steps(batches, rounds * ROUND_STEPS)
        starved_s = pipeline.stats().wait_s - first_wait_s
    return {
        "steps": len(in_next),
        "first_batch_s": first_batch_s,
        "share_with_no_batch": starved_s / elapsed_s,
        "share_in_next": sum(in_next) / elapsed_s,
        "longest_s": max(in_next),
    }


def waiting_through_stalls(server: bucket.Bucket, rounds: int) -> dict[str, Any]:
    """The same behind a proxy, which never answers one read in `READS_PER_STALL`."""
    # Evenly spaced, as a random 0.2% of a few hundred reads is often none.
    half = ["ok"] * (READS_PER_STALL // 2)
    with FaultProxy(server.endpoint) as proxy:
        proxy.set(script=[*half, "stall", *half[1:]] * rounds, only="(?i)range: *bytes=")
        options = server.storage_options | {"endpoint_url": proxy.endpoint}
        found, counts = waiting(server.url, rounds, storage_options=options), proxy.counts()
    return found | {"requests": counts["requests"], "stalls": counts["stall"]}


def memory_bytes(source: str) -> dict[str, int]:
    command = [sys.executable, "-m", "benchmarks.trainer_cost", "--memory-of", source]
    return json.loads(subprocess.check_output(command))


def local_memory_bytes(num_tokens: int) -> dict[str, int]:
    """Measure over sparse files of 100M tokens each."""
    with tempfile.TemporaryDirectory(prefix="streamtok-bench-") as folder:
        for number, start in enumerate(range(0, num_tokens, 10**8)):
            with open(Path(folder, f"train_{number}.bin"), "wb") as file:
                file.truncate(2 * min(10**8, num_tokens - start))
        return memory_bytes(folder)


def own_peak_bytes(source: str) -> dict[str, int]:
    """Return this process's peaks over four rounds, less what it holds now.

    Resident memory also counts the pages of mapped files, which the kernel can drop.
    """
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    pid = os.getpid()
    resident, private = processes.peak_resident_bytes(pid), [processes.memory_bytes([pid])]
    for step, _ in enumerate(itertools.islice(endless(source, 32, 1), 4 * ROUND_ROWS // 32)):
        if step % 1000 == 0:
            time.sleep(0.3)  # Lets every queue fill, as it does behind a real step.
        if step % 10 == 0:
            private.append(processes.memory_bytes([pid]))
    return {
        "private": max(private) - private[0],
        "resident": processes.peak_resident_bytes(pid) - resident,
    }


def report(result: dict[str, Any]) -> str:
    lines = []
    if found := result.get("slowdown"):
        each, lost = found["slowdowns"], found["not_running"]
        error = statistics.stdev(each) / math.sqrt(len(each))
        lines.append(
            f"Launch-bound {found['step_s'] * 1e3:.1f} ms step, slower by "
            f"{statistics.mean(each):+.1%} ± {error:.1%}, from {min(each):+.1%} to {max(each):+.1%}"
            f" over {len(each)} pairs. The baseline varies by {found['baseline_noise']:.1%}. The "
            f"loader's threads use {found['loader_cpu_s_per_step'] * 1e3:.3f} ms of CPU a step "
            f"({found['idle_cpu_s_per_step'] * 1e3:.3f} in the baseline). Time in next, or without "
            f"the GIL or a core, adds {statistics.mean(lost):.1%} ({min(lost):.1%} to "
            f"{max(lost):.1%})."
        )
    for found in filter(None, map(result.get, ("waiting", "stalls"))):
        lines.append(
            f"Over {found['steps']:,} steps after a first batch at {found['first_batch_s']:.2f} s, "
            f"no batch was ready for {found['share_with_no_batch']:.2%} of the time, and the loop "
            f"was in next for {found['share_in_next']:.2%}. The longest wait is "
            f"{found['longest_s'] * 1e3:.1f} ms."
        )
        if "stalls" in found:
            lines[-1] += f" {found['stalls']} of {found['requests']:,} requests stalled."
    if found := result.get("memory"):
        sizes = [
            f"{size['private'] / MIB:.0f} ({size['resident'] / MIB:.0f}) MiB {where}"
            for where, size in found.items()
        ]
        lines.append(f"Private (and resident) memory above torch: {', '.join(sizes)}.")
    return "\n".join(lines)


def main() -> None:
    parts = ["slowdown", "waiting", "stalls", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=int, default=6, help="at least 2")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of blocks to time waits in")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/trainer_cost.json"))
    parser.add_argument("--memory-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory_of:
        print(json.dumps(own_peak_bytes(args.memory_of)))
        return
    if args.pairs < 2 or args.rounds < 1:
        parser.error("--pairs is at least 2 and --rounds at least 1")

    torch.set_num_threads(1)
    result: dict[str, Any] = {"hardware": machine.hardware() | {"S3 server": bucket.version()}}
    loader = importlib.import_module("benchmarks.compare.loaders.streamtok")
    for name in loader.REMOTE_IMPORTS:  # Imports stay outside the clock.
        importlib.import_module(name)
    # Two whole rounds, so that blocks are full size. Later rounds are of later epochs.
    with (
        random_shards(2 * ROUND_ROWS * SEQ_LEN + 1, 8) as folder,
        bucket.Bucket(folder, delay_s=FAR_DELAY_S) as server,
    ):
        os.environ.update(server.environment)
        if "memory" in args.parts:
            result["memory"] = {
                "for 1G local tokens": local_memory_bytes(10**9),
                "for 10G": local_memory_bytes(10**10),
                "from the bucket": memory_bytes(server.url),
            }
        if "waiting" in args.parts:
            result["waiting"] = waiting(server.url, args.rounds)
        if "stalls" in args.parts:
            result["stalls"] = waiting_through_stalls(server, args.rounds)
        if "slowdown" in args.parts:
            result["slowdown"] = slowdown(server.url, args.pairs)
    print(report(result))
    args.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
