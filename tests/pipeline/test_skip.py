import itertools

import pytest

import streamtok as st
from tests.mixing.helpers import rows_of, sources
from tests.support.counting import counting_rows, pipeline, take

ROWS = counting_rows(400)
STEPS = take(pipeline(ROWS, 4))


def without(*skipped):
    return [rows for step, rows in enumerate(STEPS) if step not in skipped]


def test_skipping_leaves_out_those_steps_and_changes_no_other():
    loader = pipeline(ROWS, 4)
    loader.skip(step for step in (99, 0, 8, 7, 7))
    loader.skip([])
    assert loader.step == 1
    assert take(loader) == without(0, 7, 8, 99)
    with pytest.raises(ValueError, match="Step 7 is skipped"):
        loader.locate(7)


def test_a_running_loop_goes_on_without_them():
    loader, found = pipeline(ROWS, 4), []
    for batch in loader:
        found += take([batch])
        if loader.step == 3:
            loader.skip([1, 3, 5])
    assert found == without(3, 5)


def test_a_huge_range_costs_nothing():
    rows = st.mix(sources(a=99, b=99))
    loader, other = pipeline(rows, 4), pipeline(rows, 4)
    loader.skip(range(10**12))
    other.seek(10**12)
    assert rows_of(loader, 2) == rows_of(other, 2)
    assert len(loader.state_dict()["streamtok"]) < 1000


def test_skips_travel_in_the_state_and_leave_out_the_same_rows_on_other_ranks():
    old = pipeline(ROWS, 4)
    old.skip([5, 50, 51])
    found = take(old, 1)
    for rank in range(2):
        new = pipeline(ROWS, 3, rank=rank, world_size=2, last_batch="keep")
        new.load_state_dict(old.state_dict())
        found += take(new)
    assert sorted(itertools.chain(*found)) == sorted(itertools.chain(*without(5, 50, 51)))


def test_skipping_before_a_load_is_the_same_as_after_it():
    old = pipeline(ROWS, {0: 2, 6: 4})
    old.skip([20])
    take(old, 6)
    before, after = pipeline(ROWS, 4), pipeline(ROWS, 4)
    before.skip([7])
    before.load_state_dict(old.state_dict())
    after.load_state_dict(old.state_dict())
    after.skip([7])
    assert before.state_dict() == after.state_dict()
    assert take(before, 3) == [STEPS[3], STEPS[5], STEPS[6]]  # The loaded run's step 7 is our 4.


def test_rolling_back_keeps_the_rows_skipped_since():
    loader = pipeline(ROWS, 4)
    take(loader, 5)
    checkpoint = loader.state_dict()
    loader.skip([7])
    loader.batch_size = 8
    latest = loader.state_dict()
    loader.load_state_dict(latest)
    assert loader.state_dict() == latest
    loader.batch_size = 4
    loader.load_state_dict(checkpoint)
    assert take(loader) == without(7)[5:]


def test_an_old_skip_never_moves_the_cursor_of_a_state_with_other_steps():
    loader, other = pipeline(ROWS, 4), pipeline(ROWS, 8)
    loader.skip([1])
    take(loader, 2)
    take(other, 5)
    loader.batch_size = 8
    loader.load_state_dict(other.state_dict())
    assert loader.position == 40


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        (7, TypeError),
        ("7", TypeError),
        ([1.0], TypeError),
        ([3, -1], ValueError),
        (range(10**30), ValueError),
        (range(0, 10**12, 2), ValueError),
        (range(0, 30_000, 2), ValueError),
    ],
)
def test_bad_steps_are_refused_and_change_nothing(steps, error):
    loader = pipeline(ROWS, 4)
    with pytest.raises(error):
        loader.skip(steps)
    assert loader.state_dict() == pipeline(ROWS, 4).state_dict()


def test_the_batch_in_hand_is_always_the_step_before():
    loader = pipeline(ROWS, 4)
    loader.skip([2, 3])
    assert [loader.step - 1 for _, _batch in zip(range(4), loader, strict=False)] == [0, 1, 4, 5]


def test_a_failed_batch_after_a_skip_is_the_step():
    loader = pipeline(ROWS, 4, stages=[lambda batch: 1 / (take([batch]) != [STEPS[4]]) and batch])
    loader.skip([2, 3])
    with pytest.raises(ZeroDivisionError):
        take(loader)
    assert loader.step == 4


@pytest.mark.parametrize("steps", [[11], range(10, 14), range(11, 25)])
def test_rows_that_an_epoch_drops_are_not_skipped_with_its_last_step(steps):
    rows = ROWS[:100]
    stream = list(itertools.chain(*take(pipeline(rows, 100, repeat=True), 3)))
    starts = [step // 12 * 100 + step % 12 * 8 for step in steps]
    left_out = {start + nth for start in starts for nth in range(8)}
    old, new = pipeline(rows, 8), pipeline(rows, 4)
    old.skip(steps)
    new.load_state_dict(old.state_dict())
    found = list(itertools.chain(*take(new), *take(new), *take(new)))
    assert found == [row for position, row in enumerate(stream) if position not in left_out]


@pytest.mark.parametrize("change", [8, 20, 23, 24])
def test_new_weights_never_bring_skipped_rows_back_unasked(change):
    both, even = sources(a=99, b=99), {"a": 1, "b": 1}
    old = pipeline(st.mix(both, even), 4)
    old.skip([1, 5])
    rows = st.mix(both, {0: even, change: {"a": 1, "b": 9}})
    new, stream = pipeline(rows, 4), rows_of(pipeline(rows, 4), 12)
    if change < 24:
        with pytest.raises(st.CheckpointError, match="position 24 or later"):
            new.load_state_dict(old.state_dict())
    new.load_state_dict(old.state_dict(), forget_skips=change < 24)
    assert rows_of(new, 8) == (stream[:4] + stream[8:20] + stream[max(20, change) :])[:32]


def test_nor_does_rolling_back_to_before_a_source_was_added():
    parts = sources(a=99, b=99)
    plain, grown = pipeline(parts["a"], 4), pipeline(st.mix(parts, passes=1), 4)
    early = plain.state_dict()
    plain.seek(5)
    grown.load_state_dict(plain.state_dict())
    grown.skip([9])
    grown.load_state_dict(plain.state_dict())
    with pytest.raises(st.CheckpointError, match="forget_skips"):
        grown.load_state_dict(early)
    assert grown.step == 5
