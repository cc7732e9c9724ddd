"""The arithmetic of mixtures, with no I/O."""

import zlib
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtok.mixing.building import whole_weights
from streamtok.mixing.sequences import Sequences, quota
from streamtok.mixing.weighted_order import MixtureOrder
from streamtok.order.orders import ExactOrder, FileOrder, LaneOrder, ShardOrder

POSITIONS = 700


def order_of(sizes, phases, seed=0, lanes=768, block_rows=64):
    named = {f"s{number:03}": size for number, size in enumerate(sizes)}
    sequences = Sequences(named, seed, [block_rows] * len(sizes))
    return MixtureOrder(sequences, phases, lanes, block_rows)


def stream(order, sizes, stop, start=0):
    """Return the source at each position, and the row in it."""
    rows, edges = order.rows_at(np.arange(start, stop)), np.cumsum([0, *sizes])
    sources = np.searchsorted(edges, rows, side="right") - 1
    return sources, rows - edges[sources]


@some.composite
def mixtures(draw):
    sizes = draw(some.lists(some.integers(1, 12) | some.integers(1, 400), min_size=1, max_size=4))
    weights = some.lists(some.integers(0, 5), min_size=len(sizes), max_size=len(sizes)).filter(any)
    starts = sorted({0} | draw(some.sets(some.integers(1, 300), max_size=6)))
    phases = {start: draw(weights) for start in starts}
    return sizes, phases, draw(some.integers(0, 9)), *draw(shapes)


shapes = some.tuples(some.integers(1, 20), some.integers(1, 9))


@settings(max_examples=60)
@given(mixtures())
def test_no_row_comes_early_and_none_is_lost(mixture):
    sizes, phases = mixture[:2]
    order = order_of(*mixture)
    sources, rows = stream(order, sizes, POSITIONS)
    for source, size in enumerate(sizes):
        served = rows[sources == source].tolist()
        for start in range(0, len(served), size):
            epoch = served[start : start + size]
            assert len(set(epoch)) == len(epoch)
    starts = np.array(list(phases))
    in_force = np.array(list(phases.values()))[starts.searchsorted(range(POSITIONS), "right") - 1]
    assert in_force[range(POSITIONS), sources].all()
    assert order.served(POSITIONS).tolist() == np.bincount(sources, minlength=len(sizes)).tolist()


@settings(max_examples=30)
@given(mixtures(), some.integers(1, 400), some.integers(1, 50))
def test_new_weights_and_sources_leave_the_past_as_it_was(mixture, position, new_size):
    sizes, phases, *options = mixture
    later = {start: [*weights, 0] for start, weights in phases.items() if start < position}
    later[position] = [1] * (len(sizes) + 1)
    was = order_of(sizes, phases, *options).rows_at(np.arange(position))
    now = order_of([*sizes, new_size], later, *options).rows_at(np.arange(position))
    assert now.tolist() == was.tolist()


@settings(max_examples=30)
@given(mixtures(), some.lists(some.integers(0, POSITIONS - 1), min_size=1, max_size=3))
def test_a_position_and_its_row_lead_to_each_other(mixture, positions):
    order = order_of(*mixture)
    rows = order.rows_at(np.arange(POSITIONS))
    sources, _ = stream(order, mixture[0], POSITIONS)
    assert order.rows_at(np.array(positions)).tolist() == rows[positions].tolist()
    for position in positions:
        epoch = (
            int((sources[:position] == sources[position]).sum()) // mixture[0][sources[position]]
        )
        assert order.position_of(int(rows[position]), epoch) == position
        assert order.epochs_at(np.array([position])).tolist() == [epoch]


@pytest.mark.parametrize("lanes", [5, 16])
def test_rows_do_not_depend_on_how_many_are_asked_for_at_once(lanes):
    phases = {0: (5, 2, 1, 1), 333: (1, 4, 2, 0)}
    order = order_of([1000, 131, 97, 9], phases, lanes=lanes, block_rows=6)
    few_at_a_time = [order.rows_at(part) for part in np.arange(800).reshape(-1, 4)]
    assert order.rows_at(np.arange(800)).tolist() == np.concatenate(few_at_a_time).tolist()


