"""Each token id says which document it is from, so the right column values are known."""

import pickle
import re
import shutil

import numpy as np
import pytest

import streamtok as st
from tests.rows.reference import batches

NAMES = ["id", "weight", "good"]
LENGTHS = np.arange(300) * 7919 % 41  # Some are empty, and some have no target.


def values_of(number):
    return {"id": (1 << 60) + number, "weight": number / 7, "good": number % 3 == 0}


def write(folder, values=values_of, lengths=LENGTHS, first=1, **options):
    records = [
        {"input_ids": [number] * length, **values(number)}
        for number, length in enumerate(lengths.tolist(), first)
    ]
    st.write(folder, records, dtype="uint16", keep=[*values(1)], shard_tokens=900, **options)
    return st.open_corpus(folder)


def write_pairs(folder, values):
    records = [
        {"input_ids": [pair] * (3 + (pair + side) % 9), **values(pair, side)}
        for pair in range(1, 60)
        for side in (0, 1)
    ]
    for record in records:
        record["labels"] = [-100, *record["input_ids"][1:]]
    st.write(folder, records, dtype="uint16", keep=[*values(1, 0)], pairs=True, shard_tokens=200)
    return st.open_corpus(folder)


def check(delivered, *, per_token):
    assert delivered
    for batch in delivered:
        numbers = batch["inputs"]
        while not per_token and numbers.ndim > 1:
            numbers = numbers[:, 0]
        for name, expected in values_of(numbers).items():
            assert batch[name].dtype == expected.dtype
            assert batch[name].tolist() == (expected * (numbers > 0)).tolist()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("columns"))


@pytest.fixture(params=[st.documents, st.packed])
def view(request):
    return request.param


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_each_piece_has_its_documents_values(corpus, view, overflow, last_batch):
    rows = view(corpus, 16, overflow=overflow, columns=NAMES)
    delivered = batches(rows, 7, shuffle=True, last_batch=last_batch)
    check(delivered, per_token=view is st.packed)
    plain = batches(view(corpus, 16, overflow=overflow), 7, shuffle=True, last_batch=last_batch)
    assert [b["inputs"].tolist() for b in delivered] == [b["inputs"].tolist() for b in plain]


@pytest.mark.parametrize(
    "part",
    [
        lambda corpus: corpus[1234:5000],
        lambda corpus: corpus.select(lambda chunk: chunk["good"]),
        lambda corpus: corpus.select(lambda chunk: chunk["id"] % 50 > 0),
        lambda corpus: corpus[77:].select(lambda chunk: ~chunk["good"])[501:3000],
    ],
)
def test_slices_and_selections_keep_their_documents_values(corpus, view, part):
    check(batches(view(part(corpus), 16, columns=NAMES)[3:], 5), per_token=view is st.packed)


@pytest.mark.parametrize(
    "options",
    [
        {"memory_bytes": 300},  # A batch then lies in several plans.
        {"shuffle": "exact", "rank": 2, "world_size": 3, "last_batch": "pad"},
        {"stages": [st.varlen()]},
        {"stages": [dict]},
        {"global_batch_size": 76, "balance": True, "shuffle": True, "last_batch": "pad"},
    ],
)
def test_values_do_not_depend_on_how_batches_are_made(corpus, view, options):
    check(batches(view(corpus, 16, columns=NAMES), 19, **options), per_token=view is st.packed)


def test_a_rank_with_only_filler_gets_zeros(corpus, view):
    rows = view(corpus, 16, columns=NAMES)[:1]
    (batch,) = batches(rows, 2, rank=1, world_size=2, last_batch="pad")
    assert not any(batch[name].any() for name in NAMES)


def test_the_next_documents_bos_does_not_bring_its_values(tmp_path):
    records = [{"input_ids": [1, 10 + n, 10 + n], "weight": n} for n in (5, 6, 7)]
    st.write(tmp_path, records, dtype="uint8", keep=["weight"])
    rows = st.packed(st.open_corpus(tmp_path, bos_id=1), 9, columns="weight")
    assert batches(rows, 1)[0]["weight"].tolist() == [[5, 5, 5, 6, 6, 6, 7, 7, 0]]


