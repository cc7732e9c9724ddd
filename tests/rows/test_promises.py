"""One order, elastic resume, evaluation and object storage, for each type of row."""

import json
from itertools import islice

import numpy as np
import pytest

import streamtok as st
from tests.rows import reference
from tests.rows.reference import EOS, batches, counted_pairs, in_memory, listed, write_raw

LANES = st.Lanes(12, block_rows=8)


def unordered(delivered):
    return sorted(map(json.dumps, listed(delivered)))


def test_rows_do_not_depend_on_files_format_dtype_or_place(tmp_path, s3, make_rows, documents):
    raw = write_raw(tmp_path / "raw", documents, num_shards=7, dtype="uint16")
    st.write(tmp_path / "indexed", documents, dtype="int32", shard_tokens=1500)
    remote = {"storage_options": s3.storage_options}
    corpora = [
        st.open_corpus(raw, dtype="uint16", eos_id=EOS),
        st.open_corpus(tmp_path / "indexed"),
        st.open_corpus(s3.upload(raw), dtype="uint16", eos_id=EOS, **remote),
        st.open_corpus(s3.upload(tmp_path / "indexed"), **remote),
    ]
    expected = listed(batches(make_rows(in_memory(documents)), 8, shuffle=LANES))

    for corpus in corpora:
        assert listed(batches(make_rows(corpus), 8, shuffle=LANES)) == expected


def test_a_run_resumes_on_other_ranks_from_a_converted_copy(tmp_path, make_rows, documents):
    raw = write_raw(tmp_path / "raw", documents, num_shards=3)
    rows = make_rows(st.open_corpus(raw, dtype="uint32", eos_id=EOS))
    options = {"shuffle": LANES, "seed": 3, "last_batch": "keep", "output": "numpy"}
    unbroken = batches(rows, 12, **options)
    with st.Pipeline(rows, 6, rank=1, world_size=2, **options) as pipeline:
        list(islice(pipeline, 5))
        state = pipeline.state_dict()
    st.write(tmp_path / "copy", documents, dtype="uint16", eos_id=EOS)

    resumed = []
    for rank in range(3):
        copied = make_rows(st.open_corpus(tmp_path / "copy"))
        pipeline = st.Pipeline(copied, 4, rank=rank, world_size=3, **options)
        pipeline.load_state_dict(state)
        resumed.append(list(pipeline))

    assert len(json.dumps(state)) < 1000
    for step, parts in zip(unbroken[5:], zip(*resumed, strict=True), strict=True):
        assert unordered(parts) == unordered([step])


def test_a_state_is_refused_if_documents_end_elsewhere(tmp_path, make_rows, documents):
    st.write(tmp_path / "a", documents, dtype="uint16")
    st.write(tmp_path / "b", [np.concatenate(documents[:2]), *documents[2:]], dtype="uint16")
    state = st.Pipeline(make_rows(st.open_corpus(tmp_path / "a")), 2).state_dict()

    with pytest.raises(st.CheckpointError, match=r"document_boundaries|num_documents"):
        st.Pipeline(make_rows(st.open_corpus(tmp_path / "b")), 2).load_state_dict(state)
    with pytest.raises(st.CheckpointError, match="bos_id"):
        st.Pipeline(make_rows(st.open_corpus(tmp_path / "a", bos_id=1)), 2).load_state_dict(state)


@pytest.mark.parametrize(
    "change", [{"seq_len": 17}, {"pad_id": 1}, {"overflow": "drop"}, {"max_document_len": 8}]
)
def test_a_state_is_refused_if_packing_settings_differ(documents, change):
    corpus, settings = in_memory(documents), {"seq_len": 16, "pad_id": 0}
    state = st.Pipeline(st.packed(corpus, **settings), 2).state_dict()

    with pytest.raises(st.CheckpointError, match=next(iter(change))):
        st.Pipeline(st.packed(corpus, **settings | change), 2).load_state_dict(state)


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_padded_evaluation_counts_each_token_once_even_with_fewer_rows_than_ranks(
    make_rows, world_size
):
    documents = reference.counting_documents([20, 5, 1, 14, 25])
    rows = make_rows(in_memory(documents))
    assert len(rows) < 8

    by_rank = [
        batches(rows, 2, shuffle=True, last_batch="pad", rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]

    delivered = [batch for own in by_rank for batch in own]
    assert len(set(map(len, by_rank))) == 1
    assert {array.shape for batch in delivered for array in batch.values()} == {(2, 16)}
    assert counted_pairs(delivered) == reference.pairs_within(documents)


def test_a_rank_with_no_rows_gets_an_empty_batch(make_rows, documents):
    rows = make_rows(in_memory(documents))[:1]

    (batch,) = batches(rows, 2, rank=1, world_size=2, stages=[st.varlen()])

    assert {batch[key].shape for key in reference.KEYS} == {(0, 16)}
    assert (batch["cu_seqlens"].tolist(), batch["max_seqlen"]) == ([0], 0)


@pytest.mark.parametrize(
    "options",
    [{"shuffle": "exact"}, {"shuffle": "shards"}, {"shuffle": True, "memory_bytes": 9000}],
)
def test_every_way_of_reading_gives_each_row_once(tmp_path, make_rows, documents, options):
    st.write(tmp_path, documents, dtype="uint16", shard_tokens=1000)
    rows = make_rows(st.open_corpus(tmp_path))[20:]

    shuffled, in_order = batches(rows, 8, **options), batches(rows, 8)

    assert listed(shuffled) != listed(in_order)
    assert unordered(shuffled) == unordered(in_order)


def test_a_rank_fetches_little_more_than_its_own_packed_rows(tmp_path):
    lengths = np.maximum(np.random.default_rng(0).lognormal(6, 1.1, 12_000).astype(int), 2)
    raw = write_raw(tmp_path / "raw", reference.counting_documents(lengths))
    rows = st.packed(st.open_corpus(raw, dtype="uint32", eos_id=EOS), 2048, pad_id=0)
    pipeline = st.Pipeline(rows, 8, shuffle=st.Lanes(8), rank=3, world_size=8, output="numpy")

    used_bytes = 4 * sum(int(batch["loss_mask"].sum()) for batch in pipeline)

    assert used_bytes < pipeline.stats().bytes_fetched < 1.3 * used_bytes


def test_rows_scattered_through_a_large_plan_are_looked_up_right(tmp_path):
    documents = reference.counting_documents(np.arange(20_000) % 13 + 2)
    raw = write_raw(tmp_path / "raw", documents)
    delivered = []
    for corpus in in_memory(documents), st.open_corpus(raw, dtype="uint32", eos_id=EOS):
        rows = st.packed(corpus, 16, pad_id=0)
        delivered.append(batches(rows, 2, shuffle="exact", rank=5, world_size=1000))

    np.testing.assert_equal(*delivered)


def test_a_mixture_leaves_each_sources_masks_as_they_are(tmp_path, make_rows, documents):
    st.write(tmp_path, [(np.array([1, 5, 6, 7]), np.array([1, 0, 1, 1]))] * 50, dtype="uint8")
    sources = {
        "scanned": make_rows(in_memory(documents)),
        "indexed": make_rows(st.open_corpus(tmp_path, bos_id=1)),
    }
    alone = [listed(batches(rows, 8)) for rows in sources.values()]
    mixture = st.mix(sources, weights={"scanned": 1, "indexed": 1})

    with st.Pipeline(mixture, 64, output="numpy") as pipeline:
        batch = next(iter(pipeline))

    assert set(batch["source"]) == {0, 1}
    assert all(row in alone[at] for at, row in zip(batch["source"], listed([batch]), strict=True))
