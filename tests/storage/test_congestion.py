"""`Congestion` against simulated stores, so that no clock is involved."""

import math
import random

import pytest

from streamtok.storage.remote.retry import Congestion

SIZE = 256 << 10


def limits(congestion, latency_s, rounds=40):
    """Keep the store as busy as is allowed. `latency_s` is a function of the reads in flight."""
    history = []
    for _ in range(rounds):
        in_flight = sum(iter(lambda: congestion.try_start(SIZE), False))
        for _ in range(in_flight):
            congestion.record(SIZE, latency_s(in_flight))
            congestion.finish(SIZE)
        history.append(congestion.limit)
    return history


def test_a_distant_store_with_uneven_latency_gets_the_most_requests():
    draw = random.Random(0)
    assert set(limits(Congestion(256), lambda _: 0.015 + draw.expovariate(20))[5:]) == {256}


def test_a_link_that_is_already_full_is_not_flooded():
    congestion = Congestion(1024)
    at_first = congestion.limit
    assert max(limits(congestion, lambda in_flight: 0.01 * in_flight)) <= 3 * at_first


def test_an_outage_slows_requests_and_a_slower_store_afterwards_gets_them_back():
    congestion = Congestion(256)
    limits(congestion, lambda _: 0.01)
    assert limits(congestion, lambda _: math.inf)[-1] == 16
    assert limits(congestion, lambda _: 0.1)[-1] == 256


@pytest.mark.parametrize("later_s", [0.04, 0.05, 0.059, 0.07, 1.0])
def test_a_store_that_slows_down_of_itself_still_gets_the_most_requests(later_s):
    congestion = Congestion(256)
    limits(congestion, lambda _: 0.03, rounds=1)
    assert limits(congestion, lambda _: later_s, rounds=120)[-1] == 256


def test_hedges_add_at_most_two_per_cent_however_many_are_wanted():
    congestion, hedges = Congestion(256), 0
    for _ in range(10_000):
        hedges += congestion.try_hedge(SIZE, 1)
        congestion.record(SIZE, 0.03)
    assert 190 <= hedges <= 201


def test_nothing_is_hedged_while_many_reads_are_slow_together():
    congestion = Congestion(256)
    assert not congestion.try_hedge(SIZE, congestion.limit)


def test_what_counts_as_slow_follows_the_store_and_the_size():
    near, far = Congestion(256), Congestion(256)
    limits(near, lambda _: 0.03)
    limits(far, lambda _: 2.0)
    assert 0.03 < near.overdue_s(SIZE) < 0.1 < 2.0 < far.overdue_s(SIZE)
    assert near.overdue_s(8 * SIZE) == 8 * near.overdue_s(SIZE)
