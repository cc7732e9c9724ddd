"""Fields that are kept with each document."""

import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

import streamtok as st
from streamtok.prepare.writer import documents as batching
from tests.prepare.writer.helpers import contents, documents_of


def write(folder, values, **options):
    records = ({"input_ids": [n, n], "x": value, "other": b""} for n, value in enumerate(values))
    st.write(folder, records, dtype="uint16", keep=["x"], **options)
    return st.open_corpus(folder)


@pytest.mark.parametrize("shard_tokens", [2, 100])
@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, np.int32(-2), 1 << 62], "int64", None),
        ([1, 2, np.float32(0.5)], "float64", None),
        ([None, 1, float("inf")], "float64", [np.nan, 1, np.inf]),
        ([True, np.False_], "bool", None),
        (["007", "", "é\n\0\ud800", None], "object", None),
        ([1, "1", True], "object", None),
        ([(1 << 53) + 1, None], "object", None),
        ([1 << 63, 0], "object", None),
        ([[1, 2], np.array([3, 4]), {"a": None}], "object", [[1, 2], [3, 4], {"a": None}]),
        ([datetime.date(2024, 1, 2)], "object", ["2024-01-02"]),
    ],
)
def test_values_come_back_exactly_in_one_type_however_shards_are_cut(
    tmp_path, values, dtype, expected, shard_tokens
):
    column = write(tmp_path, values, shard_tokens=shard_tokens).column("x")
    assert (column.dtype, column.shape) == (dtype, (len(values),))
    np.testing.assert_equal(column.tolist(), expected or values)


def test_the_files_do_not_depend_on_batching(tmp_path, monkeypatch):
    values = [1, None, 2.5, "a", 3]
    write(tmp_path / "a", values, shard_tokens=6)
    monkeypatch.setattr(batching, "_BATCH_DOCUMENTS", 2)
    write(tmp_path / "b", values, shard_tokens=6)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_slice_and_a_copy_have_the_values_of_their_documents(tmp_path):
    corpus = write(tmp_path / "a", range(7), shard_tokens=6)
    assert corpus[3:9].column("x").tolist() == [1, 2, 3, 4]
    assert corpus[:0].column("x").tolist() == []
    st.write(tmp_path / "b", corpus[2:], dtype="uint8", shard_tokens=8)
    copy = st.open_corpus(tmp_path / "b")
    assert copy.column("x").tolist() == [first for first, _ in documents_of(copy)] == [*range(1, 7)]


def test_what_cannot_be_kept_or_found_is_named(tmp_path):
    with pytest.raises(st.DataError, match="'x' cannot be kept: it holds bytes"):
        write(tmp_path, [b"a"])
    with pytest.raises(st.DataError, match="Document 1 has no x"):
        st.write(tmp_path, [{"tokens": [1], "x": 1}, {"tokens": [1]}], dtype="uint8", keep=["x"])
    with pytest.raises(st.DataError, match="Document 0 has no x"):
        st.write(tmp_path, [[1]], dtype="uint8", keep=["x"])
    with pytest.raises(st.DataError, match=r"no column 'y'\. The choices are x"):
        write(tmp_path, [1]).column("y")
    with pytest.raises(st.DataError, match="no column 'x'"):
        st.open_corpus(tmp_path, document_index=False, eos_id=0).column("x")


def test_values_from_databases_and_pandas_are_kept_exactly(tmp_path):
    pd = pytest.importorskip("pandas")
    record = {"id": Decimal(2**53 + 1), "cost": Decimal("2.0"), "key": UUID(int=1)}
    record |= {"date": pd.NaT, "note": pd.NA}
    st.write(tmp_path, [{"tokens": [1]} | record], dtype="uint8", keep=record)
    found = [st.open_corpus(tmp_path).column(name).tolist()[0] for name in record]
    assert repr(found) == repr([2**53 + 1, 2.0, str(UUID(int=1)), None, None])
