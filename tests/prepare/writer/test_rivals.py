"""Writers that meet."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamtok as st
from tests.prepare.writer.helpers import (
    Killed,
    before_each_step,
    contents,
    kill_before,
    names_in,
    seen,
)

OLD, FIRST, SECOND = [[1, 2]] * 3, [[3, 4]] * 2, [[5, 6]]
SMALL = {"dtype": "uint16", "shard_tokens": 2}


def succeeds(folder, documents, **options):
    try:
        st.write(folder, documents, **SMALL, **options)
    except st.StreamtokError:
        return False
    return True


def test_the_writer_that_finishes_second_is_refused(tmp_path):
    def documents():
        yield [1]
        st.write(tmp_path, SECOND, **SMALL)
        yield [2]

    with pytest.raises(st.StorageError, match="Another writer"):
        st.write(tmp_path, documents(), **SMALL)
    assert (seen(tmp_path), len(contents(tmp_path))) == (SECOND, 4)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_second_writer_that_does_not_finish_costs_the_first_nothing(tmp_path, is_killed):
    def documents():
        yield from [np.ones(1 << 20, np.uint8)] * 2  # Enough for a shard to be stored.
        with pytest.MonkeyPatch.context() as patch, pytest.raises((Killed, st.DataError)):
            if is_killed:
                kill_before("create", ".idx", patch)
            st.write(tmp_path, [[5], [6], [1 << 16]], **SMALL)
        assert any(tmp_path.glob("train.unfinished"))
        yield [2]

    st.write(tmp_path, documents(), **SMALL)
    assert (len(st.open_corpus(tmp_path)), len(contents(tmp_path))) == ((1 << 21) + 1, 10)


def test_a_writer_that_is_refused_does_not_stop_one_that_is_running(tmp_path, impatient):
    for step in itertools.count():
        folder, refused = tmp_path / str(step), []
        st.write(folder, OLD, **SMALL)

        def act(now, step=step, folder=folder, refused=refused):
            if now == step:
                refused.append(not succeeds(folder, SECOND))

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(act, patch)
            st.write(folder, [[3]], overwrite=True, **SMALL)
        assert (seen(folder), len(contents(folder))) == ([[3]], 4), step
        if not refused:
            break
        assert refused == [True]
    assert step > 10


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_writers_that_run_together_one_wins_whole(place, overwrite):
    folder, options = place
    if overwrite:
        st.write(folder, OLD, **SMALL, **options)
    all_writing = threading.Barrier(3)

    def write(number):
        def documents():
            all_writing.wait(30)
            yield from [[number, number]] * 2

        if succeeds(folder, documents(), overwrite=overwrite, **options):
            return [[number, number]] * 2
        return None

    with ThreadPoolExecutor(3) as writers:
        winners = [*filter(None, writers.map(write, range(3)))]
    assert winners == [seen(folder, **options)]
    assert len(names_in(folder, options)) == 7


def test_other_names_may_be_written_at_the_same_time(place):
    folder, options = place
    with ThreadPoolExecutor(4) as writers:
        done = writers.map(lambda n: succeeds(folder, [[n]], name=f"part{n}", **options), range(4))
        assert all(done)
    assert seen(folder, **options) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_rival_may_come_and_go_at_any_step_of_a_write(tmp_path, overwrite, impatient):
    for step in itertools.count(1):  # Before its first step it has not begun.
        folder, rival = tmp_path / str(step), []
        if overwrite:
            st.write(folder, OLD, **SMALL)

        def act(now, step=step, folder=folder, rival=rival):
            if now == step:
                rival.append(succeeds(folder, SECOND, overwrite=overwrite))

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(act, patch)
            first = succeeds(folder, FIRST, overwrite=overwrite)
        if not rival:
            break
        # With overwrite, a rival who starts once the first has won replaces it, as asked.
        assert first != rival[0] or (overwrite and first), step
        assert seen(folder) == (SECOND if rival[0] else FIRST), step
        assert len(contents(folder)) == (4 if rival[0] else 7), step
    assert step > 10
