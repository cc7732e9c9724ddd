"""A pipeline follows a process group that begins after it was built, up to its first batch."""

import gc
import pickle

import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)
from torch.distributed.device_mesh import init_device_mesh

import streamtok as st
from streamtok.integrations import cursor
from tests.support.counting import counting_rows, pipeline, take

ROWS = counting_rows(200)


@pytest.fixture
def join():
    """Makes this process a rank of a group whose other processes do not exist."""

    def join(rank, world_size):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())

    yield join
    dist.destroy_process_group()
    gc.collect()  # Or a later test would find these meshes.


def test_what_is_done_before_the_first_batch_fixes_no_rank(join):
    early = pipeline(ROWS, 4)
    early.peek()
    early.skip([4])
    early.seek(3)
    assert (len(early), early.rank) == (50, 0)
    batches = iter(early)
    join(1, 2)
    expected = pipeline(ROWS, 4, rank=1, world_size=2)
    expected.skip([4])
    expected.seek(3)
    assert take(batches) == take(expected)


def test_a_state_loaded_before_the_group_goes_on_from_its_row(join):
    saved, early = pipeline(ROWS, 4), pipeline(ROWS, 4)
    take(saved, 10)
    early.load_state_dict(saved.state_dict())
    copy = pickle.loads(pickle.dumps(early))
    join(1, 2)
    assert (copy.world_size, copy.position) == (early.world_size, early.position) == (2, 40)


@pytest.mark.parametrize("earlier_group", [None, (0, 3)])
def test_other_ranks_after_the_first_batch_are_an_error_that_loses_nothing(join, earlier_group):
    if earlier_group:
        join(*earlier_group)
    used = pipeline(ROWS, 4)
    batches = iter(used)
    take(batches, 2)
    state, copy = used.state_dict(), pickle.loads(pickle.dumps(used))
    join(1, 2)
    for ask in batches.__next__, batches.__next__, used.peek, lambda: take(copy, 1):
        with pytest.raises(st.UsageError, match="rank 1 of 2, so rows would be repeated"):
            ask()
    assert used.state_dict() == state


def test_a_late_group_that_changes_no_rank_disturbs_no_loop(join):
    detected, told = iter(pipeline(ROWS, 4)), iter(pipeline(ROWS, 4, rank=0, world_size=1))
    expected = take(pipeline(ROWS, 4), 3)
    assert take(detected, 1) == take(told, 1) == expected[:1]
    join(0, 1)
    assert take(detected, 1) == expected[1:2]
    join(1, 2)
    assert take(told, 2) == expected[1:]


def test_a_trainer_takes_a_pipeline_that_was_looped_over_before_its_group(join):
    looked_at = pipeline(ROWS, 4)
    take(looked_at, 1)
    join(1, 2)
    cursor.check_ranks(looked_at, 1, 2)
    cursor.begin_run(looked_at)
    assert take(looked_at) == take(pipeline(ROWS, 4, rank=1, world_size=2))


def test_each_evaluation_takes_the_ranks_that_it_starts_with(join):
    validation = pipeline(ROWS, 4, evaluation=True)
    assert len(take(validation)) == 50
    batches = iter(validation)
    take(batches, 1)
    join(1, 2)
    with pytest.raises(st.UsageError, match="rows would be repeated"):
        next(batches)
    batches.close()
    assert len(validation) == 25
    assert take(validation) == take(pipeline(ROWS, 4, evaluation=True, rank=1, world_size=2))


def test_data_ranks_refuses_to_give_replicas_the_same_rows(join):
    join(3, 4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    with pytest.raises(ValueError, match="'dp_replicate' is data-parallel too"):
        st.data_ranks(mesh, "dp_shard")
    assert st.data_ranks(mesh["dp_shard"]) == {"rank": 1, "world_size": 2}
    one_replica = init_device_mesh("cpu", (1, 4), mesh_dim_names=mesh.mesh_dim_names)
    assert st.data_ranks(one_replica, "dp_shard") == {"rank": 3, "world_size": 4}


def test_data_ranks_refuses_a_flattened_dimension_only_if_it_hides_peers(join):
    join(3, 4)
    mesh = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "sp"))
    assert st.data_ranks(mesh._flatten("dp_sp")) == {"rank": 3, "world_size": 4}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    with pytest.raises(ValueError, match="same rows"):
        st.data_ranks(mesh._flatten("dp_sp"))
