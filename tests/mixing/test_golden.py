"""What checkpoints of mixtures and of later stages depend on. A change needs a new version."""

import json
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.mixing.helpers import as_version_1, base_of, counting, first, sources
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


def muted_steps(_, muted=(3, 4, 40, 299), batch_size=3):
    tokens = base_of("c") + np.arange(3000)
    tokens[9::10] = 0
    texts = st.open_corpus(tokens, eos_id=0).mute([*muted, *range(50, 290, 3)])
    rows = {"packed": st.packed(texts, 16, pad_id=1), "windows": st.windows(texts[:900], 16)}
    schedule = {0: {"packed": 1, "windows": 1}, 50: {"packed": 1, "windows": 2}}
    return pipeline(
        st.mix(rows, schedule), batch_size, global_batch_size={0: 6, 8: 12}, shuffle=FEW
    )


def after_muted_steps(folder):
    old = muted_steps(folder)
    old.seek(13)  # The windows are in their second epoch.
    left = st.unseen(old.rows, old.state_dict(), tokens={"packed": 10**4, "windows": 100})
    assert left.whole == ["packed"]
    rows = {name: st.windows(corpus, 24) for name, corpus in left.corpora.items()}
    return pipeline(st.mix(rows), 2, global_batch_size=4)


RUNS_BY_VERSION = {
    1: RUNS,
    2: RUNS_OF_VERSION_2,
    3: {"muted steps": muted_steps, "after muted steps": after_muted_steps},
}


def next_rows(loader, version):
    """Return the first token and the sum of each next row, and from version 3 its targets."""
    batches = first(loader, 3)
    inputs = np.concatenate([batch["inputs"] for batch in batches])
    columns = [inputs[:, 0], inputs.sum(axis=1)]
    if version >= 3:
        columns.append(np.concatenate([batch["loss_mask"].sum(axis=1) for batch in batches]))
    return np.column_stack(columns).tolist()


def golden(version, name):
    return json.loads(Path(__file__).with_name(f"golden_state_v{version}.json").read_text())[name]


@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version, runs in RUNS_BY_VERSION.items() for name in runs],
)
def test_a_saved_state_resumes_onto_the_same_rows(version, name, tmp_path):
    saved = golden(version, name)["state"]
    for _ in "as it is", "saved again":
        loader = RUNS_BY_VERSION[version][name](tmp_path)
        loader.load_state_dict(saved)
        saved = loader.state_dict()
        assert loader.step == 10
        assert next_rows(loader, version) == golden(version, name)["next_rows"]


def test_a_saved_state_knows_its_muted_documents_and_its_whole_steps(tmp_path):
    saved = golden(3, "muted steps")["state"]
    with pytest.raises(st.CheckpointError, match="document 40 of 'packed'"):
        muted_steps(tmp_path, muted=(3, 4, 299)).load_state_dict(saved)
    loader = muted_steps(tmp_path, batch_size=6)
    loader.load_state_dict(saved)
    assert (loader.step, loader.position) == (10, 8 * 6 + 2 * 12)
