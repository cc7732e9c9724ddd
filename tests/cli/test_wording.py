"""Errors speak the caller's language: keywords in Python, and flags on the command line."""

import numpy as np
import pytest

import streamtok as st
from streamtok.cli.output import with_flags
from tests.cli.running import error_of, run
from tests.corpus.test_files import Texts, Tokens
from tests.prepare.tokenizing.helpers import BYTES

FLAGS = {"--split", "--splits", "--one-split", "--mask", "--no-mask", "--eos-id", "--skip-bad"}
FLAGS |= {"--documents-from", "--no-document-index", "--storage-options"}


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("Choose one with split=.", "Choose one with --split."),
        ("With skip_bad=True, it goes on.", "With --skip-bad, it goes on."),
        ("Neither eos_id=50,256 nor x.", "Neither --eos-id 50256 nor x."),
        ("eos_id must be whole.", "--eos-id must be whole."),
        ("split must be a word.", "--split must be a word."),
        ("Pass mask=['a', 'b c'] or mask=False.", "Pass --mask a --mask 'b c' or --no-mask."),
        ("Pass document_index='rows'.", "Pass --documents-from rows."),
        ("Pass document_index=False.", "Pass --no-document-index."),
        ('As splits={"test": "*_t.*"} or splits={}.', "As --splits 'test=*_t.*' or --one-split."),
        ("Pass storage_options={'anon': True}.", """Pass --storage-options '{"anon": true}'."""),
    ],
)
def test_keywords_become_flags(python, command):
    assert with_flags(python, FLAGS) == command


@pytest.mark.parametrize(
    "message",
    [
        "The split has a mask.",
        "/data/split=train/eos_id, split=val/0.bin and eos_id.bin are empty.",
        "It has no field 'eos_id', and starts with \"a mask=False b\".",
        "Use st.write(folder, eos_id=2, mask=False) or `f mask=False`.",
        "Pass memory_bytes=9, which no flag sets.",
        "It holds mask={not python}.",
    ],
)
def test_words_paths_data_and_code_stay_as_they_are(message):
    assert with_flags(message, FLAGS) == message


def test_the_same_error_reads_differently_in_python_and_in_every_command(tmp_path):
    np.arange(100, dtype=np.uint16).tofile(source := tmp_path / "a.bin")
    with pytest.raises(st.DataError, match='dtype="uint16"'):
        st.open_corpus(source)
    rows = ("--seq-len", 4, "--batch-size", 1)
    commands = [
        ("inspect",),
        ("convert", "-o", tmp_path / "out"),
        ("plan", *rows, "--tokens", 9),
    ]
    for command in (*commands, ("show", *rows, "--step", 0)):
        assert "such as --dtype uint16." in error_of(*command, source)


def test_the_problems_that_verify_lists_name_flags(tmp_path):
    np.save(source := tmp_path / "a.npy", np.arange(100, dtype=np.uint16))
    assert "--vocab-size 99." in run("verify", source, "--vocab-size", 99, status=1).stdout


def test_the_advice_can_be_pasted(tmp_path):
    for folder, command in (
        (Tokens(tmp_path / "a", ["wiki", "wiki_test"]), ("inspect", "--dtype", "uint16")),
        (Texts(tmp_path / "b", ["wiki", "wiki_test"]), ("tokenize", "-o", tmp_path / "c", *BYTES)),
    ):
        advice = error_of(*command, folder.folder).partition(" or --splits ")[2].partition(",")[0]
        run(*command, folder.folder, "--splits", advice)


def test_errors_of_the_users_own_python_keep_their_keywords(tmp_path):
    np.arange(100, dtype=np.uint16).tofile(source := tmp_path / "a.bin")
    script = tmp_path / "train.py"
    script.write_text(f"import streamtok\ndef make(): streamtok.open_corpus({str(source)!r})")
    assert 'dtype="uint16"' in error_of("plan", f"{script}:make", "--tokens", 9)
