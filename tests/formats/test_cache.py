"""Files that are decoded into the cache."""

import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamtok as st
from streamtok.formats.support import decoding
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused
from tests.support.http_server import HttpServer

DOCS = w.documents(dtype="int32")


@pytest.fixture
def source(tmp_path):
    return w.table(tmp_path / "data" / "a.parquet", {"input_ids": DOCS})


def entries(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


def test_ranks_that_start_together_decode_once_and_say_so(source, tmp_path, caplog):
    caplog.set_level(logging.INFO, "streamtok")
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: assert_holds(source, DOCS, cache_dir=tmp_path / "c"), range(4)))
    assert caplog.text.count("into the cache") == len(entries(tmp_path / "c")) == 1


@pytest.mark.parametrize("validator", ["ETag", None])
def test_a_changed_source_is_decoded_again(tmp_path, validator):
    with HttpServer(tmp_path, validator=validator) as server:
        for docs in (DOCS, [doc[::-1] for doc in DOCS]):
            path = w.table(tmp_path / "a.arrow", {"input_ids": docs})
            assert_holds(path, docs)
            assert_holds(f"{server.endpoint}/a.arrow", docs)


def test_a_checkpoint_knows_the_data_wherever_it_and_the_cache_lie(source, tmp_path):
    moved = shutil.copytree(source.parent, tmp_path / "moved")
    here = st.open_corpus(source, cache_dir=tmp_path / "one")
    assert here.fingerprint == st.open_corpus(moved, cache_dir=tmp_path / "two").fingerprint
    assert here.shards[0].url == str(source)


def test_a_cache_inside_the_data_is_not_taken_for_shards(source):
    for _ in range(2):
        assert_holds(source.parent, DOCS, cache_dir=source.parent / "cache")


def test_a_failed_write_is_a_clear_error_and_leaves_nothing(source, tmp_path):
    # A limit on file sizes fails a write part-way, as a full disk does.
    script = (
        "import resource, sys, streamtok as st\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))\n"
        "st.open_corpus(sys.argv[1], cache_dir=sys.argv[2])"
    )
    command = [sys.executable, "-B", "-c", script, source, tmp_path / "c"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "StorageError: Could not write to the cache" in result.stderr
    assert entries(tmp_path / "c") == []
    assert_holds(source, DOCS, cache_dir=tmp_path / "c")


def test_a_storage_failure_while_decoding_is_not_blamed_on_the_data(source, tmp_path, monkeypatch):
    write = decoding._write

    def write_once_the_source_is_gone(*arguments):
        source.unlink()
        write(*arguments)

    monkeypatch.setattr(decoding, "_write", write_once_the_source_is_gone)
    with pytest.raises(st.StorageError, match="Could not read"):
        st.open_corpus(source, cache_dir=tmp_path / "c")
    assert entries(tmp_path / "c") == []


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: w.cut(path, 4)])
def test_a_spoiled_copy_is_refused(source, tmp_path, spoil):
    st.open_corpus(source, cache_dir=tmp_path / "c")
    spoil(entries(tmp_path / "c")[0] / "tokens")
    assert_refused(source, "Delete that folder", cache_dir=tmp_path / "c")


@pytest.mark.parametrize(
    ("module", "extra", "codec"),
    [("pyarrow", "arrow", None), ("zstandard", "zstd", "zstd"), ("cramjam", "mds", "br")],
)
def test_a_missing_extra_is_named(source, tmp_path, monkeypatch, module, extra, codec):
    if codec:
        source = w.mds(tmp_path / "m", [{"tokens": DOCS}], {"tokens": "ndarray"}, compression=codec)
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(source, rf"pip install 'streamtok\[{extra}\]'")
