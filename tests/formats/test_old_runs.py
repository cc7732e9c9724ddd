"""A run of 0.2.0 on files that are now read otherwise stops, and can go on as it was."""

import json
from pathlib import Path

import pytest

import streamtok as st
from tests.formats.old_runs import RUNS

GOLDEN = json.loads(Path(__file__).with_name("golden_runs_v2.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_an_old_state_is_refused_or_resumes_onto_its_rows(tmp_path, name):
    write, make_rows, arguments, for_corpus, for_rows = RUNS[name]
    source = write(tmp_path)

    def resumed(for_corpus, for_rows):
        rows = make_rows(st.open_corpus(source, **arguments, **for_corpus), **for_rows)
        pipeline = st.Pipeline(rows, 2, output="numpy")
        pipeline.load_state_dict(GOLDEN[name]["state"])
        return [batch["inputs"].tolist() for batch in pipeline]

    with pytest.raises((st.DataError, st.CheckpointError)):
        resumed({}, {})
    assert resumed(for_corpus, for_rows) == GOLDEN[name]["rest"]


@pytest.mark.parametrize(("name", "index"), [("packed npy", False), ("packed mds", "rows")])
def test_document_masks_do_not_change_under_a_run(tmp_path, name, index):
    source = RUNS[name][0](tmp_path)

    def pipeline(**options):
        corpus = st.open_corpus(source, eos_id=2, **options)
        return st.Pipeline(st.windows(corpus, 8, document_masks=True), 2, output="numpy")

    before, now = pipeline(document_index=index), pipeline()
    with pytest.raises(st.CheckpointError, match="pass open_corpus document_index="):
        now.load_state_dict(before.state_dict())
    with pytest.raises(st.CheckpointError, match="divides_rows"):
        before.load_state_dict(now.state_dict())
