"""`Pace` against simulated stores, so that no clock is involved."""

import math
import random

from streamtok.storage.remote.pace import Pace

SIZE = 256 << 10


def limits(pace, latency_s, rounds=40):
    """Keep the store as busy as `pace` allows. `latency_s` is a function of the reads in flight."""
    history = []
    for _ in range(rounds):
        in_flight = sum(iter(lambda: pace.try_start(SIZE), False))
        for _ in range(in_flight):
            pace.record(SIZE, latency_s(in_flight))
            pace.finish(SIZE)
        history.append(pace.limit)
    return history


def test_a_distant_store_with_uneven_latency_gets_the_most_requests():
    draw = random.Random(0)
    assert set(limits(Pace(256), lambda _: 0.015 + draw.expovariate(20))[5:]) == {256}


def test_a_link_that_is_already_full_is_not_flooded():
    pace = Pace(1024)
    at_first = pace.limit
    assert max(limits(pace, lambda in_flight: 0.01 * in_flight)) <= 3 * at_first


def test_an_outage_slows_requests_and_a_slower_store_afterwards_gets_them_back():
    pace = Pace(256)
    limits(pace, lambda _: 0.01)
    assert limits(pace, lambda _: math.inf)[-1] == 16
    assert limits(pace, lambda _: 0.1)[-1] == 256


def test_hedges_add_at_most_two_per_cent_however_many_are_wanted():
    pace, hedges = Pace(256), 0
    for _ in range(10_000):
        hedges += pace.try_hedge(SIZE)
        pace.record(SIZE, 0.03)
    assert 190 <= hedges <= 201


def test_nothing_is_hedged_while_many_reads_are_slow_together():
    pace = Pace(256)
    pace.overdue = pace.limit
    assert not pace.try_hedge(SIZE)


def test_what_counts_as_slow_follows_the_store_and_the_size():
    near, far = Pace(256), Pace(256)
    limits(near, lambda _: 0.03)
    limits(far, lambda _: 2.0)
    assert 0.03 < near.overdue_s(SIZE) < 0.1 < 2.0 < far.overdue_s(SIZE)
    assert near.overdue_s(8 * SIZE) == 8 * near.overdue_s(SIZE)
