"""A selection is, to every row type, the corpus that writing its documents out would make."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtok as st
from streamtok.space import boundaries
from streamtok.subsets import stitched
from streamtok.subsets.stitched import fetched_from
from tests.cli.running import run_json
from tests.support.counting import write_shards

BOS, EOS = 1, 2
VIEWS = [
    lambda corpus: st.windows(corpus, 7),
    lambda corpus: st.windows(corpus, 5, stride=3, document_masks=True),
    lambda corpus: st.packed(corpus, 9, pad_id=0, overflow="split"),
    lambda corpus: st.documents(corpus, 6, pad_id=0, overflow="truncate"),
    lambda corpus: st.mix({"a": st.windows(corpus, 6), "b": st.windows(corpus[3:-1], 6)}, passes=1),
]


def documents(count, seed=0, longest=12, shortest=0):
    """Each token says which document it is in."""
    lengths = np.random.default_rng(seed).integers(shortest, longest, count)
    return [np.full(length, 10 + number) for number, length in enumerate(lengths)]


def written(folder, docs, *, masked=False, **options):
    records = [
        {"input_ids": doc, "n": n, "text": f'"{n}",], é', "tags": [n, {"a": ","}]}
        | ({"loss_mask": np.arange(len(doc)) % 3 > 0} if masked else {})
        for n, doc in enumerate(docs)
    ]
    options = {"shard_tokens": 100, "keep": ["n", "text", "tags"]} | options
    st.write(folder, records, dtype="uint16", **options)
    return st.open_corpus(folder)


def batches(rows, **options):
    pipeline = st.Pipeline(rows, 4, output="numpy", last_batch="keep", **options)
    return [{key: array.tolist() for key, array in batch.items()} for batch in pipeline]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return written(tmp_path_factory.mktemp("corpus"), documents(200))


@pytest.fixture(scope="module", autouse=True)
def _small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boundaries, "_CHUNK_DOCUMENTS", 37)
        patch.setattr(boundaries, "_PAGE_DOCUMENTS", 3)
        patch.setattr(stitched, "_PAGE_STRETCHES", 2)
        yield


@settings(max_examples=12)
@given(
    seed=some.integers(0, 99),
    stored=some.sampled_from(["index", "mask", "eos", "bos", "both"]),
    shares=some.lists(some.sampled_from([0.3, 0.9, 0.95, 1]), min_size=1, max_size=2),
    world_size=some.integers(1, 3),
)
def test_rows_equal_those_of_a_copy(tmp_path_factory, seed, stored, shares, world_size):
    folder, random = tmp_path_factory.mktemp("select"), np.random.default_rng(seed)
    docs, masked, ids = documents(120, seed), stored == "mask", {}
    if stored in ("index", "mask"):
        corpus = written(folder / "whole", docs, masked=masked)
    else:
        ids = {"eos_id": EOS} if stored == "eos" else {"bos_id": BOS}
        docs = [np.r_[doc, EOS] if stored == "eos" else np.r_[BOS, doc] for doc in docs]
        if stored == "both":  # Some seams then have neither separator.
            ids = {"eos_id": EOS, "bos_id": BOS}
            docs = [
                [np.r_[doc, EOS], np.r_[9, doc[1:], EOS], doc][n % 3] for n, doc in enumerate(docs)
            ]
        tokens = np.concatenate(docs).astype(np.uint16)
        corpus = st.open_corpus(
            write_shards(folder / "whole", tokens, [99, 400]), dtype="u2", **ids
        )
    for share in shares:
        keep = random.random(len(docs)) < share
        corpus, docs = corpus.select(keep), [docs[n] for n in np.flatnonzero(keep)]
    written(folder / "copy", docs, masked=masked)
    corpus, copy = pickle.loads(pickle.dumps(corpus)), st.open_corpus(folder / "copy", **ids)

    assert corpus.document_lengths().tolist() == [*map(len, docs)]
    np.testing.assert_array_equal(corpus.read(0, len(corpus)), np.concatenate(docs))
    ranks = {"rank": seed % world_size, "world_size": world_size, "seed": seed}
    for view in VIEWS:
        assert batches(view(corpus), **ranks) == batches(view(copy), **ranks)


def test_numbers_a_mask_and_a_function_choose_alike(corpus):
    lengths = corpus.document_lengths()
    mask = (np.arange(200) % 7 > 0) & (lengths != 3)
    numbers = np.flatnonzero(mask)
    first = corpus.select(lambda chunk: (chunk["n"] % 7 > 0) & (chunk["length"] != 3))
    assert first.column("n").tolist() == numbers.tolist()
    assert first.column("text").tolist() == [f'"{n}",], é' for n in numbers]
    assert first.column("tags").tolist() == [[n, {"a": ","}] for n in numbers]
    for keep in (mask, mask.tolist(), numbers[::-1], set(numbers.tolist()), iter(numbers)):
        assert corpus.select(keep).fingerprint == first.fingerprint


def test_selections_and_slices_nest_and_can_be_written_out(corpus, tmp_path):
    inner = corpus[50:-50].select(lambda chunk: chunk["n"] % 9 > 0)[20:]
    chosen = inner.select(lambda chunk: (chunk["n"] % 11 > 0) & (chunk["length"] > 0))
    tokens = chosen.read(0, len(chosen))
    np.testing.assert_array_equal(
        np.repeat(10 + chosen.column("n"), chosen.document_lengths()), tokens
    )
    st.write(tmp_path, chosen, dtype="uint16")
    copy = st.open_corpus(tmp_path)
    assert copy.column("n").tolist() == chosen.column("n").tolist()
    assert fetched_from(chosen).shards[0].format == "streamtok"
    assert batches(VIEWS[1](chosen)) == batches(VIEWS[1](copy))


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ([200], "no document 200"),
        ([-1], "no document -1"),
        ([True] * 3, "3 booleans, for 200"),
        ([0, 1] * 100, "pass it as booleans"),
        ([1.0], "document numbers"),
        (3, "document numbers"),
        ([], "has no tokens"),
        (lambda chunk: chunk["length"], "return a boolean for each"),
        (lambda chunk: True, "return a boolean for each"),
        (lambda chunk: chunk["score"] > 0, "score"),
    ],
)
def test_a_bad_choice_is_named(corpus, keep, message):
    with pytest.raises((ValueError, TypeError, KeyError, st.DataError), match=message):
        corpus.select(keep)


def test_a_state_loads_on_its_selection_alone(tmp_path):
    docs = documents(50, longest=9, shortest=8)  # So that all selections are equally long.
    here, moved = written(tmp_path / "a", docs), written(tmp_path / "b", docs, shard_tokens=64)

    def pipeline(corpus):
        return st.Pipeline(st.windows(corpus, 4), 2, output="numpy")

    first = pipeline(here.select(range(1, 50)))
    next(iter(first))
    again = pipeline(moved.select(range(1, 50)))
    again.load_state_dict(first.state_dict())
    np.testing.assert_array_equal(again.peek()["inputs"], first.peek()["inputs"])
    for other in (here, here.select(range(49)), here[8:].select(range(1, 49))):
        with pytest.raises(st.CheckpointError, match="selection of documents differs"):
            pipeline(other).load_state_dict(first.state_dict())


def test_tables_are_made_once(tmp_path):
    written(tmp_path / "a", documents(50))
    for _ in range(2):
        chosen = st.open_corpus(tmp_path / "a", cache_dir=tmp_path / "cache").select(range(40))
        st.packed(chosen, 16, pad_id=0)
    kinds = [
        path.name.partition("-")[0] for path in (tmp_path / "cache").iterdir() if path.is_dir()
    ]
    assert sorted(kinds) == ["rows", "selection"]


def test_shuffling_by_shards_goes_by_the_files(tmp_path):
    docs = documents(60, longest=9, shortest=8)
    chosen = written(tmp_path / "a", docs, shard_tokens=80).select(range(0, 60, 2))
    copy = written(tmp_path / "b", docs[::2], shard_tokens=40)
    for view in VIEWS[:4]:
        assert batches(view(chosen), shuffle="shards") == batches(view(copy), shuffle="shards")


def test_a_pair_is_kept_whole_or_not_at_all(tmp_path):
    corpus = written(tmp_path, documents(8, shortest=3), masked=True, pairs=True)
    chosen = corpus.select(lambda chunk: chunk["n"] != 3)
    assert chosen.column("n").tolist() == [0, 1, 4, 5, 6, 7]
    (batch,) = batches(st.pairs(chosen, 16, pad_id=0), shuffle=False)
    assert [[side[0] - 10 for side in row] for row in batch["inputs"]] == [[0, 1], [4, 5], [6, 7]]
    with pytest.raises(ValueError, match="two sides of a pair"):
        corpus.select([0, 1, 2])


def test_a_bad_id_is_placed_in_its_file_and_does_no_harm_once_left_out(tmp_path):
    docs = documents(40, longest=9, shortest=8)
    docs[20][5] = 999
    written(tmp_path, docs, shard_tokens=80)
    corpus = st.open_corpus(tmp_path, vocab_size=100)
    assert batches(st.windows(corpus.select(np.arange(40) != 20), 4))
    for keep in (range(1, 40), range(0, 40, 2)):
        with pytest.raises(
            st.DataError, match=r"train_00002\.bin holds the id 999 at token offset 5"
        ):
            batches(st.windows(corpus.select(keep), 4))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("stored", ["index", "bos"])
def test_locate_names_the_stored_documents_of_each_row(corpus, tmp_path, view, stored):
    if stored == "bos":
        tokens = np.concatenate([np.r_[BOS, doc] for doc in documents(200, shortest=2)])
        corpus = st.open_corpus(write_shards(tmp_path, tokens, [500]), dtype="i8", bos_id=BOS)
    pipeline = st.Pipeline(view(corpus.select(np.arange(200) % 3 > 0)), 16, output="numpy")
    batch = pipeline.peek()
    for row, origin in enumerate(pipeline.locate(0)):
        tokens = [*batch["inputs"][row].tolist(), *batch["targets"][row].tolist()]
        expected = {token - 10 for token in tokens if token >= 10}
        ends_in_bos = tokens[-1] == BOS and view not in VIEWS[2:4]
        assert {*origin.documents[: -1 if ends_in_bos else None]} == expected
        assert origin.columns.get("n") == (origin.documents if stored == "index" else None)


def test_show_and_find_follow_a_selection(corpus):
    folder = corpus.shards[0].url.rpartition("/")[0]
    for row in run_json("show", folder, "--seq-len=8", "--batch-size=2", "--step=3")["rows"]:
        ids = [id for span in row["spans"] for run in span["runs"] for id in run["ids"]]
        assert row["documents"] == row["columns"]["n"] == sorted({id - 10 for id in ids})
    pipeline = st.Pipeline(st.windows(corpus.select(range(0, 200, 2)), 8), 2)
    origin = pipeline.locate(5)[1]
    found = pipeline.find(origin.token_offset, shard=origin.shard)
    assert (5, 1, 0) in [(loader.step, loader.row, loader.column) for loader in found]


@pytest.mark.parametrize(("share", "most_bytes"), [(0.99, 1.1), (0.5, 2.2)])
def test_reads_from_a_bucket_stay_large(tmp_path, s3, monkeypatch, share, most_bytes):
    monkeypatch.setattr(boundaries, "_CHUNK_DOCUMENTS", 1 << 18)
    tokens = np.resize(np.r_[np.arange(10, 509), EOS].astype(np.uint16), 2_000_000)
    url = s3.upload(write_shards(tmp_path, tokens))
    corpus = st.open_corpus(url, dtype="uint16", eos_id=EOS, storage_options=s3.storage_options)
    chosen = corpus.select(np.random.default_rng(0).random(4000) < share)
    pipeline = st.Pipeline(st.windows(chosen, 2048), 8, output="numpy", last_batch="keep")
    used = 2 * sum(batch["inputs"].size for batch in pipeline)
    stats = pipeline.stats()
    assert used <= stats.bytes_fetched <= most_bytes * used
    assert stats.bytes_fetched > stats.requests * (128 << 10)


def test_a_condition_on_a_column_of_lists_is_refused_and_not_always_true(tmp_path):
    records = [{"input_ids": [1, 2], "tags": tags} for tags in (["spam"], ["news"])]
    st.write(tmp_path, records, dtype="uint16", keep=["tags"])
    with pytest.raises(st.DataError, match="'tags' holds lists"):
        st.open_corpus(tmp_path).select([("tags", "not in", ["spam"])])
