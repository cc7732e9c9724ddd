"""What a loader costs a real training step on a GPU, and whether its copies overlap the compute.

    python -m benchmarks.gpu [--traces FOLDER]

The same model is trained on a batch that is already on the device, on streamtok, and on a
`DataLoader(pin_memory=True)` over a memmap, in turn, for several rounds. A last, profiled run of
each gives the figures on copies, and a trace to open in Perfetto. `--device cpu` only checks that
the benchmark runs.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from rich.console import Console
from rich.table import Column, Table
from torch.utils.data import DataLoader, Dataset, RandomSampler

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss

Pair = tuple[torch.Tensor, torch.Tensor]
WARM_UP_STEPS = 10
PROFILED_STEPS = 20


@dataclass(frozen=True)
class Job:
    shard: Path
    batch_size: int
    seq_len: int
    workers: int
    device: torch.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


@dataclass(frozen=True)
class Copies:
    """The host-to-device copies of a trace. Shares are of the time they took."""

    nbytes: int
    own_stream_share: float
    overlapped_share: float


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA GPU here, so nothing was measured.")
        return
    with tempfile.TemporaryDirectory(prefix="streamtok-gpu-") as scratch:
        shard = Path(scratch, "train.bin")
        np.random.default_rng(0).integers(0, args.vocab_size, args.tokens, np.uint16).tofile(shard)
        job = Job(shard, args.batch_size, args.seq_len, args.workers, args.device)
        if job.on_gpu and job.device.index is not None:
            torch.cuda.set_device(job.device)
        model = TinyGPT(args.vocab_size, args.seq_len, width=args.width, layers=args.layers)
        step = training_step(model, job)

        rounds = [
            {
                name: measure(job, LOADERS[name], step, args.steps)
                for name in (reversed(LOADERS) if number % 2 else LOADERS)
            }
            for number in range(args.rounds)
        ]
        traces = args.traces or Path(tempfile.mkdtemp(prefix="streamtok-traces-"))
        traces.mkdir(parents=True, exist_ok=True)
        copies = {
            name: profile(job, loader, step, traces / f"{name}.json")
            for name, loader in LOADERS.items()
        }
    report(job, rounds, copies)
    print(f"Traces are in {traces}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--traces", type=Path, help="where to save the profiler's traces")
    sizes = {"tokens": 200_000_000, "batch-size": 32, "seq-len": 2048, "vocab-size": 4096}
    sizes |= {"width": 256, "layers": 2, "workers": 4, "steps": 200, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default:,}")
    return parser.parse_args(argv)


def resident(job: Job) -> Generator[Pair, None, None]:
    with closing(from_streamtok(job)) as batches:
        pair = next(batches)
    yield from itertools.repeat(pair)


def from_streamtok(job: Job) -> Generator[Pair, None, None]:
    rows = st.windows(st.open_corpus(job.shard, dtype="uint16"), job.seq_len)
    with st.Pipeline(rows, job.batch_size, repeat=True, device=job.device) as pipeline:
        for batch in pipeline:
            yield batch["inputs"], batch["targets"]


class MemmapWindows(Dataset):
    def __init__(self, job: Job) -> None:
        self.tokens = np.memmap(job.shard, np.uint16, mode="r")
        self.seq_len = job.seq_len

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.seq_len

    def __getitem__(self, row: int) -> Pair:
        start = row * self.seq_len
        window = torch.from_numpy(self.tokens[start : start + self.seq_len + 1].astype(np.int64))
        return window[:-1], window[1:]


def from_dataloader(job: Job) -> Generator[Pair, None, None]:
    dataset = MemmapWindows(job)
    # One endless pass, so that it is not charged for restarting its workers.
    sampler = RandomSampler(dataset, num_samples=1 << 40)
    loader = DataLoader(
        dataset, job.batch_size, sampler=sampler, num_workers=job.workers, pin_memory=job.on_gpu
    )
    for inputs, targets in loader:
        yield inputs.to(job.device, non_blocking=True), targets.to(job.device, non_blocking=True)


Loader = Callable[[Job], Generator[Pair, None, None]]
Step = Callable[[Pair], None]
LOADERS: dict[str, Loader] = {
    "resident": resident,
    "streamtok": from_streamtok,
    "DataLoader": from_dataloader,
}


def training_step(model: TinyGPT, job: Job) -> Step:
    optimizer = torch.optim.AdamW(model.to(job.device).parameters(), fused=job.on_gpu)

    def step(pair: Pair) -> None:
        for tensor in pair:
            if (tensor.shape, tensor.dtype) != ((job.batch_size, job.seq_len), torch.int64):
                raise RuntimeError(f"A loader gave {tensor.dtype} of shape {tensor.shape}.")
        with torch.autocast(job.device.type, torch.bfloat16, enabled=job.on_gpu):
            loss = next_token_loss(model(pair[0]), pair[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Else the host would run ahead, and its waits would cost the GPU nothing.

    return step


def train(job: Job, batches: Iterator[Pair], step: Step, steps: int) -> tuple[float, float]:
    """Return the seconds a step took, and those of them that the loop spent getting its batch."""
    waited_s = 0.0
    started = time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        pair = next(batches)
        waited_s += time.perf_counter() - asked
        step(pair)
    if job.on_gpu:
        torch.cuda.synchronize(job.device)
    return (time.perf_counter() - started) / steps, waited_s / steps


def measure(job: Job, loader: Loader, step: Step, steps: int) -> tuple[float, float]:
    with closing(loader(job)) as batches:
        train(job, batches, step, WARM_UP_STEPS)
        return train(job, batches, step, steps)


def profile(job: Job, loader: Loader, step: Step, trace: Path) -> Copies | None:
    with closing(loader(job)) as batches:
        train(job, batches, step, WARM_UP_STEPS)
        with torch.profiler.profile() as profiler:
            train(job, batches, step, PROFILED_STEPS)
    profiler.export_chrome_trace(str(trace))
    return summarize_copies(json.loads(trace.read_bytes())["traceEvents"])


def summarize_copies(events: list[dict]) -> Copies | None:
    """Compare the copies with the stream whose kernels ran longest, which is the model's."""
    kernels = [event for event in events if event.get("cat") == "kernel"]
    copies = [e for e in events if e.get("cat") == "gpu_memcpy" and "HtoD" in e["name"]]
    if not kernels or not copies:
        return None
    by_stream: dict[int, list[dict]] = {}
    for kernel in kernels:
        by_stream.setdefault(kernel["args"]["stream"], []).append(kernel)
    compute = max(by_stream, key=lambda stream: sum(k["dur"] for k in by_stream[stream]))
    starts, stops = np.array([(k["ts"], k["ts"] + k["dur"]) for k in by_stream[compute]]).T

    total_us = sum(copy["dur"] for copy in copies)
    own_stream_us = sum(copy["dur"] for copy in copies if copy["args"]["stream"] != compute)
    overlapped_us = sum(
        (np.minimum(stops, c["ts"] + c["dur"]) - np.maximum(starts, c["ts"])).clip(0).sum()
        for c in copies
    )
    nbytes = sum(copy["args"]["bytes"] for copy in copies)
    return Copies(nbytes, own_stream_us / total_us, float(overlapped_us) / total_us)


