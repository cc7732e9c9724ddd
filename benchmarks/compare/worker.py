"""One timed run, or one conversion, in a process of its own."""

import atexit
import gc
import importlib
import itertools
import json
import os
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.compare import processes
from benchmarks.compare.job import BATCH_SIZE, MOST_STEPS, SEQ_LEN, START_UP_BATCHES, Job
from benchmarks.compare.loaders import Pairs, Running

Readings = dict[str, Any]
Mark = Callable[[int], list[float]]


def measure(job: Job) -> Readings:
    """Return raw readings. Each mark is [batches, seconds, CPU seconds] since the clock started."""
    import torch

    torch.set_num_threads(1)  # As torchrun does.
    torch.manual_seed(0)
    # Once a large block has been freed, as in any trainer, malloc reuses pages for new batches.
    torch.empty(1 << 24, dtype=torch.uint8)
    pid = os.getpid()
    readings: Readings = {"torch_bytes": processes.memory_bytes([pid])}
    importing = time.perf_counter()
    loader = _import_loader(job)
    readings["import_s"] = time.perf_counter() - importing
    gc.collect()  # Or a full collection that the imports have made due falls on some loaders.
    cpu_before, started = processes.cpu_s(pid), time.perf_counter()

    def mark(count: int) -> list[float]:
        return [count, time.perf_counter() - started, processes.cpu_s(pid) - cpu_before]

    running = loader.start(job)
    pairs = checked(running.pairs)
    inputs, targets = next(pairs)
    readings["first"] = mark(1)
    if not torch.equal(inputs[:, 1:], targets[:, :-1]):
        raise ValueError("The targets are not the inputs shifted by one token.")
    readings |= {"first_digest": _digest(inputs), "rows": [inputs[0].tolist()]}
    del inputs, targets
    if job.cap_s and job.step_s:
        readings |= _behind_a_step(job, running.pairs, mark)
    elif job.cap_s:
        readings |= _flat_out(job, running, pairs, mark)
        readings["rows"].append(readings.pop("last_pair")[1][-1].tolist())
    readings["running"] = running, pairs  # Clean-up must not start before the readings are out.
    return readings


def _flat_out(job: Job, running: Running, pairs: Pairs, mark: Mark) -> Readings:
    count = 1 + sum(1 for _ in itertools.islice(pairs, START_UP_BATCHES - 1))
    readings: Readings = {"started": mark(count), "finished": False}
    started, batches = time.perf_counter(), job.epoch_batches
    for pair in pairs:
        count += 1
        elapsed_s = time.perf_counter() - started
        if "halfway" not in readings:
            if count >= batches // 2 or elapsed_s > job.cap_s / 2:
                readings["halfway"] = mark(count)
                if job.saves:
                    state, pair = running.state(count), next(pairs)
                    digest = _digest(pair[0])
                    readings["checkpoint"] = {"step": count, "state": state, "next_digest": digest}
                    count += 1
        elif elapsed_s > job.cap_s:
            break
    else:
        readings["finished"] = True
        # Loaders differ in what they drop at the end of a file or a worker's share.
        if not 0.99 * batches - 8 <= count <= batches:
            raise ValueError(f"The epoch had {count} batches, not about {batches}.")
    return readings | {"last": mark(count), "last_pair": pair}


def _behind_a_step(job: Job, pairs: Pairs, mark: Mark) -> Readings:
    """Add up all the time in `next` after the first batch, freeing the last batch included."""
    first, started, in_next_s, count = mark(1), time.perf_counter(), 0.0, 1
    most = min(MOST_STEPS, job.epoch_batches * 9 // 10)
    while count < most and time.perf_counter() < started + job.cap_s:
        time.sleep(job.step_s)
        asked = time.perf_counter()
        _pair = next(pairs)
        in_next_s += time.perf_counter() - asked
        count += 1
    share = in_next_s / (time.perf_counter() - started)
    return {"started": first, "last": mark(count), "finished": False, "share_in_next": share}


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
    if job.tree:
        sys.path.insert(0, job.tree)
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
