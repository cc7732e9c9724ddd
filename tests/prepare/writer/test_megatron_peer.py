"""Megatron's own reader reads what we write.

Install it apart from the environment, as its requirements are not needed:

    pip install --no-deps --target /tmp/megatron megatron-core==0.16.1
    PYTHONPATH=/tmp/megatron pytest tests/prepare/writer/test_megatron_peer.py
"""

import numpy as np
import pytest

import streamtok as st

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def megatron():
    pytest.importorskip("megatron")
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    return IndexedDataset


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64"])
def test_megatron_reads_our_documents(megatron, tmp_path, dtype, mmap):
    generator = np.random.default_rng(0)
    highest_id = min(np.iinfo(dtype).max, (1 << 31) - 1)
    lengths = [0, *generator.integers(0, 40, 50), 300, 0]
    documents = [generator.integers(highest_id, size=n, endpoint=True).tolist() for n in lengths]
    st.write(tmp_path, documents, dtype=dtype, shard_tokens=200)

    found = []
    for path in sorted(tmp_path.glob("*.bin")):
        shard = megatron(str(path.with_suffix("")), mmap=mmap)
        assert shard.document_indices.tolist() == [*range(len(shard) + 1)]
        found += [shard[index].tolist() for index in range(len(shard))]
    assert found == documents


def test_megatron_reads_a_flat_array_as_one_sequence(megatron, tmp_path):
    st.write(tmp_path, np.arange(100), dtype="uint16")
    shard = megatron(str(tmp_path / "train_00000"))
    assert (len(shard), shard[0].tolist()) == (1, [*range(100)])


def test_megatron_refuses_ids_that_it_would_misread(megatron, tmp_path):
    st.write(tmp_path, [[1 << 31]], dtype="uint32")
    with pytest.raises(ValueError, match="9"):
        megatron(str(tmp_path / "train_00000"))
