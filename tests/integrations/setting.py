"""The data and the launcher that the trainer tests share. A row's first token tells its number."""

import atexit
import gc
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import streamtok as st
from tests.support.s3_server import reserve_port

ROOT = Path(__file__).resolve().parents[2]
SEQ_LEN = 4
VOCAB_SIZE = 512


def counting_rows(count=96):
    return st.windows(st.open_corpus(np.arange(count * SEQ_LEN + 1, dtype=np.uint16)), SEQ_LEN)


def ragged_corpus(count=41):
    random = np.random.default_rng(0)
    documents = [[*random.integers(2, VOCAB_SIZE, n), 1] for n in random.integers(1, 9, count)]
    return st.open_corpus(np.concatenate(documents).astype(np.uint16), eos_id=1), documents


@contextmanager
def attention_calls():
    """Note how many keys each call of torch's fused attention has, and whether it has a mask."""
    calls, usual = [], torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, value, attn_mask=None, *others, **options):
        calls.append((key.shape[2], attn_mask is not None))
        return usual(query, key, value, attn_mask, *others, **options)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", noting):
        yield calls


def numbers(tokens):
    return sorted((tokens[:, 0] // SEQ_LEN).tolist())


def plain_run(batch_size, *, epochs=1, count=96, **options):
    """The rows of each step, on one rank and with no trainer."""
    pipeline = st.Pipeline(counting_rows(count), batch_size, rank=0, world_size=1, **options)
    return [numbers(batch["inputs"]) for _ in range(epochs) for batch in pipeline]


def joined(ranks):
    """Given each rank's rows in each step, return each step's rows."""
    return [sorted(row for rows in step for row in rows) for step in zip(*ranks, strict=True)]


def loopback_environment():
    # Kept, or another server could take the port while the job is still importing torch.
    holder = reserve_port()
    atexit.register(holder.close)
    return os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(holder.getsockname()[1]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }


def launch(job, folder, world_size, *, starts_its_own=False, exit_code=0):
    """Run a module of this folder on each rank, and return what each one passed to `report`."""
    environment = loopback_environment()
    command = [sys.executable, "-m", f"tests.integrations.{job}", str(folder), str(world_size)]
    sizes = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    ranks = [sizes | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]
    log = folder / f"{job}-{world_size}.log"
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                command, cwd=ROOT, env=environment | rank, stdout=output, stderr=output
            )
            for rank in ([{}] if starts_its_own else ranks)
        ]
        try:
            assert all(process.wait(300) == exit_code for process in processes), log.read_text()
        finally:
            for process in processes:
                process.kill()
    paths = [folder / f"{rank}-of-{world_size}.json" for rank in range(world_size)]
    reports = [json.loads(path.read_text()) for path in paths]
    return {key: [report[key] for report in reports] for key in reports[0]}


def job_arguments():
    return Path(sys.argv[1]), int(sys.argv[2])


def report(rank, results):
    folder, world_size = job_arguments()
    (folder / f"{rank}-of-{world_size}.json").write_text(json.dumps(results))


def leave_group():
    """Free the models first: torch can deadlock if one holds the last reference to a Gloo group."""
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    # Trainers keep the group alive. Its threads abort the process if they free a tensor at exit.
    time.sleep(0.5)
