"""Small cases that can be checked by eye, and what bad input is told."""

import logging

import numpy as np
import pytest

import streamtok as st
from tests.rows.reference import (
    BOS,
    EOS,
    batches,
    counted_pairs,
    counting_documents,
    in_memory,
    pairs_within,
)


def test_a_window_that_ends_on_a_new_document_has_no_empty_segment():
    rows = st.windows(in_memory([[5, 6, 2, 7, 8, 2, 9]]), 6, document_masks=True)

    (batch,) = batches(rows, 1, stages=[st.varlen()])

    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 2]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2]]
    assert batch["loss_mask"].tolist() == [[True, True, False, True, True, False]]
    assert batch["cu_seqlens"].tolist() == [0, 3, 6]


def test_the_next_documents_bos_is_a_counted_target():
    corpus = st.open_corpus(np.array([1, 5, 6, 1, 7, 8]), bos_id=BOS)

    (batch,) = batches(st.documents(corpus, 8, pad_id=0), 2)

    assert batch["targets"].tolist() == [[5, 6, 1], [7, 8, 0]]
    assert batch["loss_mask"].tolist() == [[True, True, True], [True, True, False]]


def test_prompts_labelled_minus_100_are_left_out_of_the_loss_also_after_a_copy(tmp_path):
    pa = pytest.importorskip("pyarrow")
    table = pa.table(
        {"input_ids": [[5, 6, 7, 8], [9, 10, 11]], "labels": [[-100, -100, 7, 8], [-100, 10, 11]]}
    )
    with pa.ipc.new_stream(str(tmp_path / "data.arrow"), table.schema) as writer:
        writer.write_table(table)
    corpus = st.open_corpus(tmp_path / "data.arrow")
    st.write(tmp_path / "copy", corpus, dtype="uint16")

    for source in corpus, st.open_corpus(tmp_path / "copy"):
        (batch,) = batches(st.documents(source, 8, pad_id=0), 2)
        assert batch["loss_mask"].tolist() == [[False, True, True], [True, True, False]]


def test_documents_with_stored_lengths_and_no_separator_cannot_see_each_other(tmp_path):
    st.write(tmp_path, [[5, 6, 7], [8, 9, 10, 11]], dtype="uint16")

    (batch,) = batches(st.packed(st.open_corpus(tmp_path), 6, pad_id=0), 1)

    assert batch["segment_ids"].tolist() == [[1, 1, 2, 2, 2, 0]]
    mask = st.attention_mask(batch["segment_ids"])[0, 0]
    assert not mask[2:, :2].any() and not mask[:2, 2:].any()


def test_a_split_document_keeps_its_tail():
    documents = counting_documents([25, 3])

    rows = st.packed(in_memory(documents), 8, pad_id=0, overflow="split")

    assert len(rows) == 4
    assert counted_pairs(batches(rows, 2)) == pairs_within(documents)


def test_batches_have_the_promised_torch_dtypes(make_rows, documents):
    (batch,) = batches(make_rows(in_memory(documents))[:4], 4, output="torch")

    assert {key: str(tensor.dtype) for key, tensor in batch.items()} == {
        "inputs": "torch.int64",
        "targets": "torch.int64",
        "loss_mask": "torch.bool",
        "segment_ids": "torch.int32",
        "position_ids": "torch.int64",
    }
    assert all(tensor.shape == (4, 16) and tensor.is_contiguous() for tensor in batch.values())


@pytest.mark.parametrize("view", [st.documents, st.packed])
@pytest.mark.parametrize(
    ("overflow", "field", "lost", "pairs"),
    [("split", "split", 0, 43), ("truncate", "truncated", 17, 26), ("drop", "dropped", 35, 10)],
)
def test_what_overflows_is_counted_and_logged(caplog, view, overflow, field, lost, pairs):
    corpus = in_memory(counting_documents([25, 3, 1, 9, 10]))

    with caplog.at_level(logging.WARNING):
        counts = view(corpus, 8, pad_id=0, overflow=overflow).counts

    expected = {"documents": 5, "too_short": 1, "split": 0, "truncated": 0, "dropped": 0}
    assert vars(counts) == expected | {field: 2, "dropped_tokens": lost, "pairs": pairs}
    assert (f"losing {lost} tokens" in caplog.text) == (lost > 0)


