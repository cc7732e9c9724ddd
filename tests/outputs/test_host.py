"""NumPy and torch outputs on the host, and the checks on `output` and `device`."""

import subprocess
import sys
import weakref
from itertools import combinations

import numpy as np
import pytest
import torch

import streamtok as st
from streamtok.engine.groups import Buffers
from streamtok.outputs import open_output, sharding_ranks
from tests.outputs.batches import AWKWARD_ARRAYS, NOT_NUMERIC_ARRAYS, deliver


def batch_with_every_key(**options):
    corpus = st.open_corpus(np.arange(100, dtype=np.uint16) % 7, eos_id=0)
    rows = st.mix({"only": st.windows(corpus, 8, document_masks=True)})
    return st.Pipeline(rows, 4, **options).peek()


@pytest.fixture(params=["numpy", "torch"])
def output(request):
    return open_output(request.param, None)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_each_key_arrives_contiguous_and_apart_in_its_promised_dtype(kind):
    arrays = {key: np.asarray(array) for key, array in batch_with_every_key(output=kind).items()}

    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays.values())
    assert not any(np.shares_memory(a, b) for a, b in combinations(arrays.values(), 2))
    assert {key: array.dtype.name for key, array in arrays.items()} == {
        "inputs": "int64",
        "targets": "int64",
        "loss_mask": "bool",
        "segment_ids": "int32",
        "position_ids": "int64",
        "source": "int64",
    }


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "uint32", "int32", "int64"])
def test_the_largest_id_of_each_stored_dtype_survives(dtype):
    tokens = np.array([0, np.iinfo(dtype).max, 1], dtype)
    (batch,) = st.Pipeline(st.windows(st.open_corpus(tokens), 2), 1)
    assert batch["inputs"].tolist() == [tokens[:2].tolist()]
    assert batch["targets"].tolist() == [tokens[1:].tolist()]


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
    rows = st.windows(st.synthetic(200_000, vocab_size=1000), 1024)
    batches = iter(st.Pipeline(rows, 8, output=kind, prefetch=2))
    kept = keep(next(batches)[key])
    before = kept.tolist()
    assert sum(1 for _ in batches) == 23

    assert kept.tolist() == before


@pytest.mark.parametrize("batch_size", [1, 32, 700])
@pytest.mark.parametrize("options", [{}, {"prefetch": 3000}])
def test_a_kept_batch_holds_at_most_16_mib_beyond_itself(batch_size, options):
    corpus = st.synthetic(6_000_000, vocab_size=1000)
    pipeline = st.Pipeline(st.windows(corpus, 2047), batch_size, output="numpy", **options)
    beyond = set()
    for batch in pipeline:
        allocation = batch["inputs"]
        while isinstance(allocation.base, np.ndarray):
            allocation = allocation.base
        assert np.shares_memory(allocation, batch["targets"])
        beyond.add(allocation.nbytes - 2 * batch["inputs"].nbytes)

    assert max(beyond) <= 16 << 20
    assert batch_size == 700 or max(beyond) > 1 << 20


def test_memory_that_nothing_refers_to_is_used_again():
    buffers, held, seen = Buffers(64 << 10, 8), [], []
    kept = buffers.empty(64 << 10)
    for _ in range(100):
        held = [*held[-3:], buffers.empty(64 << 10)]
        assert not any(np.shares_memory(a, b) for a, b in combinations([kept, *held], 2))
        seen.append(weakref.ref(held[-1].base))

    assert len({id(buffer()) for buffer in seen}) <= 6 and all(b() is not None for b in seen)


def test_buffers_stay_bounded_after_many_were_kept():
    buffers = Buffers(1 << 20, 4)
    kept = [buffers.empty((1 + step % 7) << 17) for step in range(200)]
    seen = [weakref.ref(array.base) for array in kept]
    kept.clear()

    assert sum(buffer() is not None for buffer in seen) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD_ARRAYS)
def test_any_array_from_a_stage_arrives_contiguous_and_writable(output, name):
    leaf = AWKWARD_ARRAYS[name]
    placed = np.asarray(deliver(output, {"x": (leaf,)})["x"][0])

    assert placed.tolist() == leaf.tolist()
    assert placed.dtype == leaf.dtype.newbyteorder("=")
    assert placed.flags.c_contiguous and placed.flags.writeable


@pytest.mark.parametrize("leaf", NOT_NUMERIC_ARRAYS)
def test_anything_but_an_array_of_numbers_passes_through(output, leaf):
    assert deliver(output, {"x": leaf})["x"] is leaf


@pytest.mark.parametrize(("kind", "array_type"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
def test_tensors_from_a_collate_function_become_the_chosen_kind(kind, array_type):
    leaf = torch.arange(6).view(2, 3).T
    placed = deliver(open_output(kind, None), leaf)

    assert isinstance(placed, array_type)
    assert placed.tolist() == leaf.tolist()
    assert np.asarray(placed).flags.c_contiguous


def test_other_torch_devices_get_every_array():
    output = open_output("torch", "meta")
    batch = batch_with_every_key(device="meta")
    *placed, count = deliver(output, [np.ones(2), torch.ones(2), 3])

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
    monkeypatch.delitem(sys.modules, "streamtok.outputs.to_jax", raising=False)
    with pytest.raises(st.StreamtokError, match=r"streamtok\[jax\]"):
        open_output("jax", None)


def test_only_jax_has_an_opinion_on_ranks():
    assert sharding_ranks("torch", "cpu", None, has_short_batches=False) is None
    assert sharding_ranks("numpy", None, None, has_short_batches=False) is None


def test_numpy_output_imports_no_framework(pytestconfig):
    script = (
        "import sys; from streamtok.outputs import open_output;"
        "open_output('numpy', None).place(1);"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)


def test_a_pool_made_under_a_debugger_does_not_hand_out_a_kept_array():
    tracer_before = sys.gettrace()

    def debugger(frame, event, argument):
        return debugger if frame.f_locals is not None else None  # Looking takes a copy.

    sys.settrace(debugger)
    try:
        pool = Buffers(64 << 10, 4)
    finally:
        sys.settrace(tracer_before)
    kept, fresh = (pool.empty(64 << 10) for _ in range(2))

    assert not np.shares_memory(kept, fresh)
