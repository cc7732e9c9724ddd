import errno
import io
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import aiofiles.threadpool
import numpy as np
import pytest

import streamtok as st
from tests.prepare.writer.helpers import (
    Killed,
    contents,
    documents_of,
    interrupt_at,
    kill_at,
    names_in,
    seen,
)

OLD = [[1, 2], [3, 4], [5, 6]]
NEW = [[7, 8], [9]]
SMALL = {"dtype": "uint16", "shard_tokens": 2}


def failing(error):
    # Long enough that shards are stored before the failure.
    yield from [np.zeros(1 << 20, np.uint8)] * 3
    raise error


def test_existing_data_is_replaced_only_on_request_and_only_by_a_whole_corpus(place):
    folder, options = place
    st.write(folder, OLD, **SMALL, **options)
    before = names_in(folder, options)
    with pytest.raises(st.DataError, match="overwrite=True"):
        st.write(folder, NEW, **SMALL, **options)
    with pytest.raises(ZeroDivisionError):
        st.write(folder, failing(ZeroDivisionError), overwrite=True, **SMALL, **options)
    assert documents_of(st.open_corpus(folder, **options)) == OLD
    assert names_in(folder, options) == before

    st.write(folder, NEW, overwrite=True, **SMALL, **options)
    assert documents_of(st.open_corpus(folder, **options)) == NEW
    assert names_in(folder, options) == before[:-3]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("old", [None, OLD])
def test_a_file_that_no_manifest_lists_is_never_replaced_or_removed(tmp_path, old, overwrite):
    if old:
        st.write(tmp_path, old, **SMALL)
    for name in ("train_20240101.bin", "train_00003.bin" if old else "train_00000.bin"):
        (tmp_path / name).write_bytes(b"theirs")
        before = contents(tmp_path)
        with pytest.raises(st.DataError, match=f"already holds {name}.*no manifest lists"):
            st.write(tmp_path, NEW, overwrite=overwrite, **SMALL)
        assert contents(tmp_path) == before
        (tmp_path / name).unlink()


def test_overwriting_spares_other_names_and_mends_a_damaged_manifest(tmp_path):
    st.write(tmp_path, OLD, **SMALL)
    st.write(tmp_path, [[0]], name="train_20240101", **SMALL)
    (tmp_path / "train.streamtok.json").write_text("{")
    with pytest.raises(st.DataError, match="overwrite=True"):
        st.write(tmp_path, NEW, **SMALL)
    st.write(tmp_path, NEW, overwrite=True, **SMALL)
    assert documents_of(st.open_corpus(tmp_path)) == [*NEW, [0]]


def test_ctrl_c_leaves_nothing(place):
    folder, options = place
    with pytest.raises(KeyboardInterrupt):
        st.write(folder, failing(KeyboardInterrupt), **SMALL, **options)
    assert names_in(folder, options) == []


def test_ctrl_c_in_any_wait_for_the_disk_stops_the_write_and_its_threads(tmp_path, monkeypatch):
    real_result, caller, threads = Future.result, threading.current_thread(), threading.enumerate()

    def result(future, timeout=None):
        if threading.current_thread() is caller and next(waits) == step:
            raise KeyboardInterrupt
        return real_result(future, timeout)

    monkeypatch.setattr(Future, "result", result)
    for step in itertools.count():
        waits = itertools.count()
        try:
            st.write(tmp_path, [[1]], **SMALL)
            break
        except KeyboardInterrupt:
            assert not any(tmp_path.iterdir()), step
            assert {*threading.enumerate()} <= {*threads}
    assert step > 10


def test_a_file_that_cannot_grow_is_a_clear_error_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(st.StorageError, match=r"train_00000\.bin: .*File too large"):
            st.write(tmp_path, np.zeros(1 << 21, np.uint8), dtype="uint8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("room", [3000, 25_000, 41_000])
def test_a_write_that_fills_the_disk_gives_all_its_room_back(tmp_path, monkeypatch, room):
    class OnSmallDisk(io.FileIO):
        def write(self, data):
            free = room - sum(map(len, contents(tmp_path).values()))
            if not free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:free])

    def open_file(path, mode="r", *arguments, **options):
        if mode == "wb":
            return io.BufferedWriter(OnSmallDisk(path, "w"))
        return open(path, mode, *arguments, **options)

    st.write(tmp_path, OLD, **SMALL)
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "open", open_file)
    monkeypatch.setattr(aiofiles.threadpool, "sync_open", open_file)
    tokens = np.ones(50_000, np.uint8)
    with pytest.raises(st.StorageError, match="No space left"):
        st.write(tmp_path, tokens, dtype="uint8", shard_tokens=20_000, overwrite=True)
    assert contents(tmp_path) == before


KILLED_WRITE = """
import os, sys, numpy as np, streamtok as st
def documents():
    yield from [np.zeros(1 << 20, np.uint8)] * 3
    os.kill(os.getpid(), 9)
st.write(sys.argv[1], documents(), dtype="uint8", shard_tokens=1 << 20)
"""


def test_a_killed_write_never_opens_and_can_be_redone(place, s3):
    folder, options = place
    command = [sys.executable, "-c", KILLED_WRITE, folder]
    assert subprocess.run(command, env=os.environ | s3.environment).returncode == -signal.SIGKILL
    assert any(name.endswith("train_00000.idx") for name in names_in(folder, options))
    st.write(folder, [[2]], dtype="uint8", name="web", **options)
    with pytest.raises(st.DataError, match="interrupted"):
        st.open_corpus(folder, **options)
    with pytest.raises(st.DataError, match="No file matches"):
        st.open_corpus(f"{folder}/train*.bin", dtype="uint8", **options)
    st.write(folder, [[1]], dtype="uint8", **options)
    assert documents_of(st.open_corpus(folder, **options)) == [[1], [2]]
    assert len(names_in(folder, options)) == 8


@pytest.mark.parametrize("stop", [kill_at, interrupt_at])
@pytest.mark.parametrize("old", [None, OLD])
def test_stopping_at_any_step_shows_old_data_new_data_or_an_error_and_loses_neither(
    tmp_path, old, stop
):
    for step in itertools.count():
        folder = tmp_path / str(step)
        if old:
            st.write(folder, old, **SMALL)
        with pytest.MonkeyPatch.context() as patch:
            stop(step, patch)
            try:
                st.write(folder, NEW, overwrite=True, **SMALL)
                break
            except (Killed, KeyboardInterrupt):
                pass
        before = seen(folder)
        assert before == seen(folder / "*.bin") in (old, NEW, None)
        assert before in (old, NEW) or stop is kill_at
        try:
            st.write(folder, [[0]], **SMALL)
        except st.DataError:
            assert seen(folder) in ([before] if before else [old or NEW, NEW])
        else:
            assert (old, seen(folder)) == (None, [[0]])
    assert step > 5
