import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamtok as st
from tests.cli.running import error_of, run, run_json
from tests.writer.helpers import contents, documents_of, mask_of

HOSTILE = "[red]x\x1b[2J"


@pytest.fixture
def written(tmp_path):
    documents = [([1, 2, 3], [0, 1, 1]), ([], []), ([4] * 9, [1] * 9), ([200, 5], [0, 1])]
    st.write(tmp_path / "written", documents, dtype="uint16", shard_tokens=4)
    return tmp_path / "written"


@pytest.fixture
def raw(tmp_path):
    np.array([5, 6, 2, 7, 2, 900], np.uint16).tofile(tmp_path / "raw.bin")
    return tmp_path / "raw.bin"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "streamtok.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "s3fs", "tokenizers", "pyarrow", "aiohttp"}
    assert all(name in done.stdout for name in ("inspect", "verify", "convert", "tokenize"))


def test_inspect_describes_a_corpus(written):
    report = run_json("inspect", written, "--samples", 1)
    assert [report[key] for key in ("format", "dtype", "has_mask")] == ["streamtok", "uint16", True]
    assert [report[f"num_{what}"] for what in ("shards", "tokens", "documents")] == [3, 14, 4]
    rows = [tuple(row.values()) for row in report["lengths"]["histogram"]]
    assert rows == [(0, 0, 1), (1, 1, 0), (2, 3, 2), (4, 7, 0), (8, 15, 1)]
    assert report["samples"][0]["ids"] == [1, 2, 3, *[4] * 9, 200, 5]
    assert "0 to 9, mean 3.5" in run("inspect", written).stdout


def test_inspect_finds_documents_in_raw_tokens_only_when_given_a_separator(raw):
    assert "dtype" in error_of("inspect", raw)
    assert run_json("inspect", raw, "--dtype", "uint16")["num_documents"] is None
    assert run_json("inspect", raw, "--dtype", "uint16", "--eos-id", 2)["num_documents"] == 3
    assert "id 900" in error_of("inspect", raw, "--dtype", "uint16", "--tokenizer", "bytes")


def test_text_and_file_names_reach_the_terminal_as_plain_text(tmp_path):
    folder = tmp_path / HOSTILE
    st.write(folder, [[*HOSTILE.encode()]], dtype="uint8")
    shown = run("inspect", folder, "--tokenizer", "bytes", "--samples", 1).stdout
    assert shown.count(r"[red]x\x1b[2J") == 2
    assert r"[red]x\x1b[2J" in error_of("inspect", folder / "absent")
    assert run_json("inspect", folder, "--tokenizer", "bytes")["samples"][0]["text"] == HOSTILE


def test_every_argument_of_open_corpus_is_an_option(written):
    names = list(inspect.signature(st.open_corpus).parameters)[1:]
    options = run("inspect", "--help").stdout

    assert [name for name in names if f"--{name.replace('_', '-')}" not in options] == []
    assert "patience_s" in error_of("inspect", written, "--patience-s", 0, status=2)


def test_misuse_exits_with_2(written):
    assert "JSON object" in error_of("inspect", written, "--storage-options", "anon", status=2)
    assert "vocab_size" in error_of("inspect", written, "--vocab-size", 0, status=2)


def test_verify_notices_a_flipped_bit_in_any_file_and_names_the_file(written):
    assert run_json("verify", written)["num_checksums"] == 12
    for name, data in contents(written).items():
        for at in (0, len(data) - 1):
            (written / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            report = run_json("verify", written, "--no-mask", status=1)
            assert not report["ok"]
            assert all(name in problem for problem in report["problems"])
        (written / name).write_bytes(data)


def test_verify_checks_ids_and_admits_to_having_no_checksums(raw, written):
    shown = run("verify", raw, "--dtype", "uint16", "--vocab-size", 901).stdout
    assert "none for 1 of 1 shards" in shown
    shown = run("verify", raw, "--dtype", "uint16", "--vocab-size", 900, status=1).stdout
    assert "id 900 at token offset 5" in shown
    assert len(run_json("verify", written, "--vocab-size", 4, status=1)["problems"]) == 2
    np.save(raw.with_suffix(".npy"), np.array([1, -100]))
    assert "negative id -100" in run("verify", raw.with_suffix(".npy"), status=1).stdout


def test_convert_turns_separators_into_an_index_and_keeps_the_tokens(raw, tmp_path):
    run("convert", raw, "-o", tmp_path / "a", "--dtype", "uint16", "--eos-id", 2)
    corpus = st.open_corpus(tmp_path / "a")
    assert (documents_of(corpus), corpus.eos_id) == ([[5, 6, 2], [7, 2], [900]], 2)
    run("convert", raw, "-o", tmp_path / "b", "--dtype", "uint16")
    assert st.open_corpus(tmp_path / "b").num_documents is None
    assert "900" in error_of(
        "convert", tmp_path / "a", "-o", tmp_path / "c", "--out-dtype", "uint8"
    )


def test_convert_keeps_prompts_out_of_the_loss(tmp_path):
    rows = {"input_ids": [[1, 2, 3], [4, 5]], "labels": [[-100, 2, 3], [-100, 5]]}
    pq.write_table(pa.table(rows), tmp_path / "chat.parquet")
    run("convert", tmp_path / "chat.parquet", "-o", tmp_path / "out")
    corpus = st.open_corpus(tmp_path / "out")
    assert (documents_of(corpus), mask_of(corpus)) == (rows["input_ids"], [0, 1, 1, 0, 1])


def test_convert_refuses_its_own_source_and_existing_data(written, tmp_path):
    before = contents(written)
    for source, out in [(written, written), (written, written / "x"), (written / "*.bin", written)]:
        assert "another folder" in error_of("convert", source, "-o", out, "--overwrite", status=2)
    assert "another folder" in error_of("convert", written, "-o", tmp_path, status=2)
    copy = shutil.copytree(written, tmp_path / "copy")
    assert "--overwrite" in error_of("convert", copy, "-o", written)
    assert contents(written) == before


def test_a_round_trip_through_a_bucket_changes_no_byte(written, tmp_path, s3):
    url, options = s3.new_prefix(), ["--storage-options", json.dumps(s3.storage_options)]
    run("convert", written, "-o", url, "--shard-tokens", 4, *options)
    assert run_json("verify", url, *options)["ok"]
    run("convert", url, "-o", tmp_path / "back", "--shard-tokens", 4, *options)
    assert contents(tmp_path / "back") == contents(written)


def test_packed_rows_are_split_at_separators_on_request(tmp_path):
    pq.write_table(pa.table({"tokens": [[5, 2, 6], [7, 2, 8]]}), tmp_path / "a.parquet")
    options = "--eos-id", 2, "--no-document-index"
    run("convert", tmp_path / "a.parquet", "-o", tmp_path / "out", *options)
    assert documents_of(st.open_corpus(tmp_path / "out")) == [[5, 2], [6, 7, 2], [8]]
