import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamtok as st
from tests.cli.running import error_of, run, run_json
from tests.formats import writers
from tests.prepare.writer.helpers import contents, documents_of, mask_of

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
    names.remove("keep_bytes")  # It is for later epochs, and no command has any.
    names[names.index("pad_id")] = "stored_pad_id"  # `plan` and `show` have a --pad-id for rows.
    options = run("inspect", "--help").stdout

    assert [name for name in names if f"--{name.replace('_', '-')}" not in options] == []
    assert "--patience-s must" in error_of("inspect", written, "--patience-s", 0, status=2)


def test_misuse_exits_with_2(written):
    assert "JSON object" in error_of("inspect", written, "--storage-options", "anon", status=2)
    assert "--vocab-size must" in error_of("inspect", written, "--vocab-size", 0, status=2)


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


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def ours(folder, kind):
    tokens = np.arange(200_000) % 1000
    st.write(folder, [(own, own % 2) for own in np.split(tokens, 100)], dtype="uint16")
    return folder / f"train_00000.{kind}", 5000


def ours_of_version_1(folder, kind):
    shutil.copytree(Path(__file__).parents[1] / "prepare" / "writer" / "golden_1", folder)
    return folder / f"train_00001.{kind}", 2


def mosaic(folder, algorithm):
    columns = {
        "tokens": [np.arange(50, dtype=np.int32)] * 3,
        "loss_mask": [np.ones(50, np.uint8)] * 3,
    }
    names = ["tokens", "loss_mask"][: 1 + (algorithm == "sha1")]  # With a mask it is decoded.
    writers.mds(folder, [columns], dict.fromkeys(names, "ndarray"))
    index, path = json.loads((folder / "index.json").read_text()), folder / "shard.00000.mds"
    library = hashlib if algorithm == "sha1" else pytest.importorskip("xxhash")
    digest = getattr(library, algorithm)(path.read_bytes()).hexdigest()
    index["shards"][0]["raw_data"]["hashes"] = {algorithm: digest}
    (folder / "index.json").write_text(json.dumps(index))
    return path, -4


def listed(folder, name):
    folder.mkdir()
    np.save(path := folder / "a b.npy", np.arange(100, dtype=np.uint16))
    digest = hashlib.new("md5" if "md5" in name else "sha256", path.read_bytes()).hexdigest()
    line = digest if "md5" in name else f"{'0' * 64}  other.npy\r\n{digest} *./a b.npy\r\n"
    (folder / name).write_bytes(line.encode())
    return path, -2


@pytest.mark.parametrize(
    ("make", "variant"),
    [
        *((make, kind) for make in (ours, ours_of_version_1) for kind in ("bin", "mask")),
        (mosaic, "sha1"),
        (mosaic, "xxh64"),
        (listed, "SHA256SUMS"),
        (listed, "a b.npy.md5"),
    ],
)
def test_verify_and_convert_check_whatever_checksums_the_source_has(tmp_path, make, variant):
    path, at = make(tmp_path / "source", variant)
    assert run_json("verify", path.parent)["num_shards_without_checksums"] == 0
    run("convert", path.parent, "-o", tmp_path / "sound")
    flip(path, at)
    assert path.name in run_json("verify", path.parent, status=1)["problems"][0]
    assert path.name in error_of("convert", path.parent, "-o", tmp_path / "damaged")
    assert contents(tmp_path / "damaged") == {}


@pytest.fixture
def tokenized(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number}\n" for number in range(40)))
    options = "--tokenizer", "bytes", "--per-line", "--val-fraction", 0.3
    run("tokenize", tmp_path / "a.txt", "-o", tmp_path / "data", *options)
    return tmp_path / "data"


def test_inspect_takes_all_splits_and_their_recorded_tokenizer(tokenized):
    splits = run_json("inspect", tokenized)["splits"]
    assert [*splits] == ["train", "val"]
    assert sum(own["num_documents"] for own in splits.values()) == 40
    assert all(own["samples"][0]["text"].startswith("line ") for own in splits.values())
    assert splits["val"] == run_json("inspect", tokenized, "--split", "val")
    assert run("inspect", tokenized).stdout.count("at token 0:\n  line ") == 2


