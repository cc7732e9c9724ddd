import gzip
import json
import random
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import streamtok as st
from streamtok.tokenizing import cutting, encoder, job, sources
from streamtok.writer.jobs import Job, Part
from streamtok.writer.shards import ShardWriter
from tests.cli.running import error_of, run, run_json
from tests.writer.helpers import contents, documents_of

GPT2 = "openai-community/gpt2"
BYTES = ("--tokenizer", "bytes")
TEXTS = ["Café au lait", " two\nlines\u2028", "日本語 🙂"]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def texts_in(folder, **options):
    return [bytes(ids).decode() for ids in documents_of(st.open_corpus(folder, **options))]


def prose(num_words):
    words = ["the", "don't", "  ", "\n", "\n\n", "naïve", "12345", "日本語", "...", "tokenization"]
    generator = random.Random(0)
    return "".join(generator.choice(words) + generator.choice(["", " "]) for _ in range(num_words))


def parquet(texts):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def tokenize(tmp_path):
    """Save a file, and return the command that tokenizes it into `out`."""

    def command(name, data):
        (tmp_path / name).write_bytes(data)
        return "tokenize", tmp_path / name, "-o", tmp_path / "out"

    return command


@pytest.fixture(scope="module")
def gpt2():
    try:
        return tokenizers.Tokenizer.from_pretrained(GPT2)
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):  # The Hub was reached, and refused.
            raise
        pytest.skip("the Hugging Face Hub cannot be reached")


