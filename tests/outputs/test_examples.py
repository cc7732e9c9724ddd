"""The demo and the JAX loop, run as a user runs them, and the model that the examples share."""

import os
import re
import subprocess
import sys

import pytest
import torch

from examples.tiny_gpt import TinyGPT, next_token_loss


@pytest.fixture
def run_example(pytestconfig):
    def run(*command, **environment):
        result = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=pytestconfig.rootpath,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.slow
def test_the_demo_learns_resumes_and_sees_the_same_batches_from_s3(run_example, tmp_path):
    printed = run_example("examples.demo", "--steps", "12", TMPDIR=str(tmp_path))

    assert printed.count("Resumed from the checkpoint at step 6.") == 2
    assert "the same 12 batches" in printed
    losses = [tuple(map(float, pair)) for pair in re.findall(r"from (\S+) to (\S+)\.", printed)]
    assert losses[:2] == losses[2:]
    assert losses[1][1] < losses[0][0] - 1
    assert not list(tmp_path.glob("streamtok-*"))


@pytest.mark.slow
def test_the_jax_loop_learns_on_several_devices(run_example):
    pytest.importorskip("jax")
    printed = run_example("examples.jax_loop", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert "4 device(s)" in printed
    assert losses[0] > 4 and losses[-1] < 1.5


def test_the_model_treats_masked_documents_in_one_row_as_it_treats_each_alone():
    torch.manual_seed(0)
    model = TinyGPT(16, 8)
    inputs, targets = torch.randint(16, (2, 1, 8))
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).tril().bool()[None, None]
    position_ids = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])

    together = next_token_loss(model(inputs, position_ids, mask), targets, torch.arange(8) >= 3)

    torch.testing.assert_close(together, next_token_loss(model(inputs[:, 3:]), targets[:, 3:]))
