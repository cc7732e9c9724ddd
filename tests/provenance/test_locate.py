import shutil

import numpy as np
import pytest

import streamtok as st
from tests.mixing.helpers import base_of, first, rows_of, sources
from tests.support.counting import counting_rows, pipeline, write_shards

FEW = st.Lanes(8, 4)


def on_disk(folder, name, num_tokens=1001, **options):
    tokens = base_of(name) + np.arange(num_tokens, dtype=np.uint32)
    return st.open_corpus(
        write_shards(folder / name, tokens, [97, 99, 500]), dtype="uint32", **options
    )


def tokens_at(origin):
    runs = [np.fromfile(url, np.uint32, size, offset=4 * at) for url, at, size in origin.spans]
    assert origin.spans[0][:2] == (origin.shard, origin.token_offset)
    return np.concatenate(runs).tolist()


@pytest.fixture
def kinds(tmp_path):
    a, b = on_disk(tmp_path, "a"), on_disk(tmp_path, "b")
    mixed = {"b": st.windows(b[50:], 10)[3:], "a": st.windows(a, 10)}
    return {
        "windows": st.windows(a, 10),
        "overlapping slice": st.windows(a[5:], 10, stride=7)[4:90],
        "mixture": st.mix(mixed, {0: {"a": 1, "b": 1}, 31: {"a": 1, "b": 2}}),
    }


@pytest.mark.parametrize("kind", ["windows", "overlapping slice", "mixture"])
@pytest.mark.parametrize("shuffle", [FEW, "exact", False])
def test_located_tokens_are_the_delivered_ones_and_lead_back_to_them(kinds, kind, shuffle):
    for rank in range(3):
        loader = pipeline(kinds[kind], 4, shuffle=shuffle, rank=rank, world_size=3)
        loader.skip([2])
        for step, batch in zip([0, 1, 3, 4], first(loader, 4), strict=True):
            origins = loader.locate(step)
            rows = np.c_[batch["inputs"], batch["targets"][:, -1]]
            assert list(map(tokens_at, origins)) == rows.tolist()
            origin = origins[step % 4]
            found = loader.find(origin.token_offset, shard=origin.shard)
            expected = (step, rank, step % 4, 0, origin.source)
            assert expected in [(s.step, s.rank, s.row, s.column, s.source) for s in found]


@pytest.mark.parametrize("last_batch", ["drop", "keep"])
def test_find_knows_of_epochs_dropped_rows_skips_and_a_changed_batch_size(last_batch):
    loader = pipeline(counting_rows(23), 4, last_batch=last_batch)
    loader.skip([1, 9])
    delivered = {}
    for epoch in range(2):
        for batch in loader:
            for row, token in enumerate(batch["inputs"][:, 2].tolist()):
                delivered[epoch, token] = row, batch["inputs"].tolist()
            loader.batch_size = 5 if loader.step > 2 else 4
    assert len(delivered) < 46
    for epoch in range(2):
        for token in range(2, 92, 4):
            found = [
                (s.row, [[o.source_row * 4 + at for at in range(4)] for o in loader.locate(s.step)])
                for s in loader.find(token, epoch=epoch)
            ]
            assert found == ([delivered[epoch, token]] if (epoch, token) in delivered else [])


@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_origins_epoch_leads_back_to_its_step(is_mixed):
    rows = st.mix(sources(a=7, b=99), {"a": 1, "b": 1}) if is_mixed else counting_rows(7)
    loader = pipeline(rows, 4, repeat=True)
    origins = loader.locate(30)
    assert max(origin.epoch for origin in origins) > 7
    for row, origin in enumerate(origins):
        (found,) = loader.find(origin.token_offset + 1, source=origin.source, epoch=origin.epoch)
        assert (found.step, found.row) == (30, row)


def test_find_says_when_a_token_is_never_reached_and_refuses_what_is_unclear(kinds):
    stopped = st.mix(sources(a=99, b=99), {0: {"a": 1, "b": 1}, 10: {"b": 1}})
    assert pipeline(stopped, 4).find(5, source="a", epoch=1) == []
    loader = pipeline(kinds["mixture"], 4)
    assert loader.find(3, shard="a/train_3.bin") == loader.find(503, source="a") != []
    assert loader.find(3, shard="b/train_0.bin") == []
    for token, options, words in [
        (3, {}, "pass source or shard"),
        (3, {"shard": "train_0.bin"}, "may mean"),
        (3, {"shard": "other.bin"}, "no shard"),
        (3, {"source": "c"}, "no source"),
        (97, {"shard": "a/train_0.bin"}, "limit of 96"),
    ]:
        with pytest.raises(ValueError, match=words):
            loader.find(token, **options)


def test_locate_reads_no_tokens(kinds, tmp_path):
    loader = pipeline(kinds["mixture"], 4)
    shutil.rmtree(tmp_path / "a")
    assert len(loader.locate(10_000_000)) == 4


def test_locate_lists_each_document_of_packed_rows(tmp_path):
    tokens = np.arange(1, 601, dtype=np.uint32)
    tokens[np.random.default_rng(0).random(600) < 0.2] = 0
    corpus = st.open_corpus(write_shards(tmp_path, tokens), dtype="uint32", eos_id=0)
    for rows in (st.packed(corpus, 16, pad_id=0), st.documents(corpus, 16, pad_id=0)):
        loader = pipeline(rows, 8)
        batch = next(iter(loader))
        for row, origin in enumerate(loader.locate(0)):
            inputs = [token for _, at, size in origin.spans for token in tokens[at : at + size - 1]]
            assert inputs == batch["inputs"][row][batch["segment_ids"][row] > 0].tolist()


def test_records_have_a_row_and_no_shard():
    loader = pipeline(st.records(range(50)), 4)
    origins = loader.locate(0)
    assert [origin.source_row for origin in origins] == next(iter(loader)).tolist()
    assert {(origin.shard, origin.token_offset, origin.spans) for origin in origins} == {
        (None, None, ())
    }


def test_steps_keep_their_rows_after_a_ramp_up():
    rows = st.mix(sources(a=99, b=99))
    stream = rows_of(pipeline(rows, 26), 1)
    old, new = pipeline(rows, 4), pipeline(rows, 6)
    rows_of(old, 5)
    new.load_state_dict(old.state_dict())
    for step, expected in ((4, stream[16:20]), (5, stream[20:26])):
        assert [(origin.source, origin.source_row) for origin in new.locate(step)] == expected
