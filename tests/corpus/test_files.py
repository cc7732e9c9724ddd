"""One rule says which files belong, for `open_corpus`, `tokenize` and the command alike."""

import json

import pytest

import streamtok as st
from tests.cli.running import error_of, run, run_json
from tests.corpus.test_selection import DOCS, chosen, make
from tests.formats import writers as w
from tests.prepare.tokenizing.helpers import BYTES, jsonl, texts_in


def save_texts(folder, *names):
    """Make files whose one text is their name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(jsonl([name]) if ".json" in name else name.encode())
    return folder


class Tokens:
    """Gives the names, without their suffix, that `open_corpus` puts in a split."""

    def __init__(self, folder, names):
        self.folder = make(folder, *(f"{name}.bin" for name in names))

    def split(self, split=None, **options):
        return [name.removesuffix(".bin") for name in chosen(self.folder, split=split, **options)]


class Texts:
    """The same for `tokenize`."""

    def __init__(self, folder, names):
        self.folder = save_texts(folder, *(f"{name}.jsonl" for name in names))

    def split(self, split=None, **options):
        out = self.folder.parent / "out"
        st.tokenize(self.folder, out, tokenizer="bytes", overwrite=True, **options)
        texts = texts_in(out, split="val" if split in ("holdout", "dev") else split)
        return [name.removesuffix(".jsonl") for name in texts]


@pytest.fixture(params=[Tokens, Texts])
def folder_of(request, tmp_path):
    return lambda names: request.param(tmp_path / "in", names)


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train"], "val": ["val"]},
        {"train": ["trainset"], "test": ["testset"]},
        {"train": ["web_train_001"], "val": ["web_val_000"]},
        {"train": ["shard_0"], "holdout": ["held_out"]},
        {"train": ["a/train_0"], "val": ["a/val_0", "b/validation_0"]},
        {"train": ["train-00000-of-00001-9f3a77c1"], "test": ["test-00000-of-00001-0be41d52"]},
        {"train": ["code/shard_0", "web/training_0"], "val": ["web/valid_0"]},
        {"train": ["train/pos/1"], "dev": ["dev/1"]},
        {"train": ["train/train_0"], "val": ["val/train_0"]},
        {"train": ["web_train/0"], "val": ["web_val/0"]},
        {"train": ["test_data_train_0"], "val": ["test_data_val_0"]},
        {"train": ["fineweb_train_0", "fineweb_train_2", "fineweb_train_3"], "val": ["val_1"]},
    ],
    ids=str,
)
def test_plain_names_are_splits(folder_of, splits):
    names = [name for names in splits.values() for name in names]
    folder = folder_of(names)
    assert {split: folder.split(split) for split in splits} == splits
    with pytest.raises(st.DataError, match="several splits"):
        folder.split()
    assert sorted(folder.split(splits={})) == sorted(names)


def test_all_spellings_of_a_split_are_one_split(folder_of):
    assert folder_of(["a/val_0", "b/validation_0"]).split() == ["a/val_0", "b/validation_0"]


@pytest.mark.parametrize(
    ("plain", "unclear"),
    [("wiki", "wiki_test"), ("github", "dev.to"), ("python", "python-dev"), ("web", "webTest")],
)
def test_a_held_out_word_anywhere_else_is_a_question(folder_of, plain, unclear):
    folder = folder_of([plain, unclear])
    for split in (None, "train"):
        with pytest.raises(st.DataError, match=f"{unclear}.* may or may not be held out.*splits="):
            folder.split(split)
    for answer in ({}, {"train": f"{unclear}.*"}):
        assert {*folder.split(splits=answer)} == {plain, unclear}
    answer = {"test": f"{unclear}.*"}
    assert [folder.split(name, splits=answer) for name in ("train", "test")] == [[plain], [unclear]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["labels", "tokens"], "labels.* may hold something other"),
        (["shard_0", "shard_1", "shard_3", "shard_5"], r"shard_2\.\w+ is missing"),
        (["00001_tokens", "00002_tokens", "00004_tokens"], r"00003_tokens\.\w+ is missing"),
        (["0001", "0002", "0004"], r"0003\.\w+ is missing"),
        (["train-00000-of-00002"], r"train-00001-of-00002\.\w+ is missing"),
    ],
)
def test_a_stranger_or_a_hole_is_a_question(folder_of, names, message):
    folder = folder_of(names)
    with pytest.raises(st.DataError, match=f"{message}.*check_files=False"):
        folder.split()
    assert folder.split(check_files=False) == names


@pytest.mark.parametrize(
    "names",
    [
        ["train", "wiki"],
        ["web_train_1"],
        ["web_val_1"],
        ["books_1k", "books_2k", "books_4k"],
        ["web_v1/0", "web_v2/0", "web_v4/0"],
        ["cc_2024_01", "cc_2024_02", "cc_2024_04"],
        ["arxiv_9811", "arxiv_9812", "arxiv_9901"],
        [f"arxiv_{year}{month:02}" for year in (97, 98) for month in range(1, 13)],
        ["math", "stackexchange_meta"],
        ["constraint", "contest", "pretrained", "trains"],
    ],
    ids=lambda names: names[-1],
)
def test_other_names_are_data(folder_of, names):
    assert folder_of(names).split() == names


@pytest.mark.parametrize(
    "names",
    [["c4-validation", "web/train_val"], ["train/val_web", "val/eval"], ["val/dev", "val_web"]],
    ids=str,
)
def test_a_word_that_every_file_has_for_another_reason_is_no_prefix(folder_of, names):
    with pytest.raises(st.DataError, match="may or may not"):
        folder_of(names).split("train")


def test_what_is_certain_beside_a_question_stays_in_its_split(folder_of):
    folder, answer = folder_of(["dev.to", "val", "wiki"]), {"train": "dev.to*"}
    assert folder.split("train", splits=answer) == ["dev.to", "wiki"]
    assert folder.split("val", splits=answer) == ["val"]


@pytest.mark.parametrize(
    ("splits", "error", "message"),
    [
        ({"test": "*_tset.*"}, st.DataError, "matches none of wiki"),
        ({"test": "*_test.*", "val": "wiki*"}, st.DataError, "in both 'test' and 'val'"),
        ("test", ValueError, "splits must"),
        ({"test": []}, ValueError, "splits must"),
    ],
)
def test_an_answer_that_settles_nothing_is_refused(folder_of, splits, error, message):
    with pytest.raises(error, match=message):
        folder_of(["wiki", "wiki_test"]).split("train", splits=splits)


def test_check_dtype_turns_off_no_check_of_the_files(tmp_path):
    with pytest.raises(st.DataError, match="something other"):
        Tokens(tmp_path, ["tokens", "model"]).split(check_dtype=False)


def test_each_folder_may_give_one_of_its_numbers_to_another_split(tmp_path):
    names = [f"{folder}/{'val' if n == 1 else 'train'}_{n}" for folder in "ab" for n in range(4)]
    assert len(Tokens(tmp_path, names).split("train")) == 6


def test_sidecars_go_with_the_shard_that_a_pattern_names(tmp_path):
    w.megatron(tmp_path / "wiki", DOCS[:5])
    w.megatron(tmp_path / "wiki_test", DOCS[5:])
    corpus = st.open_corpus(tmp_path, split="train", splits={"test": "*_test.bin"})
    assert corpus.num_documents == 5


def test_a_pattern_takes_no_file_that_only_shares_a_stem(tmp_path):
    make(tmp_path, "wiki.1", "wiki.2")
    assert chosen(tmp_path, split="train", splits={"val": "*.2"}) == ["wiki.1"]


def test_a_split_that_the_user_names_is_apart_whatever_words_it_has(tmp_path):
    folder, answer = Tokens(tmp_path, ["train_gen", "train_sft"]), {"train_gen": "*_gen.*"}
    assert folder.split("train", splits=answer) == ["train_sft"]


def test_a_manual_is_read_and_what_is_held_out_of_it_is_told(tmp_path_factory, caplog):
    folder = save_texts(tmp_path_factory.mktemp("manual"), "config.md", "index.md", "test.md")
    st.tokenize(folder, folder / "out", tokenizer="bytes")
    assert texts_in(folder / "out", split="train") == ["config.md", "index.md"]
    assert "test.md apart" in caplog.text


def test_a_list_loses_no_split_that_lies_above_its_folders(tmp_path):
    make(tmp_path, "train/web/0.bin", "val/web/0.bin", "dev/x/code/0.bin")
    folders = [tmp_path / "train/web", tmp_path / "val/web"]
    (shard,) = st.open_corpus(folders, dtype="uint16", split="train").shards
    assert shard.url == f"{tmp_path}/train/web/0.bin"
    with pytest.raises(st.DataError, match="may or may not"):
        st.open_corpus(
            [tmp_path / "dev/x/code", make(tmp_path / "z", "0.bin")], dtype="uint16", split="train"
        )


def test_a_list_answers_for_open_corpus_but_not_for_tokenize(tmp_path):
    make(tmp_path, "wiki.bin", "wiki_test.bin")
    assert len(st.open_corpus(tmp_path.glob("*.bin"), dtype="uint16").shards) == 2
    save_texts(tmp_path, "wiki.jsonl", "wiki_test.jsonl")
    with pytest.raises(st.DataError, match="may or may not"):
        st.tokenize([*tmp_path.glob("*.jsonl")], tmp_path / "out", tokenizer="bytes")


@pytest.mark.parametrize("val_name", ["val", "web_val", "probe", "train_probe"])
def test_what_tokenize_held_out_stays_out_whatever_its_name(tmp_path, val_name):
    records = [{"text": str(number)} for number in range(40)]
    options = {"tokenizer": "bytes", "val_fraction": 0.3, "val_name": val_name}
    train, val = st.tokenize(records, tmp_path, **options).corpora
    assert st.open_corpus(tmp_path, split="train").num_documents == train["num_documents"]
    with pytest.raises(st.DataError, match="several splits"):
        st.open_corpus(tmp_path)
    assert st.open_corpus(tmp_path, split=val_name).num_documents == val["num_documents"]


def test_tokenize_names_each_file_with_its_split_or_why_it_is_not_read(tmp_path):
    read = {"a.jsonl": "train", "license.jsonl": "train", "dev.jsonl": "val", "test.jsonl": "test"}
    strays = ["README.md", ".hidden.jsonl", "logo.png", "dataset_info.json", "get.py", "run.log"]
    save_texts(tmp_path, *read, *strays)
    for _ in range(2):  # The second run has the first one's output among the files.
        report = st.tokenize(tmp_path, tmp_path / "out", tokenizer="bytes", overwrite=True)
        assert report.files == {f"{tmp_path}/{name}": split for name, split in read.items()}
        assert {*report.files_not_read} == {f"{tmp_path}/{name}" for name in strays}


@pytest.mark.parametrize("other", ["novel.txt", "notes.txt", "wiki_00", "stats.json"])
def test_tokenize_leaves_out_nothing_that_could_be_data(tmp_path, other):
    folder = save_texts(tmp_path / "in", "a.jsonl", other)
    with pytest.raises(st.DataError, match=other):
        st.tokenize(folder, tmp_path / "out", tokenizer="bytes")


def test_a_format_chooses_among_kinds_or_else_is_meant_for_all(tmp_path):
    save_texts(tmp_path, "mixed/a.jsonl", "mixed/book.txt", "code/a.c", "code/b.py")
    for folder, texts in ("mixed", ["mixed/book.txt"]), ("code", ["code/a.c", "code/b.py"]):
        out = tmp_path / "out"
        st.tokenize(tmp_path / folder, out, tokenizer="bytes", format="text", overwrite=True)
        assert texts_in(out) == texts


def test_the_command_takes_the_same_answers(tmp_path):
    names = ["shard_0", "shard_2", "shard_3", "wiki_test"]
    texts, tokens = Texts(tmp_path / "a", names).folder, Tokens(tmp_path / "b", names).folder
    tokenize = ("tokenize", texts, "-o", tmp_path / "out", *BYTES, "--no-check-files")
    assert "may or may not" in error_of(*tokenize)
    printed = run(*tokenize, "--splits", "test=*_test.*").stdout
    assert f"test is from {texts}/wiki_test.jsonl" in printed
    assert {*run_json(*tokenize, "--one-split", "--overwrite")["files"].values()} == {"train"}
    inspect = ("inspect", tokens, "--dtype", "uint16", "--one-split")
    assert "shard_1.bin is missing" in error_of(*inspect)
    assert "wiki_test" in json.dumps(run_json(*inspect, "--no-check-files"))
    assert "NAME=PATTERN" in error_of(*tokenize, "--splits", "test", status=2)
