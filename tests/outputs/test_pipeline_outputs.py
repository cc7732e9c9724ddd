"""Outputs behind a real pipeline."""

import numpy as np
import pytest

import streamtok as st
from streamtok.stages import split_batch
from tests.outputs.batches import as_lists


def pipeline(seq_len=8, **options):
    """Return a pipeline of 30 batches."""
    tokens = np.arange(30 * 4 * seq_len + 1, dtype=np.uint32)
    return st.Pipeline(st.windows(st.open_corpus(tokens), seq_len), 4, **options)


@pytest.fixture(scope="module")
def wanted():
    return [as_lists(batch) for batch in pipeline(output="numpy")]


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


@pytest.mark.parametrize("output", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("memory_bytes", [None, 600])
def test_varlen_gives_what_it_does_among_other_stages(output, memory_bytes):
    pytest.importorskip(output)
    corpus = st.open_corpus(np.random.default_rng(0).integers(0, 9, 3000, np.uint16), eos_id=0)
    rows = st.windows(corpus, 16, document_masks=True)

    def batches(*stages):
        options = {"output": output, "stages": stages, "memory_bytes": memory_bytes}
        return [as_lists(batch) for batch in st.Pipeline(rows, 7, **options)]

    assert batches(st.varlen()) == batches(st.varlen(), dict)


def test_the_batches_before_one_with_too_many_segments_arrive():
    tokens = np.ones(400, np.uint16)
    tokens[[204, 206]] = 0
    rows = st.windows(st.open_corpus(tokens, eos_id=0), 10, document_masks=True)
    stopping = st.Pipeline(rows, 1, shuffle=False, stages=[st.varlen(2)])
    with pytest.raises(ValueError, match=r"(?s)max_segments=2.*at step 20"):
        list(stopping)
    assert stopping.step == 20


def test_building_a_cuda_pipeline_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for starts_it in "is_available", "current_device", "_lazy_init":
        monkeypatch.setattr(f"torch.cuda.{starts_it}", lambda: pytest.fail("CUDA was started"))
    assert len(pipeline(device="cuda")) == 30
    with pytest.raises(ValueError, match="sees 2 GPU"):
        pipeline(device="cuda:2")
