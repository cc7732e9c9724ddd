"""The comparison benchmark runs, and its figures mean what they say. No peer is needed."""

import json
import sys

import pytest
import torch

from benchmarks.compare import runner
from benchmarks.compare.__main__ import main
from benchmarks.compare.figures import figures
from benchmarks.compare.job import BATCH_SIZE, BATCH_TOKENS, SEQ_LEN
from benchmarks.compare.worker import checked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc"),
]
TOKENS = 2_000_000


def test_settings_are_measured_merged_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PEERS_PYTHON", tmp_path / "absent")
    output = tmp_path / "result.json"
    common = f"--tokens {TOKENS} --rounds 1".split()
    common += ["--data", str(tmp_path / "data"), "--output", str(output)]

    main([*common, "--settings", "warm", "--contenders", "memmap", "grain", "--no-resume"])
    main([*common, "--settings", "far", "--contenders", "streamtok", "--merge"])

    result = json.loads(output.read_text())
    warm, far = result["settings"]["warm"], result["settings"]["far"]["streamtok"]
    ours, loop = warm["streamtok"]["runs"][0], warm["memmap"]["runs"][0]
    for run in (ours, loop, far["runs"][0]):
        assert run["tokens_delivered"] == TOKENS // BATCH_TOKENS * BATCH_TOKENS
    assert result["targets"][0]["measured"] == ours["tokens_per_s"] / loop["tokens_per_s"]
    assert far["runs"][0]["fetched_bytes"] >= 2 * far["runs"][0]["tokens_delivered"]
    assert far["runs"][0]["cache_bytes"] == 0
    assert far["resume"]["same_batch"]
    assert "Grain did not run: not installed" in output.with_suffix(".md").read_text()


def test_a_capped_run_pays_its_start_up_once_over_the_whole_epoch():
    readings = {"finished": False, "peak_bytes": 0, "torch_bytes": 0, "cache_bytes": 0}
    # 5 s of start-up, then 100 batches a second, and then 500.
    readings |= {"first": [1, 4.0, 0.0], "started": [8, 5.0, 0.0]}
    readings |= {"halfway": [108, 6.0, 1.0], "last": [608, 7.0, 2.0]}

    found = figures(readings, epoch_batches=2108)

    assert found["projected"]
    assert found["tokens_per_s"] == pytest.approx(2108 * BATCH_TOKENS / 10)


@pytest.mark.parametrize(
    "wrong",
    [
        torch.zeros(BATCH_SIZE - 1, SEQ_LEN, dtype=torch.int64),
        torch.zeros(BATCH_SIZE, SEQ_LEN, dtype=torch.int32),
        torch.zeros(BATCH_SIZE, SEQ_LEN + 1, dtype=torch.int64)[:, 1:],
    ],
    ids=["short", "narrow", "strided"],
)
def test_a_batch_that_skips_part_of_the_job_is_refused(wrong):
    right = torch.zeros(BATCH_SIZE, SEQ_LEN, dtype=torch.int64)
    with pytest.raises(ValueError, match="shape, dtype and contiguity"):
        list(checked(iter([(right, right), (right, wrong)])))
