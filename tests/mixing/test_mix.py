import ast
import pickle
import re
import threading
from collections import Counter

import numpy as np
import pytest

import streamtok as st
from tests.corpus.test_vocabulary import tokenizer_json, written
from tests.mixing.helpers import counting, first, rows_of, sources
from tests.support.counting import pipeline, write_shards

FEW = st.Lanes(8, 4)
SHUFFLES = [True, FEW, "exact", False]


def of(name, rows):
    return [row for source, row in rows if source == name]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_every_cluster_sees_the_same_steps_and_no_row_twice(shuffle):
    rows = st.mix(sources(a=5000, b=3000), {"a": 7, "b": 3})
    alone = rows_of(pipeline(rows, 24, shuffle=shuffle), 40)
    assert len(set(alone)) == len(alone)
    assert abs(len(of("a", alone)) / len(alone) - 0.7) < 0.02
    for size in (3, 4):
        ranks = [
            rows_of(pipeline(rows, 24 // size, shuffle=shuffle, rank=rank, world_size=size), 40)
            for rank in range(size)
        ]
        for step in range(40):
            of_step = slice(step * 24 // size, (step + 1) * 24 // size)
            together = [row for rank in ranks for row in rank[of_step]]
            assert sorted(together) == sorted(alone[step * 24 : step * 24 + 24])


def test_unshuffled_sources_come_as_they_lie_and_shard_order_is_refused():
    rows = st.mix(sources(a=50, b=7), {"a": 1, "b": 1})
    found = rows_of(pipeline(rows, 8, shuffle=False), 5)
    assert (of("a", found), of("b", found)) == (list(range(20)), (list(range(7)) * 3)[:20])
    with pytest.raises(ValueError, match="does not apply to a mixture"):
        pipeline(rows, 8, shuffle="shards")


@pytest.mark.parametrize("shuffle", [True, FEW, "exact"])
def test_each_pass_of_a_small_source_is_complete_and_has_its_own_order(shuffle):
    rows = st.mix(sources(a=10, b=10_000), {"a": 1, "b": 1})
    passes = np.reshape(of("a", rows_of(pipeline(rows, 16, shuffle=shuffle), 50)), (-1, 10))
    assert (np.sort(passes) == np.arange(10)).all()
    assert len(np.unique(passes, axis=0)) == len(passes) == 40


def test_a_mixture_never_ends_and_a_new_loop_goes_on():
    rows = st.mix(sources(a=3, b=2))
    loader = pipeline(rows, 8)
    assert rows_of(loader, 30) + rows_of(loader, 30) == rows_of(pipeline(rows, 8), 60)


def test_default_weights_follow_size():
    found = rows_of(pipeline(st.mix(sources(a=900, b=300)), 64), 12)
    assert Counter(source for source, _ in found) == {"a": 576, "b": 192}


def test_the_spelling_of_a_mixture_changes_only_its_source_indices():
    one = pipeline(st.mix(sources(a=99, b=50), {"a": 7, "b": 3}), 32)
    spelled = {0: {"b": np.float32(0.3), "a": 0.7}, 40: {"a": 70, "b": 30}}
    other = pipeline(st.mix(sources(b=50, a=99), spelled), 32)
    for left, right in zip(first(one, 5), first(other, 5), strict=True):
        assert (left["inputs"] == right["inputs"]).all()
        assert left["source"].dtype == np.int64
        assert left["source"].tolist() == [name == "b" for name, _ in rows_of([left], 1)]
        assert (right["source"] == 1 - left["source"]).all()
    assert one.state_dict() == other.state_dict()


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ({"a": -1, "b": 2}, ValueError, "'a'.*not negative"),
        ({"a": float("nan"), "b": 2}, ValueError, "'a'.*finite"),
        ({"a": float("inf"), "b": 2}, ValueError, "'a'.*finite"),
        ({"a": 0, "b": 0.0}, ValueError, "all zero"),
        ({"a": 1, "c": 1}, ValueError, "'c', but the sources are a, b"),
        ({"a": 1}, ValueError, "no entry for b"),
        ({"a": "1", "b": 1}, TypeError, "must be a number"),
        ([1, 2], TypeError, "must be a dict"),
        ({5: {"a": 1, "b": 1}}, ValueError, "weights at 0"),
        ({0: {"a": 1, "b": 1}, 1.5: {"a": 1}}, TypeError, "position"),
        ({0: {"a": 1, "b": 1}, 9: {}}, ValueError, "position 9 are all zero"),
        ({0: {"a": 1, "b": 1}, 9: 3}, TypeError, "position 9 must be a dict"),
        ({start: {"a": 1} for start in range(10_001)}, ValueError, "Make fewer"),
    ],
)
def test_bad_weights_are_refused(weights, error, words):
    with pytest.raises(error, match=words):
        st.mix(sources(a=9, b=9), weights)


def test_bad_sources_are_refused():
    good = sources(a=9)
    for other, error, words in [
        (sources(8, b=9)["b"], ValueError, "one shape, but 'a' has 4 tokens, 'b' has 8"),
        (counting("b", 99), TypeError, "st.windows"),
        (st.mix(good), TypeError, "itself a mixture"),
        (st.records(range(9)), TypeError, "records"),
        (good["a"][:0], st.DataError, "no rows"),
    ]:
        with pytest.raises(error, match=words):
            st.mix(good | {"b": other})


def test_new_weights_apply_at_their_position_and_sources_go_on_without_gap_or_repeat():
    schedule = {0: {"a": 1, "b": 1}, 101: {"b": 1}, 150: {"a": 2, "b": 1}}
    found = rows_of(pipeline(st.mix(sources(a=700, b=500), schedule), 50), 40)
    assert not of("a", found[101:150])
    assert abs(len(of("a", found[150:])) / 1850 - 2 / 3) < 0.005
    assert sorted(of("a", found)[:700]) == list(range(700))
    assert sorted(of("b", found)[:500]) == list(range(500))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_checkpoint_loads_into_another_future_with_a_new_source(shuffle):
    old = pipeline(st.mix(sources(b=300, c=200), {"b": 1, "c": 1}), 10, shuffle=shuffle)
    past = rows_of(old, 13)
    schedule = {0: {"b": 0.5, "c": 0.5}, 130: {"a": 1, "b": 2, "c": 1}}
    rows = st.mix(sources(a=77, b=300, c=200), schedule)
    new = pipeline(rows, 7, shuffle=shuffle)
    new.load_state_dict(old.state_dict())
    found = past + rows_of(new, 110)
    assert found == rows_of(pipeline(rows, 100, shuffle=shuffle), 9)
    for name, size in {"a": 77, "b": 300, "c": 200}.items():
        assert sorted(of(name, found)[:size]) == list(range(size))


def test_another_past_is_refused_with_a_schedule_that_loads():
    old = pipeline(st.mix(sources(a=300, b=100)), 10)
    rows_of(old, 5)
    more = sources(a=300, b=100, c=100)
    with pytest.raises(st.CheckpointError, match="weights of c differ from position 0") as caught:
        pipeline(st.mix(more), 10).load_state_dict(old.state_dict())
    meant = ast.literal_eval(re.search(r"weights=(\{.*\})", str(caught.value))[1])
    assert meant == {0: {"a": 3, "b": 1}, 50: {"a": 3, "b": 1, "c": 1}}
    pipeline(st.mix(more, meant), 10).load_state_dict(old.state_dict())


def test_the_suggested_schedule_loads_with_rounded_weights_and_a_source_at_zero():
    old = pipeline(st.mix(sources(a=30, b=10), {"a": 314_805_523, "b": 475_985_388}), 10)
    old.seek(5)
    more = sources(a=30, b=10, c=10)
    with pytest.raises(st.CheckpointError) as caught:
        pipeline(st.mix(more, {"a": 1, "b": 1, "c": 0}), 10).load_state_dict(old.state_dict())
    meant = ast.literal_eval(re.search(r"weights=(\{.*\})", str(caught.value))[1])
    new = pipeline(st.mix(more, meant), 10)
    new.load_state_dict(old.state_dict())
    assert (new.position, meant[50]) == (50, {"a": 1, "b": 1, "c": 0})


def test_other_sources_are_refused_by_name():
    weights = {"a": 1, "b": 1}
    old = pipeline(st.mix(sources(a=30, b=10), weights), 10)
    rows_of(old, 1)
    for rows, words in [
        (st.mix(sources(a=30)), "drew on b"),
        (st.mix(sources(a=30, b=11), weights), "source 'b'.*num_tokens"),
        (st.mix(sources(8, a=30, b=10), weights), "seq_len was 4"),
        (st.mix(sources(a=30, b=10), {0: weights, 9: {"a": 1}}), "from position 9"),
        (st.mix(sources(a=30, b=10), weights)[:20], "row_slice"),
        (sources(a=30)["a"], "mix"),
    ]:
        with pytest.raises(st.CheckpointError, match=words):
            pipeline(rows, 10).load_state_dict(old.state_dict())


def test_sources_of_different_tokenizers_are_refused_unless_overruled(tmp_path):
    a, b = written(tmp_path / "a", tokenizer_json()), written(tmp_path / "b", tokenizer_json(["x"]))

    def mixed(**options):
        corpora = {"a": st.open_corpus(a), "b": st.open_corpus(b, **options)}
        return st.mix({name: st.windows(corpus, 2) for name, corpus in corpora.items()})

    with pytest.raises(st.DataError, match=r"'a'.*'b'.*check_tokenizer=False"):
        mixed()
    assert len(mixed(check_tokenizer=False)) == 4


def test_a_source_that_was_only_planned_may_be_dropped():
    old = pipeline(st.mix(sources(a=30, b=9), {0: {"a": 1}, 500: {"b": 1}}), 10)
    rows_of(old, 2)
    new = pipeline(st.mix(sources(a=30)), 10)
    new.load_state_dict(old.state_dict())
    assert rows_of(new, 3) == rows_of(old, 3)


def test_more_sources_cost_a_line_of_state_each_and_no_memory():
    def wide(count):
        corpora = [st.synthetic(10**9, vocab_size=9, seed=seed) for seed in range(count)]
        return pipeline(st.mix({f"s{i}": st.windows(c, 2048) for i, c in enumerate(corpora)}), 8)

    few, many = wide(2), wide(40)
    assert len(many.state_dict()["streamtok"]) < 500 + 40 * 200
    assert many.plan(10**9).memory_bytes == few.plan(10**9).memory_bytes


def test_forty_sources_run_on_about_as_many_threads_as_two(tmp_path):
    def threads_for(count):
        tokens = np.zeros(2000, np.uint16)
        folders = [write_shards(tmp_path / f"{i} of {count}", tokens) for i in range(count)]
        rows = {own.name: st.windows(st.open_corpus(own, dtype="uint16"), 8) for own in folders}
        idle = set(threading.enumerate())
        with pipeline(st.mix(rows), 64, shuffle=st.Lanes(64, 4)) as loader:
            batches = iter(loader)
            assert len({*np.concatenate([batch["source"] for batch in first(batches, 8)])}) == count
            return len(set(threading.enumerate()) - idle)

    assert threads_for(40) <= threads_for(2) + 8


def test_windows_beside_packed_rows_are_not_looked_up_source_by_source(monkeypatch):
    packed = st.packed(st.open_corpus(np.arange(90) % 9, eos_id=8), 4)
    mixture = st.mix(sources(a=20, b=20) | {"packed": packed})
    monkeypatch.setattr(type(mixture.sources["a"]), "spans", None)

    origins = st.Pipeline(mixture, 30).locate(0)

    assert {origin.source for origin in origins} == {"a", "b", "packed"}


def test_a_slice_of_a_mixture_is_a_fixed_set_that_holds_the_blend():
    rows = pickle.loads(pickle.dumps(st.mix(sources(a=500, b=500), {"a": 3, "b": 1})[:64]))
    expected = [("a", row) for row in range(48)] + [("b", row) for row in range(16)]
    loader = pipeline(rows, 8)
    origins = [(origin.source, origin.source_row) for origin in loader.locate(0)]
    found = rows_of(loader, 99)
    assert (sorted(found), found[:8]) == (expected, origins)
    pipeline(rows, 8).load_state_dict(loader.state_dict())


def contents(batch):
    """Return each row as a dict, with the values that a mixture gives to keys that it lacks."""
    columns = batch["inputs"].shape[1]
    plain = {
        "loss_mask": [True] * columns,
        "segment_ids": [1] * columns,
        "position_ids": list(range(columns)),
    }
    return [
        plain | {key: array[row].tolist() for key, array in batch.items() if key != "source"}
        for row in range(len(batch["inputs"]))
    ]


@pytest.fixture(scope="module")
def unlike(tmp_path_factory, s3):
    folder, random = tmp_path_factory.mktemp("unlike"), np.random.default_rng(0)

    def texts(eos_id):
        return [[*random.integers(3, 60_000, random.integers(1, 12)), eos_id] for _ in range(90)]

    st.write(folder / "indexed", texts(2), dtype="uint16", shard_tokens=200)
    indexed = st.open_corpus(folder / "indexed")
    wide = write_shards(folder / "wide", np.arange(100_000, 100_400, dtype=np.uint32), [77])
    ones, twos = (st.open_corpus(np.concatenate(texts(n)), eos_id=n) for n in (1, 2))
    url = s3.upload(write_shards(folder / "remote", np.arange(500, dtype=np.uint16), [99]))
    remote = st.open_corpus(url, dtype="uint16", storage_options=s3.storage_options)
    flagged = folder / "flagged"
    flagged.mkdir()
    np.arange(300, dtype=np.uint16).tofile(flagged / "token_ids_part_0.npy")
    (random.random(300) < 0.5).tofile(flagged / "labels_mask_part_0.npy")
    flagged = st.open_corpus(flagged, dtype="uint16")
    assert flagged.has_mask
    return {
        "wide": st.windows(st.open_corpus(wide, dtype="uint32"), 8),
        "remote": st.windows(remote, 8, stride=3)[5:40],
        "flagged": st.windows(flagged, 8),
        "masked by index": st.windows(indexed, 8, document_masks=True),
        "masked by 1": st.windows(ones, 8, document_masks=True),
        "masked by 2": st.windows(twos, 8, document_masks=True),
        "packed": st.packed(indexed, 8, pad_id=70_000),
        "packed 1": st.packed(ones, 8, pad_id=0)[3:50],
        "packed 2": st.packed(twos, 8, pad_id=0),
        "documents": st.documents(twos, 8, pad_id=0, multiple_of=8),
    }


@pytest.mark.parametrize(
    ("names", "extra_keys"),
    [
        (["wide", "remote"], []),
        (["wide", "flagged"], ["loss_mask"]),
        (["wide", "masked by 1"], ["loss_mask", "segment_ids", "position_ids"]),
        (["packed 2", "documents"], ["loss_mask", "segment_ids", "position_ids"]),
        (None, ["loss_mask", "segment_ids", "position_ids"]),
    ],
)
def test_unlike_sources_give_the_rows_they_give_alone_under_one_set_of_keys(
    unlike, names, extra_keys
):
    chosen = {name: unlike[name] for name in names or unlike}
    alone = {
        name: contents(next(iter(pipeline(rows, len(rows), shuffle=False))))
        for name, rows in chosen.items()
    }
    loader = pipeline(st.mix(chosen), 3, shuffle=st.Lanes(16, 3))
    batches = first(loader, 100)
    assert all(set(batch) == {"inputs", "targets", "source", *extra_keys} for batch in batches)
    assert {index for batch in batches for index in batch["source"]} == set(range(len(chosen)))
    for step, batch in list(enumerate(batches))[::3]:
        origins = loader.locate(step)
        assert [list(chosen)[index] for index in batch["source"]] == [o.source for o in origins]
        assert contents(batch) == [alone[origin.source][origin.source_row] for origin in origins]
    pipeline(st.mix(chosen), 3, shuffle=st.Lanes(16, 3)).load_state_dict(loader.state_dict())


def test_documents_fill_the_mixtures_width_in_torch_too():
    corpus = st.open_corpus(np.array([5, 6, 2] * 20), eos_id=2)
    rows = st.mix({"short": st.documents(corpus, 8, pad_id=0)})
    batch = next(iter(st.Pipeline(rows, 2, last_batch="pad")))
    assert batch["inputs"].tolist() == [[5, 6, 0, 0, 0, 0, 0, 0]] * 2
    assert str(batch["source"].dtype) == "torch.int64"
