"""`mute` against a plain reference: the same batches, less the loss on those documents' tokens."""

import json
import pickle

import numpy as np
import pytest

import streamtok as st
from tests.mixing.helpers import first
from tests.support.counting import pipeline, write_shards

LENGTHS = np.random.default_rng(0).integers(2, 40, 400)
DOCUMENTS = np.split(np.arange(1, LENGTHS.sum() + 1), np.cumsum(LENGTHS)[:-1])
MUTED = [0, 1, 8, 9, 100, 101, 250, 251, 398, 399]
MUTED_IDS = np.concatenate([DOCUMENTS[number] for number in MUTED])


def written(folder, **options):
    st.write(folder / "data", DOCUMENTS, dtype="uint32", shard_tokens=3000, **options)
    return st.open_corpus(folder / "data", cache_dir=folder / "cache")


def left_of(corpus):
    old = pipeline(st.windows(corpus, 8), 10, shuffle=st.Lanes(4, 8))
    old.seek(9)
    return st.unseen(old.rows, old.state_dict(), tokens=1).corpus


def assert_muted_alone(plain, muted, muted_ids=MUTED_IDS, **options):
    ones, others = (
        first(pipeline(rows, 200, repeat=True, **options), 9) for rows in (plain, muted)
    )
    taken_out = 0
    for one, other in zip(ones, others, strict=True):
        counted = np.asarray(one.pop("loss_mask", True))
        is_muted = np.isin(one["targets"], muted_ids)
        assert (np.asarray(other.pop("loss_mask")) == counted & ~is_muted).all()
        assert one.keys() == other.keys()
        assert all(np.array_equal(one[key], other[key]) for key in one)
        taken_out += (counted & is_muted).sum()
    assert taken_out


ROWS = {
    "windows": lambda corpus: st.windows(corpus, 16, shift_each_epoch=True),
    "masked windows": lambda corpus: st.windows(corpus, 16, document_masks=True)[2:],
    "documents": lambda corpus: st.documents(corpus, 16),
    "packed": lambda corpus: st.packed(corpus, 16),
    "mixed": lambda corpus: st.mix({"a": st.packed(corpus, 16), "b": st.windows(corpus, 16)}),
}
VIEWS = {
    "whole": lambda corpus: corpus,
    "slice": lambda corpus: corpus[170:7000],
    "most": lambda corpus: corpus.select(np.arange(400) % 10 != 8),
    "few": lambda corpus: corpus.select(range(0, 400, 4))[5:],
    "unseen": left_of,
    "selected of unseen": lambda corpus: left_of(corpus).select(lambda d: d["length"] > 3),
}


@pytest.mark.parametrize("view", VIEWS)
def test_only_the_loss_on_those_documents_changes_in_any_rows_of_any_view(tmp_path, view):
    corpus, make = written(tmp_path), VIEWS[view]
    muted = [make(corpus.mute(MUTED))]
    if view != "slice":  # Whose documents have numbers of their own.
        muted.append(make(corpus.mute(MUTED[:3])).mute(set(MUTED[2:])))
    for nth, rows_of in enumerate(ROWS.values()):
        rows = pickle.loads(pickle.dumps(rows_of(muted[nth % len(muted)])))
        assert_muted_alone(rows_of(make(corpus)), rows)


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_so_it_is_on_every_output(tmp_path, output):
    pytest.importorskip(output)
    corpus = written(tmp_path)
    assert_muted_alone(st.windows(corpus, 8), st.windows(corpus.mute(MUTED), 8), output=output)


@pytest.mark.parametrize("keep_bytes", [0, 10**6])
def test_so_it_is_from_a_bucket_and_kept_bytes_are_not_muted(tmp_path, s3, keep_bytes):
    url, keys = f"s3://{s3.bucket}/muted_{keep_bytes}", {"storage_options": s3.storage_options}
    records = [{"input_ids": ids, "loss_mask": ids % 5 > 0} for ids in DOCUMENTS]
    st.write(url, records, dtype="uint32", shard_tokens=3000, **keys)
    corpus = st.open_corpus(url, keep_bytes=keep_bytes, cache_dir=tmp_path, **keys)
    for rows_of in ROWS["windows"], lambda corpus: st.packed(corpus, 40):
        assert_muted_alone(rows_of(corpus), rows_of(corpus.mute(MUTED)))
    (batch,) = pipeline(st.windows(corpus, 8), len(st.windows(corpus, 8)))
    assert (batch["loss_mask"] == (batch["targets"] % 5 > 0)).all()


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize(
    ("text", "ids", "muted"),
    [
        (lambda n: [n, n, 0], {"eos_id": 0}, [0, 0, 1, 1, 1, 0, 0, 0]),
        (lambda n: [0, n, n], {"bos_id": 0}, [0, 0, 0, 1, 1, 1, 0, 0]),
        (lambda n: [0, n, 9], {"bos_id": 0, "eos_id": 9}, [0, 0, 0, 1, 1, 1, 0, 0]),
    ],
)
def test_a_window_across_a_muted_document_loses_just_its_targets(
    tmp_path, is_indexed, text, ids, muted
):
    documents = np.array([text(n) for n in (1, 2, 3)], np.uint16)
    st.write(tmp_path / "data", [*documents], dtype="uint16")
    corpus = st.open_corpus(tmp_path / "data" if is_indexed else documents.ravel(), **ids)
    batch = pipeline(st.windows(corpus.mute([1]), 8), 1).peek()
    assert (~batch["loss_mask"]).tolist() == [muted]


