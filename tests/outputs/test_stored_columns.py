"""Stored columns reach every output as they reach NumPy's."""

import numpy as np
import pytest
import torch

import streamtok as st
from tests.outputs.batches import as_lists
from tests.outputs.gpus import SimulatedGpu
from tests.rows.test_columns import NAMES, write


@pytest.fixture(scope="module", params=[st.documents, st.packed])
def rows(request, tmp_path_factory):
    def values(number):
        return {"id": -number, "weight": number / 4, "good": number % 3 == 0}

    return request.param(write(tmp_path_factory.mktemp("columns"), values), 16, columns=NAMES)


def pipeline(rows, **options):
    return st.Pipeline(rows, 9, last_batch="pad", **options)


def on_host(rows):
    return [*map(as_lists, pipeline(rows, output="numpy"))]


def test_on_the_cpu(rows):
    assert [*map(as_lists, pipeline(rows))] == on_host(rows)
    batch = pipeline(rows).peek()
    assert [batch[name].dtype for name in NAMES] == [torch.int64, torch.float64, torch.bool]


@pytest.mark.parametrize("stages", [(), [dict]])
def test_on_a_gpu(rows, gpu, stages):
    assert gpu.train(pipeline(rows, device="cuda", stages=stages)) == on_host(rows)


def test_a_group_is_still_one_copy(rows, monkeypatch):
    gpu = SimulatedGpu().install(monkeypatch)
    batches = list(pipeline(rows, device="cuda"))
    groups = {batch["weight"].untyped_storage().data_ptr() for batch in batches}
    assert len(gpu.uploads) == len(groups) < len(batches) / 2


def test_in_jax(rows):
    pytest.importorskip("jax")
    batches = list(pipeline(rows, output="jax"))
    assert [*map(as_lists, batches)] == on_host(rows)
    assert [batches[0][name].dtype for name in NAMES] == [np.int32, np.float32, bool]


def test_an_integer_that_jax_would_wrap_is_an_error(tmp_path):
    pytest.importorskip("jax")
    with pytest.raises(st.DataError, match="does not fit JAX's int32"):
        list(pipeline(st.documents(write(tmp_path), 16, columns=["id"]), output="jax"))