@pytest.fixture
def small_tokenizer(tmp_path):
    """Like Llama 2's, it puts a space before whatever it is given."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=80, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([prose(300)], trainer)
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    return tokenizer


FILES = {
    "plain.jsonl": jsonl(TEXTS),
    "windows.JSONL": b"\xef\xbb\xbf" + jsonl(TEXTS).replace(b"\n", b"\r\n \r\n").rstrip(),
    "with_empty.json": jsonl(["", *TEXTS]),
    "members.json.gz": gzip.compress(jsonl(TEXTS[:1])) + gzip.compress(jsonl(TEXTS[1:])),
    "frames.jsonl.zst": zstandard.compress(jsonl(TEXTS[:1])) + zstandard.compress(jsonl(TEXTS[1:])),
    "table.parquet": parquet(TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_documents(tokenize, tmp_path, name):
    run(*tokenize(name, FILES[name]), *BYTES)
    assert texts_in(tmp_path / "out") == TEXTS


def test_a_text_file_is_one_document_or_one_for_each_line(tokenize, tmp_path):
    command = tokenize("book.txt", b"\xef\xbb\xbfone\r\n\r\n two\r\n")
    run(*command, *BYTES)
    assert texts_in(tmp_path / "out") == ["one\n\n two\n"]
    run(*command, *BYTES, "--per-line", "--overwrite")
    assert texts_in(tmp_path / "out") == ["one", " two"]


def test_a_folder_is_read_in_natural_order_without_its_strays(tmp_path):
    for name in ("p10.txt", "p2.txt", "README.md", ".hidden.txt", "logo.png"):
        (tmp_path / name).write_text(name)
    command = ("tokenize", tmp_path, "-o", tmp_path / "out", *BYTES, "--overwrite")
    for _ in range(2):
        assert "logo.png" in run(*command).stderr
        assert texts_in(tmp_path / "out") == ["p2.txt", "p10.txt"]
    (tmp_path / "info.json").write_text("{}")
    assert "jsonl and text files" in error_of(*command)


BAD_FILES = {
    "cut.jsonl": (b'{"text": "a"}\n\n{"text": "b', "line 3, is not JSON"),
    "field.jsonl": (b'{"text": "a"}\n{"body": "b"}', "line 2, has no field 'text', only body"),
    "null.jsonl": (b'{"text": null}', "line 1, has null"),
    "array.json": (b'[{"text": "a"}]', "line 1, is not a JSON object"),
    "half.jsonl": (rb'{"text": "\ud83d"}', "line 1, has half of a"),
    "latin.jsonl": (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2, is not UTF-8"),
    "latin.txt": (b"a\n" * 600_000 + b"caf\xe9", "line 600001, is not UTF-8"),
    "wide.txt": ("one".encode("utf-16-le"), "line 1, has a NUL"),
    "null.parquet": (parquet(["a", "b", None]), "row 3, has null"),
    "cut.parquet": (parquet(TEXTS)[:-9], "Check that it is whole"),
    "cut.txt.gz": (gzip.compress(b"text")[:-9], "Check that it is whole"),
    "cut.jsonl.zst": (zstandard.compress(jsonl(TEXTS))[:-9], "Check that it is whole"),
    "data.csv": (b"a,b", "--format"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_input_is_refused_by_file_and_line_and_leaves_nothing(tokenize, tmp_path, name):
    data, message = BAD_FILES[name]
    error = error_of(*tokenize(name, data), *BYTES)
    assert name in error
    assert message in error
    assert contents(tmp_path / "out") == {}


def test_a_line_over_the_limit_is_refused(tokenize, monkeypatch):
    monkeypatch.setattr(sources, "MAX_LINE_CHARS", 20)
    command = tokenize("a.jsonl", jsonl(["8 chars.", "nine char"]))
    assert "line 2, is over the limit of 20" in error_of(*command, *BYTES)


def test_gpt2_gives_its_own_ids_and_its_end_token_even_for_text_cut_in_pieces(
    gpt2, tokenize, tmp_path, monkeypatch
):
    monkeypatch.setattr(cutting, "PIECE_CHARS", 1500)
    texts = [*TEXTS, prose(8000), "日本語、" * 1500]
    command = tokenize("a.jsonl", jsonl([*texts, "ended<|endoftext|>"]))
    assert run_json(*command, "--tokenizer", GPT2)["corpora"][0]["dtype"] == "uint16"
    expected = [[*gpt2.encode(text).ids, 50256] for text in [*texts, "ended"]]
    assert documents_of(st.open_corpus(tmp_path / "out")) == expected
    assert run_json("verify", tmp_path / "out")["vocab_size"] == 50257
    assert (
        "Café au lait<|endoftext|>" in run("inspect", tmp_path / "out", "--tokenizer", GPT2).stdout
    )


def test_a_huge_text_becomes_several_documents_with_the_ids_of_the_whole(
    small_tokenizer, tokenize, tmp_path, monkeypatch
):
    monkeypatch.setattr(cutting, "PIECE_CHARS", 1500)
    monkeypatch.setattr(cutting, "MAX_DOCUMENT_PIECES", 5)
    monkeypatch.setattr(encoder, "STEP_CHARS", 2000)
    command = tokenize("a.txt", prose(5000).encode())
    run(*command, "--tokenizer", tmp_path / "model", "--bos-id", 0, "--eos-id", 1)
    corpus = st.open_corpus(tmp_path / "out")
    assert corpus.num_documents > 2
    assert (corpus.bos_id, corpus.eos_id) == (0, 1)
    assert corpus.read(0, len(corpus)).tolist() == [0, *small_tokenizer.encode(prose(5000)).ids, 1]


def test_no_truncation_padding_or_dropout_is_inherited(small_tokenizer, tokenize, tmp_path):
    expected = [small_tokenizer.encode(text).ids for text in (prose(200), "the")]
    small_tokenizer.enable_truncation(8)
    small_tokenizer.enable_padding(length=8)
    small_tokenizer.model.dropout = 0.5
    small_tokenizer.save(str(path := tmp_path / "saved.json"))
    run(*tokenize("a.jsonl", jsonl([prose(200), "the"])), "--tokenizer", path, "--no-eos")
    assert documents_of(st.open_corpus(tmp_path / "out")) == expected


def test_the_end_token_is_read_from_the_configuration_or_asked_for(
    small_tokenizer, tokenize, tmp_path
):
    command = (*tokenize("a.txt", b"the"), "--tokenizer", tmp_path / "model")
    assert "0 (<s>), 1 (</s>)" in error_of(*command, status=2)
    (tmp_path / "model" / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert run_json(*command)["corpora"][0]["eos_id"] == 1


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
            patch.setattr(job, "_BATCH_CHARS", 500)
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
    assert "already holds" in error_of(*command)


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
    monkeypatch.setattr(job, "_BATCH_CHARS", 500)
    options = (*BYTES, "--shard-tokens", 200)
    assert "line 121" in error_of(*tokenize("a.jsonl", jsonl(LINES) + b"{"), *options)
    written_at = next(tmp_path.glob("out/.*/*train_00000.bin")).stat().st_mtime_ns
    run(*tokenize("a.jsonl", jsonl(LINES)), *options)
    assert (tmp_path / "out" / "train_00000.bin").stat().st_mtime_ns == written_at
    assert texts_in(tmp_path / "out") == LINES


KILLED_JOB = """
import os
from streamtok.cli import main
from streamtok.tokenizing import job
from streamtok.writer.shards import ShardWriter
job._BATCH_CHARS, close = 500, ShardWriter.close_shard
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


def test_data_that_is_named_like_a_licence_is_read(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.jsonl", "license.jsonl", "LICENSE.txt"):
        (tmp_path / "in" / name).write_bytes(jsonl([name]))
    run("tokenize", tmp_path / "in", "-o", tmp_path / "out", *BYTES)
    assert texts_in(tmp_path / "out") == ["a.jsonl", "license.jsonl"]
