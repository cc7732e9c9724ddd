import asyncio
import os
import threading

import aiofiles
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from streamtok.prepare.writer import documents as batching
from streamtok.prepare.writer import shards
from tests.prepare.writer.helpers import contents, documents_of, mask_of


@settings(max_examples=20)
@given(
    lengths=some.lists(some.integers(0, 9), max_size=10).filter(any),
    shard_tokens=some.integers(1, 20),
    batch_documents=some.integers(1, 5),
    dtype=some.sampled_from(["uint8", "uint16", "uint32", "int32", "int64"]),
)
def test_documents_and_masks_come_back_whole_in_shards_that_are_as_full_as_allowed(
    tmp_path_factory, lengths, shard_tokens, batch_documents, dtype
):
    folder = tmp_path_factory.mktemp("corpus")
    documents = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "_BATCH_DOCUMENTS", batch_documents)
        patch.setattr(shards, "CHUNK_TOKENS", 4)
        st.write(
            folder, ((d, d % 3 == 0) for d in documents), dtype=dtype, shard_tokens=shard_tokens
        )

    sizes = [0]
    for length in filter(None, lengths):
        if sizes[-1] and sizes[-1] + length > shard_tokens:
            sizes.append(0)
        sizes[-1] += length
    corpus = st.open_corpus(folder)
    assert [shard.num_tokens for shard in corpus.shards] == sizes
    assert (corpus.dtype, corpus.num_documents) == (dtype, len(lengths))
    assert documents_of(corpus) == [document.tolist() for document in documents]
    assert mask_of(corpus) == [token % 3 == 0 for token in range(sum(lengths))]


@pytest.mark.parametrize("flat", [np.arange(10), np.arange(10, dtype=">u4"), [*range(10)]])
def test_a_flat_array_fills_shards_exactly_and_has_no_documents(tmp_path, flat):
    st.write(tmp_path, flat, dtype="uint16", shard_tokens=4)
    corpus = st.open_corpus(tmp_path)
    assert corpus.num_documents is None
    assert [shard.num_tokens for shard in corpus.shards] == [4, 4, 2]
    assert np.fromfile(tmp_path / "train_00001.bin", np.uint16).tolist() == [4, 5, 6, 7]


def test_the_eos_id_of_a_flat_array_is_recorded_and_finds_its_documents(tmp_path):
    st.write(tmp_path, np.array([5, 2, 6, 7, 2, 8]), dtype="uint8", eos_id=2, shard_tokens=3)
    assert documents_of(st.open_corpus(tmp_path)) == [[5, 2], [6, 7, 2], [8]]


def test_eos_is_appended_only_where_it_is_lacking_and_is_masked_like_the_token_before(tmp_path):
    documents = [([5, 6], [0, 1]), ([7, 300], [1, 0]), ([], []), (np.uint8([8]), [False])]
    st.write(tmp_path, documents, dtype="uint16", eos_id=300)
    corpus = st.open_corpus(tmp_path)
    assert corpus.eos_id == 300
    assert documents_of(corpus) == [[5, 6, 300], [7, 300], [300], [8, 300]]
    assert mask_of(corpus) == [0, 1, 1, 1, 0, 0, 0, 0]
    assert not st.open_corpus(tmp_path, mask=False).has_mask


def test_a_generator_may_reuse_its_buffer_and_runs_on_the_callers_thread_inside_a_loop(tmp_path):
    threads = set()

    def documents():
        buffer = np.empty(2, np.uint16)
        for value in range(3):
            threads.add(threading.current_thread())
            buffer[:] = value
            yield buffer

    async def main():
        st.write(tmp_path, documents(), dtype="uint16")

    before = set(threading.enumerate())
    asyncio.run(main())
    assert threads == {threading.current_thread()}
    assert set(threading.enumerate()) <= before
    assert documents_of(st.open_corpus(tmp_path)) == [[0, 0], [1, 1], [2, 2]]


def test_wide_ids_survive_documents_of_mixed_types(tmp_path):
    big = (1 << 62) + 1
    st.write(tmp_path, [np.uint64([big]), np.int8([3])], dtype="int64")
    assert documents_of(st.open_corpus(tmp_path)) == [[big], [3]]


def test_names_share_a_folder(tmp_path):
    st.write(tmp_path, [[1, 2]], dtype="uint16")
    st.write(tmp_path, [[3]], dtype="uint16", name="val")
    st.write(tmp_path, [[4]], dtype="uint16", name="train_2")
    assert documents_of(st.open_corpus(tmp_path, split="val")) == [[3]]
    assert documents_of(st.open_corpus(tmp_path, split="train")) == [[1, 2], [4]]


