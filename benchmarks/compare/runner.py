"""Starts a worker, watches its memory and disk from outside, and leaves none of it running."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.compare import processes
from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.job import Job
from tests.support.s3_server import ENVIRONMENT

ROOT = Path(__file__).resolve().parents[2]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
START_UP_LIMIT_S = 120
LEAST_TOKENS_PER_S = 10e6
"""A whole epoch that is slower than this has hung."""
_RUN_FOLDER_NAME = f"st-{secrets.token_hex(4)}"
_OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


class RunFailed(Exception):
    """The message is the reason, fit for the table."""


def measure(job: Job, endpoint: str | None) -> dict[str, Any]:
    """Return the worker's readings, with `peak_bytes` of memory and `cache_bytes` on disk."""
    limit_s = START_UP_LIMIT_S + min(job.cap_s, sum(job.shard_tokens) / LEAST_TOKENS_PER_S)
    with _run_folder() as folder:
        output, deadline = folder / "readings", time.monotonic() + limit_s
        peak_bytes = cache_bytes = 0
        with _worker("measure", job, folder, output, endpoint) as worker:
            while not output.exists() and worker.poll() is None:
                if time.monotonic() > deadline:
                    raise RunFailed(f"no result within {limit_s:.0f} s")
                pids = processes.tree(worker.pid)
                peak_bytes = max(peak_bytes, processes.memory_bytes(pids))
                cache_bytes = max(cache_bytes, disk_bytes(folder / "scratch"))
                time.sleep(0.05 if len(pids) == 1 else 0.5)
            if not output.exists():
                raise RunFailed(_last_error(folder))
            cache_bytes = max(cache_bytes, disk_bytes(folder / "scratch"))
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(1)
        readings = json.loads(output.read_text())
    return readings | {"peak_bytes": peak_bytes, "cache_bytes": cache_bytes}


def convert(job: Job, destination: Path) -> None:
    with _run_folder() as folder, _worker("convert", job, folder, destination, None) as worker:
        if worker.wait():
            raise RunFailed(f"conversion failed: {_last_error(folder)}")


def disk_bytes(folder: Path, pattern: str = "*") -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # A loader may be evicting as we look.
        for path in folder.rglob(pattern):
            total += path.stat().st_size if path.is_file() else 0
    return total


@contextlib.contextmanager
def _run_folder() -> Iterator[Path]:
    """Empty for each run, but always at one path: LitData won't resume with its cache elsewhere."""
    folder = Path(tempfile.gettempdir(), _RUN_FOLDER_NAME)
    folder.mkdir(0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def _worker(
    action: str, job: Job, folder: Path, output: Path, endpoint: str | None
) -> Iterator[subprocess.Popen[bytes]]:
    python = PEERS_PYTHON if CONTENDERS[job.loader].package else Path(sys.executable)
    if not python.exists():
        raise RunFailed("not installed: run benchmarks/compare/install.sh")
    scratch = folder / "scratch"
    scratch.mkdir()
    (folder / "job").write_text(json.dumps(asdict(replace(job, scratch=str(scratch)))))
    # Nothing is inherited, so no account, proxy or rank is, and every cache lands in `scratch`.
    environment = ENVIRONMENT | _OFFLINE | {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
    environment |= dict.fromkeys(("HOME", "TMPDIR"), str(scratch))
    if endpoint:
        environment |= dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), endpoint)
    with (folder / "log").open("wb") as log:
        worker = subprocess.Popen(
            [python, "-m", "benchmarks.compare.worker", action, folder / "job", output],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        yield worker
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def _last_error(folder: Path) -> str:
    log = (folder / "log").read_text(errors="replace").strip()
    print(log[-3000:], file=sys.stderr)
    errors = [line for line in log.splitlines() if "Error" in line.partition(":")[0]]
    return errors[-1].strip()[:200] if errors else "it ended without a result"
