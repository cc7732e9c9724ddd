"""A column that counts a prompt's tokens is a loss mask, in every kind of table."""

import struct

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused

DOCS = w.documents(dtype="int32", lengths=[5, 3, 8, 4])
PROMPTS = [2, 0, 7, 4]
MASK = w.joined([np.arange(len(doc)) >= n for doc, n in zip(DOCS, PROMPTS, strict=True)])


@pytest.fixture(params=["a.parquet", "a.arrow", "mds", "dicts", "dataset"])
def check(request, tmp_path):
    """Store DOCS beside a column of counts, and compare the mask that comes back."""

    def check(name, expected, mask=None):
        columns, source = {"input_ids": DOCS, name: PROMPTS}, tmp_path / request.param
        if request.param == "mds":
            columns[name] = [struct.pack("<q", count) for count in PROMPTS]
            w.mds(source, [columns], {"input_ids": "ndarray:int32", name: "int"})
        elif request.param in ("dicts", "dataset"):
            rows = [{"input_ids": doc, name: n} for doc, n in zip(DOCS, PROMPTS, strict=True)]
            if request.param == "dataset":
                rows = pytest.importorskip("datasets").Dataset.from_list(rows)
            st.write(source, rows, dtype="int32", mask=mask, overwrite=True)
            mask = None
        else:
            w.table(source, columns, rows_per_batch=3)
        assert_holds(source, DOCS, mask=expected, mask_option=mask)

    return check


def test_a_prompt_gets_no_loss(check):
    check("prompt_length", MASK)
    check("prompt_length", None, mask=False)


def test_a_count_of_unknown_name_is_a_question(check):
    with pytest.raises(st.DataError, match=r"mask='response_start'.*mask=False"):
        check("response_start", MASK)
    check("response_start", MASK, mask="response_start")


def test_a_prompt_is_counted_in_rows_that_are_padded_on_the_right(tmp_path):
    columns = {
        "input_ids": [np.pad(doc, (0, 2)) for doc in DOCS],
        "attention_mask": [np.pad(np.ones_like(doc), (0, 2)) for doc in DOCS],
        "prompt_len": PROMPTS,
    }
    assert_holds(w.table(tmp_path / "a.parquet", columns), DOCS, mask=MASK)


def test_labels_outrank_a_count(tmp_path):
    columns = {"input_ids": DOCS, "labels": DOCS, "prompt_length": PROMPTS}
    assert_holds(w.table(tmp_path / "a.parquet", columns), DOCS, mask=np.ones_like(MASK))


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt_length": [40]},
        {"prompt_length": [-1]},
        {"prompt_length": [1.5]},
        {"prompt_length": [2], "attention_mask": [[0, 1, 1, 1]]},
        {"prompt_length": [1], "seq_lengths": [[2, 2]]},
    ],
)
def test_a_count_that_could_mean_something_else_is_refused(tmp_path, columns):
    path = w.table(tmp_path / "a.parquet", {"input_ids": [[5, 6, 7, 8]]} | columns)
    assert_refused(path, "'prompt_length' .* does not count.*mask=False")
