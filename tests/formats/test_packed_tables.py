"""Rows that hold several documents, and masks by any name: honoured, or else refused."""

import json
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused

PACKS = [[3, 1, 4], [9], [2, 5], [4, 4]]
LENGTHS = [length for pack in PACKS for length in pack]
DOCS = np.split(np.arange(100, 100 + sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
ROWS = np.split(w.joined(DOCS), np.cumsum([*map(sum, PACKS)])[:-1])
ODD = [row % 2 for row in ROWS]
LABELS = [np.where(row % 2, row, -100) for row in ROWS]
STARTS = [np.cumsum([0, *pack[:-1]]) for pack in PACKS]
POSITIONS = [np.concatenate([*map(np.arange, pack)]) for pack in PACKS]
NUMBERS = [np.repeat(np.arange(len(pack)), pack) for pack in PACKS]
EDGES = {
    "seq_lengths": PACKS,
    "seq_lens": [[*pack, -1000] for pack in PACKS],
    "doc_lengths": [[*pack, 0] for pack in PACKS],
    "position_ids": POSITIONS,
    "input_pos": [
        np.r_[row[: p[0]] + 50, row[p[0] :]] for row, p in zip(POSITIONS, PACKS, strict=True)
    ],
    "attention_mask": [row + 1 for row in NUMBERS],
}


def table(folder, **columns):
    return w.table(folder / "a.parquet", {"input_ids": ROWS} | columns, rows_per_batch=2)


@pytest.mark.parametrize("name", EDGES)
def test_edges_inside_rows_are_honoured(tmp_path, name):
    path = table(tmp_path, labels=LABELS, **{name: EDGES[name]})
    assert_holds(path, DOCS, mask=w.joined(ODD))
    assert_holds(path, ROWS, mask=w.joined(ODD), document_index="rows")
    records = [{"input_ids": ROWS[n], name: EDGES[name][n], "n": n} for n in range(len(ROWS))]
    st.write(tmp_path / "written", records, dtype="uint16", keep=["n"])
    assert assert_holds(tmp_path / "written", DOCS).column("n").tolist() == [0, 0, 0, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("name", ["seq_lengths", "position_ids"])
@pytest.mark.parametrize("pad", [(0, 3), (2, 0)])
def test_edges_allow_for_padding(tmp_path, name, pad):
    def padded(rows):
        return [np.pad(row, pad) for row in rows]

    edges = padded(EDGES[name]) if name.endswith("ids") else EDGES[name]
    attention = padded(map(np.ones_like, ROWS))
    assert_holds(
        table(tmp_path, input_ids=padded(ROWS), attention_mask=attention, **{name: edges}), DOCS
    )


def test_mds_has_the_same_rules(tmp_path):
    def written(name, **columns):
        columns["input_ids"] = ROWS
        return w.mds(tmp_path / name, [columns], dict.fromkeys(columns, "ndarray:int64"))

    folder = written("a", assistant_mask=ODD, seq_lengths=[*map(np.array, PACKS)])
    assert_holds(folder, DOCS, mask=w.joined(ODD))
    folder = written("b", is_answer=ODD)
    assert_refused(folder, "mask='is_answer'")


@pytest.mark.parametrize(
    "column",
    [
        {"seq_lengths": [[*pack, 1] for pack in PACKS]},
        {"position_ids": [10 * row for row in POSITIONS]},
        {"attention_mask": [9 - row for row in NUMBERS]},
    ],
)
def test_edges_that_do_not_fit_are_refused(tmp_path, column):
    assert_refused(table(tmp_path, **column), 'does not divide.*document_index="rows"')


@pytest.mark.parametrize(
    "column", [{"assistant_mask": ODD}, {"label_ids": LABELS}, {"response_mask": ODD}]
)
def test_masks_are_known_by_their_usual_names(tmp_path, column):
    assert_holds(table(tmp_path, **column), ROWS, mask=w.joined(ODD))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("x", ODD),
        ("mask", [row == 1 for row in ODD]),
        ("y", LABELS),
        ("weights", [r * 1.0 for r in ODD]),
    ],
)
def test_an_unknown_column_that_may_be_a_mask_must_be_explained(tmp_path, name, rows):
    path = table(tmp_path, **{name: rows})
    assert_refused(path, f"mask='{name}'.*To ignore it, pass mask=False")
    assert_holds(path, ROWS, mask=w.joined(ODD), mask_option=name)
    assert_holds(path, ROWS, mask_option=False)
    with pytest.raises(st.DataError, match=f"mask='{name}'"):
        st.write(tmp_path / "out", [{"input_ids": ROWS[0], name: rows[0]}], dtype="uint16")


@pytest.mark.parametrize(
    ("name", "rows"), [("cu_seqlens", STARTS), ("seq_start_id", STARTS), ("segment_ids", NUMBERS)]
)
def test_an_unknown_column_that_may_be_edges_must_be_explained(tmp_path, name, rows):
    path = table(tmp_path, **{name: rows})
    assert_refused(path, "turn it into seq_lengths.*mask=False, document_index='rows'", mask=False)
    assert_refused(path, "turn it into seq_lengths", document_index=name)
    assert_holds(path, ROWS, mask_option=False, document_index="rows")


def test_a_prompts_own_tokens_are_a_question_only_without_a_mask(tmp_path):
    assert_refused(table(tmp_path / "a", prompt_ids=PACKS), "where a prompt ends")
    path = table(tmp_path / "b", prompt_ids=PACKS, completion_ids=PACKS, completion_mask=ODD)
    assert_holds(path, ROWS, mask=w.joined(ODD))


@pytest.mark.parametrize(
    "columns",
    [
        {"token_type_ids": ODD, "special_tokens_mask": ODD},
        {
            "position_ids": [np.arange(len(row)) for row in ROWS],
            "seq_lengths": [[len(r)] for r in ROWS],
        },
        {"logprobs": [-row / 7 for row in ROWS], "sources": [["a", "b"]] * 4},
        {"length": [[len(row)] for row in ROWS], "prompt_id": range(4)},
        {"rejected_input_ids": ROWS, "rejected_labels": LABELS, "rejected_attention_mask": ODD},
    ],
)
def test_other_columns_raise_no_alarm(tmp_path, columns):
    assert_holds(table(tmp_path, **columns), ROWS)


def test_an_unknown_column_is_a_question_beside_known_ones_too(tmp_path):
    path = table(tmp_path, labels=LABELS, x=ODD, seq_lengths=PACKS)
    assert_refused(path, r"pass mask=\['labels'\], document_index='seq_lengths'")
    assert_holds(path, DOCS, mask=w.joined(ODD), mask_option="labels", document_index="seq_lengths")


def test_a_state_from_before_is_refused_with_the_arguments_that_resume_it(tmp_path):
    golden = json.loads(Path(__file__).with_name("golden_table_state_v1.json").read_text())
    path = table(tmp_path, assistant_mask=ODD, seq_lengths=PACKS)

    def resumed(**options):
        rows = st.packed(st.open_corpus(path, **options), 9, pad_id=0)
        pipeline = st.Pipeline(rows, 1, output="numpy")
        pipeline.load_state_dict(golden["state"])
        return [batch["inputs"].tolist() for batch in pipeline]

    with pytest.raises(st.CheckpointError, match='mask=False, document_index="rows"'):
        resumed()
    assert resumed(mask=False, document_index="rows") == golden["rest"]


def test_a_state_knows_a_table_by_all_its_content(tmp_path):
    tokens = np.arange(200_000)
    w.table(tmp_path / "a.parquet", {"input_ids": [tokens]})
    tokens[1000] = 0  # Past the first bytes, and between two samples.
    w.table(tmp_path / "b.parquet", {"input_ids": [tokens]})
    a, b = (st.Pipeline(st.windows(st.open_corpus(tmp_path / f"{n}.parquet"), 8), 1) for n in "ab")
    with pytest.raises(st.CheckpointError, match="checksum for its tokens"):
        b.load_state_dict(a.state_dict())
