import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis.strategies import integers, lists

from streamtok.order import NO_POSITION, Ranks
from streamtok.order.orders import ExactOrder, LaneOrder, ShardOrder, default_block_rows, row_seeds
from streamtok.order.permutation import derive, key_from, permute, scatter
from streamtok.order.sharing import share


def digest(values):
    return hashlib.sha256(np.asarray(values, "<i8").tobytes()).hexdigest()[:16]


def lane_order(num_rows, seed=0, lanes=768, block_rows=64):
    return LaneOrder(num_rows, seed, lanes=lanes, block_rows=block_rows)


GOLDEN = {
    "lanes": (
        lambda: lane_order(1_000_003).rows_at(np.arange(0, 3_000_000, 7)),
        "74404921cfab8893",
    ),
    "few rows": (lambda: lane_order(100, seed=-3).rows_at(np.arange(300)), "474445428e4e3575"),
    "15T tokens": (
        lambda: lane_order(7_324_218_749, 7).rows_at(10**10 + np.arange(9999)),
        "e76e372e442ce381",
    ),
    "exact": (
        lambda: ExactOrder(5_000_000_000, 1).rows_at(4_999_999_000 + np.arange(2000)),
        "51d4070b99babd6a",
    ),
    "shards": (
        lambda: ShardOrder(np.array([0, 3, 4, 9, 20]), 2).rows_at(np.arange(100)),
        "06e7714a0eccde87",
    ),
    "row seeds": (lambda: row_seeds(5, np.arange(100)), "51563f60de89208c"),
    "block rows": (
        lambda: [default_block_rows(n) for n in range(1, 200_000, 13)],
        "54ff23ad97268541",
    ),
    "shares": (
        lambda: [
            share(np.arange(500) * 3 * size, np.full(500, 3 * size), 3, Ranks(1, size), lanes)
            for size in (2, 7, 40, 512)
            for lanes in (0, 768)
        ],
        "e91be1e525efb248",
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_order_that_checkpoints_depend_on_has_not_changed(name):
    compute, expected = GOLDEN[name]
    assert digest(compute()) == expected


@given(size=integers(1, 3000), seed=integers(0, 99))
def test_a_permutation_hits_every_index_and_can_be_undone(size, seed):
    shuffled = permute(np.arange(size), size, key_from(seed))
    assert sorted(shuffled) == list(range(size))
    assert permute(shuffled, size, key_from(seed), inverse=True).tolist() == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 7, 30])
def test_every_index_is_equally_likely_to_go_anywhere(size):
    trials = 2000 * size
    keys = derive(key_from(0), np.arange(trials))
    counts = np.bincount(permute(np.zeros(trials, np.int64), size, keys), minlength=size)
    assert np.abs(counts - 2000).max() < 4.5 * np.sqrt(2000)


@given(size=integers(1, 300), key=integers(0, 2**64 - 1), ranks_log2=integers(0, 4))
def test_ranks_taking_turns_at_a_block_each_get_one_run(size, key, ranks_log2):
    rows = scatter(np.arange(size), np.full(size, size), np.full(size, key, np.uint64))
    assert sorted(rows) == list(range(size))
    for rank in range(min(size, 2**ranks_log2)):
        of_rank = rows[rank :: 2**ranks_log2]
        assert of_rank.max() - of_rank.min() + 1 == len(of_rank)


@given(
    num_rows=integers(1, 5000),
    lanes=integers(1, 50),
    block_rows=integers(2, 20),
    epoch=integers(0, 10**9),
)
def test_each_epoch_holds_each_row_once(num_rows, lanes, block_rows, epoch):
    order = lane_order(num_rows, 0, lanes, block_rows)
    positions = epoch * num_rows + np.arange(num_rows)
    rows = order.rows_at(positions)
    assert sorted(rows) == list(range(num_rows))
    assert order.rows_at(positions[::-97]).tolist() == rows[::-97].tolist()


@given(num_rows=integers(1, 5000), lanes=integers(1, 50), block_rows=integers(2, 20))
def test_in_a_round_each_lane_serves_one_run_of_rows(num_rows, lanes, block_rows):
    order, start = lane_order(num_rows, 1, lanes, block_rows), num_rows
    for _ in range(3):
        stop = order.round_stop(start)
        assert 0 < stop - start <= order.round_rows <= lanes * block_rows
        rows = order.rows_at(np.arange(start, stop))
        for lane in range(min(lanes, len(rows))):
            assert np.ptp(rows[lane::lanes]) + 1 == len(rows[lane::lanes])
        start = stop


def test_a_vast_corpus_of_short_rows_does_not_overflow():
    num_rows = 2**49 + 12345
    rows = lane_order(num_rows, block_rows=256).rows_at(num_rows - 1 - np.arange(100_000))
    assert len(set(rows.tolist())) == 100_000
    assert rows.min() >= 0 and rows.max() < num_rows
    assert abs(rows.mean() / num_rows - 0.5) < 0.05


@given(sizes=lists(integers(0, 9), min_size=1, max_size=8).filter(sum))
def test_shards_are_served_whole_and_in_file_order(sizes):
    edges = np.cumsum([0, *sizes])
    rows = ShardOrder(edges, 0).rows_at(np.arange(edges[-1], 2 * edges[-1])).tolist()
    assert sorted(rows) == list(range(edges[-1]))
    for start, size in zip(edges, sizes, strict=False):
        if size:
            assert rows[rows.index(start) :][:size] == list(range(start, start + size))


@pytest.mark.parametrize("batch_rows", [256, 512])
def test_batches_of_topic_sorted_rows_mix_like_a_perfect_shuffle(batch_rows):
    num_rows = 1_000_003
    rows = lane_order(num_rows).rows_at(np.arange(num_rows // batch_rows * batch_rows))
    topics = (rows * 20 // num_rows).reshape(-1, batch_rows)
    variance = np.mean([(topics == topic).sum(axis=1).var() for topic in range(20)])
    assert variance < 1.2 * batch_rows * 0.05 * 0.95


@given(
    start=integers(0, 10**6),
    world_size=integers(1, 20),
    width=integers(1, 9),
    missing=integers(0, 50),
    lanes=integers(0, 30),
)
def test_ranks_share_a_step_out_with_nothing_lost(start, world_size, width, missing, lanes):
    size = max(1, width * world_size - missing)
    shares = [
        share(np.array([start]), np.array([size]), width, Ranks(rank, world_size), lanes)[0]
        for rank in range(world_size)
    ]
    real = [positions[positions != NO_POSITION].tolist() for positions in shares]
    assert sorted(np.concatenate(real)) == list(range(start, start + size))
    for positions, real_positions in zip(shares, real, strict=True):
        assert positions[: len(real_positions)].tolist() == sorted(real_positions)
