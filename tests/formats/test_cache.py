"""Files that are decoded into the cache."""

import errno
import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamtok as st
from streamtok.concurrency import in_thread
from streamtok.formats import OpenOptions, Probe
from streamtok.formats.support import decoding
from streamtok.space import tables
from streamtok.storage import Listing, with_session
from tests.formats import writers as w
from tests.formats.checks import assert_holds, assert_refused
from tests.support.http_server import HttpServer

DOCS = w.documents(dtype="int32")


@pytest.fixture
def source(tmp_path):
    return w.table(tmp_path / "data" / "a.parquet", {"input_ids": DOCS})


def entries(cache):
    return [path for path in cache.iterdir() if path.is_dir()]


def open_files_below(cache):
    """Even those with no name. Locks lie beside the entries."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    paths = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [path for path in paths if cache in Path(path).parents[1:]]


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


def rewrite(path, write):
    """Write a file again, keeping its inode, its size and its time."""
    before = path.stat()
    write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)


@pytest.mark.parametrize(("num_rows", "rows_in_group"), [(10, 10), (1500, 1)])
def test_a_table_rewritten_with_the_same_size_and_time_is_decoded_again(
    tmp_path, num_rows, rows_in_group
):
    rows = np.ones((num_rows, 200), np.int32)

    def write(path):
        table = pa.table({"input_ids": list(rows)})
        pq.write_table(table, path, rows_in_group, compression="none", use_dictionary=False)

    write(path := tmp_path / "a.parquet")
    assert st.open_corpus(path).read(0, rows.size).max() == 1
    rows[num_rows // 7, 100] = 2
    rewrite(path, write)
    assert st.open_corpus(path).read(0, rows.size).max() == 2


def test_raw_tokens_rewritten_with_the_same_size_and_time_are_scanned_again(tmp_path):
    tokens = np.tile(np.arange(100, dtype=np.uint16), 1000)
    tokens.tofile(path := tmp_path / "a.bin")
    assert len(st.open_corpus(path, dtype="uint16", eos_id=99).document_lengths()) == 1000
    tokens[2000] = 99
    rewrite(path, tokens.tofile)
    assert len(st.open_corpus(path, dtype="uint16", eos_id=99).document_lengths()) == 1001


def test_a_mount_that_gives_other_inodes_finds_the_same_cache(source, tmp_path):
    np.concatenate(DOCS).astype(np.uint16).tofile(raw := tmp_path / "a.bin")
    found = []
    for _ in range(2):
        for path, options in [(source, {}), (raw, {"dtype": "uint16", "eos_id": int(DOCS[0][-1])})]:
            os.replace(shutil.copy2(path, tmp_path / "copy"), path)
            st.packed(st.open_corpus(path, cache_dir=tmp_path / "c", **options), 64, pad_id=0)
        found.append(sorted(entries(tmp_path / "c")))
    assert found[0] == found[1] and len(found[0]) == 4


def no_locks_at_all(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [lambda *_: None, no_locks_at_all])
def test_builders_that_no_lock_keeps_apart_all_get_the_right_rows(tmp_path, monkeypatch, flock):
    st.write(tmp_path / "data", [[1] * (2 + n % 30) for n in range(500)], dtype="uint8")

    def count_rows(cache):
        corpus = st.open_corpus(tmp_path / "data", cache_dir=tmp_path / cache)
        return len(st.packed(corpus, 32, pad_id=0))

    expected = count_rows("alone")
    meetings = []
    both = threading.Barrier(2, lambda: meetings.append(1))

    def open_in_step(*arguments):
        both.wait(10)
        return open(*arguments)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as nodes:
        patch.setattr(fcntl, "flock", flock)
        patch.setattr(tables, "open", open_in_step, raising=False)
        assert [*nodes.map(count_rows, "cc")] == [expected] * 2
    assert meetings
    assert count_rows("c") == expected
    assert len(entries(tmp_path / "c")) == 1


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
    build = decoding._build

    async def build_once_the_source_is_gone(*arguments):
        source.unlink()
        await build(*arguments)

    monkeypatch.setattr(decoding, "_build", build_once_the_source_is_gone)
    with pytest.raises(st.StorageError, match="Could not read"):
        st.open_corpus(source, cache_dir=tmp_path / "c")
    assert entries(tmp_path / "c") == []


def test_a_local_file_is_decoded_where_it_lies(source, tmp_path, monkeypatch):
    write, written = decoding._write, []

    def note_what_is_written(*arguments):
        written.extend(open_files_below(tmp_path / "c"))
        write(*arguments)

    monkeypatch.setattr(decoding, "_write", note_what_is_written)
    assert_holds(source, DOCS, cache_dir=tmp_path / "c")
    assert written == []


def test_a_file_that_changes_while_it_is_decoded_is_not_kept(source, tmp_path, monkeypatch):
    write = decoding._write

    def write_then_touch(*arguments):
        write(*arguments)
        os.utime(source, ns=(0, 0))

    monkeypatch.setattr(decoding, "_write", write_then_touch)
    assert_refused(source, "changed after", cache_dir=tmp_path / "c")
    assert entries(tmp_path / "c") == []


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_copy_of_a_remote_file_goes_if_decoding_fails_or_is_cancelled(tmp_path, is_cancelled):
    started, stopped, cache = threading.Event(), threading.Event(), tmp_path / "c"
    (tmp_path / "a").write_bytes(bytes(100))

    def decode(source):
        try:
            assert open_files_below(cache)
            started.set()
            while is_cancelled:
                source.read(1)
            yield 1 / 0
        finally:
            stopped.set()

    async def work(session):
        listing = Listing(session, None)
        (file,) = (await listing.match(f"{server.endpoint}/a")).files
        probe = Probe(listing, [], OpenOptions(cache_dir=cache))
        if not is_cancelled:
            with pytest.raises(st.DataError, match="cannot be decoded"):
                await decoding.decoded(file, "any", None, decode, probe)
            return
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(decoding.decoded, file, "any", None, decode, probe)
            await in_thread(partial(started.wait, 30))
            tasks.cancel_scope.cancel()

    with HttpServer(tmp_path) as server:
        with_session(work)
    assert started.is_set() and stopped.wait(30)
    assert entries(cache) == open_files_below(cache) == []


@pytest.mark.parametrize(
    ("module", "extra", "codec"),
    [("pyarrow", "arrow", None), ("zstandard", "zstd", "zstd"), ("cramjam", "mds", "br")],
)
def test_a_missing_extra_is_named(source, tmp_path, monkeypatch, module, extra, codec):
    if codec:
        source = w.mds(tmp_path / "m", [{"tokens": DOCS}], {"tokens": "ndarray"}, compression=codec)
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(source, rf"pip install 'streamtok\[{extra}\]'")
