"""What is in the batches, against a slow and plainly right reference."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as hs

import streamtok as st
from streamtok.concurrency.handoff import Handoff
from streamtok.engine.cover import Shards
from streamtok.order import Lanes
from tests.support.counting import counting_rows, pipeline, row_numbers, take, write_shards

SHUFFLES = [True, False, "exact", "shards", Lanes(6, 4), Lanes(7, 3)]


@settings(max_examples=80)
@given(
    num_tokens=hs.integers(12, 900),
    cuts=hs.lists(hs.integers(0, 900), max_size=4),
    dtype=hs.sampled_from(["uint8", "uint16", "uint32", "int32", "int64"]),
    seq_len=hs.integers(1, 11),
    stride=hs.none() | hs.integers(1, 14),
    batch_size=hs.integers(2, 9),
    world_size=hs.integers(1, 5),
    shuffle=hs.sampled_from(SHUFFLES),
    last_batch=hs.sampled_from(["drop", "keep", "pad", "repeat"]),
    first_step=hs.integers(0, 30),
    memory_bytes=hs.sampled_from([None, 4200]),
)
def test_a_pipeline_equals_the_reference(
    tmp_path_factory,
    num_tokens,
    cuts,
    dtype,
    seq_len,
    stride,
    batch_size,
    world_size,
    shuffle,
    last_batch,
    first_step,
    memory_bytes,
):
    tokens = np.random.default_rng(0).integers(256, size=num_tokens).astype(dtype)
    folder = write_shards(tmp_path_factory.mktemp("corpus"), tokens, cuts)
    rows = st.windows(st.open_corpus(folder, dtype=dtype), seq_len, stride=stride)
    starts = range(0, num_tokens - seq_len, stride or seq_len)
    windows = [tokens[start : start + seq_len + 1].tolist() for start in starts]
    count, step_rows = len(windows), batch_size * world_size
    assume(last_batch != "drop" or count >= step_rows)

    # One rank taking one row at a time: the order with no arithmetic of steps around it.
    order = rows.order(Lanes() if shuffle is True else shuffle, 3)
    if last_batch == "repeat":
        firsts = range(first_step * step_rows, (first_step + 12) * step_rows, step_rows)
        steps = [range(first, first + step_rows) for first in firsts]
    else:
        epoch = [range(i, min(i + step_rows, count)) for i in range(0, count, step_rows)]
        epoch = [step for step in epoch if len(step) == step_rows or last_batch != "drop"]
        number, offset = divmod(first_step, len(epoch))
        steps = [[number * count + position for position in step] for step in epoch[offset:]]
    expected = [sorted(windows[row] for row in order.rows_at(np.array(step))) for step in steps]

    delivered = [[] for _ in steps]
    for rank in range(world_size):
        loader = pipeline(
            rows,
            batch_size,
            shuffle=shuffle,
            seed=3,
            rank=rank,
            world_size=world_size,
            memory_bytes=memory_bytes,
            **{"repeat": True} if last_batch == "repeat" else {"last_batch": last_batch},
        )
        loader.seek(first_step)
        for step, batch in zip(delivered, loader, strict=last_batch != "repeat"):
            inputs, targets = batch["inputs"], batch["targets"]
            assert (inputs[:, 1:] == targets[:, :-1]).all()
            assert len(inputs) == batch_size or last_batch == "keep"
            real = batch["loss_mask"].all(axis=1) if last_batch == "pad" else slice(None)
            step += np.c_[inputs, targets[:, -1]][real].tolist()
    assert [sorted(step) for step in delivered] == expected


def test_a_batch_is_a_dict_of_contiguous_int64_tensors_that_may_be_kept():
    batches = list(st.Pipeline(counting_rows(3000, 64), 5))
    assert list(batches[0]) == ["inputs", "targets"]
    for tensor in batches[0].values():
        assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == ((5, 64), torch.int64, True)
    assert sorted(row for batch in batches for row in row_numbers(batch)) == list(range(3000))


@pytest.mark.parametrize(("last_batch", "count"), [("drop", 8), ("keep", 9), ("pad", 9)])
def test_every_rank_gets_the_same_number_of_batches(last_batch, count):
    for rank in range(3):
        loader = pipeline(counting_rows(100, 10), 4, last_batch=last_batch, rank=rank, world_size=3)
        assert len(loader) == len(list(loader)) == count


def test_with_fewer_rows_than_ranks_one_rank_gets_only_filler():
    rows = counting_rows(3)
    batches = [
        batch
        for rank in range(4)
        for batch in pipeline(rows, 1, last_batch="pad", rank=rank, world_size=4)
    ]
    assert sorted(batch["loss_mask"].sum() for batch in batches) == [0, 4, 4, 4]
    assert sorted(row_numbers(b)[0] for b in batches if b["loss_mask"].any()) == [0, 1, 2]


def test_a_step_holds_the_same_rows_at_any_world_size_however_files_are_cut(tmp_path):
    tokens = np.arange(42 * 120 * 4 + 1, dtype=np.uint32)
    seen = []
    for world_size, cuts in [(1, []), (2, [1, 1, 7000]), (3, range(0, 20_000, 999)), (7, [12345])]:
        corpus = st.open_corpus(write_shards(tmp_path / str(world_size), tokens, cuts), dtype="u4")
        ranks = [
            take(pipeline(st.windows(corpus, 4), 42 // world_size, rank=r, world_size=world_size))
            for r in range(world_size)
        ]
        seen.append([sorted(np.concatenate(step)) for step in zip(*ranks, strict=True)])
    assert len(seen[0]) == 120
    assert seen[0] == seen[1] == seen[2] == seen[3]


@pytest.mark.parametrize("shuffle", [True, "exact"])
def test_repeat_runs_across_epochs_that_each_have_their_own_order(shuffle):
    stream = np.ravel(take(pipeline(counting_rows(100), 8, repeat=True, shuffle=shuffle), 25))
    assert sorted(stream[:100]) == sorted(stream[100:]) == list(range(100))
    assert stream[:100].tolist() != stream[100:].tolist()


def test_another_seed_gives_another_order():
    assert take(pipeline(counting_rows(100), 8)) != take(pipeline(counting_rows(100), 8, seed=1))


def test_unshuffled_ranks_take_runs():
    loader = pipeline(counting_rows(12), 3, shuffle=False, rank=1, world_size=2)
    assert take(loader) == [[3, 4, 5], [9, 10, 11]]


def test_a_batch_may_be_larger_than_the_corpus_when_it_repeats():
    (batch,) = take(pipeline(counting_rows(3), 300, repeat=True), 1)
    assert sorted(batch) == [0] * 100 + [1] * 100 + [2] * 100


def test_slices_of_a_corpus_and_of_rows_hold_only_their_tokens(tmp_path):
    tokens = np.arange(401, dtype=np.uint16)
    corpus = st.open_corpus(write_shards(tmp_path, tokens, [50, 50, 203]), dtype="uint16")
    assert corpus[40:300][-100:].read(0, 100).tolist() == list(range(200, 300))
    for rows in (st.windows(corpus[200:281], 4), st.windows(corpus, 4)[40:][10:30]):
        for shuffle in SHUFFLES:
            assert sorted(np.ravel(take(pipeline(rows, 5, shuffle=shuffle)))) == list(range(50, 70))


@pytest.mark.parametrize("memory_bytes", [130_000, 400_000])
@pytest.mark.parametrize("shuffle", [Lanes(48, 16), Lanes(4, 50), False, "exact"])
@pytest.mark.parametrize("in_files", [False, True])
def test_little_memory_changes_no_batch(tmp_path, in_files, shuffle, memory_bytes):
    rows = counting_rows(4000, 64, tmp_path if in_files else None)
    loader = pipeline(rows, 50, shuffle=shuffle, memory_bytes=memory_bytes, prefetch=4)
    batches = take(loader)
    assert batches == take(pipeline(rows, 50, shuffle=shuffle))
    assert sorted(np.ravel(batches)) == list(range(4000))


def test_synthetic_tokens_are_seeded_and_within_the_vocabulary():
    corpus = st.synthetic(10**14, vocab_size=7)
    far = corpus.read(10**13, 10**13 + 1000)
    assert set(far.tolist()) == set(range(7))
    assert far[500:].tolist() == corpus.read(10**13 + 500, 10**13 + 1000).tolist()
    assert far.tolist() != st.synthetic(10**14, vocab_size=7, seed=1).read(0, 1000).tolist()
    assert corpus.read(0, 8).tolist() == [3, 4, 2, 5, 0, 6, 1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"batch_size": 101}, st.DataError, "epoch would be empty"),
        ({"shuffle": "yes"}, ValueError, "shuffle"),
        ({"last_batch": "trim"}, ValueError, "last_batch"),
        ({"seed": None}, TypeError, "seed"),
        ({"rank": 1}, ValueError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "world_size=2, rank is 2, above the limit of 1"),
        ({"stages": print}, TypeError, "not iterable"),
        ({"prefetch": 0}, ValueError, "prefetch"),
        ({"rows": st.synthetic(99, vocab_size=9)}, TypeError, "st.windows"),
        ({"rows": counting_rows(9)[5:5]}, st.DataError, "no rows"),
        (
            {"rows": st.windows(st.synthetic(10**13, vocab_size=9), 2**20), "batch_size": 2**20},
            ValueError,
            "limit of 16 GiB",
        ),
    ],
)
def test_bad_arguments_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        pipeline(**{"rows": counting_rows(100), "batch_size": 4} | options)


def test_a_corpus_shorter_than_one_window_or_a_vast_window_is_refused():
    with pytest.raises(st.DataError, match="needs 11"):
        st.windows(st.open_corpus(np.arange(10)), 10)
    with pytest.raises(ValueError, match="above the limit"):
        st.windows(st.synthetic(10**13, vocab_size=9), 10**12)


def test_ranks_come_from_the_environment_unless_given(monkeypatch):
    rows = counting_rows(16)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert take(pipeline(rows, 4, shuffle=False)) == [[12, 13, 14, 15]]
    assert take(pipeline(rows, 4, shuffle=False, rank=1, world_size=2), 1) == [[4, 5, 6, 7]]


def test_padding_counts_toward_the_limit_on_a_batch():
    corpus = st.open_corpus(np.arange(1000) % 10, eos_id=0)
    assert len(st.Pipeline(st.documents(corpus, 16, pad_id=0, multiple_of=2**10), 64)) == 1
    with pytest.raises(ValueError, match="67,108,864 tokens is above the limit of 16 GiB"):
        st.Pipeline(st.documents(corpus, 16, pad_id=0, multiple_of=2**26), 64)


def test_little_memory_plans_only_the_parts_of_a_round_that_are_due(monkeypatch):
    covers, cover = [], Shards.cover
    monkeypatch.setattr(Shards, "cover", lambda *loader: covers.append(None) or cover(*loader))
    loader = pipeline(counting_rows(4000), 2, memory_bytes=200)
    assert take(loader, 3) == take(pipeline(counting_rows(4000), 2), 3)
    assert len(covers) < 50


def test_two_workers_that_end_a_plan_together_free_its_memory_once(monkeypatch):
    put_items, put = [], Handoff.put  # Credits come back through one.
    monkeypatch.setattr(Handoff, "put", lambda to, item: put_items.append(item) or put(to, item))

    both = threading.Barrier(2, timeout=0.5)

    def in_step(frame, *_):
        if frame.f_code.co_name != "_write":
            return None
        with contextlib.suppress(threading.BrokenBarrierError):  # Once their paths part.
            both.wait()
        return in_step

    monkeypatch.setattr(threading, "_trace_hook", in_step)
    assert len(take(pipeline(counting_rows(16), 8, shuffle=False))) == 2
    assert put_items.count(16 * 4 + 1) == 1
