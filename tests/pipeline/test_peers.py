"""Processes that share out rows get their ranks right, and agree, or are told so."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.counting import counting_rows, pipeline

BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = BATCH_SCRIPT | {"SLURM_PROCID": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("environment", "expected", "launcher"),
    [
        (SRUN, (2, 4), "srun"),
        (SRUN | {"SLURM_PROCID": "0"}, (0, 4), "srun"),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "3"}, (0, 8), "srun"),
        (SRUN | {"WORLD_SIZE": "4"}, (2, 4), "srun"),
        (SRUN | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, (5, 6), "mpirun"),
        (BATCH_SCRIPT | {"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2), "mpirun"),
        ({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}, (1, 2), "horovodrun"),
        (BATCH_SCRIPT, (0, 1), None),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, (0, 1), None),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "4294967290"}, (0, 1), None),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}, (0, 1), None),
        (SRUN | {"RANK": "17", "WORLD_SIZE": "32"}, (17, 32), None),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1), None),
    ],
)
def test_a_launchers_rank_is_taken_and_announced(
    monkeypatch, caplog, environment, expected, launcher
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert pipeline(counting_rows(99), 2, rank=0, world_size=1).world_size == 1
    assert not caplog.text
    loader = pipeline(counting_rows(99), 2)
    assert (loader.rank, loader.world_size) == expected
    if launcher:
        assert launcher in caplog.text and "rank=0, world_size=1" in caplog.text
    else:
        assert not caplog.text


def test_a_world_size_that_is_not_the_launchers_needs_a_rank(monkeypatch):
    for name, value in (SRUN | {"WORLD_SIZE": "32"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="Set both"):
        pipeline(counting_rows(99), 2)


@pytest.mark.slow
def test_real_processes_are_refused_where_they_would_get_the_wrong_rows_and_only_there(tmp_path):
    command = [sys.executable, "-m", "tests.pipeline.ranks_job"]
    root = Path(__file__).parents[2]
    jobs = [
        subprocess.Popen(
            [*command, tmp_path],
            cwd=root,
            env=os.environ | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(4)
    ]
    try:
        ranks = [json.loads(job.communicate(timeout=240)[0]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert len(ranks[0]) == 46
    for name in ranks[0]:
        errors = [outcomes[name] for outcomes in ranks]
        if name.startswith("ok:"):
            assert errors == [None] * 4, name
        elif name.startswith(("'", "mesh_dim_names")):
            assert all(name.split(",")[0] in error and "st.data_ranks" in error for error in errors)
        elif name.startswith("rows:"):
            assert errors[0] is None and name.split()[1] in errors[3], errors
        else:
            assert errors[0] is None and f"{name.split(',')[0]} is " in errors[3], name
