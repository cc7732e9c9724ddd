"""Files among raw shards that are plainly something else."""

import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_refused


@pytest.mark.parametrize("name", ["notes", "b.bin"])
def test_text_is_read_as_tokens_only_if_it_is_named_and_unchecked(tmp_path, name):
    w.raw(tmp_path / "a.bin", w.documents())
    (tmp_path / name).write_text("Ask Ada before deleting this")
    for check in (True, False):
        assert_refused(tmp_path, f"{name} is text", dtype="uint16", check_dtype=check)
    assert st.open_corpus([tmp_path / name], dtype="uint16", check_dtype=False).num_tokens == 14
