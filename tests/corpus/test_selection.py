"""Which files of a folder are shards: none is dropped, and nothing else is read as one."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused

DOCS = w.documents()
DATA = w.joined(DOCS).tobytes()
NOTES = "Tokenized on Friday with the new vocabulary; ask Zoë before deleting any of these.\n"


def make(folder, *names):
    for name in names:
        w.raw(folder / name, DOCS)
    return folder


def chosen(folder, pattern="", **options):
    corpus = st.open_corpus(folder / pattern, dtype="uint16", **options)
    return [shard.url.removeprefix(f"{folder}/") for shard in corpus.shards]


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("model/data.pkl", DATA)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as file:
            file.addfile(tarfile.TarInfo("a.bin"))
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".u16", ".pt", ""])
def test_folders_are_searched_recursively_in_natural_order_for_any_suffix(tmp_path, suffix):
    names = [stem + suffix for stem in ("2/a", "10/a", "s_2", "s_10")]
    assert chosen(make(tmp_path, *names)) == names


@pytest.mark.parametrize(
    "names", [["a.bin", "b.npy", "c.tok", "d.BIN"], ["s.9", "s.10"], ["s.part1", "s.part2"]]
)
def test_suffixes_that_all_mean_tokens_or_differ_by_a_number_go_together(tmp_path, names):
    assert chosen(make(tmp_path, *names)) == names


@pytest.mark.parametrize(
    "names",
    [
        ["a.bin", "offsets.u64"],
        ["a.bin", "core"],
        ["a.bin", "extra/weights.f16"],
        ["a.u16", "b.u16", "lengths.i32"],
    ],
)
def test_an_unknown_binary_among_raw_shards_is_not_read_as_one(tmp_path, names):
    make(tmp_path, *names)
    for source in (tmp_path, tmp_path / "**" / "*"):
        assert_refused(source, f"{names[-1]} may not be tokens.*{names[0]}", dtype="uint16")
    assert chosen(tmp_path, "*" + names[0][1:]) == names[:-1]
    assert_refused(tmp_path, "may not be tokens", dtype="uint16", check_dtype=False)
    assert chosen(tmp_path, check_files=False) == names
    listed = st.open_corpus([tmp_path / name for name in names], dtype="uint16")
    assert len(listed.shards) == len(names)


@pytest.mark.parametrize(
    ("names", "split"),
    [
        (["train.bin", "val.bin"], "train"),
        (["fineweb_train_000001.bin", "fineweb_val_000000.bin"], "train"),
        (["train/0.bin", "test/0.bin"], "train"),
        (["TRAIN0.bin", "VAL0.bin"], "train"),
        (["validation/0.bin", "train/0.bin", "eval.bin"], "val"),
        (["fold1.bin", "fold10.bin"], "fold1"),
    ],
)
def test_split_picks_whole_words_in_names_and_subfolders(tmp_path, names, split):
    assert chosen(make(tmp_path / "train_and_test", *names), split=split) == names[:1]


@pytest.mark.parametrize("other", ["val.bin", "valid_0.bin", "validation/0.bin", "test.bin"])
def test_mixed_splits_are_refused_by_name_unless_listed(tmp_path, other):
    make(tmp_path, "train.bin", other)
    for source in (tmp_path, tmp_path / "**" / "*.bin"):
        assert_refused(source, f"(?=.*train.bin).*{other}.*split=", dtype="uint16")
    assert (
        len(st.open_corpus([tmp_path / "train.bin", tmp_path / other], dtype="uint16").shards) == 2
    )


def test_an_absent_split_is_refused(tmp_path):
    make(tmp_path, "train/train.bin", "train/val.bin")
    assert_refused(tmp_path, "No file is in the split 'dev'", dtype="uint16", split="dev")
    assert chosen(tmp_path, split="train") == ["train/train.bin"]
    assert_refused(tmp_path / "train" / "val.bin", "No file is", dtype="uint16", split="train")


def test_a_file_named_twice_is_refused(tmp_path):
    assert_refused([make(tmp_path, "a.bin"), tmp_path / "a.bin"], "named twice", dtype="uint16")


def test_sidecars_follow_their_shards_through_split(tmp_path):
    for split, docs in (("train", DOCS[:5]), ("val", DOCS[5:])):
        w.megatron(tmp_path / "megatron" / f"{split}_text", docs)
        w.datatrove(tmp_path / "datatrove" / f"{split}.ds", docs)
        st.write(tmp_path / "written", docs, dtype="uint16", name=split)
    for folder in tmp_path.iterdir():
        assert_holds(folder, DOCS[5:], split="val")


def test_strays_are_ignored(tmp_path):
    strays = ["README", "LICENSE.txt", ".DS_Store", "._a.bin", "meta.pkl", "run.log", "run.log.1"]
    strays += ["index.json", "prepare.py", ".git/objects/ab", "__MACOSX/a.bin", "a.bin~"]
    strays += ["a.bin.bak", "a.bin.old"]
    strays += ["source.jsonl.zst", "stats.csv.gz", "val.txt", "tokenizer/chat_template.jinja"]
    assert chosen(make(tmp_path, "train.bin", *strays)) == ["train.bin"]


def test_a_stray_is_read_when_asked_for_by_name(tmp_path):
    make(tmp_path, "a.txt")
    assert_refused(tmp_path, r"only a\.txt.*its suffix", dtype="uint16")
    assert chosen(tmp_path, "a.txt") == chosen(tmp_path, "*.txt") == ["a.txt"]


def test_as_bytes_notes_cannot_be_told_from_shards(tmp_path):
    for name in ("a.bin", "notes"):
        (tmp_path / name).write_text(NOTES, "utf-8")
    assert_refused(tmp_path, "notes may not be tokens", dtype="uint8")
    assert st.open_corpus(tmp_path / "*.bin", dtype="uint8").num_tokens == len(NOTES.encode())


@pytest.mark.parametrize(
    "name",
    [
        "a.bin.part",
        "b.bin.part",
        "b.bin.tmp",
        "b.bin.crdownload",
        "b.bin.3fA9c01B",
        "b.bin_.gstmp",
        "a.bin.aria2",
        "_temporary/0/task_1/a.bin",
    ],
)
def test_a_half_copied_shard_is_neither_read_nor_dropped(tmp_path, name):
    assert_refused(make(tmp_path, "a.bin", name), "still being copied", dtype="uint16")


def test_a_half_copied_shard_of_another_split_does_no_harm(tmp_path):
    assert chosen(make(tmp_path, "train.bin", "val.bin.part"), split="train") == ["train.bin"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.bin.gz", gzip.compress(DATA), "gzip"),
        ("b.bin", w.compress(DATA, "zstd"), "zstd"),
        ("b.bin.xz", lzma.compress(DATA), "xz"),
        ("b.bin.bz2", bz2.compress(DATA), "bzip2"),
        ("b.tar", archive("tar"), "archive"),
        ("ckpt.pt", archive("zip"), "PyTorch checkpoint"),
        ("ckpt.pt", pickle.dumps({"step": 1}, 2), "pickle"),
        ("state", pickle.dumps({"step": 1}, 4), "pickle"),
        ("m.safetensors", b"\x40" + bytes(7) + b'{"__metadata__":{}}', "safetensors"),
        ("b.bin", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "git lfs pull"),
        ("b", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "git lfs pull"),
        (
            "b.bin",
            b"<html><h1>404 Not Found</h1>The page was not found on this server</html>",
            "text",
        ),
        ("a.bin.offsets", DATA, "may not be tokens"),
        ("attention_mask.bin", DATA, "something other"),
        ("b.parquet", DATA, "cannot be decoded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else_is_refused(tmp_path, name, content, message):
    (make(tmp_path, "a.bin") / name).write_bytes(content + bytes(len(content) % 2))
    assert_refused(tmp_path, message, dtype="uint16")


def test_tokens_that_start_like_gzip_by_chance_are_read(tmp_path):
    tokens = [np.array([0x8B1F, 8, 1, 2, 3, 0xFFFF, 9, 9], np.uint16)]
    assert_holds(w.raw(tmp_path / "a.bin", tokens), tokens, indexed=False, dtype="uint16")


@pytest.mark.parametrize("write", [w.raw, w.npy, w.llmc])
def test_formats_mixed_in_one_folder_are_refused_unless_listed(tmp_path, write):
    files = [w.litpkds(tmp_path / "a.bin", DOCS), write(tmp_path / "b.npy", DOCS)]
    assert_refused(tmp_path, "both in a list", dtype="uint16")
    assert_holds(files, DOCS + DOCS, indexed=False, dtype="uint16")


def test_subfolders_may_differ_in_format_but_none_may_be_headerless(tmp_path):
    w.megatron(tmp_path / "a" / "text", DOCS)
    w.datatrove(tmp_path / "b" / "text.ds", DOCS)
    assert_holds(tmp_path, DOCS + DOCS)
    assert_refused(make(tmp_path, "c/weights"), "both in a list", dtype="uint16")


def test_a_shard_cut_to_nothing_is_refused_but_a_marker_is_ignored(tmp_path):
    w.llmc(tmp_path / "a.bin", DOCS)
    (tmp_path / "DONE").touch()
    assert chosen(tmp_path) == ["a.bin"]
    (tmp_path / "b.bin").touch()
    assert_refused(tmp_path, r"b\.bin .* it is empty")


@pytest.mark.parametrize("suffix", ["bin", "u16"])
@pytest.mark.parametrize("name", ["license", "makefile", "readme"])
def test_a_shard_named_after_a_kind_of_document_is_read(tmp_path, name, suffix):
    names = [f"c.{suffix}", f"{name}.{suffix}"]
    make(tmp_path, *names, "LICENSE.MIT", "Makefile")
    assert chosen(tmp_path) == chosen(tmp_path, f"*.{suffix}") == names


@pytest.mark.parametrize("name", ["part-{}", "train_{}.u16"])
def test_a_file_named_like_the_shards_is_never_taken_for_a_note(tmp_path, name):
    make(tmp_path, name.format(9))
    spells_letters = [np.array([17_000, 18_000, 19_000], np.uint16)]
    w.raw(tmp_path / name.format(10), spells_letters)
    assert_holds(tmp_path, DOCS + spells_letters, indexed=False, dtype="uint16")
    (tmp_path / name.format(10)).write_text(NOTES, "utf-8")
    assert_refused(tmp_path, "Download it again", dtype="uint16")


@pytest.mark.parametrize("reply", ["404: Not Found", "Entry not found\n"])
def test_a_short_reply_saved_by_a_failed_download_is_refused(tmp_path, reply):
    (make(tmp_path, "a.bin") / "b.bin").write_text(reply)
    assert_refused(tmp_path, "Download it again", dtype="uint16")


def test_split_loses_no_source_of_a_list(tmp_path):
    make(tmp_path, "web/train.bin", "web/val.bin", "code/train/0.bin", "code/val/0.bin", "x/0.bin")
    wanted = [str(tmp_path / name) for name in ("web/train.bin", "code/train/0.bin")]
    folders = [tmp_path / name for name in ("web", "code/train", "code/val")]
    for source in (folders, [file for folder in folders for file in folder.iterdir()]):
        corpus = st.open_corpus(source, dtype="uint16", split="train")
        assert [shard.url for shard in corpus.shards] == wanted
    corpus = st.open_corpus([*folders, tmp_path / "x"], dtype="uint16", split="train")
    assert [shard.url for shard in corpus.shards] == [*wanted, str(tmp_path / "x/0.bin")]
    assert_refused(folders, "several splits", dtype="uint16")


def test_each_split_has_its_usual_spellings(tmp_path):
    make(tmp_path, "training/0.bin", "val/validation_0.bin")
    assert_refused(tmp_path, "several splits", dtype="uint16")
    assert chosen(tmp_path, split="train") == ["training/0.bin"]
    assert chosen(tmp_path, split="val") == ["val/validation_0.bin"]


def test_a_pattern_works_in_a_folder_with_brackets_in_its_name(tmp_path):
    make(tmp_path, "run[1]/a.bin", "run1/a.bin", "run2/a.bin")
    assert chosen(tmp_path, "run[1]/*.bin") == ["run[1]/a.bin"]
    assert chosen(tmp_path, "run[12]/*.bin") == ["run1/a.bin", "run2/a.bin"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_shard_reached_twice_through_a_link_is_refused_unless_listed(tmp_path, link):
    assert len(chosen(make(tmp_path, "a.bin", "b.bin"))) == 2
    link(tmp_path / "a.bin", tmp_path / "latest.bin")
    assert_refused(tmp_path, "links to one file", dtype="uint16")
    assert len(st.open_corpus(tmp_path.glob("*.bin"), dtype="uint16").shards) == 3


def test_a_real_name_with_a_star_in_it_is_that_file_alone(tmp_path):
    make(tmp_path, "a*.bin", "ab.bin", "c[1]*.bin", "run*/a.bin", "run1/a.bin")
    for name in ("a*.bin", "c[1]*.bin"):
        assert chosen(tmp_path, name) == [name]
    assert chosen(tmp_path, "run*/a.bin") == ["run*/a.bin"]
    assert chosen(tmp_path, "a*") == ["a*.bin", "ab.bin"]