def test_verify_takes_all_splits_and_reports_on_each(tokenized):
    assert run("verify", tokenized).stdout.count("no problem found") == 2
    assert run_json("verify", tokenized)["splits"]["val"]["vocab_size"] == 256
    for damage in (
        lambda: flip(tokenized / "val_00000.bin", 0),
        (tokenized / "val.streamtok.json").unlink,
    ):
        damage()
        report = run_json("verify", tokenized, status=1)
        assert [own["ok"] for own in report["splits"].values()] == [True, False]
        assert "data/val" in run("verify", tokenized, status=1).stdout


def test_numbered_names_are_one_corpus_and_other_files_are_not_passed_over(tmp_path, tokenized):
    for number in range(2):
        st.write(tmp_path / "parts", [[1]], dtype="uint8", name=f"part{number}")
    assert run_json("inspect", tmp_path / "parts")["num_tokens"] == 2
    for name in ("test.bin", "train_more.npy"):
        (tokenized / name).write_bytes(b"12")
        assert name in run("verify", tokenized, status=1).stdout
        (tokenized / name).unlink()


def test_verify_misses_no_split_of_which_only_the_manifest_is_left(tokenized):
    st.write(tokenized, [[1, 2]], dtype="uint8", name="test")
    assert [*run_json("verify", tokenized)["splits"]] == ["train", "test", "val"]
    for shard in tokenized.glob("test_0*"):
        shard.unlink()
    assert "test.streamtok.json" in run("verify", tokenized, status=1).stdout


def test_the_splits_of_any_format_are_reported_apart(raw):
    for name in ("train.bin", "val.bin"):
        shutil.copy(raw, raw.with_name(name))
    splits = run_json("inspect", raw.parent, "--dtype", "uint16")["splits"]
    assert {name: split["num_shards"] for name, split in splits.items()} == {"train": 2, "val": 1}


def test_splits_are_found_beside_subfolders_and_in_them(tmp_path, tokenized):
    (tokenized / "tokenizer").mkdir()
    (tokenized / "tokenizer" / "chat_template.jinja").write_text("{{ messages }}")
    assert [*run_json("verify", tokenized)["splits"]] == ["train", "val"]
    for folder in ("splits/train", "splits/val", "parts/web", "parts/code"):
        st.write(tmp_path / folder, [[1, 2]], dtype="uint8")
    assert [*run_json("verify", tmp_path / "splits")["splits"]] == ["train", "val"]
    assert run_json("inspect", tmp_path / "parts")["num_tokens"] == 4


@pytest.mark.parametrize("part", ["tokens", "ends", "mask"])
def test_damage_in_the_cache_is_not_given_a_checksum(tmp_path, part):
    table = pa.table({"input_ids": [[1, 2], [3, 4]], "loss_mask": [[0, 1], [0, 1]]})
    pq.write_table(table, tmp_path / "a.parquet")
    source = tmp_path / "a.parquet", "--cache-dir", tmp_path / "cache"
    run("verify", *source)
    flip(next(tmp_path.glob(f"cache/*/{part}")), 0)
    assert "built again" in run("convert", *source, "-o", tmp_path / "copy").stderr
    copy = st.open_corpus(tmp_path / "copy")
    (batch,) = st.Pipeline(st.documents(copy, 1), 2, shuffle=False, output="numpy")
    assert (batch["inputs"].tolist(), batch["targets"].tolist()) == ([[1], [3]], [[2], [4]])
    assert run_json("verify", tmp_path / "copy")["num_trained"] == 2


def test_convert_keeps_what_the_manifest_records(tokenized, tmp_path):
    run("convert", tokenized, "--split", "val", "-o", tmp_path / "a")
    assert run_json("inspect", tmp_path / "a")["tokenizer"] == "bytes"
    records = [{"tokens": [1, n], "loss_mask": [0, 1], "id": n} for n in range(4)]
    st.write(tmp_path / "pairs", records, dtype="uint8", keep=["id"], pairs=True)
    run("convert", tmp_path / "pairs", "-o", tmp_path / "b", "--shard-tokens", 6)
    report = run_json("inspect", tmp_path / "b")
    assert (report["pairs"], report["columns"]) == (True, ["id"])
    assert [shard["num_tokens"] for shard in report["shards"]] == [4, 4]