def test_an_index_outranks_a_bos_id_that_ends_its_documents(tmp_path):
    st.write(tmp_path / "data", [[1, 1, 0], [2, 2, 0], [3, 3, 0]], dtype="uint16")
    corpus = st.open_corpus(tmp_path / "data", eos_id=0, bos_id=0)
    batch = pipeline(st.windows(corpus.mute([1]), 8), 1).peek()
    assert batch["targets"][batch["loss_mask"]].tolist() == [1, 0, 3, 3, 0]


def test_a_pair_is_muted_whole(tmp_path):
    records = [{"input_ids": ids, "loss_mask": ids % 5 > 0} for ids in DOCUMENTS]
    st.write(tmp_path / "data", records, dtype="uint32", pairs=True)
    corpus = st.open_corpus(tmp_path / "data", cache_dir=tmp_path / "cache")
    rows = st.pairs(corpus, 40)
    muted = st.pairs(corpus.mute(MUTED[1::2]), 40)
    assert_muted_alone(rows, muted)
    assert muted.without_targets == rows.without_targets + 5


def test_the_documents_that_locate_names_in_a_slice_are_those_muted(tmp_path):
    corpus = written(tmp_path)[3500:]
    plain = pipeline(st.documents(corpus, 40), 4)
    named = [number for origin in plain.locate(0)[:2] for number in origin.documents]
    batch = pipeline(st.documents(corpus.mute(named), 40), 4).peek()
    assert batch["loss_mask"].any(axis=1).tolist() == [False, False, True, True]


def test_a_bos_goes_with_the_document_that_it_ends(tmp_path):
    write_shards(tmp_path / "data", np.array([0, 1, 2, 0, 3, 4, 0, 5, 6], np.uint16), [4])
    corpus = st.open_corpus(tmp_path / "data", dtype="uint16", bos_id=0, cache_dir=tmp_path)
    batch = pipeline(st.packed(corpus.mute([1]), 8), 1).peek()
    assert batch["targets"][batch["loss_mask"]].tolist() == [1, 2, 0, 5, 6]


def test_a_copy_keeps_the_mask_and_muting_nothing_still_gives_one(tmp_path):
    corpus = written(tmp_path)
    st.write(tmp_path / "copy", corpus.mute(MUTED), dtype="uint32")
    assert_muted_alone(st.windows(corpus, 8), st.windows(st.open_corpus(tmp_path / "copy"), 8))
    assert pipeline(st.windows(corpus.mute([]), 8), 2).peek()["loss_mask"].all()


def test_a_state_loads_with_more_muted_and_with_fewer_only_if_told_to(tmp_path):
    corpus = written(tmp_path)

    def run(documents, *, mixed=False):
        rows = st.packed(corpus if documents is None else corpus.mute(documents), 16)
        return pipeline(st.mix({"web": rows}) if mixed else rows, 4)

    plain, muted = run(None), run([7, 8, 300])
    plain.seek(5)
    muted.load_state_dict(plain.state_dict())
    assert (muted.peek()["inputs"] == plain.peek()["inputs"]).all()
    saved = muted.state_dict()
    assert len(saved["streamtok"]) - len(plain.state_dict()["streamtok"]) < 70
    assert json.loads(saved["streamtok"])["version"] > 2  # Which 0.2.0 refuses.
    grown = run([6, 7, 8, 9, 300], mixed=True)
    grown.load_state_dict(saved)
    for fewer, state, named in (
        (plain, saved, "document 7"),
        (run([7, 300]), saved, "document 8"),
        (run([7, 8], mixed=True), saved, "document 300 of 'web'"),
        (run([7, 8, 300], mixed=True), grown.state_dict(), "document 6 of 'web'"),
    ):
        with pytest.raises(st.CheckpointError, match=named):
            st.unseen(fewer.rows, state)
        with pytest.raises(st.CheckpointError, match=named):
            fewer.load_state_dict(state)
        told = pipeline(fewer.rows, 4, forget_muted=True)
        told.load_state_dict(state)  # As a trainer calls it.
        assert told.step == 5
        fewer.load_state_dict(told.state_dict())


def test_more_than_a_state_could_load_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("streamtok.rows.checks._MOST_RECORD_BYTES", 100)
    corpus = written(tmp_path)
    pipeline(st.windows(corpus.mute([3]), 8), 4)
    with pytest.raises(st.DataError, match="select instead"):
        pipeline(st.windows(corpus.mute(range(0, 400, 2)), 8), 4)


def test_what_is_not_a_list_of_its_documents_is_refused(tmp_path):
    corpus = written(tmp_path)
    for documents in [400], [-1]:
        with pytest.raises(ValueError, match="from 0 to 399"):
            corpus.mute(documents)
    for documents in 3, "3", [1.5], [True] * 400:
        with pytest.raises(TypeError, match="document numbers"):
            corpus.mute(documents)
    with pytest.raises(st.DataError, match="eos_id"):
        st.open_corpus(np.arange(99)).mute([0])


def test_damage_is_still_found_in_a_block_that_has_a_muted_document(tmp_path):
    rows = st.windows(written(tmp_path).mute(MUTED), 8)
    with open(rows.corpora[0].shards[0].url, "r+b") as file:
        file.seek(2000)
        file.write(b"\xff")
    with pytest.raises(st.DataError, match="checksum"):
        list(pipeline(rows, 8))