@settings(max_examples=15)
@given(some.integers(1, 300), shapes, some.integers(0, 899))
def test_every_order_can_be_inverted_and_knows_what_it_has_not_begun(size, shape, position):
    for order in (
        LaneOrder(size, 1, lanes=shape[0], block_rows=shape[1]),
        ExactOrder(size, 1),
        FileOrder(size),
        ShardOrder(np.array([0, size // 3, size // 2, size]), 1),
    ):
        rows = order.rows_at(np.arange(900)).tolist()
        assert order.position_of(rows[position], position // size) == position
        left = [
            first + row
            for blocks in order.begun(position % size, size)
            for first in blocks.first_rows(np.array(blocks.numbers, np.int64)).tolist()
            for row in range(blocks.rows)
        ]
        assert len(set(left)) == len(left) >= size - position % size - shape[0] * shape[1]
        assert set(left) <= set(rows[position % size : size])


@pytest.mark.parametrize("count", [3, 200])
def test_a_million_rows_hold_each_share_within_two_thousandths(count):
    weights = np.random.default_rng(0).integers(1, 1000, count) ** 2
    sizes = [100_000] * count
    sources, _ = stream(order_of(sizes, {0: weights.tolist()}), sizes, 1_000_000)
    shares = np.bincount(sources, minlength=count) / len(sources)
    assert np.abs(shares - weights / weights.sum()).max() < 0.002


@pytest.mark.parametrize("count", [200, 2000])
@pytest.mark.parametrize("large", [0, 77, -1])
def test_many_equal_sources_do_not_round_together_at_the_cost_of_a_large_one(count, large):
    weights = np.ones(count, int)
    weights[large] = count
    order, shares = order_of([10**6] * count, {0: weights.tolist()}), weights / weights.sum()
    assert np.abs(order.served(10**6) / 10**6 - shares).max() < 0.0002
    for start in range(0, 10 * order.round_rows, order.round_rows):
        assert np.abs(order.served(start + 768) - order.served(start) - 768 * shares).max() < 3


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (7, 2, 1)])
def test_global_batches_hold_the_blend_and_no_rank_is_tied_to_a_source(weights):
    sizes, share = [10**6] * len(weights), weights[0] / sum(weights)
    sources, _ = stream(order_of(sizes, {0: weights}, block_rows=4), sizes, 768 * 4 * 40)
    for batch_rows in (16, 64, 512):
        counts = (sources == 0).reshape(-1, batch_rows).sum(axis=1)
        assert np.abs(counts - share * batch_rows).max() < 3
    for world_size in (2, 4, 8, 16):
        assert np.abs((sources == 0).reshape(-1, world_size).mean(axis=0) - share).max() < 0.04


def test_short_phases_do_not_starve_a_rare_source():
    phases = {start: (2000 + start % 7, 1) for start in range(0, 768 * 200, 768)}
    assert 50 < order_of([10**6, 10**6], phases).served(768 * 200)[1] < 110


def test_the_far_future_of_a_huge_mixture_is_computed_directly():
    sizes = [5 * 10**9, 10**9, 7]
    order = order_of(sizes, {0: (7, 3, 0), 10**9 + 5: (10**6, 10**6, 1)})
    rows = order.rows_at(np.arange(15 * 10**8, 15 * 10**8 + 5000))
    assert len(set(rows.tolist())) > 4990
    assert order.position_of(int(rows[9]), 0) == 15 * 10**8 + 9


@given(some.lists(some.integers(0, 10**9), min_size=1, max_size=9).filter(any), some.integers(0))
def test_one_more_slot_goes_to_exactly_one_source(weights, slots):
    pairs = zip(quota(slots, weights), quota(slots + 1, weights), strict=True)
    assert sorted(after - before for before, after in pairs) == [0] * (len(weights) - 1) + [1]


@given(some.lists(some.integers(1, 10**9), min_size=1, max_size=40), some.integers(0))
def test_a_quota_is_within_two_slots_and_ignores_sources_at_zero(weights, slots):
    counts = quota(slots, weights)
    for count, weight in zip(counts, weights, strict=True):
        assert abs(count - Fraction(slots * weight, sum(weights))) < 2
    assert quota(slots, [own for weight in weights for own in (0, weight)])[1::2] == counts


@given(some.lists(some.integers(1, 10**4), min_size=1, max_size=30))
def test_weights_do_not_depend_on_their_scale(counts):
    shares = [Fraction(count / sum(counts)) for count in counts]
    assert whole_weights(shares) == whole_weights(list(map(Fraction, counts)))


GOLDEN = {
    (0, 768, 64): ([4875597039, 5000011357, 1720312298], 970083339),
    (-5, 12, 5): ([5000034081, 3440407254, 5000064023], 2083648957),
    (1, 768, 1): ([5000022140, 5000070338, 1661751105], 3216399919),
    (None, 768, 1): ([0, 5000000000, 1], 2312400370),
}


@pytest.mark.parametrize(("seed", "lanes", "block_rows"), GOLDEN)
def test_the_order_is_pinned(seed, lanes, block_rows):
    """Checkpoints depend on these. A change needs a new state version."""
    assert pinned(seed, lanes, block_rows) == GOLDEN[seed, lanes, block_rows]


def test_quotas_and_rounded_weights_are_pinned():
    assert quota(768, [5, 0, 1, 1, 40, 1, 7, 7, 3, 90, 1]) == [
        24,
        0,
        5,
        5,
        197,
        5,
        34,
        35,
        15,
        443,
        5,
    ]
    assert whole_weights([Fraction(n**0.5) for n in (2, 3, 1e-30)]) == [816496581, 10**9, 1]


def pinned(seed, lanes, block_rows):
    phases = {0: (7, 3, 0, 1), 1001: (1, 1, 1, 1), 1030: (0, 5, 2, 1), 60_000: (9, 1, 1, 0)}
    order = order_of([5 * 10**9, 70_001, 333, 10], phases, seed, lanes, block_rows)
    rows = order.rows_at(np.r_[0:2000, 59_500:60_500, 10**12 : 10**12 + 500])
    return rows[:3].tolist(), zlib.crc32(rows.astype("<i8").tobytes())
