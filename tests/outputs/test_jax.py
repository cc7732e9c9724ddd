"""JAX output in one process with four CPU devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from streamtok.errors import DataError
from streamtok.outputs import open_output, sharding_ranks
from tests.outputs.batches import (
    AWKWARD_ARRAYS,
    NOT_NUMERIC_ARRAYS,
    as_lists,
    batch_with_every_key,
    counting_batch,
    deliver,
    expected,
)

jax = pytest.importorskip("jax")


def sharded(*spec):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))


def test_a_batch_arrives_as_int32_on_the_chosen_device():
    device = jax.devices()[2]
    batch = deliver(open_output("jax", device), batch_with_every_key())

    assert as_lists(batch) == expected(batch_with_every_key())
    assert all(array.devices() == {device} for array in batch.values())
    assert batch.pop("loss_mask").dtype == bool
    assert {array.dtype.name for array in batch.values()} == {"int32"}


def test_the_callers_default_device_holds_on_the_transfer_thread():
    with jax.default_device(jax.devices()[3]):
        output = open_output("jax", None)
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(deliver, output, counting_batch(0)).result()

    assert batch["inputs"].devices() == {jax.devices()[3]}


@pytest.mark.parametrize(
    ("spec", "piece"),
    [
        ((), (4, 8)),
        (("data",), (2, 8)),
        ((("data", "model"), None), (1, 8)),
        (("data", "model"), (2, 4)),
        ((None, "model"), (4, 4)),
    ],
)
def test_a_sharding_lays_out_every_array_as_far_as_it_has_axes(spec, piece):
    batch = deliver(open_output("jax", sharded(*spec)), batch_with_every_key())

    assert as_lists(batch) == expected(batch_with_every_key())
    assert batch["inputs"].sharding == sharded(*spec)
    assert [shard.data.shape for shard in batch["inputs"].addressable_shards] == [piece] * 4
    assert [shard.data.shape for shard in batch["source"].addressable_shards] == [piece[:1]] * 4
    assert sharding_ranks("jax", sharded(*spec), None, has_short_batches=False) == (0, 1)


def test_a_single_device_leaves_the_ranks_open():
    assert sharding_ranks("jax", None, None, has_short_batches=False) is None
    assert sharding_ranks("jax", jax.devices()[0], None, has_short_batches=False) is None


def test_arrays_without_rows_are_given_whole_to_every_device():
    tree = {"cu_seqlens": np.array([0, 3, 8], np.int32), "scale": np.array(0.5), "max_seqlen": 5}
    batch = deliver(open_output("jax", sharded("data")), tree)

    assert batch["cu_seqlens"].is_fully_replicated and batch["scale"].is_fully_replicated
    assert (batch["cu_seqlens"].tolist(), batch["scale"], batch["max_seqlen"]) == (
        [0, 3, 8],
        0.5,
        5,
    )


def test_an_empty_batch_keeps_its_columns():
    batch = deliver(open_output("jax", sharded("data")), counting_batch(0, rows=0, dtype="uint32"))
    assert batch["inputs"].shape == (0, 8)


def test_a_batch_the_mesh_does_not_divide_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"batch\['inputs'\].*\(3, 8\).*batch_size"):
        deliver(open_output("jax", sharded("data")), counting_batch(0, rows=3))


@pytest.mark.parametrize(
    ("dtype", "fits", "too_far"),
    [("uint32", 2**31 - 1, 2**31), ("int64", 2**31 - 1, 2**40 + 5), ("int64", -(2**31), -(2**32))],
)
def test_a_value_beyond_int32_is_an_error_and_never_wraps(dtype, fits, too_far):
    output = open_output("jax", None)
    compact = counting_batch(0, dtype=dtype)
    compact.fields["tokens"].values[-1] = fits
    assert as_lists(deliver(output, compact)) == expected(compact)

    compact.fields["tokens"].values[-1] = too_far
    for batch in compact, {"ids": np.array([0, too_far])}:
        with pytest.raises(DataError, match=f"{too_far:,}.*int32"):
            deliver(output, batch)


def test_64_bit_mode_keeps_large_values():
    jax.config.update("jax_enable_x64", True)
    try:
        assert deliver(open_output("jax", None), np.array([2**40])) == 2**40
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_batch_does_not_change_when_a_stage_reuses_its_buffer():
    # On a CPU, JAX adopts memory aligned to 64 bytes rather than copy it.
    memory = np.zeros(1024 + 16, np.int32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:1024]
    batch = deliver(open_output("jax", None), aligned).block_until_ready()
    aligned[:] = 1

    assert not batch.any()


def test_any_array_from_a_stage_becomes_a_jax_array():
    leaves = AWKWARD_ARRAYS | {
        "tensor": torch.arange(6).view(2, 3).T,
        "bfloat16": np.ones(2, jax.numpy.bfloat16),
        "jax": jax.numpy.arange(3),
    }
    batch = deliver(open_output("jax", jax.devices()[1]), leaves)

    assert as_lists(batch) == as_lists(leaves)
    assert all(array.devices() == {jax.devices()[1]} for array in batch.values())


@pytest.mark.parametrize("leaf", NOT_NUMERIC_ARRAYS)
def test_anything_else_passes_through(leaf):
    assert deliver(open_output("jax", sharded("data")), [leaf])[0] is leaf


def test_a_torch_device_name_is_refused():
    with pytest.raises(TypeError, match="Sharding"):
        open_output("jax", "cuda")
