"""A folder or pattern whose files may not all belong, or not all be there, is ambiguous."""

import re

import numpy as np
import pytest

import streamtok as st
from tests.corpus.test_selection import DOCS, chosen, make
from tests.formats import writers as w
from tests.formats.checks import assert_refused


def assert_only_a_list_opens(folder, names, message):
    for source in (folder, folder / "**" / "*.bin"):
        assert_refused(source, f"{message}.*list of the files", dtype="uint16")
    assert len(st.open_corpus([folder / n for n in names], dtype="uint16").shards) == len(names)
    assert len(chosen(folder, check_files=False)) == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["shard_0.bin", "val.bin"],
        ["train.bin", "eval.bin"],
        ["train.bin", "dev_0.bin"],
        ["0.bin", "heldout/0.bin"],
        ["web.bin", "testset.bin"],
        ["web.bin", "evals.bin"],
        ["web.bin", "valsplit.bin"],
        ["val.bin", "test.bin"],
        ["train_0.bin", "model.bin"],
        ["model.bin", "labels.bin"],
        ["web_labels.bin", "web_offsets.bin"],
        ["web_0.bin", "web_0_meta.bin"],
        ["train_0.bin", "train_0_targets.bin"],
        ["train_0.bin", "lookup.bin"],
        ["web_tokens.bin", "web_index.bin"],
        ["train.bin", "train_scores.bin"],
        ["shard_0.bin", "doc_offsets_0.bin"],
        ["a.bin", "pytorch_model-00001-of-00001.bin"],
    ],
)
def test_a_file_whose_name_sets_it_apart_is_not_trained_on(tmp_path, names):
    assert_only_a_list_opens(make(tmp_path, *names), names, names[1])


@pytest.mark.parametrize(
    "names",
    [
        ["val_0.bin", "val_1.bin", "validation_extra.bin"],
        ["test_run_0.bin", "test_run_1.bin"],
        ["devices.bin", "latest.bin", "medieval.bin", "values.bin"],
        ["books_0.bin", "train_0.bin", "train_extra.bin"],
        ["c4.bin", "c4_news.bin", "stackexchange.bin", "stackexchange_meta.bin"],
        ["model_0.bin", "model_1.bin"],
        ["stackexchange_math.bin", "stackexchange_stats.bin"],
        ["code/python.bin", "web/train.bin"],
    ],
)
def test_names_that_only_look_so_pass(tmp_path, names):
    (make(tmp_path, *names) / "DONE").touch()
    assert [name for name in chosen(tmp_path) if name != "DONE"] == names


def test_a_split_that_is_another_word_still_keeps_held_out_files_apart(tmp_path):
    make(tmp_path, "shard_0.bin", "val.bin", "web_train.bin", "web_val.bin")
    assert chosen(tmp_path, split="shard") == ["shard_0.bin"]
    assert_refused(tmp_path, "several splits", dtype="uint16", split="web")


def test_data_that_was_added_under_another_name_belongs(tmp_path):
    for name in ("train", "more", "books"):
        st.write(tmp_path, DOCS, dtype="uint16", name=name)
    assert st.open_corpus(tmp_path).num_documents == 3 * len(DOCS)
    assert st.open_corpus(tmp_path, split="train").num_documents == 3 * len(DOCS)
    st.write(tmp_path, DOCS, dtype="uint16", name="labels")
    assert_refused(tmp_path, "labels_00000.bin may hold something other")


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_weights_are_not_tokens_whatever_their_name(tmp_path, kind, dtype):
    weights = np.random.default_rng(0).normal(0, 0.02, 4096).astype(kind.lstrip("b"))
    if kind == "bfloat16":
        weights = weights.astype(np.float32).view(np.uint16)[1::2]
    np.arange(1000, dtype=dtype).tofile(tmp_path / "a.bin")
    weights.tofile(tmp_path / "b.bin")
    assert_refused(tmp_path, r"b\.bin holds what look like floating-point", dtype=dtype)