@pytest.mark.parametrize(("mask", "status"), [([0, 0], 1), ([1, 0], 1), ([0, 1], 0)])
def test_verify_fails_if_there_is_nothing_to_learn_in_any_shard(tmp_path, mask, status):
    st.write(tmp_path, [([1, 2], [0, 0]), ([3, 4], mask)], dtype="uint8", shard_tokens=2)
    assert ("nothing to learn" in run("verify", tmp_path, status=status).stdout) == bool(status)


CHATS = [("Q: hi A:", " yo"), ("Q: 1+1 A:", " 2"), ("Q: colour? A:", " red"), ("Q: n A:", " y")]


def chats():
    return [([*(ask + say).encode()], [0] * len(ask) + [1] * len(say)) for ask, say in CHATS]


def test_inspect_marks_what_is_learnt_and_gives_its_share(tmp_path):
    st.write(tmp_path / "ours", chats(), dtype="uint8")
    ids, masks = zip(*chats(), strict=True)
    pq.write_table(pa.table({"input_ids": ids, "loss_mask": masks}), tmp_path / "a.parquet")
    for source in ("ours", "a.parquet"):
        shown = run("inspect", tmp_path / source, "--tokenizer", "bytes").stdout
        assert "11 of 48 tokens (22.9%)" in shown
        assert "         | Q: hi A:\n  learnt |  yo\n" in shown


@pytest.mark.parametrize(
    ("kind", "options"),
    [("windows", {}), ("windows", {"document_masks": True}), ("packed", {"pad_id": 0}),
     ("documents", {"pad_id": 0})],
)  # fmt: skip
@pytest.mark.parametrize("has_mask", [True, False])
def test_show_marks_exactly_the_targets_that_count(tmp_path, kind, options, has_mask):
    st.write(tmp_path, chats(), dtype="uint8")
    corpus = st.open_corpus(tmp_path, mask=None if has_mask else False)
    rows = getattr(st, kind)(corpus, 20, **options)
    batch = next(iter(st.Pipeline(rows, 2, output="numpy")))
    counted = batch.get("loss_mask", np.ones_like(batch["targets"], bool))

    command = [tmp_path, "--rows", kind, "--seq-len", 20, "--batch-size", 2]
    command += ["--document-masks"] * ("document_masks" in options) + ["--no-mask"] * (not has_mask)
    report = run_json("show", *command, "--step", 0)
    runs = [run for row in report["rows"] for span in row["spans"] for run in span["runs"]]
    marked = [id for run in runs if run["trained"] for id in run["ids"]]
    assert marked == batch["targets"][counted].tolist()
    assert f"learnt: {counted.sum()} of" in run("show", *command, "--step", 0).stdout
    assert run_json("plan", *command, "--tokens", 400)["steps"] >= 10


def test_an_option_for_other_rows_is_refused(written):
    command = "show", written, "--step", 0, "--batch-size", 1, "--max-len", 4
    assert "--stride is not for" in error_of(*command, "--rows", "packed", "--stride", 2, status=2)
    assert "overflow" in error_of(*command, "--rows", "documents")
    run(*command, "--rows", "documents", "--overflow", "drop")


def test_show_and_plan_take_pairs_as_pairs(tmp_path):
    st.write(tmp_path, chats(), dtype="uint8", shard_tokens=30, pairs=True)
    command = tmp_path, "--max-len", 20, "--batch-size", 2, "--shuffle", "none"
    report = run_json("show", *command, "--step", 0, "--tokenizer", "bytes")
    spans = [span for row in report["rows"] for span in row["spans"]]
    assert [span["side"] for span in spans] == ["chosen", "rejected"] * 2
    assert [tuple(run["text"] for run in span["runs"]) for span in spans] == CHATS
    assert "  rejected: 11 tokens at 11 in" in run("show", *command, "--step", 0).stdout
    assert run_json("plan", *command, "--tokens", 400)["steps"] > 1


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    st.write(tmp_path / "café", [[1, 2, 3]], dtype="uint16")
    command = [sys.executable, "-m", "streamtok.cli", "inspect", tmp_path / "café"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output(command, env=environment)
