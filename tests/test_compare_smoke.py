"""The comparison benchmark runs, and its figures mean what they say. No peer is needed."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

from benchmarks.compare import report, runner
from benchmarks.compare.__main__ import main
from benchmarks.compare.figures import figures
from benchmarks.compare.job import BATCH_SIZE, BATCH_TOKENS, SEQ_LEN
from benchmarks.compare.store import Store
from benchmarks.compare.worker import checked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc"),
]
TOKENS = 2_000_000


def measured(tmp_path, arguments):
    output = tmp_path / "result.json"
    common = ["--tokens", str(TOKENS), "--rounds", "1", "--output", str(output)]
    main([*common, "--data", str(tmp_path / "data"), *arguments.split()])
    return json.loads(output.read_text())["settings"], output.with_suffix(".md").read_text()


def test_local_settings_are_measured_merged_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PEERS_PYTHON", tmp_path / "absent")
    tree = tmp_path / "tree"
    (tree / "streamtok").mkdir(parents=True)
    (tree / "streamtok/__init__.py").write_text("raise ImportError('from the other tree')")

    measured(tmp_path, f"--settings warm --contenders floor grain --earlier {tree} --rounds 2")
    settings, text = measured(tmp_path, "--settings large --contenders streamtok --merge")

    ours, floor = (settings["warm"][name]["runs"][0] for name in ("streamtok", "floor"))
    for run in (ours, floor):
        assert run["tokens_delivered"] == TOKENS // BATCH_TOKENS * BATCH_TOKENS
    assert [len(settings["warm"][name]["runs"]) for name in ("streamtok", "floor")] == [2, 1]
    (large,) = settings["large"]["streamtok"]["runs"]
    assert large["tokens_delivered"] == 10 * TOKENS // BATCH_TOKENS * BATCH_TOKENS
    assert f"| {report.number(ours['tokens_per_s'] / floor['tokens_per_s'])}x |" in text
    assert "Grain did not run: not installed" in text
    assert "earlier streamtok did not run: ImportError: from the other tree" in text


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_the_bucket_is_read_resumed_and_waited_for(tmp_path):
    settings, _ = measured(tmp_path, "--settings far step --contenders streamtok")

    (far,), (step,) = (settings[name]["streamtok"]["runs"] for name in ("far", "step"))
    assert far["tokens_delivered"] == TOKENS // BATCH_TOKENS * BATCH_TOKENS
    assert far["fetched_bytes"] >= 2 * far["tokens_delivered"]
    assert far["cache_bytes"] == 0
    assert far["resumed_exactly"]
    slept_s = 0.01 * (step["tokens_delivered"] // BATCH_TOKENS - 1)
    assert 0 < step["share_in_next"] < 1 - slept_s / step["seconds_measured"]


def test_only_rows_of_the_corpus_pass(tmp_path):
    store = Store(tmp_path, TOKENS)
    first, second = (np.fromfile(store.layout("raw") / f"train_{n}.bin", np.uint16) for n in (0, 1))

    assert store.holds(first[7 : 7 + SEQ_LEN].tolist())
    assert store.holds([*first[-5:], *second[: SEQ_LEN - 5]])
    assert not store.holds(first[: 2 * SEQ_LEN : 2].tolist())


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
