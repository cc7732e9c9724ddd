"""Batches that could differ in shape between JAX processes, with the second one simulated."""

import pytest

import streamtok as st
from tests.rows.reference import batches, in_memory

jax = pytest.importorskip("jax")


@pytest.fixture
def first_of_two(monkeypatch):
    """Pipeline options under which each array arrives as its global shape."""
    monkeypatch.setattr("streamtok.outputs.to_jax._row_groups", lambda sharding: (0, 2))
    monkeypatch.setattr(jax.sharding.SingleDeviceSharding, "is_fully_addressable", False)
    monkeypatch.setattr(jax, "make_array_from_process_local_data", lambda _, __, shape: shape)
    return {"output": "jax", "device": jax.sharding.SingleDeviceSharding(jax.devices()[0])}


@pytest.mark.parametrize("last_batch", ["drop", "pad"])
def test_documents_of_varying_width_are_refused(first_of_two, documents, last_batch):
    rows = st.documents(in_memory(documents), 64, pad_id=0, multiple_of=8)

    with pytest.raises(ValueError, match="Set multiple_of to max_len"):
        batches(rows, 4, last_batch=last_batch, **first_of_two)


def test_rows_of_one_width_are_joined(first_of_two, make_rows, documents):
    delivered = batches(make_rows(in_memory(documents))[:11], 4, last_batch="pad", **first_of_two)

    assert [batch["inputs"] for batch in delivered] == [(8, 16), (8, 16)]


@pytest.mark.parametrize("num_rows", [3, 11])
def test_a_short_last_batch_is_refused_before_any_step(first_of_two, documents, num_rows):
    rows = st.windows(in_memory(documents), 16)[:num_rows]

    with pytest.raises(ValueError, match="short last batch"):
        st.Pipeline(rows, 4, last_batch="keep", **first_of_two)
