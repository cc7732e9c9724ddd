"""A writer may stop just before any step, and go on when others have done what they like."""

import itertools
import secrets

import pytest

import streamtok as st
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

pytestmark = pytest.mark.usefixtures("impatient")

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
    for step in itertools.count(1):  # Before its first step it has not begun.
        folder = new_folder()
        st.write(folder, OLD, **SMALL, **options)

        def write(documents, folder=folder):
            return error_of(st.write, folder, documents, overwrite=True, **SMALL, **options)

        errors = stalled(lambda: write(STALLED), step, lambda: write(NEXT), counts)
        if errors is None:
            break
        first_error, next_error = errors
        if next_error:
            assert ".train.lock is the lock" in next_error, step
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
@pytest.mark.parametrize("killed_before", ["train_00000.idx", "train_00001.crc"])
def test_a_writer_that_wakes_in_a_swap_that_was_killed_does_not_keep_it_from_being_completed(
    store, killed_before
):
    new_folder, _, _ = store

    def killed_write(folder):
        with pytest.MonkeyPatch.context() as patch:
            kill_before("move", killed_before, patch)
            try:
                return succeeds(folder, NEXT, overwrite=True)
            except Killed:
                return True

    for step in itertools.count(1):  # Before its first step it has not begun.
        folder = new_folder()
        st.write(folder, OLD, **SMALL)
        results = stalled(
            lambda folder=folder: succeeds(folder, STALLED, overwrite=True),
            step,
            lambda folder=folder: killed_write(folder),
            every_step,
        )
        if results is None:
            break
        expected = NEXT if results[1] else STALLED
        assert seen(folder) in (None, expected), step
        assert not succeeds(folder, [[0]])
        assert seen(folder) == expected, step
    assert step > 8


def test_a_first_write_that_gives_up_late_leaves_the_marker_of_the_next(tmp_path):
    def documents():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            kill_before("create", ".bin", patch)
            st.write(tmp_path, NEXT, **SMALL)
        yield [-1]

    st.write(tmp_path, OLD, name="web", **SMALL)
    assert "not a token id" in error_of(st.write, tmp_path, documents(), **SMALL)
    with pytest.raises(st.DataError, match="interrupted"):
        st.open_corpus(tmp_path)


def test_a_kill_among_a_buckets_removals_is_mended_by_the_next_write():
    folder = f"memory://stalls/{secrets.token_hex(4)}"
    st.write(folder, OLD, **SMALL)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("remove", "train_00001.idx", patch)
        st.write(folder, STALLED, overwrite=True, **SMALL)
    st.write(folder, NEXT, overwrite=True, **SMALL)
    assert (seen(folder), len(names_in(folder, {}))) == (NEXT, 7)


def test_a_write_of_a_later_split_first_completes_the_swap_of_all(tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_before("move", "train_00000.idx", patch)
        run(tmp_path, {"train": [[1]], "val": [[2]]})
    st.write(tmp_path, [[4]], name="val", **REPLACING)
    assert [seen(tmp_path, split=name) for name in ("train", "val")] == [[[1]], [[4]]]
