"""JAX output across two real processes, joined on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import streamtok as st
from tests.support.s3_server import reserve_port

pytest.importorskip("jax")


@pytest.fixture(scope="module")
def results(pytestconfig):
    with reserve_port() as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
    with ExitStack() as stack:
        processes = []
        for index in "01":
            command = [sys.executable, "-m", "tests.outputs.jax_process", address, index]
            process = subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [json.loads(process.communicate(timeout=120)[0]) for process in processes]


def first_step(num_rows):
    rows = st.windows(st.open_corpus(np.arange(1025, dtype=np.uint16)), 8)
    with st.Pipeline(rows, num_rows, output="numpy") as pipeline:
        return sorted(next(iter(pipeline))["inputs"].tolist())


def assemble(*reports):
    """Join the devices' pieces into the global array, checking that copies of a piece agree."""
    whole = np.full(reports[0]["shape"], -1)
    for report in reports:
        assert tuple(report["shape"]) == whole.shape
        for (row, column), piece in report["pieces"]:
            place = whole[row : row + len(piece), column : column + len(piece[0])]
            assert (place == -1).all() or place.tolist() == piece
            place[...] = piece
    return whole.tolist()


@pytest.mark.parametrize(
    ("case", "data_ranks"),
    [
        ("rows", 2),
        ("interleaved rows", 2),
        ("reversed hosts", 2),
        ("rows and local columns", 2),
        ("replicas", 1),
        ("columns", 1),
    ],
)
def test_the_global_batch_holds_each_row_of_the_step_once(results, case, data_ranks):
    whole = assemble(*(result[case] for result in results))
    assert sorted(whole) == first_step(4 * data_ranks)


def test_ranks_that_agree_with_the_sharding_are_accepted(results):
    assert [result["right rank"] for result in results] == [{}, {}]


def test_ranks_that_are_given_need_no_sharding(results):
    first, second = (assemble(result["given ranks"]) for result in results)
    assert sorted(first + second) == first_step(8)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no sharding", "each would read the same rows"),
        ("local sharding", "each would read the same rows"),
        ("wrong rank", "Leave out rank and world_size"),
        ("contradicted ranks", "Leave out rank and world_size"),
        ("no rows", "no axis of rows"),
    ],
)
def test_what_would_repeat_or_lose_rows_is_refused(results, case, message):
    assert all(message in result[case].get("error", "") for result in results)
