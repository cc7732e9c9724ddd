"""A writer may stop just before any step, and go on when others have done what they like."""

import asyncio
import itertools
import secrets

import numpy as np
import pytest
import s3fs

import streamtok as st
from streamtok.prepare.writer.folders import open_folder
from tests.prepare.writer.helpers import (
    Killed,
    before_each_step,
    every_step,
    kill_before,
    names_in,
    seen,
)
from tests.prepare.writer.test_jobs import run
from tests.prepare.writer.test_rivals import SMALL, succeeds

# The stalled writer has a shard to remove, whose name the next one uses again.
OLD, STALLED, NEXT = [[1, 2]] * 2, [[3, 4]], [[5, 6]] * 2
REPLACING = {"dtype": "uint16", "overwrite": True}


def is_shared(method, name):
    """Whether another write could use the same name."""
    return not name.startswith(".")


@pytest.fixture(params=["local", "memory", "s3"])
def store(request, tmp_path):
    """A maker of new folders, the options that reach them, and the steps to stall at.

    `memory://` runs the code of a bucket, fast enough to try every step.
    """
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return s3.new_prefix, {"storage_options": s3.storage_options}, is_shared
    root = tmp_path if request.param == "local" else "memory://stalls"
    return lambda: f"{root}/{secrets.token_hex(4)}", {}, every_step


def stalled(write, step, meanwhile, counts):
    """Call `meanwhile` before one step of `write`. Return both results, or None if it is past."""
    results = []

    def act(now):
        if now == step:
            results.append(meanwhile())

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(act, patch, counts)
        result = write()
    return (result, *results) if results else None


def error_of(write, *arguments, **options):
    try:
        write(*arguments, **options)
    except st.StreamtokError as error:
        return str(error)
    return None


def test_a_writer_that_stalls_through_an_overwrite_harms_none_of_its_files(store):
    new_folder, options, counts = store
    for step in itertools.count():
        folder = new_folder()
        st.write(folder, OLD, **SMALL, **options)

        def write(documents, folder=folder):
            return error_of(st.write, folder, documents, overwrite=True, **SMALL, **options)

        errors = stalled(lambda: write(STALLED), step, lambda: write(NEXT), counts)
        if errors is None:
            break
        first_error, next_error = errors
        if next_error:  # Only in a bucket, where a removal cannot be stopped.
            assert "://" in folder and "began to remove train_00001" in next_error, step
            assert (first_error, seen(folder, **options)) == (None, STALLED), step
            assert write(NEXT) is None
        assert seen(folder, **options) == NEXT, step
        assert len(names_in(folder, options)) == 7, step
    assert step > 8


@pytest.mark.parametrize("store", ["local", "memory"], indirect=True)
def test_a_job_that_stalls_never_removes_a_split_that_was_written_since(store):
    new_folder, _, counts = store
    for step in itertools.count():
        folder = new_folder()
        run(folder, {"train": [[1]], "val": [[2]]})
        errors = stalled(
            lambda folder=folder: error_of(run, folder, {"train": [[3]]}, seed=1, overwrite=True),
            step,
            lambda folder=folder: error_of(st.write, folder, [[4]], name="val", **REPLACING),
            counts,
        )
        if errors is None:
            break
        assert not all(errors), step
        assert seen(folder, split="train") == ([[1]] if errors[0] else [[3]]), step
        assert seen(folder, split="val") == (None if errors[1] else [[4]]), step
    assert step > 15


@pytest.mark.parametrize("store", ["local", "memory"], indirect=True)
@pytest.mark.parametrize("killed_before", ["train_00000.idx", "train.streamtok.json"])
def test_a_writer_that_wakes_in_a_swap_that_was_killed_does_not_keep_it_from_being_completed(
    store, killed_before
):
    new_folder, _, _ = store

    def killed_write(folder):
        error_of(st.write, folder, NEXT, **SMALL)  # It is refused, having settled the stalled swap.
        with pytest.MonkeyPatch.context() as patch:
            kill_before("move", killed_before, patch)
            try:
                return succeeds(folder, NEXT, overwrite=True)
            except Killed:
                return True

    for step in itertools.count():
        folder = new_folder()
        st.write(folder, OLD, **SMALL)
        results = stalled(
            lambda folder=folder: succeeds(folder, STALLED, overwrite=True),
            step,
            lambda folder=folder: killed_write(folder),
            is_shared,
        )
        if results is None:
            break
        expected = NEXT if results[1] else STALLED
        assert seen(folder) in (None, expected), step
        assert not succeeds(folder, [[0]])
        assert seen(folder) == expected, step
    assert step > 8


def test_a_first_write_that_gives_up_late_leaves_the_marker_of_the_next(tmp_path):
    def killed_write():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            kill_before("create", ".bin", patch)
            st.write(tmp_path, NEXT, **SMALL)

    st.write(tmp_path, OLD, name="web", **SMALL)
    first_error, _ = stalled(
        lambda: error_of(st.write, tmp_path, [[-1]], **SMALL),
        0,
        killed_write,
        lambda *step: step == ("remove", "train.unfinished"),
    )
    assert "never negative" in first_error
    with pytest.raises(st.DataError, match="interrupted"):
        st.open_corpus(tmp_path)


def test_a_copy_in_parts_that_stalls_before_its_last_request_replaces_nothing(s3, monkeypatch):
    folder, options = s3.new_prefix(), {"storage_options": s3.storage_options}
    monkeypatch.setattr(s3fs.core, "MANAGED_COPY_THRESHOLD", 5 << 20)
    real_call, rivals = s3fs.S3FileSystem._call_s3, []

    def write(token):
        st.write(folder, np.full(6 << 20, token, "u1"), dtype="uint8", overwrite=True, **options)

    async def call(filesystem, method, *arguments, **request):
        is_move = method == "complete_multipart_upload" and ".drafts" not in request["Key"]
        if is_move and not rivals:
            rivals.append(2)
            await asyncio.to_thread(write, 2)
        return await real_call(filesystem, method, *arguments, **request)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    with pytest.raises(st.StorageError, match="Another writer"):
        write(1)
    assert st.open_corpus(folder, **options).read(0, 2).tolist() == [2, 2]


def test_after_a_kill_among_a_buckets_removals_only_those_names_wait_for_the_user(caplog):
    folder = f"memory://stalls/{secrets.token_hex(4)}"
    st.write(folder, OLD, **SMALL)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("remove", "train_00001.idx", patch)
        st.write(folder, STALLED, overwrite=True, **SMALL)
    st.write(folder, STALLED, overwrite=True, **SMALL)
    (notice,) = [name for name in names_in(folder, {}) if name.startswith(".")]
    assert notice in caplog.text
    with pytest.raises(st.StorageError, match=f"delete .*{notice}"):
        st.write(folder, NEXT, overwrite=True, **SMALL)
    assert seen(folder) == STALLED
    open_folder(folder, None).remove(notice)
    st.write(folder, NEXT, overwrite=True, **SMALL)
    assert seen(folder) == NEXT
