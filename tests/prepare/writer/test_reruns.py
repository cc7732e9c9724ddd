"""`tokenize` is killed while it moves its shards, and is run again."""

import pytest

import streamtok as st
from tests.prepare.tokenizing.helpers import texts_in
from tests.prepare.writer.helpers import Killed, kill_before

TEXTS = ["one", "two"]


def tokenize(texts, folder, **options):
    st.tokenize([{"text": text} for text in texts], folder, tokenizer="bytes", **options)
    return texts_in(folder)


@pytest.fixture
def folder(tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("move", "train_00000.idx", patch)
        tokenize(TEXTS, tmp_path)
    return tmp_path


def test_the_same_text_succeeds(folder):
    assert tokenize(TEXTS, folder) == TEXTS


@pytest.mark.parametrize("texts", [["one", "six"], ["one"], [*TEXTS, "three"]])
def test_other_text_is_an_error_and_not_a_success_with_the_old_tokens(folder, texts):
    with pytest.raises(st.StreamtokError, match="already holds"):
        tokenize(texts, folder)
    assert texts_in(folder) == TEXTS


def test_other_text_replaces_it_on_request(folder):
    assert tokenize(["six"], folder, overwrite=True) == ["six"]
