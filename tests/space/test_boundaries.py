"""Finding documents: indexes, scans, slices and the cache."""

import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import streamtok as st
from tests.rows import reference
from tests.rows.reference import EOS, batches, in_memory, listed, write_raw


def open_raw(folder, cache):
    return st.open_corpus(folder, dtype="uint32", eos_id=EOS, cache_dir=cache)


def test_only_files_that_record_documents_know_their_number(tmp_path, documents):
    st.write(tmp_path / "indexed", [[], *documents, []], dtype="uint32", shard_tokens=500)
    raw = write_raw(tmp_path / "raw", documents)

    assert st.open_corpus(tmp_path / "indexed").num_documents == len(documents) + 2
    assert open_raw(raw, None).num_documents is None
    assert open_raw([tmp_path / "indexed", raw], None).num_documents is None
    with pytest.raises(st.DataError, match=r"part_0\.bin does not record"):
        st.open_corpus([tmp_path / "indexed", raw], dtype="uint32").document_lengths()


@pytest.mark.parametrize("indexed", [False, True])
def test_every_slice_has_the_documents_that_it_overlaps(tmp_path, indexed):
    documents = reference.counting_documents([3, 1, 4, 2])
    st.write(tmp_path, documents, dtype="uint16", shard_tokens=5)
    corpus = st.open_corpus(tmp_path) if indexed else in_memory(documents)

    for start in range(11):
        for stop in range(start, 11):
            edges = np.unique(np.clip([0, 3, 4, 8, 10], start, stop))
            assert corpus[start:stop].document_lengths().tolist() == np.diff(edges).tolist()
            if indexed and stop > start:
                assert corpus[start:stop].num_documents == len(edges) - 1


def test_two_halves_of_a_corpus_share_out_its_empty_documents(tmp_path):
    st.write(tmp_path, [[], [5, 6], [], [], [7, 8], []], dtype="uint16")
    corpus = st.open_corpus(tmp_path)

    assert corpus[:2].document_lengths().tolist() == [0, 2, 0, 0]
    assert corpus[2:].document_lengths().tolist() == [2, 0]


def test_a_large_uneven_index_gives_the_same_rows_as_a_scan(tmp_path):
    lengths = np.r_[np.full(150_000, 2), np.full(50, 4000), np.arange(150_000) % 3 + 1]
    tokens = np.arange(10, 10 + lengths.sum(), dtype=np.uint32)
    tokens[np.cumsum(lengths) - 1] = EOS
    scanned = st.open_corpus(tokens, eos_id=EOS)
    st.write(tmp_path, scanned, dtype="uint32")
    indexed = st.open_corpus(tmp_path)

    assert indexed.num_documents == len(lengths)
    assert [len(ends) for ends in indexed.document_ends()] == [1 << 18, len(lengths) - (1 << 18)]
    np.testing.assert_array_equal(indexed.document_lengths(), lengths)
    assert st.documents(indexed, 4000, pad_id=0).counts.pairs == (lengths - 1).sum()
    for stride in 64, 20_011:
        views = [
            st.windows(c[5:], 64, stride=stride, document_masks=True) for c in (indexed, scanned)
        ]
        for ours, expected in zip(*(batches(view, 4096) for view in views), strict=True):
            np.testing.assert_equal(ours, expected)


def test_a_scan_streams_and_finds_separators_at_the_edges_of_its_reads(tmp_path):
    size, edge = 70 << 20, 16 << 20
    separators = [edge - 1, edge, edge + 1, 2 * edge, size - 1]
    with open(tmp_path / "sparse.bin", "wb") as file:
        for offset in separators:
            file.seek(offset)
            file.write(bytes([EOS]))
    corpus = st.open_corpus(tmp_path / "sparse.bin", dtype="uint8", eos_id=EOS)

    tracemalloc.start()
    lengths = corpus.document_lengths()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert lengths.tolist() == [b - a for a, b in pairwise([-1, *separators])]
    assert peak < size


def test_a_separator_that_never_occurs_is_warned_of(caplog):
    assert st.open_corpus(np.arange(10, 99), eos_id=EOS).document_lengths().tolist() == [89]
    assert "one document" in caplog.text


def test_masked_windows_and_arrays_need_no_disk(tmp_path, documents):
    cache = tmp_path / "cache"
    corpus = open_raw(write_raw(tmp_path / "raw", documents), cache)

    assert batches(st.windows(corpus, 16, document_masks=True), 8)
    assert batches(st.packed(in_memory(documents, cache_dir=cache), 16, pad_id=0), 8)
    assert not cache.exists()


