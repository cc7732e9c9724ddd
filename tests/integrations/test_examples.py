"""The examples, run as a user runs them. Untrained, their models have a loss above 4."""

import re
import subprocess
import sys

import pytest

from tests.integrations import setting

pytestmark = pytest.mark.slow


def run(*command, **environment):
    result = subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        cwd=setting.ROOT,
        env=setting.loopback_environment() | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\d\.\d+)", printed)]


@pytest.mark.parametrize("name", ["plain_loop", "async_loop", "remote_bucket"])
def test_the_loops_learn(name):
    first, *_, last = losses(run(f"examples.{name}"))

    assert last < min(first, 2)


def test_the_bucket_example_trains_from_s3(s3):
    printed = run("examples.remote_bucket", s3.new_prefix(), **s3.environment)

    assert "22,000 tokens in 5 shards at s3://" in printed
    assert losses(printed)[-1] < 2


def test_the_indexed_dataset_is_learnt_and_each_held_out_item_counts_once():
    right, seen = map(int, re.findall(r"\d+", run("examples.indexed_dataset")))

    assert seen == 100 and right > 85


def test_a_torchrun_job_goes_on_in_one_process_as_if_it_had_always_been_there(tmp_path):
    example = ["examples.ddp_checkpoint", "--checkpoint", tmp_path]
    port = setting.loopback_environment()["MASTER_PORT"]
    torchrun = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]

    printed = run(*torchrun, "--nproc-per-node=2", "-m", *example, "--steps=20") + run(*example)

    assert losses(printed) == pytest.approx(losses(run("examples.ddp_checkpoint")), abs=0.002)
    assert len(losses(printed)) == 4 and losses(printed)[-1] < 2


@pytest.mark.parametrize(
    ("name", "library"), [("trainer_finetune", "transformers"), ("lightning_loop", "lightning")]
)
def test_the_trainers_end_at_the_same_loss_when_resumed(name, library):
    pytest.importorskip(library)
    printed = run(f"examples.{name}")

    unbroken, resumed = map(float, re.findall(r"validation loss (\S+)", printed))
    assert unbroken == resumed < 2.5