@pytest.mark.parametrize(
    ("name", "numbers", "lost"),
    [
        ("train_{}.bin", [0, 1, 3], 2),
        ("train_{:05}.bin", [1, 3, 4, 5], 2),
        ("{}.bin", [*range(10), *range(50, 60)], 10),
        ("train_{}.bin", [*range(1995, 2000), *range(2001, 2045)], 2000),
        ("part-{}-00000.bin", [0, 1, 2, 4], 3),
        ("2024-01-05_{:03}.bin", [1, 2, 4], 3),
        ("crawl-2024/shard_{}.bin", [1, 2, 4], 3),
        ("wiki2023_part{}.bin", [1, 2, 4], 3),
        ("crawl_2023_{:02}.bin", [0, 1, 3], 2),
        ("rank_{}/tokens.bin", [0, 2, 3], 1),
        ("train-{:05}-of-00003.bin", [0, 1], 2),
        ("train-{:05}-of-00003.bin", [2, 3], 1),
    ],
)
def test_a_hole_in_a_count_is_a_lost_shard(tmp_path, name, numbers, lost):
    names = [name.format(number) for number in numbers]
    assert_only_a_list_opens(make(tmp_path, *names), names, f"{name.format(lost)} is missing")


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("train_{}.bin", [5, 6, 7]),
        ("train_{}.bin", [1, 2, 10]),
        ("train_{}.bin", [0, 1000, 2000, 4000]),
        ("train_{}.bin", [20240101, 20240102, 20240103, 20240105]),
        ("train_{}.bin", [240130, 240131, 240201, 240202, 240203, 240204]),
        ("train_{}.bin", [202410, 202411, 202412, 202501, 202502, 202503]),
        ("news_{}.bin", [2019, 2020, 2021, 2023]),
        ("2024-01-{:02}.bin", [1, 2, 3, 4, 5, 8, 9]),
        ("2024/{:02}/a.bin", [1, 2, 4]),
        ("year=2024/month=01/day={:02}/a.bin", [1, 2, 4]),
        ("202401/{:02}.bin", [1, 2, 4]),
        ("date=2024-01-01/hour={:02}/a.bin", [0, 1, 2, 4]),
        ("CC-MAIN-2014-{}/000_00000.bin", [41, 42, 44]),
        ("news_{:04}.bin", [129, 130, 131, 201, 202, 203]),
        ("{:02x}.bin", range(40)),
        ("part-{:05}-77ab-c000.bin", [0, 1, 3]),
    ],
)
def test_dates_and_other_numbers_are_no_count(tmp_path, name, numbers):
    assert len(chosen(make(tmp_path, *map(name.format, numbers)))) == len(numbers)


HASHES = ["2a1df75c6bce91ab", "9900118227361524", "fe04c1d2aa73b9e0", "0c7b5e41d6f2a388"]


@pytest.mark.parametrize("name", ["train-{:05}-of-00004-{}.bin", "shard_{}_{}.bin"])
def test_a_hash_after_the_number_neither_makes_a_hole_nor_hides_one(tmp_path, name):
    names = [name.format(*pair) for pair in enumerate(HASHES)]
    assert chosen(make(tmp_path, *names)) == names
    (tmp_path / names[2]).unlink()
    assert_refused(tmp_path, re.escape(f"{name.format(2, '*')} is missing"), dtype="uint16")


def test_one_count_may_run_through_several_names(tmp_path):
    names = [f"{'code' if n in (2, 5) else 'web'}_{n}.bin" for n in range(8)]
    assert len(chosen(make(tmp_path, *names))) == 8
    make(tmp_path, "c4.bin")
    (tmp_path / names[4]).unlink()
    assert_refused(tmp_path, "is missing", dtype="uint16")


def test_one_count_may_run_through_the_folders_of_splits(tmp_path):
    make(tmp_path, *(f"{'val' if n == 3 else 'train'}/{n}.bin" for n in range(6)))
    assert len(chosen(tmp_path, split="train")) == 5
    (tmp_path / "val/3.bin").rename(tmp_path / "books_3.bin")
    assert_refused(tmp_path, r"train/3\.bin is missing", dtype="uint16")


