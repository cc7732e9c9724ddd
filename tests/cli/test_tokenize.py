import gzip
import json
import signal
import subprocess
import sys

import pytest

import streamtok as st
from streamtok.prepare.tokenizing import share
from streamtok.prepare.writer.jobs import Job, Part
from streamtok.prepare.writer.shards import ShardWriter
from tests.cli.running import error_of, run, run_json
from tests.prepare.tokenizing.helpers import BYTES, jsonl, parquet, texts_in
from tests.prepare.writer.helpers import contents, documents_of


@pytest.fixture
def tokenize(tmp_path):
    """Save a file, and return the command that tokenizes it into `out`."""

    def command(name, data):
        (tmp_path / name).write_bytes(data)
        return "tokenize", tmp_path / name, "-o", tmp_path / "out"

    return command


def test_the_dtype_fits_the_separators_too(tokenize, tmp_path):
    command = (*tokenize("a.txt", b"a"), *BYTES, "--eos-id", 256)
    assert "cannot hold" in error_of(*command, "--dtype", "uint8", status=2)
    run(*command)
    assert documents_of(st.open_corpus(tmp_path / "out")) == [[97, 256]]
    assert run_json("verify", tmp_path / "out")["ok"]


def test_validation_documents_are_chosen_by_content(tokenize, tmp_path):
    texts = [f"document {number}" for number in range(2000)]
    run(*tokenize("a.jsonl", jsonl(texts * 2)), *BYTES, "--val-fraction", 0.1)
    train, val = (texts_in(tmp_path / "out", split=split) for split in ("train", "val"))
    assert sorted(train + val) == sorted(texts * 2)
    assert not set(train) & set(val)
    assert 300 < len(val) < 500
    command = (*tokenize("one.txt", b"a"), *BYTES, "--val-fraction", 0.1, "--overwrite")
    assert "leaves one split empty" in error_of(*command)
    assert texts_in(tmp_path / "out", split="val") == val


LINES = [f"document {number}" for number in range(120)]
JOB = (*BYTES, "--shard-tokens", 200, "--val-fraction", 0.3)


@pytest.fixture
def interrupt(monkeypatch):
    """Run a command in small batches, and press Ctrl-C at one call of a method of its drafts."""

    def run_until(command, method, call):
        owner = {"close_shard": ShardWriter, "save": Part, "publish": Job}[method]
        calls, real = iter(range(1, 1000)), getattr(owner, method)

        def mortal(*arguments):
            if next(calls) == call:
                raise KeyboardInterrupt
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(share, "BATCH_CHARS", 500)
            patch.setattr(owner, method, mortal)
            run(*command, status=130)

    return run_until


@pytest.mark.parametrize(
    "moment", [("close_shard", 1), ("close_shard", 5), ("save", 4), ("publish", 1)]
)
def test_a_continued_job_writes_what_an_unbroken_one_does(tokenize, tmp_path, interrupt, moment):
    command = (*tokenize("a.jsonl", jsonl(LINES)), *JOB)
    run(*command, "-o", tmp_path / "unbroken")
    interrupt(command, *moment)
    with pytest.raises(st.DataError):
        st.open_corpus(tmp_path / "out", split="train")
    run(*command)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert "already holds" in error_of(*command, "--eos-id", 0)


def test_a_job_does_not_continue_with_other_inputs_or_settings(tokenize, tmp_path, interrupt):
    command = (*tokenize("a.jsonl", jsonl(LINES)), *JOB)
    interrupt(command, "close_shard", 5)
    assert "--eos-id was None, not 0" in error_of(*command, "--eos-id", 0)
    assert "input files" in error_of(*tokenize("b.jsonl", jsonl(LINES)), *JOB)
    with pytest.raises(st.DataError, match="interrupted `streamtok tokenize`"):
        st.write(tmp_path / "out", [[1]], dtype="uint8")
    for changed in (LINES[:5], ["Document 0", *LINES[1:]]):
        assert "has changed" in error_of(*tokenize("a.jsonl", jsonl(changed)), *JOB)
    run(*command, "--overwrite")
    run(*command, "-o", tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_mending_a_bad_line_does_not_cost_the_work_before_it(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr(share, "BATCH_CHARS", 500)
    options = (*BYTES, "--shard-tokens", 200)
    assert "line 121" in error_of(*tokenize("a.jsonl", jsonl(LINES) + b"{"), *options)
    written_at = next(tmp_path.glob("out/.*/*train_00000.bin")).stat().st_mtime_ns
    run(*tokenize("a.jsonl", jsonl(LINES)), *options)
    assert (tmp_path / "out" / "train_00000.bin").stat().st_mtime_ns == written_at
    assert texts_in(tmp_path / "out") == LINES


KILLED_JOB = """
import os
from streamtok.cli import main
from streamtok.prepare.tokenizing import share
from streamtok.prepare.writer.shards import ShardWriter
share.BATCH_CHARS, close = 500, ShardWriter.close_shard
ShardWriter.close_shard = lambda own: os.kill(os.getpid(), 9) if own.shards[2:] else close(own)
main()
"""


def test_a_job_from_and_to_a_bucket_survives_being_killed(s3):
    url = s3.new_prefix()
    s3.put(f"{url}/in/a.jsonl.gz", gzip.compress(jsonl(LINES[:40])))
    s3.put(f"{url}/b.parquet", parquet(LINES[40:80]))
    command = ["tokenize", f"{url}/in", f"{url}/b.parquet", "-o", f"{url}/out", *BYTES]
    command += ["--shard-tokens", "200", "--storage-options", json.dumps(s3.storage_options)]
    assert (
        subprocess.run([sys.executable, "-c", KILLED_JOB, *command]).returncode == -signal.SIGKILL
    )
    assert "Continuing after" in run(*command).stderr
    assert texts_in(f"{url}/out", storage_options=s3.storage_options) == LINES[:80]
