"""`unseen` against a plain reference: the set of all targets, less those trained on or skipped."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from streamtok.subsets import leftovers
from tests.mixing.helpers import as_version, as_version_1, base_of, counting, first, sources
from tests.support.counting import pipeline, write_shards

FEW = st.Lanes(4, 8)
MIXED = sources(a=403, b=500, c=9, d=30)


def tokens_in(batches):
    """Return the targets that count."""
    kept = (b["targets"][b["loss_mask"]] if "loss_mask" in b else b["targets"] for b in batches)
    return {int(target) for targets in kept for target in targets.flat}


def targets_at(loader, steps):
    """Return the targets of some steps, on all ranks, as offsets in each source."""
    found = {}
    for step in steps:
        for rank in range(loader.world_size):
            for origin in loader.locate(step, rank=rank):
                (span,) = origin.spans
                offsets = range(span.token_offset + 1, span.token_offset + span.num_tokens)
                found.setdefault(origin.source or "corpus", set()).update(offsets)
    return found


def left_in(corpus):
    """Return the targets that count, having checked that each follows its own input, and once."""
    batch = pipeline(st.windows(corpus, len(corpus) - 1), 1).peek()
    inputs, targets = (batch[key][batch["loss_mask"]] for key in ("inputs", "targets"))
    assert (targets == inputs + 1).all()
    assert len(set(targets.tolist())) == len(targets)
    return set(targets.tolist())


@pytest.mark.parametrize("most_listed", [10**6, 0])
@pytest.mark.parametrize("shuffle", [FEW, "exact", "shards", False])
@pytest.mark.parametrize("stride", [3, 6, 8])
def test_every_target_is_left_but_those_trained_on_or_skipped(
    tmp_path, monkeypatch, shuffle, stride, most_listed
):
    monkeypatch.setattr(leftovers, "_MOST_LISTED_BLOCKS", most_listed)
    folder = write_shards(tmp_path, np.arange(3004, dtype=np.uint32), [1000, 1700])
    rows = st.windows(st.open_corpus(folder, dtype="uint32")[3:], 8, stride=stride)
    old = pipeline(rows, 5, shuffle=shuffle)
    used = tokens_in(first(old, 15))
    for step in 16, 40, 41:
        old.seek(step)
        used |= tokens_in([old.peek()])
    old.seek(15)
    old.skip([16, 40, 41])
    expected = set(range(4, 3004)) - used
    if stride < 8 and most_listed == 0:  # A huge corpus of overlapping windows loses some.
        found = st.unseen(st.mix({"a": rows}), as_version(2, old))
        left = left_in(found.corpora["a"]) if found.corpora else set()
        assert left <= expected and len(left) + found.lost_tokens["a"] >= len(expected)
    else:
        found = st.unseen(rows, old.state_dict())
        assert (left_in(found.corpus), found.lost_tokens) == (expected, {"corpus": 0})


@settings(max_examples=30)
@given(
    shuffle=some.sampled_from([FEW, st.Lanes(7, 3), True, "exact", False]),
    is_finite=some.booleans(),
    shifts=some.booleans(),
    plain_steps=some.none() | some.integers(1, 12),
    changes=some.sets(some.integers(1, 120), max_size=2),
    steps=some.integers(0, 14),
    skipped=some.sets(some.integers(0, 25), max_size=4),
    world_size=some.integers(1, 2),
)
def test_so_it_is_for_any_mixture_however_the_run_came_to_be_on_it(
    shuffle, is_finite, shifts, plain_steps, changes, steps, skipped, world_size
):
    sizes = {"a": 1615, "b": 801, "c": 39, "d": 121}
    parts = {n: st.windows(counting(n, sizes[n]), 4, shift_each_epoch=shifts) for n in sizes}
    options, start = {"shuffle": shuffle, "rank": 0, "world_size": world_size}, 0
    if plain_steps:
        plain = pipeline(parts["a"], 3, **options)
        plain.seek(plain_steps)
        start = plain.position
    blends = [{"a": 1, "b": 2, "c": 1, "d": 0}, {"a": 3, "c": 1}, {"b": 1}]
    weights = {0: {"a": 1}} | {
        start + at: w for at, w in zip([0, *sorted(changes)], blends, strict=False)
    }
    passes = {"a": 0.5, "b": 1, "c": 3, "d": 0}
    rows = st.mix(parts, passes=passes) if is_finite else st.mix(parts, weights)
    old = pipeline(rows, 3, **options)
    if plain_steps:
        old.load_state_dict(plain.state_dict())
    stop, skipped = old.step + steps, {old.step + step for step in skipped}
    used = targets_at(old, {*range(stop), *skipped})
    first_pass = Counter(
        (origin.source, origin.epoch)
        for step in {*range(stop), *skipped}
        for rank in range(world_size)
        for origin in old.locate(step, rank=rank)
    )
    old.skip(skipped)
    old.seek(stop)

    found = st.unseen(rows, old.state_dict())

    for name, size in sizes.items():
        if first_pass[name, 0] == len(parts[name]):
            assert name not in found.corpora
        elif not first_pass[name, 1] + first_pass[name, 2]:
            left = {token - base_of(name) for token in left_in(found.corpora[name])}
            assert left == set(range(1, size)) - used.get(name, set())


def test_rows_that_the_epoch_dropped_are_left_until_they_are_trained_on():
    rows = st.windows(counting("a", 4 * 103 + 3), 4)
    old = pipeline(rows, 10, shuffle=FEW)
    trained = tokens_in(old)
    assert left_in(st.unseen(rows, old.state_dict()).corpus) == set(range(1, 415)) - trained
    longer = pipeline(st.mix({"a": rows} | sources(b=99), passes=1), 10, shuffle=FEW)
    longer.load_state_dict(old.state_dict())
    left = st.unseen(longer.rows, longer.state_dict()).corpora["a"]
    assert left_in(left) == set(range(1, 415)) - trained
    old.seek(50)
    with pytest.raises(st.DataError, match="Nothing is left"):
        st.unseen(rows, old.state_dict())


def test_half_a_pass_leaves_the_other_half():
    rows = st.mix(sources(a=200, b=10), passes={"a": 0.5, "b": 1})
    old = pipeline(rows, 10)
    trained = tokens_in(old)
    found = st.unseen(rows, old.state_dict())
    assert list(found.corpora) == ["a"]
    assert left_in(found.corpora["a"]) == set(range(1, 801)) - trained
    old.seek(12)
    with pytest.raises(st.DataError, match="another part of a"):
        st.unseen(rows, old.state_dict())


def test_the_next_stage_keeps_the_weights_unless_given_others():
    old = pipeline(st.mix(sources(a=20_000, b=3000, c=1000), {"a": 50, "b": 30, "c": 20}), 100)
    old.seek(20)
    found = st.unseen(old.rows, old.state_dict())
    longer = {name: st.windows(corpus, 8) for name, corpus in found.corpora.items()}

    def shares(rows):
        plan = pipeline(rows, 768).plan(768 * 640 * 8)
        return [round(own.share, 2) for own in plan.sources.values()]

    assert found.weights == {"a": 5, "b": 3, "c": 2}
    assert shares(st.mix(longer)) == [0.5, 0.3, 0.2]
    assert shares(st.mix(longer, {"a": 2, "b": 1, "c": 1})) == [0.5, 0.25, 0.25]
    new = sources(8, d=sum(map(len, longer.values())))
    assert shares(st.mix(longer | new)) == [0.25, 0.15, 0.1, 0.5]


def documents_in(folder, *, is_indexed):
    """Counting tokens, in documents that end with 0. Return the corpus, and their first tokens."""
    lengths = np.random.default_rng(0).integers(1, 40, 1500)
    documents = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    options = {"cache_dir": folder / "cache"}
    if is_indexed:
        st.write(folder / "data", documents, dtype="uint32", shard_tokens=9000)
    else:
        tokens = np.concatenate([[*own, 0] for own in documents]).astype(np.uint32)
        write_shards(folder / "data", tokens, [9000])
        options |= {"dtype": "uint32", "eos_id": 0}
    return st.open_corpus(folder / "data", **options), {int(own[0]) for own in documents}


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize("kind", ["windows", "packed", "documents"])
def test_a_seam_is_a_documents_edge_in_every_kind_of_row(tmp_path, monkeypatch, is_indexed, kind):
    monkeypatch.setattr(leftovers, "_ROWS_AT_ONCE", 700)
    corpus, firsts = documents_in(tmp_path, is_indexed=is_indexed)
    make = {
        "windows": lambda corpus, n: st.windows(corpus, n, document_masks=True),
        "packed": lambda corpus, n: st.packed(corpus, n, pad_id=0),
        "documents": lambda corpus, n: st.documents(corpus, n, pad_id=0),
    }
    old = pipeline(make[kind](corpus, 16), 50, shuffle=st.Lanes(64, 4))
    trained = tokens_in(first(old, 10))
    left = pickle.loads(pickle.dumps(st.unseen(old.rows, old.state_dict()).corpus))
    expected = set(corpus.read(0, len(corpus)).tolist()) - firsts - trained - {0}
    for rows in (
        make["windows"](left, len(left) - 1),
        make["packed"](left, 32),
        make["documents"](left, 24),
    ):
        batches = list(pipeline(rows, 200, last_batch="keep"))
        assert tokens_in(batches) - {0} == expected
        for batch in batches:
            inputs, targets, counts = (batch[key] for key in ("inputs", "targets", "loss_mask"))
            assert ((targets == inputs + 1) | (targets == 0))[counts].all()
            segments = batch["segment_ids"]
            goes_on = (np.diff(segments) == 0) & (segments[:, 1:] > 0)
            assert ((np.diff(inputs) == 1) | (inputs[:, 1:] == 0))[goes_on].all()
    if kind != "windows":
        assert len(left) < len(corpus) - len(trained) + 500


@pytest.mark.parametrize(
    ("shuffle", "world_size", "steps"), [(FEW, 2, 9), (True, 3, 20), ("exact", 1, 0)]
)
def test_selections_grow_shift_and_leave_what_copies_of_their_documents_would(
    tmp_path, shuffle, world_size, steps
):
    corpus, _ = documents_in(tmp_path, is_indexed=True)
    documents = np.split(corpus.read(0, len(corpus)), np.cumsum(corpus.document_lengths())[:-1])
    is_long = corpus.document_lengths() > 20
    selected = {"long": corpus.select(is_long), "short": corpus.select(~is_long)}
    copied = {}
    for name, kept in ("long", is_long), ("short", ~is_long):
        st.write(tmp_path / name, [documents[n] for n in np.flatnonzero(kept)], dtype="uint32")
        copied[name] = st.open_corpus(tmp_path / name, cache_dir=tmp_path / "cache")

    def run(corpora):
        options = {"shuffle": shuffle, "rank": world_size - 1, "world_size": world_size}
        rows = {
            name: st.windows(remainder, 8, document_masks=True, shift_each_epoch=True)
            for name, remainder in corpora.items()
        }
        plain = pipeline(rows["long"], 4, **options)
        batches = first(plain, steps)
        grown = pipeline(st.mix(rows, passes={"long": 1, "short": 2}), 5, **options)
        grown.load_state_dict(plain.state_dict())
        batches += first(grown, 3)
        left = st.unseen(grown.rows, grown.state_dict()).corpora
        grown.seek(len(grown) - 3)
        packed = st.mix(
            {name: st.packed(remainder, 24, pad_id=0) for name, remainder in left.items()}
        )
        batches += first(grown, 2) + first(later := pipeline(packed, 4, **options), 3)
        assert list(st.unseen(packed, later.state_dict()).corpora) == ["long", "short"]
        return [{key: array.tolist() for key, array in batch.items()} for batch in batches]

    assert run(selected) == run(copied)


def test_selections_that_share_a_document_are_refused_and_slices_of_one_are_not(tmp_path):
    corpus, _ = documents_in(tmp_path, is_indexed=True)
    some_documents = corpus.select(range(0, 1500, 2))

    def left_of(one, other):
        old = pipeline(
            st.mix({"x": st.windows(one, 8), "y": st.windows(other, 8)}, {"x": 1, "y": 1}), 4
        )
        old.seek(5)
        return list(st.unseen(old.rows, old.state_dict()).corpora)

    assert left_of(some_documents[:900], some_documents[900:]) == ["x", "y"]
    for other in corpus.select([1, 3, 700]), some_documents[900:], corpus:
        with pytest.raises(st.DataError, match="same tokens"):
            left_of(some_documents, other)


def test_documents_that_lie_close_together_are_fetched_together(tmp_path):
    corpus, _ = documents_in(tmp_path, is_indexed=False)
    old = pipeline(st.documents(corpus, 64, pad_id=0), 50)
    old.seek(10)
    new = pipeline(st.windows(st.unseen(old.rows, old.state_dict()).corpus, 64), 8)
    assert len(list(new)) > 30 > new.stats().requests


def test_a_state_of_version_1_leaves_the_same_tokens_as_ever_and_masks_their_seams():
    old = pipeline(MIXED["a"], 4, shuffle=FEW)
    trained = tokens_in(first(old, 5))
    found = st.unseen(old.rows, as_version_1(old))
    assert len(found.corpus) + found.lost_tokens["corpus"] == (403 - 20) * 4
    assert found.lost_tokens["corpus"] > 0
    assert left_in(found.corpus).isdisjoint(trained)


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
    assert left_in(three) == set(range(1, 20_001)) - trained - tokens_in(batches)

    moved = stage_two(shutil.copytree(folder, tmp_path / "there"), saved)
    moved.load_state_dict(two.state_dict())
    assert tokens_in(first(moved, 3)) == tokens_in(first(two, 3))
    one.seek(200)
    with pytest.raises(st.CheckpointError, match="'old'"):
        stage_two(folder, one.state_dict()).load_state_dict(two.state_dict())


def test_a_stored_mask_stays_with_its_tokens(tmp_path):
    tokens = np.arange(3001, dtype=np.uint16)
    tokens.tofile(tmp_path / "token_ids_part_0.npy")
    (tokens % 3 == 0).tofile(tmp_path / "labels_mask_part_0.npy")
    old = pipeline(st.windows(st.open_corpus(tmp_path, dtype="uint16"), 4), 8, shuffle=FEW)
    old.seek(9)
    left = st.unseen(old.rows, old.state_dict()).corpus
    (batch,) = first(pipeline(st.windows(left, 50), 40), 1)
    assert (
        batch["loss_mask"]
        == (batch["targets"] % 3 == 0) & (batch["targets"] == batch["inputs"] + 1)
    ).all()


def test_fifteen_trillion_tokens_need_no_table():
    old = pipeline(st.windows(st.synthetic(15 * 10**12, vocab_size=50_000), 2048), 1024)
    old.seek(3_000_000)
    found = st.unseen(old.rows, old.state_dict())
    assert len(pickle.dumps(found.corpus)) < 2**20
    assert found.lost_tokens["corpus"] == 0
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
        st.unseen(st.records(range(9)), old.state_dict())
    old.seek(100)
    with pytest.raises(st.DataError, match="Nothing is left"):
        st.unseen(rows, old.state_dict())
    twice = pipeline(st.mix({"x": rows[:600], "y": rows[500:]}), 10, shuffle=FEW)
    twice.seek(5)
    with pytest.raises(st.DataError, match="same tokens"):
        st.unseen(twice.rows, twice.state_dict())
    halves = pipeline(st.mix({"x": rows[:500], "y": rows[500:]}), 10, shuffle=FEW)
    assert list(st.unseen(halves.rows, halves.state_dict()).corpora) == ["x", "y"]
    packed = st.packed(corpus, 4, pad_id=0)
    halves = pipeline(st.mix({"x": packed[:500], "y": packed[500:]}), 10)
    assert list(st.unseen(halves.rows, halves.state_dict()).corpora) == ["x", "y"]
    for other in packed[499:], rows:
        twice = pipeline(st.mix({"x": packed[:500], "y": other}), 10)
        twice.seek(5)
        with pytest.raises(st.DataError, match="same tokens"):
            st.unseen(twice.rows, twice.state_dict())


def test_equally_long_slices_of_what_is_left_do_not_share_cached_documents(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 9, 4001, dtype=np.uint16)
    folder = write_shards(tmp_path / "data", tokens, range(500, 4000, 500))
    corpus = st.open_corpus(folder, dtype="uint16", eos_id=0, cache_dir=tmp_path / "cache")
    old = pipeline(st.windows(corpus, 4), 125, shuffle="shards")
    old.seek(1)
    left = st.unseen(old.rows, as_version_1(old)).corpus
    for start in left.shard_starts[:3]:
        part = left[start : start + 400]
        in_memory = st.open_corpus(part.read(0, 400), eos_id=0)
        assert part.document_lengths().tolist() == in_memory.document_lengths().tolist()
