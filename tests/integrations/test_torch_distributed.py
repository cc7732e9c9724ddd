"""Real gloo jobs, checkpointed with torch.distributed.checkpoint."""

import numpy as np
import pytest
import torch

import streamtok as st
from tests.integrations import setting, torch_job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return [setting.launch("torch_job", folder, world_size) for world_size in (2, 3)]


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    return setting.launch("torch_job", tmp_path_factory.mktemp("mesh"), 4)


def test_two_ranks_resumed_on_three_match_one_unbroken_rank_in_batches_and_loss(runs):
    model = torch_job.new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    alone = torch_job.train(model, optimizer, st.Pipeline(setting.counting_rows(), 12), 14)

    assert [step for run in runs for step in setting.joined(run["rows"])] == alone["rows"]
    losses = np.concatenate([np.mean(run["losses"], axis=0) for run in runs])
    np.testing.assert_allclose(losses, alone["losses"], rtol=1e-4)


def test_a_pipeline_built_before_the_process_group_seeks_in_steps_of_all_ranks(runs):
    assert setting.joined(runs[0]["sought"]) == setting.plain_run(12)[3:4]


def test_a_loop_begun_before_the_process_group_is_refused_its_next_batch(runs):
    assert all("init_process_group before the first loop" in error for error in runs[0]["begun"])


def test_tensor_parallel_peers_get_the_same_batches_and_the_others_disjoint_ones(meshes):
    rows = meshes["rows"]

    assert (rows[0], rows[2]) == (rows[1], rows[3])
    assert setting.joined([rows[0], rows[2]]) == setting.plain_run(12)


@pytest.mark.parametrize(
    ("given", "ranks"),
    [
        ("named", [0, 0, 1, 1]),
        ("sliced", [0, 0, 1, 1]),
        ("group", [0, 0, 1, 1]),
        ("inner", [0, 1, 0, 1]),
        ("two", [0, 1, 2, 3]),
    ],
)
def test_data_ranks_come_from_a_mesh_or_a_group(meshes, given, ranks):
    assert meshes[given] == [{"rank": rank, "world_size": max(ranks) + 1} for rank in ranks]


def test_data_ranks_guesses_no_dimension_and_refuses_another_processs_group(meshes):
    unnamed, unknown, foreign = meshes["refusals"][0][:3]

    assert "['dp', 'tp']" in unnamed and "['data']" in unknown and "belongs to" in foreign


def test_data_ranks_refuses_a_dimension_whose_peers_share_rows(meshes):
    shared = meshes["refusals"][0][3:]

    assert len(shared) == 4 and all("not data-parallel" in error for error in shared)
