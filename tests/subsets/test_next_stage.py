"""What keeps the stage after `unseen` from repeating, losing or dropping data."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from streamtok.subsets import leftovers
from tests.mixing.helpers import as_version, base_of, counting, first, sources
from tests.subsets import old_stages
from tests.subsets.test_unseen import FEW, left_in, tokens_in
from tests.support.counting import pipeline, write_shards


def still_to_come(loader, name, epoch, stop_step):
    """Return the targets, as offsets, that a source has yet to serve in one of its epochs."""
    return {
        base_of(name) + origin.token_offset + column
        for step in range(loader.step, stop_step)
        for origin in loader.locate(step)
        if (origin.source or "a", origin.epoch) == (name, epoch)
        for column in range(1, 5)
    }


@settings(max_examples=25)
@given(
    shuffle=some.sampled_from([FEW, True, "exact", False]),
    kind=some.sampled_from(["plain", "weights", "grown", "passes"]),
    shifts=some.booleans(),
    step=some.integers(2, 14),
)
def test_tokens_leaves_the_rest_of_each_sources_current_epoch(shuffle, kind, shifts, step):
    sizes = {"a": 4 * 131 + 1, "b": 4 * 37 + 1}
    parts = {n: st.windows(counting(n, sizes[n]), 4, shift_each_epoch=shifts) for n in sizes}
    plain = pipeline(parts["a"], 50, shuffle=shuffle, repeat=True)
    weights = {0: {"a": 1}, 100: {"a": 2, "b": 1}}
    rows = st.mix(parts, passes={"a": 1, "b": 2}) if kind == "passes" else st.mix(parts, weights)
    old = plain if kind == "plain" else pipeline(rows, 50, shuffle=shuffle, repeat=True)
    if kind == "grown":
        plain.seek(2)
        old.load_state_dict(plain.state_dict())
    old.seek(step)
    coming = [origin for later in range(step, step + 3) for origin in old.locate(later)]

    found = st.unseen(old.rows, old.state_dict(), tokens=0)

    for name, corpus in zip(sizes, found.corpora.values(), strict=False):
        epoch = next(origin.epoch for origin in coming if (origin.source or "a") == name)
        extra = left_in(corpus) ^ still_to_come(old, name, epoch, step + 6)
        # Only what follows the last shifted window.
        assert extra <= set(
            range(base_of(name) + sizes[name] - 4 * shifts, base_of(name) + sizes[name])
        )


@pytest.mark.parametrize("most_listed", [10**6, 0])
@pytest.mark.parametrize("shuffle", [FEW, "shards"])
def test_so_it_does_for_shards_and_for_blocks_too_many_to_list(
    tmp_path, monkeypatch, shuffle, most_listed
):
    monkeypatch.setattr(leftovers, "_MOST_LISTED_BLOCKS", most_listed)
    folder = write_shards(tmp_path, np.arange(1604, dtype=np.uint32), [300, 1000])
    rows = st.windows(st.open_corpus(folder, dtype="uint32"), 4, shift_each_epoch=True)
    old = pipeline(rows, 10, shuffle=shuffle)
    old.seek(93)
    left = left_in(st.unseen(rows, old.state_dict(), tokens=100).corpus)
    assert left ^ tokens_in(old) <= {1601, 1602, 1603}


def nearly_through():
    """A run that has had 0.98 epochs of a, 2.45 of b, and 0.1 of c."""
    rows = st.mix(sources(a=1000, b=400, c=9800), {"a": 1, "b": 1, "c": 1})
    old = pipeline(rows, 30, shuffle="exact")
    old.seek(98)
    return old


def longer(found, weights=None):
    rows = {name: st.windows(corpus, 8) for name, corpus in found.corpora.items()}
    return pipeline(st.mix(rows, weights), 4, shuffle="exact")


def test_a_source_with_too_little_left_is_given_whole_in_every_later_stage():
    old = nearly_through()
    found = st.unseen(old.rows, old.state_dict(), tokens=2400)
    assert (found.whole, len(found.corpora["a"]), list(found.corpora)) == (["a"], 4001, [*"abc"])
    assert len(left_in(found.corpora["b"])) == pytest.approx(220 * 4, abs=8)
    assert st.unseen(old.rows, old.state_dict(), tokens={"b": 1000, "a": 9}).whole == ["b"]
    two = longer(found)
    two.seek(70)
    three = st.unseen(two.rows, two.state_dict(), tokens=2400)
    assert (three.whole, len(three.corpora["b"])) == (["b"], 1601)


@pytest.mark.parametrize("version", [1, 3])
def test_the_whole_source_of_a_third_stage_leaves_out_what_the_first_held_out(version):
    tokens = np.arange(1, 4002, dtype=np.uint32)
    tokens[99::100] = 0
    one = pipeline(st.windows(st.open_corpus(tokens, eos_id=0), 4)[:900], 10, shuffle=FEW)
    one.seek(40)
    left = st.unseen(one.rows, as_version(version, one)).corpus.mute([2])
    two = pipeline(pickle.loads(pickle.dumps(st.windows(left, 8))), 10)
    two.seek(5)

    found = st.unseen(two.rows, two.state_dict(), tokens=10**4)

    assert found.whole == ["corpus"]
    (batch,) = pipeline(st.windows(found.corpus, len(found.corpus) - 1), 1)
    assert batch["targets"][batch["loss_mask"]].tolist() == [*tokens[1:200], *tokens[300:3601]]


def test_without_tokens_a_stage_stops_at_the_step_that_would_repeat_a_remainder():
    old = nearly_through()
    new, batches = longer(st.unseen(old.rows, old.state_dict())), []
    with pytest.raises(st.DataError, match=r"repeat what unseen left of a\. Pass unseen tokens="):
        batches += new
    assert len(tokens_in(batches)) == sum(batch["loss_mask"].sum() for batch in batches)
    assert new.step == len(batches) > 0
    assert ("a", 1) in [(origin.source, origin.epoch) for origin in new.locate(new.step)]
    assert len(first(longer(st.unseen(new.rows, new.state_dict(), tokens=2000)), 50)) == 50


def test_so_do_plain_rows_unless_passes_ask_for_more():
    old = pipeline(sources(a=100)["a"], 10)
    old.seek(8)
    rows = st.windows(st.unseen(old.rows, old.state_dict()).corpus, 4)
    new = pipeline(rows, 1)
    assert len(list(new)) == len(rows)
    with pytest.raises(st.DataError, match="repeat"):
        next(iter(new))
    assert len(list(pipeline(st.mix({"a": rows}, passes=3), 1))) == 3 * len(rows)
    evaluating = pipeline(rows, 7, evaluation=True)
    assert len(list(evaluating)) == len(list(evaluating)) > 0


@pytest.mark.parametrize("nth", range(len(old_stages.FIRST_STAGES)))
def test_a_stage_that_0_2_began_goes_on_as_it_began(nth):
    lines = Path(__file__).with_name("golden_stages_v2.jsonl").read_text().splitlines()
    name, first_state, second_state, expected = json.loads(lines[nth])
    second = old_stages.second_stage(name, first_state)
    second.load_state_dict(second_state)
    again = old_stages.second_stage(name, first_state)
    again.load_state_dict(second.state_dict())
    assert old_stages.next_inputs(second) == old_stages.next_inputs(again) == expected


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_old_state_that_was_saved_again_never_moves_the_stage_after_it(version, is_mixed):
    parts = sources(a=1000, b=400)
    one = pipeline(st.mix(parts) if is_mixed else parts["a"], 10, shuffle=FEW)
    one.seek(30)
    old = as_version(version, one)
    two = longer(st.unseen(one.rows, old))
    two.seek(5)
    one.load_state_dict(old)
    again = longer(st.unseen(one.rows, one.state_dict()))
    if version == 1:  # It left other tokens.
        with pytest.raises(st.CheckpointError, match="another run"):
            again.load_state_dict(two.state_dict())
    else:
        again.load_state_dict(two.state_dict())
        assert old_stages.next_inputs(again) == old_stages.next_inputs(two)


def test_a_short_stride_is_an_error_or_gives_the_whole_source(monkeypatch):
    monkeypatch.setattr(leftovers, "_MOST_LISTED_BLOCKS", 0)
    old = pipeline(st.windows(counting("a", 9000), 16, stride=2), 10)
    old.seek(3)
    with pytest.raises(st.DataError, match="overlap"):
        st.unseen(old.rows, old.state_dict())
    assert st.unseen(old.rows, old.state_dict(), tokens=4000).whole == ["corpus"]


def scored(folder):
    records = [{"input_ids": [n + 1] * 21, "score": n % 10, "url": f"u{n}"} for n in range(300)]
    st.write(folder / "web", records, dtype="uint16", keep=["score", "url"], shard_tokens=2000)
    return st.open_corpus(folder / "web", cache_dir=folder / "cache")


def test_a_cool_down_to_come_is_no_overlap_and_is_not_dropped(tmp_path):
    web = scored(tmp_path)
    rows = {"web": st.windows(web, 4), "best": st.windows(web.select(lambda d: d["score"] > 7), 4)}
    old = pipeline(st.mix(rows, {0: {"web": 1}, 1200: {"web": 1, "best": 1}}), 8)
    old.seek(50)
    found = st.unseen(old.rows, old.state_dict())
    with pytest.raises(ValueError, match="still to change, at position 1,200"):
        longer(found)
    assert longer(found, found.weights).peek()["source"].tolist() == [0] * 4
    assert longer(st.unseen(old.rows, as_version(2, old))).peek()["source"].tolist() == [0] * 4
    old.seek(160)
    with pytest.raises(st.DataError, match="same tokens"):
        st.unseen(old.rows, old.state_dict())
    assert list(st.unseen(old.rows, old.state_dict(), tokens=9).corpora) == ["web", "best"]


@pytest.mark.parametrize(
    ("rows_of", "most_listed"), [(st.windows, 0), (st.windows, 10**6), (st.packed, 10**6)]
)
def test_what_is_left_keeps_its_columns(tmp_path, monkeypatch, rows_of, most_listed):
    monkeypatch.setattr(leftovers, "_MOST_LISTED_BLOCKS", most_listed)
    monkeypatch.setattr("streamtok.space.columns._PAGE_DOCUMENTS", 7)
    old = pipeline(rows_of(scored(tmp_path).select(range(5, 300)), 16), 8, shuffle=FEW)
    old.seek(9)
    left = st.unseen(old.rows, old.state_dict()).corpus
    for corpus in left, left[700:3000], left.select(lambda d: d["score"] >= 8):
        numbers = corpus.read(0, len(corpus))[np.cumsum(corpus.document_lengths()) - 1] - 1
        assert corpus.column("score").tolist() == (numbers % 10).tolist()
        assert corpus.column("url").tolist() == [f"u{number}" for number in numbers]
    assert set(numbers % 10) == {8, 9}
    batch = pipeline(st.documents(left, 32, columns=["score"]), 50).peek()
    assert (batch["score"] == (batch["inputs"][:, 0] - 1) % 10).all()


@pytest.mark.parametrize("tokens", ["2T", True, -1, np.nan, {"x": 1}])
def test_tokens_must_be_numbers_for_its_sources(tokens):
    old = nearly_through()
    with pytest.raises(ValueError, match="tokens"):
        st.unseen(old.rows, old.state_dict(), tokens=tokens)
