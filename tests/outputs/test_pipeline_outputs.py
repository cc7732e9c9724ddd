"""Outputs behind a real pipeline."""

import threading

import numpy as np
import pytest

import streamtok as st
from streamtok.outputs import to_torch
from streamtok.stages import split_batch
from tests.outputs.batches import as_lists
from tests.outputs.fake_gpu import SCHEDULES, FakeGpu


def pipeline(seq_len=8, **options):
    """Return a pipeline of 30 batches."""
    tokens = np.arange(30 * 4 * seq_len + 1, dtype=np.uint32)
    return st.Pipeline(st.windows(st.open_corpus(tokens), seq_len), 4, **options)


@pytest.fixture(scope="module")
def wanted():
    return [as_lists(batch) for batch in pipeline(output="numpy")]


@pytest.mark.parametrize("options", [{}, {"device_prefetch": 0}, {"stages": [dict]}])
@pytest.mark.parametrize(("gpu_type", "schedule", "is_right"), SCHEDULES)
def test_a_cuda_loop_reads_the_right_tokens_only_with_the_whole_protocol(
    monkeypatch, wanted, gpu_type, schedule, is_right, options
):
    gpu = gpu_type()
    monkeypatch.setattr(to_torch, "TorchGpu", lambda device: gpu)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)

    assert (gpu.train(pipeline(device="cuda", **options), schedule) == wanted) == is_right


@pytest.mark.asyncio
@pytest.mark.parametrize("device_prefetch", [0, 2])
async def test_one_thread_copies_and_it_is_the_callers_only_without_device_prefetch(
    monkeypatch, wanted, device_prefetch
):
    gpu = FakeGpu()
    monkeypatch.setattr(to_torch, "TorchGpu", lambda device: gpu)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    kept = [batch async for batch in pipeline(device="cuda", device_prefetch=device_prefetch)]

    assert gpu.train(kept, ("default", "side")) == wanted
    (thread,) = gpu.uploading_threads
    assert (thread is threading.current_thread()) == (device_prefetch == 0)


@pytest.mark.parametrize("stages", [[], [dict]])
@pytest.mark.parametrize("output", ["numpy", "torch", "jax"])
def test_large_batches_that_are_kept_stay_as_they_were_delivered(output, stages):
    pytest.importorskip(output)
    kept = []
    for step, batch in enumerate(pipeline(4096, output=output, stages=stages, shuffle=False)):
        if step % 3 == 0:
            kept.append(batch["targets"])

    every_third = np.arange(1, 30 * 4 * 4096 + 1).reshape(30, 4, 4096)[::3]
    np.testing.assert_array_equal(np.stack(kept), every_third)


def test_split_batches_feed_pmap(wanted):
    jax = pytest.importorskip("jax")
    parts = jax.local_device_count()
    batch = next(iter(pipeline(output="jax", stages=[split_batch(parts)])))

    sums = jax.pmap(lambda part: part["inputs"].sum())(batch)

    assert set(batch) == {"inputs", "targets"}
    assert sums.tolist() == np.reshape(wanted[0]["inputs"], (parts, -1)).sum(axis=1).tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_cuda_gets_narrow_copies_of_the_same_batches_for_every_type_of_row(
    monkeypatch, tmp_path, dtype
):
    gpu, sent = FakeGpu(), set()
    monkeypatch.setattr(to_torch, "TorchGpu", lambda device: gpu)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    pin = gpu.pinned_empty
    gpu.pinned_empty = lambda shape, kind: sent.add((len(shape), kind.itemsize)) or pin(shape, kind)
    random = np.random.default_rng(0)
    sides = [
        (random.integers(1, 250, n), random.random(n) < 0.8) for n in random.integers(2, 300, 46)
    ]
    for name in "documents", "pairs":
        st.write(tmp_path / name, sides, dtype=dtype, pairs=name == "pairs")
    corpus = st.open_corpus(tmp_path / "documents")
    packed, masked = (
        st.packed(corpus, 300, pad_id=70_000),
        st.windows(corpus, 300, document_masks=True),
    )
    for rows in (
        masked,
        packed,
        st.documents(corpus, 300, pad_id=3),
        st.pairs(st.open_corpus(tmp_path / "pairs"), 300, pad_id=3),
        st.mix({"b": packed, "a": masked}),
    ):
        wide = [as_lists(batch) for batch in st.Pipeline(rows, 5, evaluation=True)]
        on_gpu = st.Pipeline(rows, 5, evaluation=True, device="cuda")
        assert gpu.train(on_gpu, ("default", "side")) == wide
    assert max(size for axes, size in sent if axes > 1) == 4


def test_building_a_cuda_pipeline_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for starts_it in "is_available", "current_device", "_lazy_init":
        monkeypatch.setattr(f"torch.cuda.{starts_it}", lambda: pytest.fail("CUDA was started"))
    assert len(pipeline(device="cuda")) == 30
    with pytest.raises(ValueError, match="sees 2 GPU"):
        pipeline(device="cuda:2")
