"""With `balance` a step holds the same rows, dealt by their documents' lengths."""

import subprocess
import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, lists, sampled_from, sets, tuples

import streamtok as st
from benchmarks.balance import CHATS, LENGTHS, lognormal_tokens
from streamtok.integrations import cursor
from streamtok.order import balancing
from tests.support.counting import pipeline
from tests.support.fault_proxy import FaultProxy


def counting_corpus(first):
    """Every token but a document's last is unique, so a row's tokens name it."""
    ends = np.cumsum(np.random.default_rng(first).integers(3, 16, 150))
    tokens = np.arange(first, first + ends[-1], dtype=np.uint32)
    tokens[ends - 1] = 0
    return st.open_corpus(tokens, eos_id=0)


CORPUS = counting_corpus(1)
WINDOWS = st.windows(counting_corpus(10_000), 16)
VIEWS = {
    "packed": st.packed(CORPUS, 16),
    "documents": st.documents(CORPUS, 16)[3:],
    "mixed": st.mix({"packed": st.packed(CORPUS, 16), "windows": WINDOWS}, passes=1),
}


def rows_in(batches):
    """Return each row's inputs without padding, leaving out filler."""
    return [
        tuple(inputs[segments > 0].tolist())
        for batch in batches
        for inputs, segments in zip(batch["inputs"], batch["segment_ids"], strict=True)
        if segments.any()
    ]


@settings(max_examples=25)
@given(
    view=sampled_from(sorted(VIEWS)),
    jobs=lists(
        tuples(sampled_from([(1, 1), (4, 1), (3, 2), (2, 3), (6, 4)]), booleans(), integers(1, 4)),
        min_size=2,
        max_size=2,
    ),
    ending=sampled_from([{}, {"last_batch": "keep"}, {"last_batch": "pad"}, {"repeat": True}]),
    skipped=sets(integers(0, 6), max_size=2),
)
def test_each_steps_rows_are_those_of_one_process(view, jobs, ending, skipped):
    rows, state = VIEWS[view], None
    alone = pipeline(rows, 24, **ending)
    alone.skip(skipped)
    for (batch_size, world_size), balance, count in jobs:
        options = ending | {"global_batch_size": 24, "world_size": world_size, "balance": balance}
        ranks = [pipeline(rows, batch_size, rank=rank, **options) for rank in range(world_size)]
        for loader in ranks:
            loader.load_state_dict(state) if state else loader.skip(skipped)
        for steps in islice(zip(*(loader.steps() for loader in ranks), strict=True), count):
            assert sorted(rows_in(chain(*steps))) == sorted(rows_in(islice(alone, 1)))
            located = ranks[0].locate(alone.step - 1, rank=world_size - 1)
            firsts = [
                (10_000 if row.source == "windows" else 1) + row.token_offset for row in located
            ]
            found = [row[0] or first for row, first in zip(rows_in(steps[-1]), firsts, strict=True)]
            assert found == firsts
        state = ranks[0].state_dict()
        assert state == ranks[-1].state_dict()


def test_windows_keep_their_place_and_are_found_there():
    options = {"global_batch_size": 24, "rank": 1, "world_size": 2}
    plain, dealt = (pipeline(VIEWS["mixed"], 3, balance=flag, **options) for flag in (False, True))
    pairs = list(zip(plain.locate(1), dealt.locate(1), strict=True))
    assert {was.source for was, now in pairs if was != now} == {"packed"}
    row, window = next((row, now) for row, (_, now) in enumerate(pairs) if now.source == "windows")
    (sighting,) = dealt.find(window.token_offset + 1, source="windows")
    assert (sighting.step, sighting.rank, sighting.row) == (1, 1, row)


def test_a_loop_that_is_left_inside_a_step_goes_on_with_the_same_deal():
    whole, broken = (
        pipeline(VIEWS["documents"], 4, global_batch_size=24, balance=True) for _ in "ab"
    )
    assert rows_in(next(iter(broken)) for _ in range(8)) == rows_in(islice(whole, 8))


def test_pairs_are_sorted_by_their_longer_side(tmp_path):
    sides = np.random.default_rng(0).integers(2, 30, (16, 2))
    masked = [([1] * length, [True] * length) for length in sides.ravel()]
    st.write(tmp_path / "pairs", masked, dtype="uint16", pairs=True)
    rows = st.pairs(st.open_corpus(tmp_path / "pairs"), 32)
    widths = [
        batch["inputs"].shape[2] for batch in pipeline(rows, 4, global_batch_size=16, balance=True)
    ]
    assert widths == sorted(sides.max(axis=1) - 1, reverse=True)[::4]


