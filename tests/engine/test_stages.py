"""User stages, backpressure, memory bounds and statistics."""

import asyncio
import contextvars
import re
import threading
import time

import numpy as np
import pytest

import streamtok as st
import streamtok.core
from tests.support.counting import counting_rows, pipeline, row_numbers, take, write_shards
from tests.support.resources import wait_until

NUM_ROWS = 200
EPOCH = take(pipeline(counting_rows(NUM_ROWS), 4))


def test_stages_of_every_kind_run_in_order_off_the_callers_thread(rows):
    def mark(name):
        return lambda batch: batch | {"trail": batch.get("trail", "") + name}

    async def asynchronous(batch):
        await asyncio.sleep(0)
        return mark("b")(batch)

    def where(batch):
        return batch | {"thread": threading.get_ident()}

    stages = [asynchronous, mark("a"), asynchronous, lambda batch: asynchronous(batch), where]
    batches = list(pipeline(rows, 4, stages=stages))
    assert take(batches) == EPOCH
    assert {batch["trail"] for batch in batches} == {"babb"}
    assert threading.get_ident() not in {batch["thread"] for batch in batches}
    assert "row_seeds" not in batches[0]


def test_plain_stages_that_follow_each_other_share_one_trip_to_a_thread(rows):
    trip = contextvars.ContextVar("trip", default="another")  # Each trip has its own context.
    stages = [lambda batch: trip.set("same") and batch, lambda batch: batch | {"trip": trip.get()}]
    assert {batch["trip"] for batch in pipeline(rows, 4, stages=stages)} == {"same"}


def test_an_async_stage_leaves_nothing_behind_for_the_next_batch(rows):
    calls, tasks = contextvars.ContextVar("calls", default=0), []

    async def stage(batch):
        for earlier in tasks:
            earlier.cancel()
        tasks.append(asyncio.current_task())
        calls.set(calls.get() + 1)
        return batch | {"calls": calls.get()}

    assert [batch["calls"] for batch in pipeline(rows, 4, stages=[stage])] == [1] * len(EPOCH)


def test_stage_workers_overlap_and_keep_the_order(rows):
    together = threading.Barrier(2, timeout=20)

    def stage(batch):
        together.wait()
        return batch

    assert take(pipeline(rows, 4, stages=[stage], stage_workers=2)) == EPOCH


def test_row_seeds_follow_the_position_whatever_the_ranks(rows):
    def seeds(step, batch_size, **options):
        loader = pipeline(
            rows, batch_size, stages=[lambda b: b | {"seen": b["row_seeds"]}], **options
        )
        loader.seek(step)
        batch = next(iter(loader))
        return dict(zip(row_numbers(batch), batch["seen"].tolist(), strict=True))

    halves = [seeds(3, 4, rank=rank, world_size=2) for rank in range(2)]
    assert halves[0] | halves[1] == seeds(3, 8)
    assert len({*seeds(0, 200).values(), *seeds(1, 200).values()}) == 400


@pytest.mark.parametrize("stages", [[], [lambda batch: batch]])
@pytest.mark.parametrize("prefetch", [1, 3, 13])
def test_no_more_batches_are_made_than_prefetch_allows(rows, monkeypatch, stages, prefetch):
    made, assemble = [], streamtok.core.assemble

    def counted(*arguments):
        for first_line, stop_line, *_ in arguments[-1]:
            made.extend(line for line in range(first_line, stop_line, 4) if line >= 0)
        return assemble(*arguments)

    monkeypatch.setattr("streamtok.engine.batches.assemble", counted)
    loader = pipeline(rows, 4, prefetch=prefetch, stages=stages)
    for taken, _ in enumerate(loader, 1):
        wanted = min(50 - taken, prefetch // 2 + 1)
        wait_until(lambda wanted=wanted: loader.stats().queue_depths["ready"] >= wanted)
        assert taken <= len(made) <= taken + prefetch


def test_fetching_stops_at_the_memory_bound_while_the_loop_stalls(tmp_path):
    write_shards(tmp_path, np.arange(8_000_001, dtype=np.uint32))
    rows = st.windows(st.open_corpus(tmp_path, dtype="uint32"), 500)
    loader = pipeline(rows, 8, shuffle=False, memory_bytes=2_400_000)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: loader.stats().bytes_fetched > 1_000_000)
    assert loader.stats().bytes_fetched <= 2_400_000
    assert sum(1 for _ in batches) == 1999


def test_a_small_repeating_corpus_is_not_planned_far_ahead(tmp_path):
    write_shards(tmp_path, np.arange(40_001, dtype=np.uint16))
    loader = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint16"), 4), 100, repeat=True)
    for _ in zip(range(300), loader, strict=False):
        assert loader.stats().bytes_fetched <= 12 * 80_002


def test_too_little_memory_is_an_error_naming_a_minimum_that_works(rows, caplog):
    with pytest.raises(ValueError, match="minimum") as refusal:
        pipeline(rows, 4, memory_bytes=10)
    minimum = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(ValueError, match="minimum"):
        pipeline(rows, 4, memory_bytes=minimum - 1)
    assert take(pipeline(rows, 4, memory_bytes=minimum)) == EPOCH
    assert "read a few at a time" in caplog.text


def test_stats_count_what_was_delivered_and_read(tmp_path):
    write_shards(tmp_path, np.arange(801, dtype=np.uint16), [300])
    loader = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint16"), 4), 4)
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.tokens, stats.bytes_fetched, stats.requests) == (50, 800, 1602, 2)
    assert stats.tokens_per_s == stats.tokens / stats.elapsed_s
    assert 0 < stats.wait_s < stats.elapsed_s
    assert loader.stats() == stats


def test_the_bottleneck_is_whatever_the_loop_is_waiting_for(rows):
    go = threading.Event()
    loader = pipeline(rows, 4, stages=[lambda batch: go.wait(20) and batch])

    def open_once_blamed():
        wait_until(lambda: loader.stats().bottleneck == "stages")
        go.set()

    opener = threading.Thread(target=open_once_blamed)
    opener.start()
    batches = iter(loader)
    next(batches)
    opener.join()
    assert go.is_set()
    wait_until(lambda: time.sleep(0.01) or loader.stats().bottleneck == "consumer")
