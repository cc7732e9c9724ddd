"""A state loads on its own data wherever and however that is stored, and on no other."""

import numpy as np
import pytest

import streamtok as st
from streamtok.corpus import data_differences
from tests.support.counting import pipeline, take, write_shards

TOKENS = np.arange(2_000_000, dtype=np.uint32)
CUTS = np.sort(np.random.default_rng(0).choice(len(TOKENS), 199, replace=False))


def load(saved_on, corpus):
    pipeline(st.windows(corpus, 8), 2).load_state_dict(
        pipeline(st.windows(saved_on, 8), 2).state_dict()
    )


def test_no_swap_of_neighbours_of_unequal_size_loads(tmp_path):
    original = st.open_corpus(write_shards(tmp_path, TOKENS, CUTS), dtype="uint32")
    for at in range(0, 199, 20):
        files = [shard.url for shard in original.shards]
        files[at : at + 2] = files[at + 1], files[at]
        with pytest.raises(st.CheckpointError, match=r"changed places|other content"):
            load(original, st.open_corpus(files, dtype="uint32"))


def test_moved_converted_and_recut_data_loads(tmp_path):
    expected = take(pipeline(st.windows(st.open_corpus(TOKENS), 8), 2), 1)
    original = st.open_corpus(write_shards(tmp_path / "a", TOKENS, [700_000]), dtype="uint32")
    st.write(tmp_path / "e", np.split(TOKENS, CUTS), dtype="uint32", shard_tokens=300_000)
    for folder, dtype in (
        (write_shards(tmp_path / "b", TOKENS, [700_000, 700_000]), "uint32"),
        (write_shards(tmp_path / "c", TOKENS, [1_300_000]), "uint32"),  # The same two sizes.
        (write_shards(tmp_path / "d", TOKENS.astype(np.int64), CUTS), "int64"),
        (tmp_path / "e", None),
    ):
        corpus = st.open_corpus(folder, dtype=dtype)
        load(original, corpus)
        assert take(pipeline(st.windows(corpus, 8), 2), 1) == expected


def test_recorded_checksums_tell_masks_and_boundaries_apart(tmp_path):
    def written(name, cut=500, untrained=0):
        mask = np.arange(1000) != untrained
        records = zip(np.split(TOKENS[:1000], [cut]), np.split(mask, [cut]), strict=True)
        st.write(tmp_path / name, records, dtype="uint32")
        return st.open_corpus(tmp_path / name)

    original = written("a")
    load(original, written("copy"))
    with pytest.raises(st.CheckpointError, match="checksum for its loss mask"):
        load(original, written("b", untrained=777))
    fingerprints = original.fingerprint, written("c", cut=501).fingerprint
    assert "document boundaries" in data_differences(*fingerprints)[0]
    assert data_differences(*fingerprints, documents=False) == []
