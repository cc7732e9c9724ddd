"""The pre-training guide's example, from a bucket."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streamtok as st
from tests.integrations import setting

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]


def start(folder, arguments, world_size):
    """Start each rank as torchrun would, but as a child that the test can kill."""
    shared = os.environ | setting.loopback_environment() | {"WORLD_SIZE": str(world_size)}
    shared |= {"TORCHELASTIC_RUN_ID": "example"} if world_size > 1 else {}
    return [
        subprocess.Popen(
            [sys.executable, "train.py", *arguments],
            cwd=folder,
            env=shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(world_size)
    ]


def train(folder, arguments, world_size, killed_at=None):
    """Return the checksum of each step's rows, and the last line."""
    ranks, steps, line = start(folder, arguments, world_size), {}, ""
    try:
        for line in ranks[0].stdout:
            if found := re.fullmatch(r"step (\d+): rows (\w+)\n", line):
                steps[int(found[1])] = found[2]
            if killed_at in steps:
                break
        else:
            assert [rank.wait(timeout=600) for rank in ranks] == [0] * world_size
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    return steps, line


def test_killed_and_resumed_on_other_ranks_it_has_the_same_rows_in_every_step(
    tmp_path, s3, monkeypatch
):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    bucket, broken, unbroken = s3.new_prefix(), tmp_path / "broken", tmp_path / "unbroken"
    shutil.copytree(ROOT / "examples/pre_training", broken)
    for recipe in broken.glob("*.yaml"):
        recipe.write_text(recipe.read_text().replace("data/", f"{bucket}/"))
    shutil.copytree(broken, unbroken)
    guide = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/pre-training.md").read_text()))
    commands = ["bash", "-ec", guide.replace(" data", f" {bucket}")]
    shown = subprocess.check_output(commands, cwd=broken, text=True)
    assert "document 7056" in shown
    assert "       | #### ####" in shown

    for arguments, ranks_before, ranks_after, num_steps in [
        (["stage1.yaml"], 2, 1, 260),
        (["stage2.yaml", "stage1.pt"], 1, 2, 104),
    ]:
        expected, last_line = train(unbroken, arguments, 1)
        before, _ = train(broken, arguments, ranks_before, killed_at=15)
        after, resumed_line = train(broken, arguments, ranks_after)

        assert len(set(expected.values())) == num_steps
        assert before.items() <= expected.items()
        assert min(after) >= 10
        assert [*after.items()] == [*expected.items()][min(after) :]
        loss, resumed_loss = (float(line.split()[-1]) for line in (last_line, resumed_line))
        assert resumed_loss == pytest.approx(loss, abs=0.005)
        assert loss < 2

    learnt, read = [], b""
    for recipe in ("stage1.yaml", "stage2.yaml"):
        for batch in st.Pipeline.from_recipe(broken / recipe, 6, output="numpy"):
            learnt += bytes(batch["targets"][batch["loss_mask"]].tolist()).split(b"\0")
            read += bytes(batch["targets"].ravel().tolist())
    pages = [int(found[1]) for text in learnt if (found := re.search(rb"ice (\d+) is", text))]
    assert len(set(pages)) == len(pages) > 5000
    assert {number % 10 for number in pages} == {5, 6, 7, 8, 9}
    assert b"###" in read
    assert not any(b"#" in text for text in learnt)