def test_documents_get_little_padding_and_plan_says_so():
    corpus = st.open_corpus(lognormal_tokens(*CHATS, 700_000), eos_id=0)
    rows = st.documents(corpus, 4096, overflow="truncate")
    for balance, (least, most) in {False: (0.55, 0.7), True: (0.05, 0.12)}.items():
        loader = pipeline(rows, 8, global_batch_size=256, balance=balance)
        plan = loader.plan(10**5)
        padding = np.concatenate([batch["segment_ids"].ravel() == 0 for batch in loader]).mean()
        assert least < padding < most
        assert (plan.balanced if balance else plan.unbalanced).padding == pytest.approx(padding)
    assert "With balance=True" in str(plan)
    assert pipeline(WINDOWS, 2, global_batch_size=8).plan(100).balanced is None


@pytest.mark.parametrize("batch_size", [1, 2])
def test_ranks_take_equally_long_on_packed_rows(batch_size):
    corpus = st.open_corpus(lognormal_tokens(*LENGTHS[32_768], 258 * 32_768), eos_id=0)
    options = {"global_batch_size": 256, "rank": 0, "world_size": 32}
    plan = pipeline(st.packed(corpus, 32_768), batch_size, **options).plan(10**6)
    assert plan.balanced.time < 1.1 < 1.2 < plan.unbalanced.time


@pytest.mark.parametrize("view", [st.packed, st.documents])
def test_from_a_bucket_it_fetches_little_more_than_it_uses(s3, tmp_path, view):
    lognormal_tokens(*CHATS, 600_000).tofile(tmp_path / "train.bin")
    with FaultProxy(s3.endpoint) as proxy:
        options = {"storage_options": s3.storage_options | {"endpoint_url": proxy.endpoint}}
        rows = view(st.open_corpus(s3.upload(tmp_path), dtype="uint16", eos_id=0, **options), 2048)
        options = {"global_batch_size": 32, "rank": 1, "world_size": 4, "shuffle": st.Lanes(8)}
        loader, before = pipeline(rows, 2, balance=True, **options), proxy.counts()["body_bytes"]
        used = 2 * sum(map(len, rows_in(loader)))
        assert used <= proxy.counts()["body_bytes"] - before <= 1.2 * used


@pytest.mark.parametrize(("view", "accumulation"), [(st.packed, 4), (st.documents, 32)])
def test_short_rows_mostly_stay_on_their_rank(view, accumulation):
    rows = view(st.open_corpus(lognormal_tokens(*LENGTHS[8192], 260 * 8192), eos_id=0), 8192)
    options = {"global_batch_size": 8 * accumulation, "rank": 0, "world_size": 8}
    plain, dealt = (pipeline(rows, 1, balance=flag, **options) for flag in (False, True))
    before, after = (
        {row.source_row for step in range(7) for row in loader.locate(step)}
        for loader in (plain, dealt)
    )
    assert len(after - before) <= len(before) // 7
    plan = dealt.plan(10**5)
    assert plan.balanced.time < plan.unbalanced.time


@settings(max_examples=50)
@given(shape=tuples(*[integers(1, 5)] * 3), seed=integers(0, 99), free=sampled_from([0, 0.6, 1]))
def test_every_deal_gives_each_row_one_place_and_moves_only_free_ones(shape, seed, free):
    random = np.random.default_rng(seed)
    costs, is_free = random.integers(0, 10**9, shape), random.random(shape) < free
    for name in "cost", "cost_with_few_moves", "length", "length_with_no_moves":
        origins = getattr(balancing, f"by_{name}")(costs, is_free)
        assert sorted(origins[is_free]) == np.flatnonzero(is_free).tolist()
        assert origins[~is_free].tolist() == np.flatnonzero(~is_free).tolist()


@pytest.mark.parametrize(
    ("options", "warns"),
    [({}, True), ({"shuffle": st.Lanes(4096)}, False), ({"shuffle": "exact"}, False)],
)
def test_plan_warns_of_a_step_with_far_more_rows_than_lanes(options, warns):
    rows = st.windows(st.synthetic(10**8, vocab_size=9), 64)
    plan = pipeline(rows, 8, global_batch_size=4096, **options).plan(10**6)
    assert ("st.Lanes(4096)" in str(plan)) == warns


def test_a_trainers_short_step_is_left_as_it_is():
    plain = pipeline(VIEWS["documents"][:40], 4, last_batch="pad")
    dealt = pipeline(plain.rows, 4, last_batch="pad")
    cursor.adopt(dealt, accumulation=6, balance=True)
    (full, short), batches = dealt.steps(), list(plain)
    assert rows_in(full) != rows_in(batches[:6])
    assert (len(short), rows_in(short)) == (4, rows_in(batches[6:]))


@pytest.mark.slow
def test_the_example_on_two_ranks_trains_as_one_batch_of_the_whole_step_does():
    from examples import gradient_accumulation as example

    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [sys.executable, *launch, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output(
        [*command, "-m", example.__name__], cwd=Path(__file__).parents[2], text=True, timeout=300
    )
    corpus = st.open_corpus(np.concatenate(example.documents(160)), eos_id=example.EOS_ID)
    expected = example.train(st.Pipeline(st.documents(corpus, 40, pad_id=example.PAD_ID), 16))
    assert [*map(float, printed.split()[1:])] == pytest.approx(expected, abs=1e-3)
