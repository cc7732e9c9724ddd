"""`keep_bytes` spares the store every later epoch, whatever the format, and keeps nothing bad."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.formats import writers as w
from tests.support.http_server import HttpServer

DOCS = w.documents(lengths=[500] * 100)
TEXTS = [b"x" * (n % 7) for n in range(len(DOCS))]
GOLDEN = Path(__file__).parents[1] / "prepare" / "writer"
MANIFEST = "train.streamtok.json"


def written(folder, docs=DOCS):
    st.write(folder, docs, dtype="uint16")
    return folder / MANIFEST


def mds(folder, columns, **options):
    encodings = {name: "str" if name == "text" else "ndarray" for name in columns}
    return w.mds(folder, [columns], encodings, **options) / "index.json"


FORMATS = {
    "written": written,
    "manifest 1": lambda at: shutil.copytree(GOLDEN / "golden_1", at / "g") / MANIFEST,
    "manifest 2": lambda at: shutil.copytree(GOLDEN / "golden_2", at / "g") / MANIFEST,
    "raw": lambda at: w.raw(at / "a.bin", DOCS),
    "npy": lambda at: w.npy(at / "a.npy", DOCS),
    "llmc": lambda at: w.llmc(at / "a.bin", DOCS),
    "litpkds": lambda at: w.litpkds(at / "a.bin", DOCS),
    "megatron": lambda at: w.megatron(at / "a", DOCS),
    "dolma": lambda at: w.dolma(at / "a.npy", DOCS),
    "datatrove": lambda at: w.datatrove(at / "a.ds", DOCS),
    "litdata": lambda at: w.litdata(at, [DOCS]) / "index.json",
    "mds": lambda at: mds(at, {"tokens": DOCS}),
    "mds with text": lambda at: mds(at, {"tokens": DOCS, "text": TEXTS}),
    "compressed": lambda at: mds(at, {"tokens": DOCS}, compression="zstd"),
    "parquet": lambda at: w.table(at / "a.parquet", {"input_ids": DOCS}),
    "arrow": lambda at: w.table(at / "a.arrow", {"input_ids": DOCS}),
}


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data").mkdir()
    with HttpServer(tmp_path / "data") as server:
        yield server


def open_kept(server, path, **options):
    url = f"{server.endpoint}/{path.relative_to(server.folder)}"
    return st.open_corpus(url, keep_bytes=10**8, cache_dir=server.folder.parent / "c", **options)


def epoch(corpus):
    rows = st.windows(corpus, min(100, corpus.num_tokens // 8))
    batches = st.Pipeline(rows, 64, output="numpy", last_batch="pad")
    return [[array.tobytes() for array in batch.values()] for batch in batches]


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_epoch_asks_the_store_for_nothing(server, format):
    path = FORMATS[format](server.folder)
    options = {"dtype": "uint16"} if format in ("raw", "dolma") else {}
    corpus, expected = open_kept(server, path, **options), epoch(st.open_corpus(path, **options))
    assert epoch(corpus) == expected
    server.requests.clear()
    assert epoch(corpus) == expected
    assert server.requests == []


@pytest.mark.parametrize("name", ["train_00000.bin", "train_00000.crc", "train_00000.idx"])
def test_bytes_that_failed_their_checksum_are_not_kept(server, name):
    manifest = written(server.folder)
    whole = (path := server.folder / name).read_bytes()

    def read():
        corpus = open_kept(server, manifest)
        return epoch(corpus), corpus.document_lengths().tolist()

    expected = epoch(st.open_corpus(manifest)), [*map(len, DOCS)]
    w.overwrite(path, 60, bytes([whole[60] ^ 1]))
    with pytest.raises(st.DataError, match="checksum"):
        read()
    # Whoever looks next must go to the store.
    server.requests.clear()
    path.write_bytes(whole)
    assert read() == expected
    assert any(name in str(getattr(request, "path", request)) for request in server.requests)


def test_a_block_that_was_damaged_on_its_way_is_fetched_again(server):
    manifest = written(server.folder, w.documents(lengths=[5000] * 200))
    corpus, spoilt = open_kept(server, manifest), []

    def spoil_once(request, status, headers, body):
        if request.path.endswith(".bin") and not spoilt:
            spoilt.append(body := bytes(body)[::-1])
        return status, headers, body

    server.tamper = spoil_once
    assert epoch(corpus) == epoch(st.open_corpus(manifest))
    assert spoilt


def test_a_corpus_written_again_is_not_served_from_the_old_copy(server):
    for docs in DOCS, DOCS[::-1]:
        shutil.rmtree(server.folder)
        corpus = open_kept(server, written(server.folder, docs))
        np.testing.assert_array_equal(corpus.read(0, corpus.num_tokens), w.joined(docs))


def test_flipped_bits_in_the_kept_copy_change_no_row(server):
    corpus, generator = open_kept(server, written(server.folder)), random.Random(1)
    expected = epoch(corpus)
    files = sorted(server.folder.parent.glob("c/blocks-*/*"))
    assert len(files) >= 3
    for path in files:
        size = path.stat().st_size
        for first in size - 4, 0:  # In the checksums, then anywhere.
            offset = generator.randrange(first, size)
            w.overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1 << offset % 8]))
            assert epoch(corpus) == expected


def test_a_manifest_that_was_damaged_on_its_way_is_not_kept(server):
    manifest = written(server.folder)

    def spoil(request, status, headers, body):
        return status, headers, bytes(body).replace(b'"shards"', b'"shardz"')

    tamper, server.tamper = server.tamper, spoil
    with pytest.raises(st.DataError):
        open_kept(server, manifest)
    server.tamper = tamper
    assert epoch(open_kept(server, manifest)) == epoch(st.open_corpus(manifest))