def test_an_overflow_error_says_which_document_and_where(tmp_path):
    st.write(tmp_path, counting_documents([3, 9, 4, 10]), dtype="uint16", shard_tokens=14)
    corpus = st.open_corpus(tmp_path)

    with pytest.raises(st.DataError, match="Document 3, at token offset 4 of") as error:
        st.documents(corpus, 8, pad_id=0, overflow="error")

    assert corpus.shards[1].url in str(error.value) and "max_len=8" in str(error.value)


def test_documents_with_a_stored_mask_are_split_only_on_request(tmp_path):
    st.write(tmp_path, [(np.arange(12), np.arange(12) > 5)], dtype="uint16")
    corpus = st.open_corpus(tmp_path)

    with pytest.raises(st.DataError, match="has a loss mask"):
        st.packed(corpus, 8, pad_id=0)
    assert len(st.packed(corpus, 8, pad_id=0, overflow="split")) == 2


def test_the_advice_for_a_long_answer_or_pair_is_not_to_split_it(tmp_path):
    short, long = (np.arange(4), np.arange(4) > 1), (np.arange(12), np.arange(12) > 5)
    st.write(tmp_path / "chats", [short, long], dtype="uint16")
    st.write(tmp_path / "pairs", [short, short, short, long], dtype="uint16", pairs=True)

    with pytest.raises(st.DataError, match='Raise max_len, or pass overflow="drop"'):
        st.documents(st.open_corpus(tmp_path / "chats"), 8, overflow="error")
    with pytest.raises(st.DataError, match=r'rejected side of pair 1,.*overflow="drop"') as error:
        st.pairs(st.open_corpus(tmp_path / "pairs"), 8)
    assert '"split"' not in str(error.value)


@pytest.mark.parametrize("view", [st.documents, st.packed, st.pairs])
def test_padding_is_0_by_default_and_a_real_0_is_still_learnt(tmp_path, view):
    documents = [([0, 7, 0, 0, 0], [True] * 5), ([0, 0, 0], [True] * 3)]
    st.write(tmp_path, documents, dtype="uint16", pairs=view is st.pairs)
    corpus = st.open_corpus(tmp_path)

    (batch,) = batches(view(corpus, 8), 2)
    (other,) = batches(view(corpus, 8, pad_id=99), 2)

    is_real = other["inputs"] != 99
    assert is_real.sum() == 6 and not is_real.all()
    assert (batch["inputs"] == other["inputs"] * is_real).all()
    assert (batch["loss_mask"] == is_real).all()
    assert ((batch["segment_ids"] > 0) == is_real).all()


def test_a_corpus_with_no_index_and_no_separator_is_told_what_to_pass(make_rows):
    with pytest.raises(st.DataError, match=r"eos_id.*bos_id"):
        make_rows(st.open_corpus(np.arange(100)))


def test_dropping_every_document_is_an_error():
    with pytest.raises(st.DataError, match=r"no rows.* 2 dropped.*Raise seq_len"):
        st.packed(in_memory(counting_documents([9, 9])), 4, pad_id=0, overflow="drop")


@pytest.mark.parametrize(
    ("view", "options", "error", "named"),
    [
        (st.packed, {"pad_id": None}, TypeError, "pad_id"),
        (st.packed, {"pad_id": -1}, ValueError, "pad_id"),
        (st.packed, {"pad_id": 0, "overflow": "wrap"}, ValueError, "overflow"),
        (st.packed, {"pad_id": 0, "max_document_len": 5}, ValueError, "max_document_len"),
        (st.documents, {"pad_id": 0, "multiple_of": 0}, ValueError, "multiple_of"),
        (st.windows, {"document_masks": "no"}, TypeError, "document_masks"),
    ],
)
def test_bad_arguments_are_named(view, options, error, named):
    with pytest.raises(error, match=named):
        view(in_memory([[5, 6, EOS] * 3]), 4, **options)
