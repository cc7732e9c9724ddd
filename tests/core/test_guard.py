"""A mapped file that changes is reported, and never kills the process or hides another fault."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from streamtok.core import NO_ID, Block, Problem, Values, assemble, map_ranges


def mapped_reader(path):
    """Write and map a file. Return a function that reads all of it."""
    with open(path, "w+b") as file:
        file.write(bytes(range(256)) * 256)
        file.flush()
        (mapped,) = map_ranges(file.fileno(), os.fsencode(path), [(300, 65_536)])
    block, out = Block(1, 65_236, Values(mapped), None, None, None), np.zeros(65_236, np.uint8)
    tables = np.array([[0, 0, 65_236, 0, 0]]), np.array([0, 1]), np.array([[0, NO_ID, NO_ID, 0, 0]])

    def read():
        fault = assemble([block], *tables, 0, ((0, 1, 1, 65_235, out, None, None, None, None),))
        return Problem(fault[0]).name if fault else out[:2].tolist()

    return read


def replace_with_a_copy(path):
    path.with_name("copy").write_bytes(path.read_bytes())
    path.with_name("copy").replace(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 65_535),  # It raises no signal: the byte reads as 0.
        lambda path: os.utime(path, (1, 1)),
        replace_with_a_copy,
        os.remove,
    ],
)
def test_a_changed_file_is_stale(tmp_path, change):
    read = mapped_reader(tmp_path / "tokens")
    assert read() == [44, 45]
    change(tmp_path / "tokens")
    assert read() == read() == "STALE"


def test_a_range_outside_the_file_is_not_mapped(tmp_path):
    (tmp_path / "tokens").write_bytes(bytes(100))
    with open(tmp_path / "tokens", "rb") as file:
        for outside in (0, 101), (-1, 5), (5, 5):
            assert map_ranges(file.fileno(), b"tokens", [(0, 10), outside]) is None


def run(tmp_path, lines):
    start = f"import faulthandler, mmap, os, runpy, signal; path = {str(tmp_path / 'tokens')!r}"
    start += f"\nread = runpy.run_path({__file__!r})['mapped_reader'](path)\n"
    return subprocess.run([sys.executable, "-c", start + lines], capture_output=True, text=True)


@pytest.mark.parametrize(
    "others",
    [
        "faulthandler.enable(); read()",
        "read(); faulthandler.enable()",
        "faulthandler.enable(); read(); faulthandler.disable()",
        "read(); import torch; torch._C._set_worker_signal_handlers()",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])",
    ],
)
def test_other_handlers_do_not_get_our_fault(tmp_path, others):
    done = run(tmp_path, f"{others}; os.truncate(path, 0); print(read())")
    assert (done.returncode, done.stdout) == (0, "STALE\n")
    assert "Bus error" not in done.stderr


@pytest.mark.parametrize("order", ["faulthandler.enable()", "read(); faulthandler.enable()"])
def test_a_fault_that_is_not_ours_reaches_its_handler_and_is_fatal(tmp_path, order):
    users_fault = "m = mmap.mmap(os.open(path, os.O_RDWR), 0); os.truncate(path, 0); m[9000]"
    done = run(tmp_path, f"{order}; read(); {users_fault}")
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error: Bus error") == 1
