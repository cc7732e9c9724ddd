"""A loop goes on from the cursor, so a resumed run equals an unbroken one however it was looped."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import booleans, dictionaries, integers, lists, sampled_from, sets

import streamtok as st
from tests.mixing.helpers import sources
from tests.support.counting import counting_rows, pipeline, row_numbers, take

ROWS = counting_rows(100)
STREAM = np.ravel(take(pipeline(ROWS, 100, repeat=True), 9)).tolist()


def flat(batches):
    return [row for batch in batches for row in batch]


def resumed(saved, batch_size, **options):
    fresh = pipeline(ROWS, batch_size, **options)
    fresh.load_state_dict(saved.state_dict())
    return fresh


def test_a_look_at_one_batch_after_resuming_loses_no_other():
    old = pipeline(ROWS, 10)
    old.seek(6)
    new = resumed(old, 10)
    assert row_numbers(next(iter(new))) == STREAM[60:70]
    assert flat(take(new)) == STREAM[70:100]
    assert flat(take(new)) == STREAM[100:200]


def test_short_loops_add_up_to_an_epoch():
    loader = pipeline(ROWS, 5)
    assert flat(flat(take(loader, 2) for _ in range(10))) == STREAM[:100]
    assert list(range(loader.epoch, 1)) == []


def test_peeking_changes_nothing_before_inside_or_after_a_loop():
    loader, seen = pipeline(ROWS, 10), []
    loader.skip([0, 4])
    peeked = [row_numbers(loader.peek())]
    for batch in loader:
        seen.append(row_numbers(batch))
        state = loader.state_dict()
        peeked.append(row_numbers(loader.peek()))
        assert loader.state_dict() == state
    assert flat(seen) == STREAM[10:40] + STREAM[50:100]
    assert peeked == [*seen, STREAM[100:110]]
    assert loader.stats().batches == 8


def test_peek_raises_what_the_batch_would():
    with pytest.raises(ZeroDivisionError):
        pipeline(ROWS, 10, stages=[lambda _: 1 / 0]).peek()


def real_rows(batches):
    return flat(batch["inputs"][batch["loss_mask"].any(axis=1), 0] // 4 for batch in batches)


def test_every_evaluation_gives_each_row_once_from_the_start():
    loader = pipeline(ROWS, 8, evaluation=True)
    kept = iter(loader)
    assert take(kept, 2) == [list(range(8)), list(range(8, 16))]
    assert row_numbers(loader.peek()) == list(range(16, 24))
    for _ in range(2):
        assert real_rows(loader) == list(range(100))
        assert row_numbers(loader.peek()) == list(range(8))
        take(loader, 3)
    assert real_rows(kept) == list(range(16, 100))
    assert real_rows(resumed(loader, 8, evaluation=True)) == list(range(100))
    assert len(loader) == 13


def test_ranks_share_an_evaluation_of_a_mixture():
    rows = st.mix(sources(a=10, b=3), {"a": 1, "b": 9})
    ranks = [list(pipeline(rows, 2, evaluation=True, rank=r, world_size=3)) for r in range(3)]
    assert [len(batches) for batches in ranks] == [3, 3, 3]
    assert sorted(real_rows(flat(ranks))) == [*range(10), 2_500_000, 2_500_001, 2_500_002]


@pytest.mark.parametrize("options", [{"repeat": True}, {"shuffle": "exact"}])
def test_evaluation_refuses_options_that_contradict_it(options):
    with pytest.raises(ValueError, match=f"Leave out {next(iter(options))}"):
        pipeline(ROWS, 8, evaluation=True, **options)


def test_a_copy_for_evaluation_keeps_the_settings_and_leaves_the_cursor_alone():
    loader = pipeline(ROWS, {0: 2, 3: 8}, repeat=True, rank=1, world_size=2, stages=[dict])
    loader.seek(5)
    batches = take(loader.for_evaluation("keep"))
    assert (batches[0], batches[-1], loader.step) == (list(range(8, 16)), [98, 99], 5)


def test_an_evaluation_seeks_only_to_its_start():
    loader = pipeline(ROWS, 8, evaluation=True, shuffle=False, last_batch="keep")
    loader.seek(0)
    with pytest.raises(st.UsageError, match="slice"):
        loader.seek(3)
    assert take(loader)[-1] == [96, 97, 98, 99]


@pytest.mark.parametrize("position", [0, 3, 24, 26, 99, 250])
@pytest.mark.parametrize("batch_size", [4, {0: 2, 5: 4, 9: 3}])
def test_a_run_starts_at_any_position_and_resumes_from_there(position, batch_size):
    original = pipeline(ROWS, batch_size, repeat=True)
    original.seek(position=position)
    assert original.position == position
    copy = resumed(resumed(original, 7, repeat=True), batch_size, repeat=True)
    for loader in original, copy:
        rows = flat(take(loader, 12))
        assert rows == STREAM[position : position + len(rows)]
    original.seek(0)
    assert flat(take(original, 30))[:60] == STREAM[:60]


def test_a_position_on_a_steps_edge_is_that_step():
    loader, other = pipeline(ROWS, 4, rank=1, world_size=2), pipeline(ROWS, 4, rank=1, world_size=2)
    loader.seek(position=108)
    other.seek(13)
    assert loader.state_dict() == other.state_dict()
    for arguments in {}, {"step": 1, "position": 8}:
        with pytest.raises(TypeError, match="a step or a position"):
            loader.seek(**arguments)


def plain_steps(sizes, repeat, last_batch, count):
    steps, position = [], 0
    while len(steps) < count:
        size = sizes[max(step for step in sizes if step <= len(steps))]
        left = size if repeat else 100 - position % 100
        if left >= size or last_batch == "keep":
            steps.append(STREAM[position : position + min(size, left)])
        position += min(size, left)
    return steps


@settings(max_examples=40)
@given(
    later=dictionaries(integers(1, 20), integers(5, 30), max_size=3),
    repeat=booleans(),
    last_batch=sampled_from(["drop", "keep"]),
    skipped=sets(integers(0, 20), max_size=8),
    stops=lists(integers(1, 6), min_size=3, max_size=3),
)
def test_a_schedule_of_batch_sizes_holds_through_skips_and_resumes(
    later, repeat, last_batch, skipped, stops
):
    sizes, options = {0: 12} | later, {"repeat": repeat, "last_batch": last_batch}
    loader, seen = pipeline(ROWS, sizes, **options), {}
    loader.skip(skipped)
    for count in stops:
        for _, batch in zip(range(count), loader, strict=False):
            seen[loader.step - 1] = row_numbers(batch)
        loader = resumed(loader, sizes, **options)
    plain = enumerate(plain_steps(sizes, repeat, last_batch, max(seen) + 1))
    assert seen == {step: rows for step, rows in plain if step not in skipped}


def test_one_loop_runs_through_a_schedule_and_len_counts_its_batches():
    loader = pipeline(ROWS, {0: 4, 5: 6})
    assert (len(loader), loader.batch_size) == (18, 4)
    assert [len(rows) for rows in take(loader)] == [4] * 5 + [6] * 13
    assert (len(loader), loader.batch_size, loader.epoch) == (16, 6, 1)


def test_a_schedule_goes_on_at_another_world_size():
    old = pipeline(ROWS, {0: 4, 5: 6})
    take(old, 3)
    ranks = [take(resumed(old, {0: 2, 5: 3}, rank=rank, world_size=2), 4) for rank in range(2)]
    assert [sorted(flat(step)) for step in zip(*ranks, strict=True)] == [
        sorted(rows) for rows in take(old, 4)
    ]


@pytest.mark.parametrize(
    ("batch_size", "world_size", "expected"),
    [(4, 1, 6), (4, 2, 6), (2, 2, 3), (6, 1, 6), (5, 1, 5)],
)
def test_a_size_that_was_set_survives_a_resume_unless_another_is_given(
    batch_size, world_size, expected
):
    old = pipeline(ROWS, 4, repeat=True)
    for _, _batch in zip(range(7), old, strict=False):
        if old.step == 5:
            old.batch_size = 6
    new = resumed(old, batch_size, repeat=True, rank=0, world_size=world_size)
    assert (new.position, len(new.peek()["inputs"])) == (32, expected)
    assert pickle.loads(pickle.dumps(new)).batch_size == expected


def test_rolling_back_repeats_a_ramp_but_a_size_just_set_is_used_at_once():
    loader = pipeline(ROWS, 4)
    take(loader, 3)
    checkpoint = loader.state_dict()
    first = take(loader, 2)
    loader.batch_size = 6
    first += take(loader, 2)
    loader.load_state_dict(checkpoint)
    assert take(loader, 4) == first
    loader.batch_size = 2
    loader.load_state_dict(checkpoint)
    assert take(loader, 1) == [STREAM[12:14]]


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ({}, ValueError),
        ({5: 4}, ValueError),
        ({0: 4, 5: 0}, ValueError),
        ({0: 4, "5": 6}, TypeError),
        ({0: 4, 5: 101}, st.DataError),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_at_once(sizes, error):
    with pytest.raises(error, match="batch_size"):
        pipeline(ROWS, sizes)


def test_a_run_that_has_become_a_mixture_counts_epochs_of_the_mixture():
    parts = sources(a=10, b=90)
    plain = pipeline(parts["a"], 5)
    plain.seek(4)
    mixed = pipeline(st.mix(parts, {0: {"a": 1}, 20: {"a": 1, "b": 1}}), 5)
    mixed.load_state_dict(plain.state_dict())
    assert (plain.epoch, mixed.position, mixed.epoch) == (2, 20, 0)


def test_there_is_nothing_to_peek_at_after_a_recipes_last_step(tmp_path):
    st.write(tmp_path / "web", [np.arange(1, 200)], dtype="uint16")
    recipe = tmp_path / "run.yaml"
    recipe.write_text("seq_len: 4\nsources: {web: {path: web}}\nphases: [{tokens: 32}]")
    loader = st.Pipeline.from_recipe(recipe, 4, output="numpy")
    assert len(list(loader)) == 2
    with pytest.raises(st.UsageError, match="run is over"):
        loader.peek()
