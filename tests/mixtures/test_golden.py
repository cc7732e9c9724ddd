"""What checkpoints of mixtures and of later stages depend on. A change needs a new version."""

import json
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.mixtures.helpers import as_version_1, base_of, counting, first, sources
from tests.support.counting import pipeline, write_shards

FEW = st.Lanes(6, 8)


def scheduled(_):
    schedule = {0: {"a": 0.7, "b": 0.3}, 25: {"a": 1, "b": 1, "c": 2}}
    return pipeline(st.mix(sources(a=5000, b=300, c=7), schedule), 5, seed=3)


def unlike(_):
    tokens = base_of("c") + np.arange(3000)
    tokens[np.arange(3000) ** 2 % 23 < 3] = 0
    texts = st.open_corpus(tokens, eos_id=0)
    rows = {
        "overlapping": st.windows(counting("a", 2000), 16, stride=2),
        "slice": st.windows(counting("b", 9000)[5:], 16)[7:],
        "packed": st.packed(texts, 16, pad_id=1),
        "documents é": st.documents(texts, 16, pad_id=1),
    }
    return pipeline(st.mix(rows), 5, shuffle=FEW)


def long_rows(_):
    return pipeline(st.mix(sources(4096, a=600, b=40)), 5, prefetch=1)


def validation(_):
    return pipeline(st.mix(sources(a=500, b=500, c=500), {"a": 5, "b": 2, "c": 1})[9:200], 5)


def after(shuffle, is_mixed=False, state_of=as_version_1):
    def next_stage(folder):
        write_shards(folder, np.arange(9001, dtype=np.uint32), [1000, 1700, 4000])
        rows = st.windows(st.open_corpus(folder, dtype="uint32"), 4)
        old = pipeline(
            st.mix({"a": rows} | sources(b=999)) if is_mixed else rows, 7, shuffle=shuffle
        )
        old.seek(20)
        left = st.unseen(old.rows, state_of(old)).corpora
        return pipeline(st.mix({name: st.windows(own, 16) for name, own in left.items()}), 5)

    return next_stage


RUNS = {
    "scheduled": scheduled,
    "unlike": unlike,
    "long rows": long_rows,
    "validation": validation,
    "after lanes": after(FEW),
    "after exact": after("exact"),
    "after shards": after("shards"),
    "after a mixture": after(FEW, is_mixed=True),
}


def ramped(_):
    return pipeline(sources(a=300)["a"], {0: 3, 4: 5, 12: 7}, shuffle=FEW)


def passes(_):
    rows = st.mix(sources(a=5000, b=300, c=7), passes={"a": 0.5, "b": 2, "c": 3})
    return pipeline(rows, 5, seed=3, shuffle=FEW)


def grown(_):
    return pipeline(
        st.mix(sources(a=900, b=300), {0: {"a": 1}, 20: {"a": 2, "b": 1}}), 5, shuffle=FEW
    )


def shifting(_):
    return pipeline(st.windows(counting("a", 200), 16, shift_each_epoch=True), 5, repeat=True)


def after_packing(folder):
    old = unlike(folder)
    old = pipeline(dict(old.rows.sources.items())["packed"], 5, shuffle=FEW)
    old.seek(7)
    return pipeline(st.packed(st.unseen(old.rows, old.state_dict()).corpus, 24, pad_id=1), 5)


RUNS_OF_VERSION_2 = {
    "ramped": ramped,
    "passes": passes,
    "passes after plain rows": passes,
    "grown": grown,
    "shifting": shifting,
    "after lanes": after(FEW, state_of=st.Pipeline.state_dict),
    "after a mixture": after(FEW, is_mixed=True, state_of=st.Pipeline.state_dict),
    "after packing": after_packing,
}


def next_rows(loader):
    """Return the first token and the sum of each row in the next batches."""
    inputs = np.concatenate([batch["inputs"] for batch in first(loader, 3)])
    return np.c_[inputs[:, 0], inputs.sum(axis=1)].tolist()


@pytest.mark.parametrize(
    ("version", "name"), [*((1, name) for name in RUNS), *((2, name) for name in RUNS_OF_VERSION_2)]
)
def test_a_saved_state_resumes_onto_the_same_rows(version, name, tmp_path):
    golden = json.loads(Path(__file__).with_name(f"golden_state_v{version}.json").read_text())[name]
    loader = (RUNS if version == 1 else RUNS_OF_VERSION_2)[name](tmp_path)
    loader.load_state_dict(golden["state"])
    assert loader.step == 10
    assert next_rows(loader) == golden["next_rows"]
