"""The stored layout is promised for good. The golden files must never be changed to suit code."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from streamtok.prepare.writer import documents as batching
from tests.prepare.writer.helpers import contents, documents_of, mask_of

GOLDEN_1, GOLDEN = (Path(__file__).parent / f"golden_{version}" for version in (1, 2))
DOCUMENTS = [([1, 2, 3], [0, 1, 1]), ([], []), ([50_000, 9], [0, 1]), ([4] * 7, [1] * 7)]


IDS, SCORES = ["a", "é\n", None, "d"], [1, 2.5, None, 4]


@pytest.fixture(params=[GOLDEN_1, GOLDEN], ids=["version 1", "version 2"])
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "corpus")


def test_we_still_write_the_golden_files_byte_for_byte(tmp_path):
    records = [
        {"tokens": tokens, "loss_mask": mask, "id": id, "score": score}
        for (tokens, mask), id, score in zip(DOCUMENTS, IDS, SCORES, strict=True)
    ]
    st.write(tmp_path, records, dtype="uint16", shard_tokens=7, eos_id=9, keep=["id", "score"])
    assert contents(tmp_path) == contents(GOLDEN)


def test_we_still_read_the_golden_files(folder):
    corpus = st.open_corpus(folder)
    assert documents_of(corpus) == [[1, 2, 3, 9], [9], [50_000, 9], [4] * 7 + [9]]
    assert mask_of(corpus) == [0, 1, 1, 1, 0, 0, 1] + [1] * 8
    assert (corpus.dtype, corpus.eos_id) == ("uint16", 9)


def test_we_still_read_the_golden_columns():
    corpus = st.open_corpus(GOLDEN)
    assert corpus.column("id").tolist() == IDS
    np.testing.assert_array_equal(corpus.column("score"), [1, 2.5, np.nan, 4])


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value ^ 0xFFFFFFFF


def test_the_checksums_are_what_the_docs_say(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_DOCUMENTS", 1)
    sizes = (3000, 5, 1091, 2048, 1, 0, 7000)
    records = [{"tokens": range(size), "loss_mask": [1] * size, "id": 1} for size in sizes]
    st.write(tmp_path, records, dtype="uint16", keep=["id"])
    expected = []
    for kind in ("bin", "idx", "mask", "columns"):
        data = (tmp_path / f"train_00000.{kind}").read_bytes()
        key = int(hashlib.sha256(data).hexdigest()[:8], 16)
        expected += [crc32c(data[at : at + 4096]) ^ key for at in range(0, len(data), 4096)]
    assert np.fromfile(tmp_path / "train_00000.crc", "<u4").tolist() == expected


def test_the_golden_files_are_what_the_docs_say():
    files = contents(GOLDEN)
    assert files["train_00000.bin"] == struct.pack("<7H", 1, 2, 3, 9, 9, 50_000, 9)
    assert files["train_00000.idx"] == struct.pack(
        "<9sQBQQ3i3q4q", b"MMIDIDX\0\0", 1, 8, 3, 4, *(4, 1, 2), *(0, 8, 10), *range(4)
    )
    assert files["train_00000.columns"] == b'["a","\\u00e9\\n",null]\n[1,2.5,null]\n'
    manifest = json.loads(files.pop("train.streamtok.json"))
    listed = {name: file for shard in manifest["shards"] for name, file in shard["files"].items()}
    assert listed == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }


@pytest.mark.parametrize(("highest_id", "code"), [((1 << 31) - 1, 4), (1 << 31, 9)])
def test_uint32_is_called_int32_in_the_index_only_where_that_is_true(tmp_path, highest_id, code):
    st.write(tmp_path, [[highest_id]], dtype="uint32")
    assert (tmp_path / "train_00000.idx").read_bytes()[17] == code
    tokens = st.open_corpus(tmp_path).read(0, 1)
    assert (tokens.dtype, tokens.tolist()) == (np.uint32, [highest_id])


@pytest.mark.parametrize(
    ("source", "num_tokens"),
    [("*.bin", 15), ("*", 15), ("train.streamtok.json", 15), ("train_00001.bin", 8), ("*1.idx", 8)],
)
def test_any_way_of_naming_shards_keeps_their_masks(source, num_tokens):
    corpus = st.open_corpus(GOLDEN / source)
    assert (corpus.num_tokens, corpus.has_mask) == (num_tokens, True)


def edit_manifest(old, new):
    def edit(folder):
        path = folder / "train.streamtok.json"
        path.write_text(path.read_text().replace(old, new))

    return edit


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


@pytest.mark.parametrize("source", ["", "train_*.bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_manifest('"version": ', '"version": 9'), "manifest version 9.*Upgrade"),
        (edit_manifest('"eos_id": 9', '"eos_id": 8'), "damaged or was edited"),
        (edit_manifest("}", ""), "damaged or was edited"),
        (remove("train_00001.*"), "train_00001.bin, which is missing"),
        (remove("train_00001.mask"), "train_00001.mask, which is missing"),
        (remove("*.json"), "manifest train.streamtok.json is missing"),
        (lambda f: (f / "train_00002.bin").write_bytes(b"ab"), "does not list train_00002.bin"),
        (lambda f: (f / "train_00001.bin").write_bytes(b"ab"), "train_00001.bin.* has 2 bytes"),
    ],
)
def test_a_folder_that_disagrees_with_its_manifest_is_refused(folder, source, damage, message):
    damage(folder)
    with pytest.raises(st.DataError, match=message):
        st.open_corpus(folder / source, dtype="uint16")


def test_losing_every_shard_of_one_name_is_noticed(folder):
    st.write(folder, [[1]], dtype="uint16", name="more")
    remove("more_*")(folder)
    with pytest.raises(st.DataError, match=r"more\.streamtok\.json lists are missing"):
        st.open_corpus(folder)


def test_a_manifest_may_gain_windows_line_endings(folder):
    edit_manifest("\n", "\r\n")(folder)
    assert st.open_corpus(folder).num_tokens == 15