def test_a_corpus_is_copied_with_its_documents_and_mask_but_never_onto_itself(tmp_path):
    st.write(tmp_path / "a", [([1, 2, 3], [0, 1, 1]), ([], []), ([4, 5], [0, 1])], dtype="int64")
    source = st.open_corpus(tmp_path / "a")
    st.write(tmp_path / "b", source[1:], dtype="uint8", shard_tokens=2)
    copy = st.open_corpus(tmp_path / "b")
    assert (documents_of(copy), mask_of(copy)) == ([[2, 3], [], [4, 5]], [1, 1, 0, 1])
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(ValueError, match="being copied"):
        st.write(tmp_path / "link", source, dtype="uint8", overwrite=True)


@pytest.mark.parametrize(
    ("documents", "error", "message"),
    [
        ([[1] * 4, [1] * 4, [70_000]], st.DataError, "Document 2 holds the id 70000"),
        (np.array([1] * 9 + [65_536]), st.DataError, "Token 9 is the id 65536"),
        ([[1, -100]], st.DataError, "-100, which is not a token id"),
        (np.array([1, -100]), st.DataError, "never negative"),
        ([[1.0, 2.0]], st.DataError, "float64"),
        (np.ones(3, np.float32), st.DataError, "float32"),
        ([[True]], st.DataError, "bool"),
        ([[1 << 70]], st.DataError, "fit in int64"),
        ([([1, 2], [1])], st.DataError, "rows of other lengths"),
        ([([1, 2], [2, 1])], st.DataError, "neither a mask"),
        ([([1], [1]), [2]], st.DataError, "Document 1 .* a mask, or none"),
        ([[2], ([1], [1])], st.DataError, "Document 1 .* a mask, or none"),
        ([[], []], st.DataError, "no tokens"),
        (["some text"], TypeError, "For text"),
        ([[[1, 2], [3, 4]]], TypeError, "one dimension"),
        (iter([1, 2]), TypeError, "flat array"),
        ("train.bin", TypeError, "lists of ids, dicts or an array"),
    ],
)
def test_bad_documents_are_refused_and_leave_nothing(tmp_path, documents, error, message):
    with pytest.raises(error, match=message):
        st.write(tmp_path, documents, dtype="uint16", shard_tokens=4)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "bad", [{"dtype": "float32"}, {"name": "../x"}, {"shard_tokens": 0}, {"eos_id": 65_536}]
)
def test_bad_arguments_are_refused_by_name(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        st.write(tmp_path / "out", [[1]], **{"dtype": "uint16"} | bad)
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_written_is_a_storage_error(tmp_path, s3):
    def buckets():
        return [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]]

    before = buckets()  # Other tests share the server.
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file" / "out", "s3://no-such-bucket/out"):
        with pytest.raises(st.StorageError):
            st.write(folder, [[1]], dtype="uint8", storage_options=s3.storage_options)
    assert buckets() == before
    assert s3.bucket in before and "no-such-bucket" not in before


def test_a_bare_pair_of_tokens_and_mask_is_not_taken_for_two_documents(tmp_path):
    with pytest.raises(TypeError, match="stored as tokens"):
        st.write(tmp_path, ([5, 6, 7], [0, 1, 1]), dtype="uint16")
    st.write(tmp_path, (([5, 6], [0, 1]), ([7, 8], [1, 1])), dtype="uint16")
    assert st.open_corpus(tmp_path).read(0, 4).tolist() == [5, 6, 7, 8]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("num_tokens", [10, 5_000_000])
def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path, monkeypatch, num_tokens):
    real_open = aiofiles.open
    monkeypatch.setattr(aiofiles, "open", lambda path, mode: real_open("/dev/full", mode))
    with pytest.raises(st.StreamtokError, match="No space left"):
        st.write(tmp_path, np.ones(num_tokens, np.uint8), dtype="uint8")
    assert list(tmp_path.iterdir()) == []


def test_an_array_that_looks_padded_is_written_only_on_request(tmp_path):
    rows = np.random.default_rng(0).integers(1, 500, (64, 40))
    rows[np.arange(40) >= np.arange(64)[:, None] % 30 + 5] = 0
    with pytest.raises(st.DataError, match="look padded with the id 0"):
        st.write(tmp_path, rows, dtype="uint16")
    st.write(tmp_path, rows, dtype="uint16", mask=False)
    assert documents_of(st.open_corpus(tmp_path)) == rows.tolist()