@pytest.mark.parametrize("copy", ["a/s1 (1).bin", "a/s1 - Copy.bin", "a copy/s1.bin"])
def test_a_second_copy_of_a_shard_is_not_trained_on(tmp_path, copy):
    names = ["a/s1.bin", copy]
    assert_only_a_list_opens(make(tmp_path, *names), names, "are copies of")
    w.raw(tmp_path / copy, DOCS[1:] + DOCS)
    assert len(chosen(tmp_path)) == 2


def test_parts_are_not_trained_on_beside_their_merged_whole(tmp_path):
    names = [f"c4{part}_text_document" for part in ("_0", "_1", "")]
    for name, docs in zip(names, (DOCS[:1], DOCS[1:], DOCS), strict=True):
        w.megatron(tmp_path / name, docs)
    assert_refused(tmp_path, r"c4_text_document\.bin may be the same data.*check_files=False")
    assert len(chosen(tmp_path, "c4_[0-9]*")) == 2
    assert len(chosen(tmp_path, check_files=False)) == 3
    w.megatron(tmp_path / names[2], DOCS[1:])
    assert len(chosen(tmp_path)) == 3


def test_an_earlier_export_with_another_total_is_not_trained_on(tmp_path):
    names = [f"train-{n:05}-of-{total:05}.bin" for total in (1, 2) for n in range(total)]
    assert_only_a_list_opens(make(tmp_path, *names), names, "may be the same data")
    assert chosen(tmp_path, "*-of-00002.bin") == names[1:]


def test_other_names_may_have_other_totals(tmp_path):
    names = [f"web{total}-{n}-of-{total}.bin" for total in (1, 2) for n in range(total)]
    assert chosen(make(tmp_path, *names)) == names


def test_counts_within_counts_may_differ_in_length(tmp_path):
    names = [f"part-{rank}-{n}.bin" for rank in range(5) for n in range(1 if rank == 2 else 3)]
    assert chosen(make(tmp_path, *names)) == names


def test_a_hole_that_a_pattern_or_a_split_makes_is_meant(tmp_path):
    make(tmp_path, *(f"{'val' if n == 3 else 'train'}_{n}.bin" for n in range(6)))
    assert len(chosen(tmp_path, split="train")) == len(chosen(tmp_path, "train_*")) == 5
    assert len(chosen(tmp_path, "train_[0-24].bin")) == 4
    make(tmp_path, "val_0.bin")  # Now each split has a count of its own.
    assert_refused(tmp_path, r"train_3\.bin is missing", dtype="uint16", split="train")


def test_a_hole_is_found_in_formats_with_headers_and_in_a_bucket(tmp_path, s3):
    for number in (0, 1, 3):
        w.megatron(tmp_path / "a" / f"text_{number}", DOCS)
        w.table(tmp_path / "b" / f"{number}.parquet", {"input_ids": DOCS})
    assert_refused(tmp_path / "b", r"2\.parquet is missing")
    url = s3.upload(tmp_path / "a")
    assert_refused(url, r"text_2\.bin is missing", storage_options=s3.storage_options)


@pytest.mark.parametrize("empty", [0, 1, 2])
def test_an_empty_file_in_a_count_is_a_lost_shard(tmp_path, empty):
    names = [f"train_{number}.bin" for number in range(3)]
    (make(tmp_path, *names) / names[empty]).write_bytes(b"")
    assert_only_a_list_opens(tmp_path, names, f"{names[empty]} is empty")


def test_markers_in_a_count_of_their_own_are_no_shards(tmp_path):
    make(tmp_path, "train_0.bin", "train_1.bin")
    for number in range(2):
        (tmp_path / f"train_{number}.done").touch()
    assert st.open_corpus(tmp_path, dtype="uint16").num_tokens == 2 * len(w.joined(DOCS))


def test_a_separator_that_a_large_corpus_lacks_is_an_error():
    tokens = np.full(5_000_000, 7, np.uint8)
    with pytest.raises(st.DataError, match="Neither eos_id=2"):
        st.open_corpus(tokens, eos_id=2).document_lengths()
    tokens[-1] = 2
    assert st.open_corpus(tokens, eos_id=2).document_lengths().tolist() == [5_000_000]
