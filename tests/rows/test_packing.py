"""The arithmetic of packing, and the values that checkpoints depend on."""

import hashlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import streamtok as st
from streamtok.packing import Packer, split
from tests.rows import reference
from tests.rows.reference import ROW_TYPES, batches, in_memory


def packed_numbers(sizes, capacity, chunk):
    packer, numbers, opens = Packer(capacity), [], []
    for start in range(0, len(sizes) + 1, chunk):
        added = np.arange(start, min(start + chunk, len(sizes)))
        is_last = start + chunk > len(sizes)
        placed, _, openers = packer.add(added, np.array(sizes, np.int64)[added], is_last=is_last)
        opens += (len(numbers) + openers).tolist()
        numbers += placed.tolist()
    return [numbers[start:stop] for start, stop in pairwise([*opens, len(numbers)])]


@given(count=some.integers(0, 200), seed=some.integers(0, 99), chunk=some.integers(1, 250))
def test_packing_matches_a_plain_loop_however_the_stream_is_chunked(count, seed, chunk):
    sizes = np.random.default_rng(seed).integers(1, 41, count).tolist()
    expected = reference.pack([[number] * size for number, size in enumerate(sizes)], 40)

    assert packed_numbers(sizes, 40, chunk) == [[piece[0] for piece in row] for row in expected]


def test_one_huge_document_is_split_a_bounded_chunk_at_a_time():
    starts, sizes = next(split(np.array([5]), np.array([10**15]), limit=8))

    assert len(starts) == 65_536
    assert starts[:3].tolist() == [5, 13, 21] and set(sizes) == {8}


def test_log_normal_documents_pad_little_and_every_pair_is_trained_on_once():
    lengths = np.maximum(np.random.default_rng(0).lognormal(6, 1.1, 6000).astype(int), 1)
    tokens = np.concatenate(reference.counting_documents(lengths)).astype(np.uint32)
    rows = st.packed(st.open_corpus(tokens, eos_id=reference.EOS), 2048, pad_id=0)

    delivered = batches(rows, 32, shuffle=True)

    counted = np.concatenate([batch["loss_mask"] for batch in delivered])
    assert 1 - counted.mean() == pytest.approx(rows.padding)
    assert rows.padding <= 0.015
    assert rows.counts.split == (lengths > 2049).sum() > 100
    inputs, targets = (
        np.concatenate([batch[key] for batch in delivered])[counted] for key in reference.KEYS[:2]
    )
    within = tokens[:-1] != reference.EOS
    np.testing.assert_array_equal(np.sort(inputs), tokens[:-1][within])
    np.testing.assert_array_equal(targets[np.argsort(inputs)], tokens[1:][within])


def test_the_packing_is_pinned():
    rows = packed_numbers((np.arange(5000) ** 2 % 997 + 1).tolist(), 1000, chunk=5000)

    assert rows[1:4] == [[14, 15, 16, 17, 32], [18, 19, 48], [20, 21, 56]]
    assert (len(rows), hashlib.sha256(repr(rows).encode()).hexdigest()[:16]) == (
        2622,
        "2d9128c5e817487d",
    )


@pytest.mark.parametrize(
    ("kind", "num_rows", "first_inputs"),
    [
        ("windows", 5246, [65258, 72506, 2, 7322, 72746, 45546]),
        ("documents", 7021, [53225, 3874, 15400, 26156, 51678, 54725]),
        ("packed", 5006, [69157, 17295, 28444, 18488, 23691, 26635]),
    ],
)
def test_the_shuffled_order_of_rows_is_pinned(kind, num_rows, first_inputs):
    corpus = in_memory(reference.counting_documents(np.arange(4000) * 7919 % 41 + 1))
    rows = ROW_TYPES[kind](corpus)

    with st.Pipeline(rows, 6, seed=7, output="numpy") as pipeline:
        batch = next(iter(pipeline))

    assert (len(rows), batch["inputs"][:, 0].tolist()) == (num_rows, first_inputs)


def test_block_sizes_and_identities_are_pinned():
    corpus = in_memory(reference.counting_documents(np.arange(400) * 7919 % 1500 + 1))
    documents, packed = st.documents(corpus, 2048, pad_id=0), st.packed(corpus, 2048, pad_id=0)
    long = in_memory(reference.counting_documents([5000] * 12))

    assert (documents.block_rows, packed.block_rows) == (64, 64)
    assert st.documents(long, 16_384, pad_id=0).block_rows == 26
    assert st.packed(long, 16_384, pad_id=0).block_rows == 8
    assert packed.identity() == {
        "rows": "packed",
        "seq_len": 2048,
        "max_document_len": 2048,
        "pad_id": 0,
        "overflow": "split",
        "eos_id": 2,
        "bos_id": None,
        "document_boundaries": "ff4b07891977",
        "stored_mask": False,
        "data": corpus.fingerprint,
    }
