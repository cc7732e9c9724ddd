"""What a loader costs a training step on a GPU, and how fast it delivers with nothing else to do.

    python -m benchmarks.gpu [--traces FOLDER]

Three models are trained on a batch that is already on the device, on streamtok, and on a tuned
`DataLoader`, in turn, for several rounds. With `--traces`, a last, profiled run of each gives the
figures on copies, and a trace to open in Perfetto. `--device cpu --tiny` only checks that it runs.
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
from torch.utils.data import DataLoader

import streamtok as st
from examples.tiny_gpt import TinyGPT, next_token_loss

Pair = tuple[torch.Tensor, torch.Tensor]
VOCAB_SIZE = 50_304


@dataclass(frozen=True)
class Case:
    title: str
    batch_size: int
    seq_len: int
    steps: int
    width: int = 0
    """Of the model. Without one, batches are only delivered."""
    layers: int = 0
    is_graph: bool = False


CASES = [
    Case("GPT-2 124M, bound by the GPU", 16, 2048, steps=20, width=768, layers=12),
    Case("GPT-2 124M, bound by launches", 2, 1024, steps=400, width=768, layers=12),
    Case("A small model as a CUDA graph", 8, 1024, steps=400, width=128, layers=4, is_graph=True),
    Case("Delivery alone", 4, 2048, steps=20_000),
    Case("Delivery alone", 32, 2048, steps=5000),
]
TINY_CASES = [Case("A check", 2, 8, steps=2, width=64, layers=1), Case("Delivery alone", 2, 8, 2)]


@dataclass(frozen=True)
class Job:
    shard: Path
    case: Case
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
    if args.device.index is not None:
        torch.cuda.set_device(args.device)
    on_gpu = args.device.type == "cuda"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'no GPU'}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(prefix="streamtok-gpu-") as scratch:
        shard, num_tokens = Path(scratch, "train.bin"), 5000 if args.tiny else 1 << 29
        np.random.default_rng(0).integers(0, VOCAB_SIZE, num_tokens, np.uint16).tofile(shard)
        cases = TINY_CASES if args.tiny else CASES
        jobs = [Job(shard, case, args.workers, args.device) for case in cases]
        for job in jobs:
            print(f"\n{job.case.title}, {job.case.batch_size} x {job.case.seq_len:,}")
            compare(job, args.rounds)
        # Last, since a profiler that has once run slows every later launch.
        if args.traces:
            args.traces.mkdir(parents=True, exist_ok=True)
            step = training_step(jobs[0])
            for name, loader in LOADERS.items():
                if copies := profile(jobs[0], loader, step, args.traces / f"{name}.json"):
                    print(
                        f"{name}: {copies.own_stream_share:.0%} of the copying is on its own "
                        f"stream, and {copies.overlapped_share:.0%} during compute"
                    )


def compare(job: Job, num_rounds: int) -> None:
    """Print medians over rounds, whose order alternates."""
    trains = job.case.width > 0
    step = training_step(job) if trains else lambda pair: None
    names = [name for name in LOADERS if trains or name != "resident"]
    rounds = [
        {name: measure(job, LOADERS[name], step) for name in names[:: -1 if nth % 2 else 1]}
        for nth in range(num_rounds)
    ]
    if trains:
        report_steps(rounds)
    else:
        report_delivery(job.case, rounds)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--traces", type=Path, help="where to save the profiler's traces")
    parser.add_argument("--workers", type=int, default=4, help="the DataLoader's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true")
    return parser.parse_args(argv)


def resident(job: Job) -> Generator[Pair, None, None]:
    with closing(from_streamtok(job)) as batches:
        pair = next(batches)
    yield from itertools.repeat(pair)


def from_streamtok(job: Job) -> Generator[Pair, None, None]:
    rows = st.windows(st.open_corpus(job.shard, dtype="uint16"), job.case.seq_len)
    with st.Pipeline(rows, job.case.batch_size, repeat=True, device=job.device) as pipeline:
        for batch in pipeline:
            yield batch["inputs"], batch["targets"]


class GatheredBatches:
    """One gather a batch, in the stored dtype: the least that a `DataLoader`'s worker can do."""

    def __init__(self, job: Job) -> None:
        tokens, row_tokens = np.memmap(job.shard, np.int16, "r"), job.case.seq_len + 1
        self.rows = tokens[: len(tokens) // row_tokens * row_tokens].reshape(-1, row_tokens)
        self.order = np.random.default_rng(0).permutation(len(self.rows))
        self.batch_size = job.case.batch_size

    def __len__(self) -> int:
        return 1 << 30  # One endless pass, so that it is not charged for restarting its workers.

    def __getitem__(self, step: int) -> torch.Tensor:
        start = step % (len(self.rows) // self.batch_size) * self.batch_size
        return torch.from_numpy(np.asarray(self.rows[self.order[start : start + self.batch_size]]))


def from_dataloader(job: Job) -> Generator[Pair, None, None]:
    loader = DataLoader(GatheredBatches(job), None, num_workers=job.workers, pin_memory=job.on_gpu)
    for narrow in loader:
        rows = narrow.to(job.device, non_blocking=True).view(torch.uint16)
        yield rows[:, :-1].to(torch.int64), rows[:, 1:].to(torch.int64)


Loader = Callable[[Job], Generator[Pair, None, None]]
Step = Callable[[Pair], object]
Rounds = list[dict[str, tuple[float, float]]]
LOADERS: dict[str, Loader] = {
    "resident": resident,
    "streamtok": from_streamtok,
    "DataLoader": from_dataloader,
}


def training_step(job: Job) -> Step:
    """Each step reads its loss, or the host would run ahead and its waits would cost nothing."""
    case = job.case
    sizes = {"width": case.width, "layers": case.layers, "heads": case.width // 64}
    model = TinyGPT(VOCAB_SIZE, case.seq_len, **sizes).to(job.device, torch.bfloat16)
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-5, fused=job.on_gpu, capturable=case.is_graph
    )

    def learn(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = next_token_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if not case.is_graph:
        return lambda pair: learn(*pair).item()

    static = [tensor.clone() for tensor in next(resident(job))]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            learn(*static)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = learn(*static)

    def replay(pair: Pair) -> None:
        for fixed, new in zip(static, pair, strict=True):
            fixed.copy_(new)
        graph.replay()
        loss.item()

    return replay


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


def measure(job: Job, loader: Loader, step: Step) -> tuple[float, float]:
    """Time steps after half as many to warm up."""
    with closing(loader(job)) as batches:
        for tensor in next(batches):
            assert tensor.shape == (job.case.batch_size, job.case.seq_len)
            assert (tensor.dtype, tensor.device.type) == (torch.int64, job.device.type)
        train(job, batches, step, job.case.steps // 2)
        return train(job, batches, step, job.case.steps)


def profile(job: Job, loader: Loader, step: Step, trace: Path) -> Copies | None:
    with closing(loader(job)) as batches, torch.profiler.profile() as profiler:
        train(job, batches, step, min(job.case.steps, 20))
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


def report_steps(rounds: Rounds) -> None:
    for name in rounds[0]:
        ratios = [times[name][0] / times["resident"][0] for times in rounds]
        print(
            f"  {name:11}{median(times[name][0] for times in rounds) * 1e3:8.2f} ms a step, "
            f"{median(ratios):.3f}x resident ({min(ratios):.3f} to {max(ratios):.3f}), "
            f"{median(times[name][1] for times in rounds) * 1e6:.0f} us in next"
        )


def report_delivery(case: Case, rounds: Rounds) -> None:
    for name in rounds[0]:
        speed = case.batch_size * case.seq_len / median(times[name][0] for times in rounds)
        ratios = [times["DataLoader"][0] / times[name][0] for times in rounds]
        print(
            f"  {name:11}{speed / 1e6:8.0f} M tokens/s, {median(ratios):.1f}x the DataLoader "
            f"({min(ratios):.1f} to {max(ratios):.1f})"
        )


if __name__ == "__main__":
    main()
