"""With `global_batch_size` a step is the optimizer's, and the same on any hardware."""

import asyncio
import inspect
from itertools import chain, islice

import pytest
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, lists, sampled_from, sets, tuples

import streamtok as st
from streamtok.integrations import cursor
from tests.support.counting import counting_rows, pipeline, row_numbers, take

ROWS = counting_rows(100)
STREAM = list(chain(*take(pipeline(ROWS, 100, repeat=True), 3)))
HARDWARE = sampled_from([(1, 1), (12, 1), (3, 2), (2, 3), (1, 4), (3, 4), (2, 1)])
"""Batch sizes and world sizes that divide 12."""


def flat(batches):
    return list(chain(*take(batches)))


def loaded(state, batch_size, rows=ROWS, **options):
    loader = pipeline(rows, batch_size, **options)
    loader.load_state_dict(state)
    return loader


def after(loader, num_batches):
    take(loader, num_batches)
    return loader


@settings(max_examples=25)
@given(
    jobs=lists(tuples(HARDWARE, integers(1, 4)), min_size=2, max_size=3),
    sizes=sampled_from([12, 24, {0: 12, 3: 36}]),
    ending=sampled_from([{}, {"last_batch": "keep"}, {"repeat": True}]),
    shuffle=sampled_from([True, False, st.Lanes(5, 3)]),
    skipped=sets(integers(0, 10), max_size=3),
    is_plain=booleans(),
)
def test_each_steps_rows_are_those_of_one_process(jobs, sizes, ending, shuffle, skipped, is_plain):
    options = ending | {"shuffle": shuffle}
    alone = pipeline(ROWS, sizes, **options)
    alone.skip(skipped)
    state = None
    for (batch_size, world_size), count in jobs:
        options |= {"global_batch_size": sizes, "world_size": world_size}
        ranks = [pipeline(ROWS, batch_size, rank=rank, **options) for rank in range(world_size)]
        for loader in ranks:
            loader.load_state_dict(state) if state else loader.skip(skipped)
        for _ in range(count):
            (expected,) = take(alone, 1)
            num_batches = -(-len(expected) // (batch_size * world_size))
            steps = [
                list(islice(loader, num_batches)) if is_plain else next(iter(loader.steps()))
                for loader in ranks
            ]
            assert {len(step) for step in steps} == {num_batches}
            assert sorted(flat(chain(*steps))) == sorted(expected)
            assert {(loader.step, loader.epoch) for loader in ranks} == {(alone.step, alone.epoch)}
            located = ranks[0].locate(alone.step - 1, rank=world_size - 1)
            assert [origin.source_row for origin in located] == flat(steps[-1])
        state = ranks[-1].state_dict()


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_batches_are_those_without_it(shuffle):
    options = {"rank": 1, "world_size": 2, "shuffle": shuffle, "last_batch": "keep"}
    expected = take(pipeline(ROWS, 3, **options))
    loader = pipeline(ROWS, 3, global_batch_size=24, **options)
    assert (loader.accumulation, loader.global_batch_size) == (4, 24)
    assert take(loader) == expected


@pytest.mark.parametrize(
    ("last_batch", "sizes", "expected"),
    [
        ("drop", 24, [6] * 4),
        ("keep", 24, [6] * 4 + [1]),
        ("pad", 24, [6] * 5),
        ("keep", {0: 8, 2: 40}, [2, 2, 10, 10, 1]),
    ],
)
def test_last_batch_applies_to_the_whole_step_and_len_counts_it(last_batch, sizes, expected):
    loader = pipeline(ROWS, 4, global_batch_size=sizes, last_batch=last_batch)
    assert (len(loader.steps()), len(loader)) == (len(expected), sum(expected))
    steps = list(loader.steps())
    assert [len(step) for step in steps] == expected
    assert (loader.step, loader.epoch) == (len(expected), 1)
    if last_batch == "pad":
        assert [int(batch["loss_mask"].sum()) for batch in steps[-1]] == [16, 0, 0, 0, 0, 0]


def test_steps_come_to_async_for_and_of_records():
    async def collect(loader):
        return [[batch.tolist() for batch in step] async for step in loader.steps()]

    options = {"global_batch_size": 4, "shuffle": False, "last_batch": "keep"}
    loader = pipeline(st.records(list(range(5))), 2, **options)
    assert asyncio.run(collect(loader)) == [[[0, 1], [2, 3]], [[4]]]


def test_a_state_inside_a_step_points_at_its_start_and_a_new_loop_goes_on():
    loader = after(pipeline(ROWS, 4, global_batch_size=12), 3)
    start = loader.state_dict()
    take(loader, 1)
    assert (loader.step, loader.position, loader.state_dict()) == (1, 12, start)
    assert row_numbers(loader.peek()) == STREAM[16:20]
    assert take(loader, 1) == [STREAM[16:20]]
    with pytest.raises(st.UsageError, match="inside a step"):
        loader.batch_size = 6
    assert flat(next(iter(loader.steps()))) == STREAM[12:24]


def test_a_skip_inside_a_step_spares_it_unless_it_names_it():
    loader, found = pipeline(ROWS, 4, global_batch_size=12), []
    for nth, batch in enumerate(islice(loader, 5)):
        found += row_numbers(batch)
        loader.skip({0: [1], 3: [2]}.get(nth, []))
    assert found == STREAM[:12] + STREAM[24:28] + STREAM[36:40]


def test_a_failure_inside_a_step_loses_none_of_it():
    failures = [STREAM[16:20]]

    def failing_once(batch):
        if row_numbers(batch) in failures:
            raise OSError(failures.pop())
        return batch

    loader = pipeline(ROWS, 4, global_batch_size=12, stages=[failing_once])
    with pytest.raises(OSError):
        list(loader.steps())
    assert take(loader, 1) == [STREAM[12:16]]


def test_batch_size_may_change_and_the_steps_stay():
    loader, steps = pipeline(ROWS, {0: 12, 1: 4}, global_batch_size=12), []
    for step in islice(loader.steps(), 3):
        steps.append(step)
        if loader.step == 2:
            loader.batch_size = 6
    assert [len(step) for step in steps] == [1, 3, 2]
    assert flat(chain(*steps)) == STREAM[:36]


def test_seek_find_and_plan_count_steps():
    loader = pipeline(ROWS, 2, global_batch_size=12, rank=1, world_size=2)
    (sighting,) = loader.find(STREAM[45] * 4 + 1)
    loader.seek(sighting.step)
    assert (sighting.step, sighting.rank, loader.position) == (3, 1, 36)
    assert flat(next(iter(loader.steps())))[sighting.row] == STREAM[45]
    assert loader.plan(60 * 4).steps == 5


def test_a_size_that_does_not_divide_names_the_nearest_that_do():
    with pytest.raises(ValueError, match="global_batch_size=24 or 32, or batch_size=3"):
        pipeline(ROWS, 4, global_batch_size={0: 8, 9: 30}, rank=0, world_size=2)
    with pytest.raises(st.DataError, match="100 rows, and one step needs 104"):
        pipeline(ROWS, 4, global_batch_size=104)


@pytest.mark.parametrize(("num_batches", "step"), [(6, 2), (7, 3)])
def test_a_state_saved_without_it_goes_on_from_the_same_row(num_batches, step):
    old, start = after(pipeline(ROWS, 4), num_batches), 4 * num_batches
    old.skip([9])
    new = loaded(old.state_dict(), 6, global_batch_size=12)
    assert (new.step, new.position) == (step, start)
    assert flat(islice(new, 4)) == STREAM[start:36] + STREAM[40 : start + 28]
    assert take(loaded(new.state_dict(), 5), 1) == [STREAM[start + 28 : start + 33]]


@pytest.mark.parametrize("options", [{}, {"repeat": True}])
def test_unseen_knows_what_an_epoch_dropped_before_its_steps_were_counted_anew(options):
    old = after(pipeline(ROWS, 8), 12)
    new = loaded(old.state_dict(), 4, global_batch_size=28, **options)
    assert (old.epoch, new.position) == (1, 100)
    before, now = (st.unseen(ROWS, loader.state_dict()).corpus for loader in (old, new))
    assert len(now) == len(before) > 4 * 4


@pytest.mark.parametrize("is_skipped_first", [True, False])
def test_after_a_resume_at_another_size_skip_is_refused_until_the_first_batch(is_skipped_first):
    state, new = after(pipeline(ROWS, 8), 2).state_dict(), pipeline(ROWS, 4)
    with pytest.raises(st.UsageError, match="another size"):
        new.skip([3] * is_skipped_first)
        new.load_state_dict(state)
        new.skip([3])
    assert new.step == (0 if is_skipped_first else 2)
    new = after(loaded(state, 4), 1)
    new.skip([3])
    assert take(new, 1) == [STREAM[24:28]]


def test_but_a_program_may_repeat_the_skips_that_its_state_has():
    old, new = pipeline(ROWS, 8), pipeline(ROWS, 4)
    for loader in old, new:
        loader.skip([3])
    new.load_state_dict(after(old, 2).state_dict())
    new.skip([3])
    assert flat(islice(new, 3)) == STREAM[16:24] + STREAM[32:36]


def test_a_ramped_run_resumed_at_the_size_that_it_reached_stays_there():
    old = after(pipeline(ROWS, 2, rank=0, world_size=2), 2)
    old.batch_size = 4
    new = loaded(after(old, 2).state_dict(), 2, rank=0, world_size=4)
    assert (new.global_batch_size, len(new.peek()["inputs"])) == (8, 2)


def test_a_mixture_by_weights_is_one_epoch_unless_it_repeats():
    rows = st.mix({"a": ROWS, "b": ROWS}, {"a": 1, "b": 1})
    endless, repeating = pipeline(rows, 10), pipeline(rows, 10, repeat=True)
    for loader in endless, repeating:
        loader.seek(50)
    assert (endless.epoch, repeating.epoch) == (0, 2)


def test_a_trainer_chooses_only_what_the_user_did_not():
    offered = {"accumulation": 3, "seed": 7, "last_batch": "keep"}
    open_ended, told = pipeline(ROWS, 4), pipeline(ROWS, 4, seed=0, global_batch_size=8)
    assert cursor.adopt(open_ended, **offered) == offered
    assert cursor.adopt(told, **offered) == {"last_batch": "keep"}
    expected = pipeline(ROWS, 12, seed=7, last_batch="keep")
    assert [flat(step) for step in open_ended.steps()] == take(expected)
    assert inspect.signature(st.Pipeline).parameters["seed"].default == 0


def test_steps_that_were_named_before_a_trainer_had_the_pipeline_keep_their_rows():
    def handed_over(skipped):
        loader = pipeline(ROWS, 4)
        loader.seek(3)
        loader.skip(skipped)
        cursor.adopt(loader, accumulation=3)
        cursor.begin_run(loader)
        return loader

    first, again, other = handed_over([4]), handed_over([4]), handed_over([4, 8])
    assert first.step == 1
    assert flat(islice(first, 3)) == STREAM[12:16] + STREAM[20:28]
    again.load_state_dict(first.state_dict())
    assert take(again) == take(loaded(first.state_dict(), 4, global_batch_size=12))
    with pytest.raises(st.UsageError, match="global_batch_size"):
        other.load_state_dict(first.state_dict())


@settings(max_examples=25)
@given(
    num_rows=integers(8, 60),
    accumulation=integers(2, 5),
    last_batch=sampled_from(["drop", "keep", "pad"]),
    skipped=sets(integers(1, 9), max_size=2),
    done=integers(0, 12),
)
def test_a_trainers_accumulation_only_groups_the_batches(
    num_rows, accumulation, last_batch, skipped, done
):
    def built():
        return pipeline(ROWS[:num_rows], 4, last_batch=last_batch, rank=1, world_size=2)

    def two_epochs(loader):
        return [batch["inputs"].tolist() for _ in range(2) for batch in loader]

    plain, grouped, again = built(), built(), built()
    plain.skip(skipped)
    plain.seek(done)
    for loader in grouped, again:
        cursor.adopt(loader, accumulation=accumulation)
    assert len(grouped) == len(plain)
    grouped.load_state_dict(plain.state_dict())
    assert two_epochs(grouped) == two_epochs(plain)
    again.load_state_dict(grouped.state_dict())
    assert two_epochs(again) == two_epochs(plain)


def test_a_pipeline_with_no_seed_takes_that_of_a_trainers_state():
    seeded = after(pipeline(ROWS, 4, seed=42), 2)
    state = seeded.state_dict() | {"first_epoch": 0}
    assert take(loaded(state, 4)) == take(seeded)
    with pytest.raises(st.CheckpointError, match="seed was 42"):
        loaded(state, 4, seed=0)