def report(
    job: Job, rounds: list[dict[str, tuple[float, float]]], copies: dict[str, Copies | None]
) -> None:
    hardware = torch.cuda.get_device_name(job.device) if job.on_gpu else f"{job.device}, no GPU"
    table = Table(
        Column("Batches", no_wrap=True),
        *("Step, ms", "Against resident", "Loop waits"),
        *("KiB copied a step", "On own stream", "During compute"),
        box=None,
        title=f"{job.batch_size} x {job.seq_len:,} on {hardware}, median of {len(rounds)} rounds",
    )
    for name, copied in copies.items():
        cells = [
            f"{median(times[name][0] for times in rounds) * 1e3:.2f}",
            f"{median(times[name][0] / times['resident'][0] for times in rounds):.3f}x",
            f"{median(times[name][1] / times[name][0] for times in rounds):.2%}",
        ]
        if copied is not None:
            cells.append(f"{copied.nbytes / PROFILED_STEPS / 1024:,.0f}")
            cells += [f"{copied.own_stream_share:.0%}", f"{copied.overlapped_share:.0%}"]
        table.add_row(name, *cells)
    Console().print(table)
    print("The DataLoader is used as is usual: its loop copies on the compute stream.")
    if job.on_gpu and copies["streamtok"] is None:
        print("The profiler recorded no copies or no kernels. Check that CUPTI is installed.")


if __name__ == "__main__":
    main()
