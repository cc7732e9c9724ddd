"""`stats` between resets, by source, and as a logger takes it."""

from collections import Counter
from types import SimpleNamespace

import pytest

import streamtok as st
from streamtok.engine import Meter, stats
from tests.mixing.helpers import first, sources
from tests.support.counting import counting_rows, pipeline


@pytest.mark.parametrize("stages", [[], [dict]])
def test_each_report_counts_what_was_delivered_since_the_last_reset(stages):
    loader = pipeline(st.mix(sources(b=900, a=300, c=50)), 8, stages=stages)
    assert loader.stats().source_tokens == {"a": 0, "b": 0, "c": 0}
    loop = iter(loader)
    for count in 1, 5, 40, 3:
        rows = Counter("bac"[source] for batch in first(loop, count) for source in batch["source"])
        assert loader.stats().batches == count
        report = loader.stats(reset=True)
        assert (report.batches, report.tokens) == (count, count * 8 * 4)
        assert report.source_tokens == {name: 4 * rows[name] for name in "abc"}
        if count == 5:
            loader.seek(77)  # What had been made ahead does not count.


def test_filler_is_from_no_source():
    loader = pipeline(st.mix(sources(a=9, b=4)), 8, evaluation=True)
    list(loader)
    assert (loader.stats().tokens, loader.stats().source_tokens) == (64, {"a": 36, "b": 16})


def test_traffic_starts_again_and_a_logger_gets_only_numbers(tmp_path):
    loader = pipeline(counting_rows(40, folder=tmp_path), 8)
    list(loader)
    flat = loader.stats(reset=True).as_dict()
    assert all(type(value) in (int, float) for value in flat.values())
    assert flat["source_tokens/corpus"] == flat["tokens"] == 160
    assert flat["bytes_fetched"] > 0 == flat["queue_depths/ready"]
    after = loader.stats().as_dict()
    assert {key for key, value in after.items() if value} == {"bottleneck/consumer"}


def test_a_loader_that_turns_slow_late_is_blamed_after_a_reset(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stats, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    meter = Meter()
    meter.clock.start()

    def step(stage, wait_s, train_s):
        with meter.waiting, meter.working(stage):
            clock.now += wait_s
        clock.now += train_s

    step("plan", 20, 1000)
    assert meter.stats({}, 0, [], reset=True).bottleneck == "consumer"
    step("fetch", 5, 1)
    report = meter.stats({}, 0, [], reset=False)
    assert (report.bottleneck, report.wait_s, report.elapsed_s) == ("fetch", 5, 6)
