"""`find` against the batches themselves, for every type of row."""

import numpy as np
import pytest

import streamtok as st
from tests.support.counting import pipeline

# Long documents wait while many short ones are brought forward.
LENGTHS = np.random.default_rng(1).choice([2, 3, 14, 15, 40], 160)
DOCUMENTS = np.split(np.arange(1, LENGTHS.sum() + 1), np.cumsum(LENGTHS)[:-1])

ROWS = {
    "documents": lambda corpus: st.documents(corpus, 16),
    "truncated": lambda corpus: st.documents(corpus, 16, overflow="truncate")[9:120],
    "packed": lambda corpus: st.packed(corpus, 16),
    "selected": lambda corpus: st.packed(corpus.select(range(0, 160, 2)), 16),
    "pairs": lambda corpus: st.pairs(corpus, 16, overflow="drop"),
    "mixed": lambda corpus: st.mix(
        {"a": st.packed(corpus, 16), "b": st.windows(corpus, 16)}, passes=1
    ),
    "a slice of a mixture": lambda corpus: st.mix({"a": st.packed(corpus[:900], 16)})[20:150],
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_token_is_found_in_every_place_that_has_it_and_no_other(tmp_path, kind):
    records = [{"input_ids": ids, "loss_mask": ids > 0} for ids in DOCUMENTS]
    is_paired = kind == "pairs"
    st.write(
        tmp_path / "data", records if is_paired else DOCUMENTS, dtype="uint16", pairs=is_paired
    )
    corpus = st.open_corpus(tmp_path / "data", cache_dir=tmp_path / "cache")
    options = {"global_batch_size": 24, "balance": True, "world_size": 2, "last_batch": "keep"}
    places = {}
    for rank in range(2):
        loader = pipeline(ROWS[kind](corpus), 6, rank=rank, **options)
        for step, batches in enumerate(loader.steps()):
            for key, after in ("inputs", 0), ("targets", 1):
                for row, tokens in enumerate(line for batch in batches for line in batch[key]):
                    for (*side, column), token in np.ndenumerate(tokens):
                        places.setdefault(token, set()).add(
                            (step, rank, row, column + after, *side)
                        )

    for token in [*range(1, 900, 7), *(ids[-1] for ids in DOCUMENTS[:20]), len(corpus)]:
        found = loader.find(token - 1, shard=corpus.shards[0].url)
        seen = [(s.step, s.rank, s.row, s.column, s.side)[: 4 + is_paired] for s in found]
        assert sorted(seen) == sorted(places.get(token, ()))


def test_a_record_is_found_by_its_number():
    loader = pipeline(st.records(range(100, 140)), 8)
    (found,) = loader.find(17)
    assert list(loader)[found.step][found.row] == 117
    with pytest.raises(ValueError, match="no shards"):
        loader.find(17, shard="a")
