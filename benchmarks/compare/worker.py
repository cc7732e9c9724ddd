"""One timed run, or one conversion, in a process of its own."""

import atexit
import importlib
import itertools
import json
import os
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.compare import processes
from benchmarks.compare.job import BATCH_SIZE, SEQ_LEN, START_UP_BATCHES, Job


def measure(job: Job) -> dict[str, Any]:
    """Return raw readings. Each mark is [batches, seconds, CPU seconds] since the clock started."""
    import torch

    torch.set_num_threads(1)  # As torchrun does.
    # Once a large block has been freed, as in any trainer, malloc reuses pages for new batches.
    torch.empty(1 << 24, dtype=torch.uint8)
    pid = os.getpid()
    readings: dict[str, Any] = {"torch_bytes": processes.memory_bytes([pid])}
    loader = _import_loader(job)
    cpu_before, started = processes.cpu_s(pid), time.perf_counter()

    def mark(count: int) -> list[float]:
        return [count, time.perf_counter() - started, processes.cpu_s(pid) - cpu_before]

    running = loader.start(job)
    pairs = checked(running.pairs)
    inputs, targets = next(pairs)
    readings["first"] = mark(1)
    if not torch.equal(inputs[:, 1:], targets[:, :-1]):
        raise ValueError("The targets are not the inputs shifted by one token.")
    readings |= {"first_digest": _digest(inputs), "first_row": inputs[0].tolist()}

    count, finished = 1, False
    if job.cap_s:
        count += sum(1 for _ in itertools.islice(pairs, START_UP_BATCHES - 1))
        readings["started"] = mark(count)
    halfway_at = time.perf_counter() + job.cap_s / 2
    stop_at, halfway_count = halfway_at + job.cap_s / 2, job.epoch_batches // 2
    while job.cap_s and not finished:
        now = time.perf_counter()
        if "halfway" not in readings and (count >= halfway_count or now > halfway_at):
            readings["halfway"] = mark(count)
            readings["state"] = running.state(count) if running.state else None
            readings["next_digest"] = _digest(next(pairs)[0])
            count += 1
        elif now > stop_at:
            break
        elif next(pairs, None) is None:
            finished = True
        else:
            count += 1
    readings |= {"last": mark(count), "finished": finished}
    # Loaders differ in what they drop at the end of a file or a worker's share.
    if finished and not 0.99 * job.epoch_batches - 8 <= count <= job.epoch_batches:
        raise ValueError(f"The epoch had {count} batches, not about {job.epoch_batches}.")
    readings["running"] = running  # Its clean-up must not start before the readings are out.
    return readings


def checked(pairs: Iterator[Any]) -> Iterator[Any]:
    import torch

    wanted = ((BATCH_SIZE, SEQ_LEN), torch.int64, True)
    for inputs, targets in pairs:
        for tensor in (inputs, targets):
            if (found := (tensor.shape, tensor.dtype, tensor.is_contiguous())) != wanted:
                raise ValueError(f"A batch's shape, dtype and contiguity are {found}.")
        yield inputs, targets


def _digest(tensor: Any) -> int:
    return zlib.crc32(tensor.numpy())


def _import_loader(job: Job) -> ModuleType:
    loader = importlib.import_module(f"benchmarks.compare.loaders.{job.loader}")
    if job.is_remote:
        for name in loader.REMOTE_IMPORTS:
            importlib.import_module(name)
    return loader


def _refuse_other_hosts() -> None:
    resolve = socket.getaddrinfo

    def resolve_loopback(host: Any, *args: Any, **kwargs: Any) -> Any:
        if host not in (None, "127.0.0.1", "localhost"):
            raise PermissionError(f"The benchmark stays on loopback, and {host} was asked for.")
        return resolve(host, *args, **kwargs)

    socket.getaddrinfo = resolve_loopback


def main() -> None:
    """Arguments: a job's file, then the file for its readings, or the folder to convert into."""
    action, job_file, output = sys.argv[1:]
    job = Job(**json.loads(Path(job_file).read_text()))
    _refuse_other_hosts()
    if action == "convert":
        _import_loader(job).convert(job.shards, output)
        return
    readings = measure(job)
    _running = readings.pop("running")
    Path(f"{output}.part").write_text(json.dumps(readings))
    os.rename(f"{output}.part", output)
    # Frees shared memory, without waiting for threads that are still downloading.
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    main()
