"""NumPy and torch outputs that copy on the host, and the checks on `output` and `device`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from streamtok.batch import CompactBatch, FinishedBatch
from streamtok.outputs import NumpyArrays, host, open_output, output_ranks
from tests.outputs.batches import (
    AWKWARD_ARRAYS,
    NOT_NUMERIC_ARRAYS,
    as_lists,
    batch_with_every_key,
    counting_batch,
    deliver,
    expected,
)

POOLED = {"rows": 8, "seq_len": 1024, "dtype": "uint32"}


@pytest.fixture(params=["numpy", "torch"])
def output(request):
    return open_output(request.param, None)


def test_each_key_arrives_contiguous_in_its_promised_dtype(output):
    batch = deliver(output, batch_with_every_key())

    assert as_lists(batch) == expected(batch_with_every_key())
    arrays = {key: np.asarray(array) for key, array in batch.items()}
    assert all(array.flags.c_contiguous for array in arrays.values())
    assert {key: array.dtype.name for key, array in arrays.items()} == {
        "inputs": "int64",
        "targets": "int64",
        "loss_mask": "bool",
        "segment_ids": "int32",
        "position_ids": "int64",
        "source": "int64",
    }


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "uint32", "int32", "int64"])
def test_the_largest_id_of_each_stored_dtype_survives(output, dtype):
    compact = counting_batch(0, dtype=dtype)
    compact.compact["tokens"][0, 1] = np.iinfo(dtype).max
    assert as_lists(deliver(output, compact)) == expected(compact)


@pytest.mark.parametrize(
    "part", [np.s_[:1], np.s_[::-1], np.s_[::2], np.s_[:, :5], np.s_[:, :2], np.s_[:, ::2]]
)
def test_tokens_that_are_a_read_only_view_give_the_same_pairs(output, part):
    tokens = counting_batch(0).compact["tokens"]
    tokens.flags.writeable = False
    compact = CompactBatch({"tokens": tokens[part]})
    assert as_lists(deliver(output, compact)) == expected(compact)


def test_an_empty_batch_keeps_its_columns(output):
    assert tuple(deliver(output, counting_batch(0, rows=0))["targets"].shape) == (0, 8)


def test_no_array_shares_memory_with_another_or_with_what_was_fetched(output):
    compact = batch_with_every_key()
    compact.compact["tokens"] = compact.compact["tokens"][:1].astype(np.int64)
    arrays = [*map(np.asarray, deliver(output, compact).values()), *compact.compact.values()]

    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize(
    ("kind", "keep"),
    [
        ("numpy", lambda array: array),
        ("numpy", lambda array: array[2:][:, ::2]),
        ("numpy", memoryview),
        ("numpy", torch.from_dlpack),
        ("torch", lambda tensor: tensor),
        ("torch", lambda tensor: tensor.view(-1)[5:].detach()),
        ("torch", lambda tensor: tensor.numpy()[1]),
        ("torch", lambda tensor: tensor.untyped_storage()),
        ("torch", lambda tensor: tensor.share_memory_()),
    ],
)
@pytest.mark.parametrize("key", ["inputs", "targets"])
def test_whatever_the_caller_keeps_of_a_batch_never_changes(kind, keep, key):
    output = open_output(kind, None)
    kept = keep(deliver(output, counting_batch(0, **POOLED))[key])
    before = kept.tolist()
    for step in range(1, 5):
        deliver(output, counting_batch(step, **POOLED))

    assert kept.tolist() == before


def test_memory_that_nothing_refers_to_is_used_again():
    pool = host.BufferPool()
    for _ in range(10):
        pool.empty((8, 1024), np.dtype(np.int64))

    assert pool.nbytes == 8 * 1024 * 8


@pytest.mark.parametrize("row_bytes", [64 << 10, 1 << 20])
def test_the_pool_stays_bounded_while_shapes_change_and_batches_are_kept(row_bytes):
    pool = host.BufferPool()
    kept = [pool.empty((1 + step % 7, row_bytes), np.dtype(np.uint8)) for step in range(200)]

    assert pool.nbytes <= min(host.MAX_POOL_BYTES, sum(array.nbytes for array in kept) // 3)


def test_threads_sharing_one_pool_never_get_the_same_memory():
    arrays = NumpyArrays()

    def stays_intact(step):
        compact = counting_batch(step, **POOLED)
        batches = [compact.expand(arrays) for _ in range(3)]
        return all((b["inputs"] == compact.compact["tokens"][:, :-1]).all() for b in batches)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(stays_intact, range(400)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD_ARRAYS)
def test_any_array_from_a_stage_arrives_contiguous_and_writable(output, name):
    leaf = AWKWARD_ARRAYS[name]
    placed = np.asarray(deliver(output, FinishedBatch({"x": (leaf,)}))["x"][0])

    assert placed.tolist() == leaf.tolist()
    assert placed.dtype == leaf.dtype.newbyteorder("=")
    assert placed.flags.c_contiguous and placed.flags.writeable


@pytest.mark.parametrize("leaf", NOT_NUMERIC_ARRAYS)
def test_anything_but_an_array_of_numbers_passes_through(output, leaf):
    assert deliver(output, FinishedBatch({"x": leaf}))["x"] is leaf


@pytest.mark.parametrize(("kind", "array_type"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
def test_tensors_from_a_collate_function_become_the_chosen_kind(kind, array_type):
    leaf = torch.arange(6).view(2, 3).T
    placed = deliver(open_output(kind, None), FinishedBatch(leaf))

    assert isinstance(placed, array_type)
    assert placed.tolist() == leaf.tolist()
    assert np.asarray(placed).flags.c_contiguous


def test_other_torch_devices_get_every_array():
    output = open_output("torch", "meta")
    batch = deliver(output, batch_with_every_key())
    *placed, count = deliver(output, FinishedBatch([np.ones(2), torch.ones(2), 3]))

    assert {tensor.device.type for tensor in [*batch.values(), *placed]} == {"meta"}
    assert (batch["inputs"].shape, batch["inputs"].dtype, count) == ((4, 8), torch.int64, 3)


@pytest.mark.parametrize(
    ("kind", "device", "error", "message"),
    [
        ("pytorch", None, ValueError, "'torch', 'numpy' or 'jax'"),
        ("numpy", "cuda", ValueError, "Leave out device"),
        ("torch", "gpu", ValueError, "not a torch device"),
        ("torch", "xla", ValueError, "cannot be used with this torch"),
        ("torch", "cuda:99", ValueError, "GPU"),
        ("torch", object(), TypeError, "output='jax'"),
    ],
)
def test_a_bad_output_or_device_is_refused_with_the_fix(kind, device, error, message):
    with pytest.raises(error, match=message):
        open_output(kind, device)


def test_missing_jax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ImportError, match=r"streamtok\[jax\]"):
        open_output("jax", None)


def test_only_jax_has_an_opinion_on_ranks():
    assert output_ranks("torch", "cpu") is None
    assert output_ranks("numpy", None) is None


def test_numpy_output_imports_no_framework(pytestconfig):
    script = (
        "import sys; from streamtok.outputs import open_output;"
        "open_output('numpy', None).arrays.place(1);"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)


def test_a_pool_made_under_a_debugger_does_not_hand_out_a_kept_array():
    tracer_before = sys.gettrace()

    def debugger(frame, event, argument):
        return debugger if frame.f_locals is not None else None  # Looking takes a copy.

    sys.settrace(debugger)
    try:
        pool = host.BufferPool()
    finally:
        sys.settrace(tracer_before)
    kept, fresh = (pool.empty((8, 1024), np.dtype(np.int64)) for _ in range(2))

    assert not np.shares_memory(kept, fresh)
