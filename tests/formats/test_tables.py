"""Parquet and Arrow, and the columns that hold masks and padding."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused

DOCS = w.documents(dtype="int32")
ODD = [doc % 2 for doc in DOCS]
LABELS = [np.where(doc % 2, doc, -100) for doc in DOCS]


@pytest.mark.parametrize(
    ("kind", "compression"),
    [("parquet", None), ("stream", None), ("file", "lz4"), ("file", "zstd")],
)
@pytest.mark.parametrize(
    "type", [pa.list_(pa.uint16()), pa.large_list(pa.int64()), pa.list_(pa.int32(), 7)]
)
def test_every_container_and_list_type(tmp_path, kind, compression, type):
    docs = w.documents(lengths=[7] * 12)
    columns = {"text": ["a"] * 12, "input_ids": pa.array([doc.tolist() for doc in docs], type)}
    path = tmp_path / ("a.arrow" if kind == "stream" else "no_suffix")
    assert_holds(w.table(path, columns, kind=kind, compression=compression), docs)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_empty_null_and_sliced_rows_add_no_tokens(tmp_path, name):
    rows = pa.array([[9, 9], [1, 2], [], None, [3], [9]]).slice(1, 4)
    w.table(tmp_path / name, {"tokens": rows}, rows_per_batch=3)
    assert_holds(tmp_path, [np.array(doc, int) for doc in ([1, 2], [], [], [3])])


def test_parquet_leaf_may_be_called_item(tmp_path):
    pq.write_table(
        pa.table({"tokens": DOCS}), tmp_path / "a.parquet", use_compliant_nested_type=False
    )
    assert_holds(tmp_path, DOCS)


def test_the_records_of_a_spark_job_are_not_data(tmp_path):
    w.table(tmp_path / "a.parquet", {"tokens": DOCS})
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_started_417").touch()
    (tmp_path / "_committed_417").write_text('{"added":["a.parquet"],"removed":[]}')
    assert_holds(tmp_path, DOCS)


def test_the_column_is_chosen_by_name(tmp_path):
    other = [doc + 1 for doc in DOCS]
    w.table(tmp_path / "a.parquet", {"tokens": other, "input_ids": DOCS})
    assert_holds(tmp_path, DOCS)
    assert_holds(tmp_path, other, column="tokens")
    assert_refused(tmp_path, "tokens, input_ids", column="idz")
    assert_refused(tmp_path, "'nothing' .* is missing.* mask=", mask="nothing")


@pytest.mark.parametrize(
    ("columns", "mask"),
    [
        ({"labels": LABELS}, None),
        ({"completion_mask": ODD}, None),
        ({"assistant_masks": [row.astype(bool) for row in ODD]}, None),
        ({"loss_mask": [row.astype(np.float32) for row in ODD]}, None),
        ({"labels": DOCS, "completion_mask": ODD}, None),
        ({"labels": DOCS, "keep": ODD}, "keep"),
        ({"targets": LABELS}, "targets"),
    ],
)
def test_prompts_are_masked(tmp_path, columns, mask):
    w.table(tmp_path / "a.parquet", {"input_ids": DOCS} | columns)
    corpus = st.open_corpus(tmp_path, mask=mask)
    rows = st.windows(corpus, corpus.num_tokens - 1)
    (batch,) = st.Pipeline(rows, 1, output="numpy")
    np.testing.assert_array_equal(batch["loss_mask"][0], w.joined(ODD)[1:])
    assert not st.open_corpus(tmp_path, mask=False).has_mask


def test_token_zero_in_labels_is_trained_on(tmp_path):
    w.table(tmp_path / "a.parquet", {"input_ids": [[0, 1, 0]], "labels": [[0, 1, 0]]})
    assert_holds(tmp_path, [np.array([0, 1, 0])], mask=[1, 1, 1])


def test_a_class_label_is_not_a_mask(tmp_path):
    assert_holds(w.table(tmp_path / "a.parquet", {"input_ids": DOCS, "labels": range(12)}), DOCS)


@pytest.mark.parametrize("prefix", ["", "chosen_"])
def test_padding_on_either_side_is_left_out(tmp_path, prefix):
    def padded(rows):
        return [np.pad(row, (n % 3, n % 2)) for n, row in enumerate(rows)]

    docs, labels = [*DOCS, DOCS[0][:0], DOCS[0][:0]], [*LABELS, DOCS[0][:0], DOCS[0][:0]]
    columns = {"input_ids": docs, "labels": labels, "attention_mask": map(np.ones_like, docs)}
    w.table(tmp_path / "a.arrow", {prefix + name: padded(rows) for name, rows in columns.items()})
    assert_holds(tmp_path, docs, mask=w.joined(ODD), column=f"{prefix}input_ids")
    unmasked = st.open_corpus(tmp_path, mask=False, column=f"{prefix}input_ids")
    assert unmasked.num_tokens == len(w.joined(DOCS))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["words"]}, "streamtok tokenize"),
        ({"input_ids": [[1.0, 2.0]]}, "not a token id"),
        ({"input_ids": [[[1], [2]]]}, "not of integers"),
        ({"input_ids": [[1, None]]}, "nulls inside"),
        ({"input_ids": [[1, -100]]}, "not a token id"),
        ({"input_ids": [[5, 6, 7]], "labels": [[6, 7, -100]]}, "must not be shifted"),
        ({"input_ids": [[5, 6], [7]], "labels": [[5], [6, 7]]}, "other lengths"),
        ({"input_ids": [[5, 6]], "loss_mask": [[0.5, 1]]}, "neither a mask"),
    ],
)
def test_columns_that_cannot_be_trusted_are_refused(tmp_path, columns, message):
    assert_refused(w.table(tmp_path / "a.parquet", columns), message)


def test_a_stream_cut_between_batches_is_refused(tmp_path):
    first = w.table(tmp_path / "a.arrow", {"tokens": DOCS[:5]}).stat().st_size - 8
    path = w.table(tmp_path / "a.arrow", {"tokens": DOCS})
    path.write_bytes(path.read_bytes()[:first])
    assert_refused(path, "ends an Arrow stream")


def test_a_saved_dataset_follows_its_state_and_ignores_leftovers(tmp_path):
    for name, docs in {"b": DOCS[:5], "a": DOCS[5:], "cache-1f": DOCS, "stale": DOCS}.items():
        w.table(tmp_path / f"{name}.arrow", {"input_ids": docs})
    state = '{"_data_files": [{"filename": "b.arrow"}, {"filename": "a.arrow"}]}'
    (tmp_path / "state.json").write_text(state)
    assert_holds(tmp_path, DOCS)
    (tmp_path / "a.arrow").unlink()
    assert_refused(tmp_path, r"a\.arrow, which is missing")


def test_a_dataset_dict_needs_a_split_whatever_its_splits_are_called(tmp_path):
    w.table(tmp_path / "sft" / "data.arrow", {"input_ids": DOCS[:5]})
    w.table(tmp_path / "dev" / "data.arrow", {"input_ids": DOCS[5:]})
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["sft", "dev"]}')
    assert_refused(tmp_path, "splits: dev .* sft")
    assert_holds(tmp_path, DOCS[5:], split="dev")


def test_what_the_datasets_library_writes(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"input_ids": DOCS[::-1], "labels": LABELS[::-1]})
    data = data.select(range(11, -1, -1))
    datasets.DatasetDict(train=data, test=data.select([0, 1, 2])).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3, "test": 1}
    )
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"extra": 1})
    data.to_parquet(tmp_path / "a.parquet")
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert_holds(tmp_path / "saved", DOCS, mask=w.joined(ODD), split="train")
    assert_holds(tmp_path / "a.parquet", DOCS, mask=w.joined(ODD))


def test_the_summaries_of_a_parquet_dataset_are_not_shards(tmp_path):
    table, footers = pa.table({"input_ids": DOCS}), []
    pq.write_to_dataset(table, tmp_path, metadata_collector=footers)
    pq.write_metadata(table.schema, tmp_path / "_common_metadata")
    pq.write_metadata(table.schema, tmp_path / "_metadata", metadata_collector=footers)
    assert len(assert_holds(tmp_path, DOCS).shards) == 1


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([[-100, 2, 3]], pa.list_view(pa.int32())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[-100, 2, 3]])),
    ],
)
def test_labels_are_found_in_list_views_and_tensors(tmp_path, labels):
    w.table(tmp_path / "a.arrow", {"input_ids": [[1, 2, 3]], "labels": labels})
    assert_holds(tmp_path, [np.array([1, 2, 3])], mask=[0, 1, 1])


@pytest.mark.parametrize(
    ("name", "row"), [("labels", b"\0\2"), ("loss_mask", b"\0\1"), ("completion_mask", "[0, 1]")]
)
def test_a_mask_that_cannot_be_read_is_not_overlooked(tmp_path, name, row):
    w.table(tmp_path / "a.parquet", {"input_ids": [[1, 2]], name: [row]})
    assert_refused(tmp_path, f"Column '{name}'")
    assert st.open_corpus(tmp_path, mask=False).num_tokens == 2


@pytest.mark.parametrize(
    "names",
    [
        ("input_ids_chosen", "labels_chosen", "attention_mask_chosen"),
        ("text_input_ids", "labels", "attention_mask"),
    ],
)
def test_renamed_tokens_keep_their_mask_and_padding(tmp_path, names):
    rows = [[1, 2, 0]], [[-100, 2, -100]], [[1, 1, 0]]
    w.table(tmp_path / "a.parquet", dict(zip(names, rows, strict=True)))
    assert_holds(tmp_path, [np.array([1, 2])], mask=[0, 1], column=names[0])


def test_labels_of_input_ids_are_not_applied_to_other_tokens(tmp_path):
    w.table(tmp_path / "a.parquet", {"input_ids": DOCS, "labels": LABELS, "b_input_ids": DOCS})
    assert_holds(tmp_path, DOCS, column="b_input_ids")
