import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from tests.mixtures.helpers import BASE, base_of, counting, first, sources
from tests.support.counting import pipeline, write_shards

FEW = st.Lanes(4, 8)


def tokens_in(batches):
    return {int(t) for batch in batches for key in ("inputs", "targets") for t in batch[key].flat}


def all_of(corpus):
    return corpus.read(0, len(corpus)).tolist()


@pytest.mark.parametrize("shuffle", [FEW, "exact", "shards", False])
@pytest.mark.parametrize("stride", [6, 8, 9, 13])
def test_what_is_left_holds_no_trained_token_and_the_rest_is_reported(tmp_path, shuffle, stride):
    folder = write_shards(tmp_path, np.arange(5000, dtype=np.uint32), [1000, 1700, 4000])
    rows = st.windows(st.open_corpus(folder, dtype="uint32")[3:], 8, stride=stride)[7:357]
    old = pipeline(rows, 5, shuffle=shuffle)
    trained = tokens_in(first(old, 15))
    found = st.unseen(rows, old.state_dict())
    left = all_of(found.corpus)
    assert len(set(left)) == len(left) > 100 * min(stride, 8) / 3
    assert trained.isdisjoint(left)
    assert min(left) >= 3 + 7 * stride
    assert max(left) <= 3 + 356 * stride + 8
    if stride <= 9:
        assert len(left) + found.lost_tokens["corpus"] == (350 - 75) * stride