def test_a_mixture_has_each_sources_values(tmp_path, corpus, view):
    other = write(tmp_path, first=1000)
    sources = {"b": view(corpus, 16, columns=NAMES)[9:], "a": view(other, 16, columns=NAMES[::-1])}
    for rows in st.mix(sources, passes=1), st.mix(sources, {"a": 1, "b": 3})[5:200]:
        check(batches(rows, 8, shuffle=True, last_batch="pad"), per_token=view is st.packed)


def test_sources_must_agree(tmp_path, corpus):
    floats = write(tmp_path, lambda number: {"id": 0.5})
    for has, other in {
        "tokens": st.windows(corpus, 16),
        "'good' as [B, T] bool": st.packed(corpus, 16, columns=["good"]),
        "'id' as [B] int64": st.documents(corpus, 16, columns=["id"]),
        "'id' as [B, T] float64": st.packed(floats, 16, columns=["id"]),
    }.items():
        with pytest.raises(ValueError, match=f"int64, 'b' has 16 .*{re.escape(has)}.$"):
            st.mix({"a": st.packed(corpus, 16, columns=["id"]), "b": other})


@pytest.mark.parametrize("overflow", ["truncate", "drop"])
def test_a_pair_has_one_value(tmp_path, overflow):
    corpus = write_pairs(tmp_path, lambda pair, side: values_of(pair))
    rows = st.pairs(corpus, 7, overflow=overflow, columns=NAMES)
    check(batches(rows, 8, shuffle=True, last_batch="pad"), per_token=False)


def test_sides_that_differ_are_refused(tmp_path):
    corpus = write_pairs(tmp_path, lambda pair, side: {"score": pair + side * (pair == 41)})
    with pytest.raises(st.DataError, match="'score' differs between the sides of pair 40,"):
        st.pairs(corpus, 16, columns=["score"])


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("title", st.DataError, "'title' is not all numbers"),
        ("gappy", st.DataError, "'gappy' is null in document 204"),
        ("absent", st.DataError, "has no column 'absent'"),
        ("source", ValueError, "has its own 'source'"),
    ],
)
def test_unfit_columns_are_refused(tmp_path, name, error, message):
    corpus = write(tmp_path, lambda n: {"title": "a", "gappy": n % 205 or None, "source": 1})
    with pytest.raises(error, match=message):
        st.documents(corpus, 16, columns=[name])


def test_nulls_can_be_selected_away(tmp_path):
    corpus = write(tmp_path, lambda number: {"n": number if number % 2 else None})
    rows = st.documents(corpus.select(lambda c: ~np.isnan(c["n"])), 64, columns=["n"])
    (batch,) = batches(rows, len(rows))
    assert batch["n"].tolist() == batch["inputs"][:, 0].tolist()


def test_new_values_for_the_same_tokens_are_not_taken_from_the_cache(tmp_path):
    for weight in 1, 2:
        corpus = write(tmp_path, lambda _, weight=weight: {"weight": weight}, overwrite=True)
        assert {*batches(st.documents(corpus, 64, columns=["weight"]), 99)[0]["weight"]} == {weight}


def test_pickled_rows_from_a_bucket_build_their_cache_again(tmp_path, s3):
    write(tmp_path / "corpus")
    url, cache = s3.upload(tmp_path / "corpus"), tmp_path / "cache"
    corpus = st.open_corpus(url, storage_options=s3.storage_options, cache_dir=cache)
    pickled = pickle.dumps(st.packed(corpus, 16, columns=NAMES))
    shutil.rmtree(cache)
    check(batches(pickle.loads(pickled), 16), per_token=True)


def test_a_state_loads_with_or_without_columns(corpus, view):
    plain, with_columns = view(corpus, 16), view(corpus, 16, columns=NAMES)
    for saved, loaded in (plain, with_columns), (with_columns, plain):
        first, second = (st.Pipeline(rows, 4, output="numpy") for rows in (saved, loaded))
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert second.peek()["inputs"].tolist() == first.peek()["inputs"].tolist()
