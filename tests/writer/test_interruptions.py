import itertools
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import streamtok as st
from streamtok.writer import folders
from tests.writer.helpers import contents, documents_of

OLD = [[1, 2], [3, 4], [5, 6]]
NEW = [[7, 8], [9]]
SMALL = {"dtype": "uint16", "shard_tokens": 2}


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A folder, and the options that reach it."""
    if request.param == "local":
        return str(tmp_path), {}
    s3 = request.getfixturevalue("s3")
    return s3.new_prefix(), {"storage_options": s3.storage_options}


def names_in(folder, options):
    destination = folders.open_folder(folder, options.get("storage_options"))
    return sorted([*destination.files(), *destination.files(".train.new")])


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
    assert names_in(folder, options) == before[:-2]


def test_another_tools_files_are_not_overwritten(tmp_path):
    (tmp_path / "train_00000.bin").write_bytes(b"theirs")
    with pytest.raises(st.DataError, match="already holds"):
        st.write(tmp_path, NEW, **SMALL)
    assert contents(tmp_path) == {"train_00000.bin": b"theirs"}


def test_ctrl_c_leaves_nothing(place):
    folder, options = place
    with pytest.raises(KeyboardInterrupt):
        st.write(folder, failing(KeyboardInterrupt), **SMALL, **options)
    assert names_in(folder, options) == []


def test_a_file_that_cannot_grow_is_a_clear_error_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(st.StorageError, match=r"train_00000\.bin: File too large"):
            st.write(tmp_path, np.zeros(1 << 21, np.uint8), dtype="uint8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {}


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
    assert "train_00000.idx" in names_in(folder, options)
    for source in ("", "/*.bin", "/train_00000.bin", "/train_00000"):
        with pytest.raises(st.DataError, match="interrupted"):
            st.open_corpus(folder + source, dtype="uint8", **options)
    st.write(folder, [[1]], dtype="uint8", **options)
    assert documents_of(st.open_corpus(folder, **options)) == [[1]]


class Killed(BaseException):
    pass


def kill_at(step, patch):
    """From that step on nothing more happens to the folder, not even cleaning up."""
    steps = itertools.count()

    def mortal(real):
        def method(*arguments):
            if next(steps) >= step:
                raise Killed
            return real(*arguments)

        return method

    for name in ("create", "put", "move", "remove"):
        patch.setattr(folders.LocalFolder, name, mortal(getattr(folders.LocalFolder, name)))


@pytest.mark.parametrize("old", [None, OLD])
def test_stopping_at_any_step_shows_old_data_new_data_or_an_error_and_loses_neither(tmp_path, old):
    def seen(source):
        try:
            return documents_of(st.open_corpus(source, dtype="uint16"))
        except st.DataError:
            return None

    for step in itertools.count():
        folder = tmp_path / str(step)
        if old:
            st.write(folder, old, **SMALL)
        with pytest.MonkeyPatch.context() as patch:
            kill_at(step, patch)
            try:
                st.write(folder, NEW, overwrite=True, **SMALL)
                break
            except Killed:
                pass
        assert seen(folder) == seen(folder / "*.bin") in (old, NEW, None)
        try:
            st.write(folder, [[0]], **SMALL)
        except st.DataError:
            assert seen(folder) in (old or NEW, NEW)
        else:
            assert (old, seen(folder)) == (None, [[0]])
    assert step > 5


def test_a_second_writer_of_the_same_name_is_refused_and_harms_nothing(tmp_path):
    def documents():
        yield [1]
        with pytest.raises(st.StorageError, match="Another writer"):
            st.write(tmp_path, NEW, overwrite=True, **SMALL)
        yield [2]

    st.write(tmp_path, documents(), **SMALL)
    assert documents_of(st.open_corpus(tmp_path)) == [[1], [2]]
