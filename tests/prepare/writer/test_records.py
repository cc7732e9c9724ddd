"""Data that is already tokenized, as dicts and as datasets."""

import numpy as np
import pyarrow as pa
import pytest

import streamtok as st
from streamtok.prepare.writer import documents
from tests.prepare.writer.helpers import documents_of, mask_of

IDS = [[1, 2, 3, 4], [5, 6, 7, 8]]
MASK = [[0, 1, 0, 1], [0, 0, 1, 1]]
LABELS = np.where(MASK, IDS, -100).tolist()


@pytest.fixture(params=["dicts", "arrays", "dataset"])
def write(request, tmp_path):
    def write(columns, **options):
        table = {"input_ids": IDS} | columns
        rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
        if request.param == "arrays":
            rows = ({key: np.array(value) for key, value in row.items()} for row in rows)
        elif request.param == "dataset":
            rows = pytest.importorskip("datasets").Dataset.from_dict(table)
        st.write(tmp_path, rows, dtype="uint16", **options)
        return st.open_corpus(tmp_path)

    return write


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"labels": LABELS, "text": ["a", "b"]}, {}),
        ({"assistant_mask": MASK}, {}),
        ({"mine": MASK}, {"mask": "mine"}),
        ({"labels": LABELS, "mine": MASK[::-1]}, {"mask": ["labels"]}),
    ],
)
def test_the_mask_is_found_as_in_a_table(write, columns, options):
    corpus = write(columns, **options)
    assert (documents_of(corpus), mask_of(corpus)) == (IDS, [*MASK[0], *MASK[1]])


@pytest.mark.parametrize("first", ["absent", "None"])
def test_a_list_that_the_first_record_lacks_is_not_overlooked(tmp_path, first):
    def write(key, values):
        rows = [{"input_ids": IDS[0]} | ({key: None} if first == "None" else {})]
        rows += [{"input_ids": IDS[1], key: values}, *rows]
        st.write(tmp_path, rows, dtype="uint8", overwrite=True)
        return documents_of(st.open_corpus(tmp_path))

    known = {"labels": LABELS[1], "attention_mask": [1, 1, 0, 0], "seq_lengths": [1, 3]}
    for key, values in (known | {"mine": MASK[1]}).items():
        with pytest.raises(st.DataError, match=key):
            write(key, values)
    assert write("tags", ["a"]) == write("scores", [0.5, 2.0]) == [*IDS, IDS[0]]


def test_a_table_is_not_read_a_column_at_a_time(tmp_path):
    with pytest.raises(TypeError, match="rows as dicts"):
        st.write(tmp_path, pa.table({"input_ids": IDS}), dtype="uint8")


def test_padding_is_left_out_before_the_end_token_is_added(write):
    corpus = write({"attention_mask": [[1, 1, 0, 0], [0, 1, 1, 1]], "labels": LABELS}, eos_id=8)
    assert documents_of(corpus) == [[1, 2, 8], [6, 7, 8]]
    assert mask_of(corpus) == [0, 1, 1, 0, 1, 1]


def test_packed_rows_become_documents_that_share_the_rows_fields(write):
    corpus = write({"seq_lengths": [[1, 3], [4]], "source": ["a", "b"]}, keep=["source"])
    assert documents_of(corpus) == [[1], [2, 3, 4], IDS[1]]
    assert corpus.column("source").tolist() == ["a", "a", "b"]
    whole = write({"seq_lengths": [[1, 3], [4]]}, document_index="rows", overwrite=True)
    assert documents_of(whole) == IDS


def test_what_may_be_a_mask_is_refused_unless_it_is_kept(write):
    with pytest.raises(st.DataError, match="mask='mine'"):
        write({"mine": MASK})
    with pytest.raises(st.DataError, match="must not be shifted"):
        write({"labels": [[2, 3, 4, -100], [6, 7, 8, -100]]})
    assert write({"mine": MASK}, keep=["mine"]).column("mine").tolist() == MASK


def test_a_mask_that_only_some_records_have_is_refused(tmp_path):
    with pytest.raises(st.DataError, match="Document 1 has lists in input_ids, labels"):
        st.write(tmp_path, [{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}], dtype="uint8")


def test_a_dataset_is_written_as_a_loop_over_it_would_see_it(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(documents, "_TABLE_BYTES", 100)
    whole = datasets.Dataset.from_dict({"input_ids": [[n] * (1 + n % 3) for n in range(30)]})
    views = [
        whole.shuffle(seed=0).select(range(9)),
        whole.with_format("numpy"),
        whole.with_transform(lambda rows: {"input_ids": [[*ids, 99] for ids in rows["input_ids"]]}),
        whole.to_iterable_dataset(),
    ]
    for view in views:
        st.write(tmp_path, view, dtype="uint8", overwrite=True)
        assert documents_of(st.open_corpus(tmp_path)) == [[*row["input_ids"]] for row in view]
    with pytest.raises(TypeError, match="pass one split"):
        st.write(tmp_path, datasets.DatasetDict(train=whole), dtype="uint8")


def test_no_shard_splits_a_pair_and_pairs_must_be_whole(tmp_path):
    sides = [([n] * 3, [0, 1, 1]) for n in range(6)]
    st.write(tmp_path, sides, dtype="uint8", shard_tokens=10, pairs=True)
    assert [(own.num_tokens, own.pairs) for own in st.open_corpus(tmp_path).shards] == [
        (6, True)
    ] * 3
    for bad in (sides[:3], [[1], [2]], np.arange(4)):
        with pytest.raises(st.DataError, match="Pairs need"):
            st.write(tmp_path / "bad", bad, dtype="uint8", pairs=True)
