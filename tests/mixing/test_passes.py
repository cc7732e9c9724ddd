"""Mixtures that end, and runs that gain a source: no row is repeated or lost."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from tests.mixing.helpers import drawn, rows_of, sources
from tests.support.counting import pipeline, write_shards

SHUFFLES = some.sampled_from([True, st.Lanes(4, 8), st.Lanes(7, 3), "exact", False])
PASSES = some.sampled_from([0, 0.3, 0.5, 1, 1.5, 2, 3])
ALL = 10**6


def of(name, found):
    return [row for source, row in found if source == name]


def assert_in_passes(found, rows):
    """No row comes again until its source is used up."""
    for name, source_rows in rows.items():
        served = of(name, found)
        for start in range(0, len(served), len(source_rows)):
            one_pass = served[start : start + len(source_rows)]
            assert len(set(one_pass)) == len(one_pass)


def order_of(loader, stop):
    """Return the source and row at each position, and check that `find` agrees at some."""
    steps = [loader.locate(step) for step in range(stop)]
    for step in range(0, stop, 1 + stop // 5):
        origin = steps[step][0]
        token = 4 * origin.source_row + 1
        (seen,) = loader.find(token, source=origin.source, epoch=origin.epoch)
        assert (seen.step, seen.row) == (step, 0)
    return [(origin.source, origin.source_row) for step in steps for origin in step]


def run(rows, state, world_size, steps, **options):
    """Return the rows of some steps of 12, sorted within each, and the state after them."""
    ranks = [
        pipeline(rows, 12 // world_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    found, epoch = [], ranks[0].epoch
    while len(found) < steps and (rows.endless or ranks[0].epoch == epoch):
        found.append(sorted(row for loader in ranks for row in drawn(loader, 1)))
    return found, ranks[-1].state_dict()


@settings(max_examples=10)
@given(
    sizes=some.tuples(some.integers(12, 90), some.integers(1, 40), some.integers(1, 5)),
    passes=some.tuples(PASSES.filter(bool), PASSES, PASSES),
    shuffle=SHUFFLES,
    world_sizes=some.tuples(*[some.integers(1, 3)] * 2),
    stop=some.integers(1, 9),
)
def test_an_epoch_holds_each_row_as_often_as_asked(sizes, passes, shuffle, world_sizes, stop):
    parts = sources(**dict(zip("abc", sizes, strict=True)))
    rows = st.mix(parts, passes=dict(zip("abc", passes, strict=True)))
    counts = {
        name: int(n * 10) * len(parts[name]) // 10 for name, n in zip("abc", passes, strict=True)
    }
    options = {"shuffle": shuffle, "last_batch": "keep"}
    loader = pipeline(rows, 12, **options)
    epochs = [rows_of(loader, ALL) for _ in range(2)]
    for found in epochs:
        assert len(found) == len(rows)
        assert Counter(name for name, _ in found) == +Counter(counts)
        assert_in_passes(found, parts)
    assert order_of(loader, loader.step) == epochs[0] + epochs[1]

    before, state = run(rows, None, world_sizes[0], min(stop, len(loader) - 1), **options)
    steps = before + run(rows, state, world_sizes[1], ALL, **options)[0]
    assert steps == [sorted(epochs[0][at : at + 12]) for at in range(0, len(rows), 12)]


@pytest.mark.parametrize("shuffle", [True, "exact", False])
def test_every_stretch_and_every_rank_holds_the_blend(shuffle):
    rows = st.mix(sources(a=200_000, b=20_000, c=150), passes={"a": 0.5, "b": 2, "c": 1})
    numbers = rows.order(st.Lanes() if shuffle is True else shuffle, 1).rows_at(
        np.arange(len(rows))
    )
    for first, stop, count in (0, 200_000, 100_000), (220_000, 220_150, 150):
        is_own, share = (numbers >= first) & (numbers < stop), count / len(rows)
        assert len(np.unique(numbers[is_own])) == is_own.sum() == count
        assert np.abs(np.cumsum(is_own) - share * np.arange(len(rows))).max() < 0.01 * count + 40
        assert np.abs(is_own[:128_000].reshape(-1, 32).mean(axis=1) - share).max() < 0.15
        assert np.abs(is_own[:128_000].reshape(-1, 8).mean(axis=0) - share).max() < 0.04


def test_repeating_goes_on_with_other_rows_and_evaluating_gives_each_once():
    rows = pickle.loads(pickle.dumps(st.mix(sources(a=40, b=10), passes={"a": 0.5, "b": 2})))
    found = rows_of(pipeline(rows, 8, repeat=True), 10)
    assert set(of("a", found[:40])) != set(of("a", found[40:]))
    assert len(set(of("a", found[40:]))) == 20
    evaluation = pipeline(rows, 5, evaluation=True)
    assert rows_of(evaluation, ALL) == [("a", n) for n in range(40)] + [("b", n) for n in range(10)]
    assert evaluation.plan(200).sources["b"].rows == 10
    plan = pipeline(rows, {0: 4, 2: 8}).plan(80 * 4)
    assert (plan.steps, plan.sources["a"].epochs, plan.sources["b"].epochs) == (11, 1, 4)


def test_a_slice_of_an_endless_mixture_is_as_long_as_asked():
    parts = sources(a=20, b=5)
    assert (len(st.mix(parts)[:30]), len(st.mix(parts)[28:40]), len(st.mix(parts)[:])) == (
        30,
        12,
        25,
    )
    assert len(rows_of(pipeline(st.mix(parts)[:30], 5), ALL)) == 30
    assert len(st.mix(parts, passes=2)[:99]) == 50


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"passes": 1, "weights": {"a": 1, "b": 1}}, ValueError, "not both"),
        ({"passes": {"a": 1}}, ValueError, "no entry for b"),
        ({"passes": {"a": 1, "b": 1, "x": 1}}, ValueError, "name 'x'"),
        ({"passes": 0}, ValueError, "all zero"),
        ({"passes": 0.001}, ValueError, "at least 1"),
        ({"passes": 1e30}, ValueError, "limit"),
        ({"passes": -1}, ValueError, "negative"),
        ({"passes": "2"}, TypeError, "number"),
    ],
)
def test_passes_that_cannot_be_meant_are_refused(options, error, match):
    with pytest.raises(error, match=match):
        st.mix(sources(a=20, b=5), **options)


@settings(max_examples=10)
@given(
    size=some.integers(24, 150),
    shuffle=SHUFFLES,
    repeat=some.booleans(),
    steps=some.integers(0, 14),
    delay=some.sampled_from([0, 0, 17]),
    world_size=some.integers(1, 3),
)
def test_plain_rows_grow_into_a_mixture(size, shuffle, repeat, steps, delay, world_size):
    parts = sources(b=size, a=30)
    plain = pipeline(parts["b"], 12, shuffle=shuffle, repeat=repeat, last_batch="keep")
    past = rows_of(plain, steps)
    start = max(1, plain.position + delay)
    rows = st.mix(parts, {0: {"b": 1}, start: {"a": 1, "b": 2}, start + 40: {"a": 1, "b": 5}})
    grown = pipeline(rows, 12, shuffle=shuffle)
    grown.load_state_dict(plain.state_dict())
    found = past + drawn(grown, 20)

    assert_in_passes(found, parts)
    unbroken = rows_of(pipeline(parts["b"], start, shuffle=shuffle, repeat=True), 1)
    assert found[:start] == unbroken
    assert order_of(grown, grown.step) == found
    later, state = run(rows, plain.state_dict(), world_size, 3, shuffle=shuffle)
    later += run(rows, state, 2, 3, shuffle=shuffle)[0]
    assert later == [sorted(found[len(past) + at :][:12]) for at in range(0, 72, 12)]
    grown.seek(0)
    assert rows_of(grown, 15) == found[:180]


@settings(max_examples=10)
@given(
    is_plain=some.booleans(),
    shuffle=SHUFFLES,
    steps=some.tuples(some.integers(0, 12), some.integers(0, 6)),
)
def test_a_finite_mixture_gains_sources_and_passes(is_plain, shuffle, steps):
    parts, options = sources(b=100, a=13, c=31), {"shuffle": shuffle, "last_batch": "keep"}
    stages = [
        parts["b"] if is_plain else st.mix({"b": parts["b"]}, passes=1),
        st.mix({name: parts[name] for name in "ab"}, passes={"a": 2, "b": 1.5}),
        st.mix(parts, passes={"a": 3, "b": 2, "c": 1}),
    ]
    found, state = [], None
    for rows, count in zip(stages, [*steps, 2], strict=True):
        loader = pipeline(rows, 10, **options)
        if state:
            loader.load_state_dict(state)
        found += rows_of(loader, count)
        state = loader.state_dict()
    last = pipeline(stages[-1], 10, **options)
    last.load_state_dict(state)
    assert last.state_dict() == state
    found += rows_of(last, ALL)

    assert Counter(name for name, _ in found) == {"a": 39, "b": 200, "c": 31}
    assert_in_passes(found, parts)
    assert order_of(last, last.step) == found
    assert Counter(name for name, _ in rows_of(last, ALL)) == {"a": 39, "b": 200, "c": 31}


def test_a_grown_run_that_went_back_to_its_start_resumes_with_its_past():
    rows = sources(a=40, b=40)
    plain = st.Pipeline(rows["a"], 4)
    plain.seek(5)
    grown, resumed = (st.Pipeline(st.mix(rows, passes=1), 4) for _ in range(2))
    grown.load_state_dict(plain.state_dict())
    grown.seek(0)

    resumed.load_state_dict(grown.state_dict())

    assert drawn(resumed, 20) == drawn(grown, 20)


def test_a_grown_run_still_reads_whole_blocks(tmp_path):
    write_shards(tmp_path, np.arange(256 * 16 * 32 * 8 + 1, dtype=np.uint32))
    web, shuffle = st.windows(st.open_corpus(tmp_path, dtype="uint32"), 256), st.Lanes(16, 32)
    plain = pipeline(web, 64, shuffle=shuffle)
    plain.seek(3)
    weights = {0: {"a": 1}, 192: {"a": 1, "b": 1}}
    grown = pipeline(st.mix({"a": web} | sources(256, b=3000), weights), 64, shuffle=shuffle)
    grown.load_state_dict(plain.state_dict())
    rows = [o.source_row for s in range(27, 35) for o in grown.locate(s) if o.source == "a"]
    assert len(rows) == 256
    assert (np.diff(sorted(rows)) > 1).sum() < 20


def test_a_shuffle_of_shards_grows_too_on_the_same_cuts(tmp_path):
    tokens = np.arange(401, dtype=np.uint32)
    one, other = (
        st.windows(st.open_corpus(write_shards(tmp_path / str(n), tokens, [n]), dtype="u4"), 4)
        for n in (100, 200)
    )
    plain = pipeline(one, 10, shuffle="shards")
    past, weights = rows_of(plain, 3), {0: {"a": 1}, 30: {"a": 1, "b": 1}}
    grown = pipeline(st.mix({"a": one} | sources(b=99), weights), 10)
    grown.load_state_dict(plain.state_dict())
    assert sorted(of("a", past + rows_of(grown, 20))[:100]) == list(range(100))
    with pytest.raises(st.CheckpointError, match="other shards"):
        pipeline(st.mix({"a": other} | sources(b=99), weights), 10).load_state_dict(
            grown.state_dict()
        )


def test_a_past_that_cannot_be_kept_is_refused_and_changes_nothing():
    parts = sources(a=100, b=50)
    plain, finite = pipeline(parts["a"], 10), pipeline(st.mix(parts, passes=1), 10)
    plain.seek(6)
    finite.seek(12)
    late = pipeline(finite.rows, 10)
    late.seek(20)
    grown = {0: {"a": 1}, 60: {"a": 1, "b": 1}}
    for saved, rows, options, match in [
        (plain, st.mix(parts), {}, r"weights=\{0: \{'a': 1\}, 60: "),
        (plain, st.mix(sources(a=101, b=50), grown), {}, "in the source 'a'"),
        (plain, st.mix(parts, grown), {"shuffle": "exact"}, "shuffle"),
        (plain, st.mix(parts, passes=0.5), {}, "drawn 60 rows of 'a'"),
        (finite, st.mix(parts, passes={"a": 2, "b": 0.5}), {}, "rows of 'b'"),
        (finite, st.mix(sources(a=100), passes=2), {}, "drew on b"),
        (finite, st.mix(parts), {}, "had passes"),
        (late, st.mix(parts, passes=2), {}, "first epoch"),
    ]:
        loader = pipeline(rows, 10, **options)
        with pytest.raises(st.CheckpointError, match=match):
            loader.load_state_dict(saved.state_dict())
        assert loader.state_dict() == pipeline(rows, 10, **options).state_dict()
