from collections import Counter

import numpy as np
import pytest

import streamtok as st
from tests.mixing.helpers import rows_of, sources
from tests.support.counting import pipeline, write_shards


def test_the_plan_counts_exactly_what_the_run_delivers_and_warns():
    schedule = {0: {"a": 3, "b": 1}, 333: {"a": 1, "b": 1}, 5000: {"c": 1}}
    loader = pipeline(st.mix(sources(b=20, a=2000, c=5), schedule), 10)
    plan = loader.plan(3.99e3, tokens_per_s=400)
    counts = Counter(source for source, _ in rows_of(loader, plan.steps))
    assert (plan.steps, plan.tokens, list(plan.sources)) == (100, 4000, ["b", "a", "c"])
    for name, size in {"a": 2000, "b": 20, "c": 5}.items():
        planned, count = plan.sources[name], counts[name]
        assert (planned.share, planned.tokens, planned.epochs) == (
            count / 1000,
            count * 4,
            count / size,
        )
    assert plan.bytes_per_s == pytest.approx(10 * plan.bytes_per_step)
    assert [warning.split()[:3] for warning in plan.warnings] == [
        ["b", "is", "repeated"],
        ["Nothing", "is", "drawn"],
    ]
    assert all(warning in str(plan) for warning in plan.warnings)


def test_skipped_steps_are_no_part_of_the_budget():
    schedule = {0: {"a": 3, "b": 1}, 333: {"b": 1}, 700: {"a": 1, "b": 1}}
    loader = pipeline(st.mix(sources(a=900, b=900), schedule), 10)
    loader.skip([*range(5, 30), 60, 76, 900])
    plan = loader.plan(50 * 10 * 4)
    counts = Counter(source for source, _ in rows_of(loader, 50))
    assert {name: planned.rows for name, planned in plan.sources.items()} == counts


@pytest.mark.parametrize(("world_size", "is_wasteful"), [(1, False), (4, False), (23, True)])
def test_the_plan_predicts_what_a_rank_fetches(tmp_path, world_size, is_wasteful):
    folder = write_shards(tmp_path, np.zeros(8 * 64 * 46 * 512 + 1, np.uint16))
    rows = st.windows(st.open_corpus(folder, dtype="uint16"), 512)
    loader = pipeline(rows, 64, shuffle=st.Lanes(16, 64), rank=0, world_size=world_size)
    plan = loader.plan(10**6)
    steps = len(list(loader))
    assert plan.bytes_per_step == pytest.approx(loader.stats().bytes_fetched / steps, rel=0.1)
    assert any("bytes for each" in warning for warning in plan.warnings) == is_wasteful


def test_a_plan_needs_tokens():
    with pytest.raises(TypeError, match="records"):
        pipeline(st.records(range(9)), 1).plan(100)
    with pytest.raises(ValueError, match="tokens"):
        pipeline(sources(a=9)["a"], 1).plan(0)