@settings(max_examples=25)
@given(
    some.sampled_from([FEW, st.Lanes(7, 3), "exact", False]),
    some.sets(some.integers(1, 120), max_size=3),
    some.integers(1, 40),
)
def test_a_mixture_leaves_no_trained_token_whatever_its_schedule(shuffle, changes, steps):
    blends = [{"a": 1, "b": 2, "c": 1, "d": 0}, {"a": 3, "c": 1}, {"b": 1}, {"a": 1, "b": 1}]
    rows = st.mix(MIXED, dict(zip([0, *sorted(changes)], blends, strict=False)))
    old = pipeline(rows, 3, shuffle=shuffle)
    batches = first(old, steps)
    found = st.unseen(rows, old.state_dict())
    counts = np.bincount(np.concatenate([batch["source"] for batch in batches]), minlength=4)
    assert found.corpora["d"] is MIXED["d"].corpus
    for name, count in zip("abc", counts.tolist(), strict=False):
        left = all_of(found.corpora[name]) if name in found.corpora else []
        assert len(set(left)) == len(left)
        assert tokens_in(batches).isdisjoint(left)
        assert {token // BASE for token in left} <= {base_of(name) // BASE}
        if count:
            assert len(left) + found.lost_tokens[name] == max(0, len(MIXED[name]) - count) * 4
    assert len(found.corpora["a"]) > 4 * 200


MIXED = sources(a=403, b=500, c=9, d=30)


def test_the_next_stage_resumes_after_a_move_is_traced_to_files_and_has_a_next_stage(tmp_path):
    def stage_two(folder, saved):
        corpus = st.open_corpus(folder, dtype="uint32")
        left = pickle.loads(pickle.dumps(st.unseen(st.windows(corpus, 4), saved).corpus))
        rows = st.mix({"old": st.windows(left, 16), "new": sources(16, b=500)["b"]})
        return pipeline(rows, 4, shuffle=st.Lanes(4, 2))

    folder = write_shards(tmp_path / "here", np.arange(20_001, dtype=np.uint32), [7000])
    one = pipeline(st.windows(st.open_corpus(folder, dtype="uint32"), 4), 8, shuffle=FEW)
    trained, saved = tokens_in(first(one, 100)), one.state_dict()
    two = stage_two(folder, saved)
    batches = first(two, 20)
    assert trained.isdisjoint(tokens_in(batches))

    for step, batch in enumerate(batches[:4]):
        for row, origin in enumerate(two.locate(step)):
            if origin.source == "old":
                runs = [np.fromfile(u, np.uint32, n, offset=4 * at) for u, at, n in origin.spans]
                assert np.concatenate(runs)[:-1].tolist() == batch["inputs"][row].tolist()
                found = two.find(origin.token_offset, shard=origin.shard)
                assert (step, row, 0) in [(s.step, s.row, s.column) for s in found]

    three = st.unseen(two.rows, two.state_dict()).corpora["old"]
    assert len(three) > 10_000
    assert (trained | tokens_in(batches)).isdisjoint(all_of(three))

    moved = stage_two(shutil.copytree(folder, tmp_path / "there"), saved)
    moved.load_state_dict(two.state_dict())
    assert tokens_in(first(moved, 3)) == tokens_in(first(two, 3))
    one.seek(200)
    with pytest.raises(st.CheckpointError, match="'old'"):
        stage_two(folder, one.state_dict()).load_state_dict(two.state_dict())


def test_what_is_left_can_be_masked_and_packed():
    tokens = np.arange(1, 4002)
    tokens[::7] = 0
    old = pipeline(st.windows(st.open_corpus(tokens, eos_id=0), 8), 8, shuffle=FEW)
    trained = tokens_in(first(old, 10))
    left = st.unseen(old.rows, old.state_dict()).corpus
    for rows in (st.windows(left, 32, document_masks=True), st.packed(left, 32, pad_id=0)):
        batches = list(pipeline(rows, 4))
        assert tokens_in(batches) & trained == {0}
        assert batches[0]["segment_ids"].max() > 3


def test_a_stored_mask_stays_with_its_tokens(tmp_path):
    tokens = np.arange(3001, dtype=np.uint16)
    tokens.tofile(tmp_path / "token_ids_part_0.npy")
    (tokens % 3 == 0).tofile(tmp_path / "labels_mask_part_0.npy")
    old = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint16"), 4), 8, shuffle=FEW)
    old.seek(9)
    left = st.unseen(old.rows, old.state_dict()).corpus
    (batch,) = first(pipeline(st.windows(left, 50), 40), 1)
    assert (batch["loss_mask"] == (batch["targets"] % 3 == 0)).all()


def test_fifteen_trillion_tokens_need_no_table(caplog):
    old = pipeline(st.windows(st.synthetic(15 * 10**12, vocab_size=50_000), 2048), 1024)
    old.seek(3_000_000)
    found = st.unseen(old.rows, old.state_dict())
    assert len(pickle.dumps(found.corpus)) < 5000
    assert found.lost_tokens["corpus"] < 2e8
    assert f"{found.lost_tokens['corpus']:,} are lost" in caplog.text
    assert len(found.corpus) == pytest.approx(15e12 - 3e6 * 1024 * 2048, rel=1e-4)
    new = pipeline(st.windows(found.corpus, 8192), 2, shuffle="exact", prefetch=1)
    assert new.locate(10**6)[0].shard == "<synthetic>"


def test_what_cannot_be_done_safely_is_refused():
    corpus = counting("a", 4001, eos_id=0)
    rows = st.windows(corpus, 4)
    old = pipeline(rows, 10, shuffle=FEW)
    with pytest.raises(st.CheckpointError, match="seq_len"):
        st.unseen(st.windows(corpus, 8), old.state_dict())
    with pytest.raises(TypeError, match="windows"):
        st.unseen(st.packed(corpus, 4, pad_id=0), old.state_dict())
    old.seek(100)
    with pytest.raises(st.DataError, match="Nothing is left"):
        st.unseen(rows, old.state_dict())
    twice = pipeline(st.mix({"x": rows[:600], "y": rows[500:]}), 10, shuffle=FEW)
    with pytest.raises(st.DataError, match="same tokens"):
        st.unseen(twice.rows, twice.state_dict())
    halves = pipeline(st.mix({"x": rows[:500], "y": rows[500:]}), 10, shuffle=FEW)
    assert list(st.unseen(halves.rows, halves.state_dict()).corpora) == ["x", "y"]


def test_equally_long_slices_of_what_is_left_do_not_share_cached_documents(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 9, 4001, dtype=np.uint16)
    folder = write_shards(tmp_path / "data", tokens, range(500, 4000, 500))
    corpus = st.open_corpus(folder, dtype="uint16", eos_id=0, cache_dir=tmp_path / "cache")
    old = pipeline(st.windows(corpus, 4), 125, shuffle="shards")
    old.seek(1)
    left = st.unseen(old.rows, old.state_dict()).corpus
    for start in left.shard_starts[:3]:
        part = left[start : start + 400]
        in_memory = st.open_corpus(part.read(0, 400), eos_id=0)
        assert part.document_lengths().tolist() == in_memory.document_lengths().tolist()


def test_skips_that_do_not_carry_over_are_reported(caplog):
    old = pipeline(MIXED["a"], 4, shuffle=FEW)
    old.skip([3])
    for step, is_ahead in ((2, True), (3, False)):
        caplog.clear()
        old.seek(step)
        st.unseen(old.rows, old.state_dict())
        assert ("yet to skip" in caplog.text) == is_ahead
