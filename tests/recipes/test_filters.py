"""Conditions select what a function would, and are worked out once."""

import numpy as np
import pytest

import streamtok as st
from streamtok.subsets import choosing

NUMBERS = np.arange(400)


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        ([("score", ">", 0.5)], NUMBERS % 10 > 5),
        ([("score", "<=", "0.2"), ("length", "==", 10)], NUMBERS % 10 <= 2),
        ([("score", "not in", [0.1, "0"])], NUMBERS % 10 > 1),
        ([("lang", "!=", "en")], NUMBERS % 3 > 0),
        ([("lang", "in", ["no", None])], NUMBERS % 3 > 0),
        ([("lang", "<", "fr")], NUMBERS % 3 == 0),
    ],
)
def test_conditions_keep_the_documents_that_meet_them_all(folder, conditions, kept):
    corpus = st.open_corpus(folder / "web", split="train")
    assert corpus.select(conditions).fingerprint == corpus.select(kept).fingerprint


@pytest.mark.parametrize(
    "wrong", [("lang", "in", "en"), ("lang", "==", ["en"]), ("lang", "=", "a")]
)
def test_a_condition_that_makes_no_sense_is_refused(folder, wrong):
    with pytest.raises(ValueError, match="'in'"):
        st.open_corpus(folder / "web", split="train").select([wrong])


def test_null_is_a_missing_number(tmp_path):
    records = [{"input_ids": [n, n], "score": score} for n, score in enumerate([0.5, None, 1])]
    st.write(tmp_path, records, dtype="uint16", keep=["score"])
    corpus = st.open_corpus(tmp_path)
    assert corpus.select([("score", "!=", None)]).read(0, 4).tolist() == [0, 0, 2, 2]
    assert corpus.select([("score", "in", [None, 1])]).read(0, 4).tolist() == [1, 1, 2, 2]


def test_a_later_start_reads_no_column(cook, monkeypatch):
    first = cook().state_dict()
    monkeypatch.setattr(choosing, "column_values", None)
    assert cook().state_dict() == first


def test_new_values_beside_the_same_tokens_are_filtered_anew(tmp_path):
    def kept_of(**columns):
        records = [
            {"input_ids": [n, n], **{name: values[n] for name, values in columns.items()}}
            for n in range(2)
        ]
        st.write(tmp_path, records, dtype="uint16", keep=[*columns], overwrite=True)
        return st.open_corpus(tmp_path).select([("a", "==", 1)]).read(0, 1).item()

    assert kept_of(a=[1, 0], b=[0, 1]) == 0
    assert kept_of(a=[0, 1], b=[1, 0]) == 1
    assert kept_of(b=[0, 1], a=[1, 0]) == 0
