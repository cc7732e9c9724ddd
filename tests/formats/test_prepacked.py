"""Rows that were packed or padded to one length before they were stored."""

import json
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused, mask_of

EOS, WIDTH = 2, 12
LENGTHS = np.array([12, 3, 7, 5, 11, 4])
TEXT = np.arange(100, 100 + len(LENGTHS) * WIDTH, dtype=np.int32).reshape(-1, WIDTH)
IS_TEXT = np.arange(WIDTH) < LENGTHS[:, None]
PADDED = np.where(IS_TEXT, TEXT, 0).astype(np.int32)
PACKED = np.where(TEXT % 5 == 0, EOS, TEXT).astype(np.int32)

WRITERS = {
    "npy": lambda folder, rows: np.save(folder / "a.npy", rows),
    "parquet": lambda folder, rows: w.table(folder / "a.parquet", {"input_ids": [*rows]}),
    "arrow": lambda folder, rows: w.table(folder / "a.arrow", {"input_ids": [*rows]}),
    "mds": lambda folder, rows: w.mds(folder, [{"tokens": rows}], {"tokens": "ndarray:int32"}),
    "litdata": lambda folder, rows: w.litdata(folder, [rows[:5], rows[5:]]),
}


@pytest.fixture(params=WRITERS)
def stored(request, tmp_path):
    def stored(rows):
        WRITERS[request.param](tmp_path, rows)
        return tmp_path

    return stored


def whole_epoch(rows):
    (batch,) = st.Pipeline(rows, len(rows), shuffle=False, output="numpy")
    return batch


@pytest.mark.parametrize("side", [1, -1])
def test_padding_is_a_question_and_then_gets_no_loss(stored, side):
    rows, is_text = PADDED[:, ::side].copy(), IS_TEXT[:, ::side]
    rows[0, 5] = 0  # Inside a row it is a token like any other.
    folder = stored(rows)
    assert_refused(folder, "look padded with the id 0.*pad_id=0.*mask=False")
    assert not st.open_corpus(folder, mask=False).has_mask

    corpus = st.open_corpus(folder, pad_id=0)
    assert corpus.document_lengths().tolist() == [WIDTH] * len(rows)
    batch = whole_epoch(st.windows(corpus, 5))
    count = batch["targets"].size
    np.testing.assert_array_equal(batch["targets"].ravel(), rows.ravel()[1 : count + 1])
    np.testing.assert_array_equal(batch["loss_mask"].ravel(), is_text.ravel()[1 : count + 1])


def test_padding_with_the_end_token_keeps_one_of_them(stored):
    corpus = st.open_corpus(stored(PADDED), pad_id=0, eos_id=0)
    np.testing.assert_array_equal(mask_of(corpus), (np.arange(WIDTH) <= LENGTHS[:, None]).ravel())
    assert corpus.document_lengths().tolist() == [WIDTH] * len(PADDED)


def test_a_copy_keeps_padding_out_of_the_loss(stored, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    st.write(copy, st.open_corpus(stored(PADDED), pad_id=0), dtype="int32")
    assert_holds(copy, PADDED, mask=IS_TEXT.ravel())


def test_text_that_repeats_a_token_is_not_padding(tmp_path):
    source = Path(json.decoder.__file__).read_bytes()
    np.save(tmp_path / "a.npy", np.frombuffer(source, np.uint8, 64 * 128).reshape(64, 128))
    assert not st.open_corpus(tmp_path).has_mask


def test_pad_id_is_refused_where_it_would_do_nothing(tmp_path):
    assert_refused(w.npy(tmp_path / "a.npy", PADDED), "Leave pad_id out", pad_id=0)


def test_documents_end_at_separators_and_with_each_row(stored):
    folder = stored(PACKED)
    is_last = (PACKED == EOS) | (np.arange(WIDTH) == WIDTH - 1)
    corpus = st.open_corpus(folder, eos_id=EOS)
    np.testing.assert_array_equal(corpus.document_lengths().cumsum(), np.flatnonzero(is_last) + 1)
    batch = whole_epoch(st.windows(corpus, PACKED.size - 1, document_masks=True))
    np.testing.assert_array_equal(batch["loss_mask"][0], ~is_last.ravel()[:-1])

    running = st.open_corpus(folder, eos_id=EOS, document_index=False)
    ends = running.document_lengths().cumsum()[:-1]
    np.testing.assert_array_equal(ends, np.flatnonzero(PACKED == EOS) + 1)


def test_a_masked_row_stays_one_example(tmp_path):
    w.table(tmp_path / "a.parquet", {"input_ids": [*PACKED], "labels": [*PACKED]})
    assert_holds(tmp_path, PACKED, mask=np.ones(PACKED.size), eos_id=EOS)


def test_windows_as_long_as_the_rows_are_the_rows(stored):
    corpus = st.open_corpus(stored(PACKED))
    batch = whole_epoch(st.windows(corpus, WIDTH - 1))
    np.testing.assert_array_equal(batch["inputs"], PACKED[:, :-1])
    np.testing.assert_array_equal(batch["targets"], PACKED[:, 1:])


@pytest.mark.parametrize("kind", ["array", "dicts", "dataset"])
def test_padded_records_are_not_written_as_text(tmp_path, kind):
    records = PADDED if kind == "array" else [{"input_ids": row} for row in PADDED]
    if kind == "dataset":
        records = pytest.importorskip("datasets").Dataset.from_list(records)
    with pytest.raises(st.DataError, match=r"padded with the id 0.*mask=False"):
        st.write(tmp_path, records, dtype="int32")
    st.write(tmp_path, records, dtype="int32", mask=False)
    assert_holds(tmp_path, PADDED)