def test_ranks_that_start_together_scan_and_plan_once(tmp_path, documents):
    script = """
import logging, sys, streamtok as st
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
corpus = st.open_corpus(sys.argv[1], dtype="uint32", eos_id=2, cache_dir=sys.argv[2])
print(len(st.packed(corpus, 16, pad_id=0)))
"""
    command = [sys.executable, "-c", script, write_raw(tmp_path / "raw", documents), tmp_path / "c"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    printed = [rank.communicate(timeout=60)[0] for rank in ranks]

    expected = len(st.packed(in_memory(documents), 16, pad_id=0))
    assert [text.split()[-1] for text in printed] == [str(expected)] * 3
    assert "".join(printed).count("Finding") == "".join(printed).count("Planning") == 1


def test_a_change_that_the_fingerprint_misses_is_not_served_from_the_cache(tmp_path):
    tokens, path = np.arange(10, 1_000_010, dtype=np.uint32), tmp_path / "train.bin"
    found = []
    for when, separator in enumerate([50_000, 50_007]):
        np.where(tokens == separator, EOS, tokens).astype(np.uint32).tofile(path)
        os.utime(path, (when, when))
        corpus = open_raw(path, tmp_path / "cache")
        rows = st.documents(corpus, 100_000, pad_id=0, overflow="drop")
        found.append((corpus.fingerprint, corpus.document_lengths()[0], rows.counts.pairs))

    assert found == [(found[0][0], 49_991, 49_990), (found[0][0], 49_998, 49_997)]


def test_a_changed_index_is_not_served_from_the_cache(tmp_path):
    st.write(tmp_path / "a", [[5, 6, 7, 8], [9, 10]], dtype="uint16")
    st.write(tmp_path / "b", [[5, 6], [7, 8, 9, 10]], dtype="uint16")
    (tokens,) = (tmp_path / "a").glob("*.bin")
    for name in ("train.streamtok.json", "train_00000.crc"):
        (tmp_path / "a" / name).unlink()

    def first_row():
        return listed(batches(st.documents(st.open_corpus(tokens), 8, pad_id=0), 1))[0]["inputs"]

    assert first_row() == [5, 6, 7]
    os.replace(next((tmp_path / "b").glob("*.idx")), tokens.with_suffix(".idx"))
    assert first_row() == [5]


@pytest.mark.parametrize("on_disk", [False, True])
def test_rows_pickle_without_their_tables_and_make_them_again(tmp_path, documents, on_disk):
    cache, documents = tmp_path / "cache", documents * 20  # Their tables are far over the bound.
    raw = write_raw(tmp_path / "raw", documents)
    corpus = open_raw(raw, cache) if on_disk else in_memory(documents)
    rows = st.packed(corpus, 16, pad_id=0)
    expected = listed(batches(rows, 8))

    pickled = pickle.dumps(rows)
    shutil.rmtree(cache, ignore_errors=True)

    assert len(pickled) < len(pickle.dumps(corpus)) + 1500
    assert listed(batches(pickle.loads(pickled), 8)) == expected


def test_what_is_left_of_a_selection_in_memory_survives_a_pickle(documents):
    rows = st.packed(in_memory(documents).select([("length", ">", 5)]), 16, pad_id=0)
    with st.Pipeline(rows, 2, output="numpy") as pipeline:
        next(iter(pipeline))
        left = st.packed(st.unseen(rows, pipeline.state_dict()).corpus, 8, pad_id=0)

    assert listed(batches(pickle.loads(pickle.dumps(left)), 4)) == listed(batches(left, 4))


@pytest.mark.parametrize("table", ["ends", "pieces", "rows", "summary"])
def test_a_cached_table_that_was_cut_short_is_built_again(tmp_path, documents, table):
    corpus = open_raw(write_raw(tmp_path / "raw", documents), tmp_path / "cache")
    expected = listed(batches(st.packed(corpus, 16, pad_id=0), 8))
    (path,) = (tmp_path / "cache").glob(f"*/{table}")
    os.truncate(path, path.stat().st_size - 8)

    assert corpus.document_lengths().sum() == corpus.num_tokens
    assert listed(batches(st.packed(corpus, 16, pad_id=0), 8)) == expected
