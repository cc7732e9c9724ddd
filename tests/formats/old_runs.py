"""Runs on files that are now read otherwise, and the arguments that read them as before.

`golden_runs_v2.json` holds, for each, a state that 0.2.0 saved and the inputs that came after it.
"""

import numpy as np

import streamtok as st
from tests.formats import writers as w

TEXT = np.arange(100, 244, dtype=np.int32).reshape(-1, 12)
PACKED = np.where(TEXT % 5 == 0, 2, TEXT).astype(np.int32)
PADDED = np.where(np.arange(12) <= np.arange(12)[:, None], TEXT, 0).astype(np.int32)


def npy(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder / "input_ids.npy"


def table(folder, **columns):
    return w.table(folder / "a.parquet", {name: [*rows] for name, rows in columns.items()})


def other_index(folder):
    (folder / "a.idx").write_bytes(bytes(64))
    return w.raw(folder / "a.bin", TEXT)


def windows(corpus, **options):
    return st.windows(corpus, 8, **options)


def packed(corpus):
    return st.packed(corpus, 16, pad_id=0)


# Each has a writer, its rows, open_corpus's arguments, and what it and the rows now need besides.
RUNS = {
    "padded npy": (lambda at: npy(at, input_ids=PADDED), windows, {}, {"mask": False}, {}),
    "padded table": (lambda at: table(at, input_ids=PADDED), packed, {}, {"mask": False}, {}),
    "attention_mask.npy": (
        lambda at: npy(at, input_ids=PADDED, attention_mask=PADDED > 0),
        windows,
        {},
        {"mask": False},
        {},
    ),
    "packed npy": (
        lambda at: npy(at, input_ids=PACKED),
        packed,
        {"eos_id": 2},
        {"document_index": False},
        {},
    ),
    "packed mds": (
        lambda at: w.mds(at, [{"tokens": PACKED}], {"tokens": "ndarray:int32"}),
        packed,
        {"eos_id": 2},
        {"document_index": "rows"},
        {},
    ),
    "windows of one row": (
        lambda at: w.litdata(at, [PACKED]),
        lambda corpus, **options: st.windows(corpus, 11, **options),
        {},
        {},
        {"stride": 11},
    ),
    "prompt_length": (
        lambda at: table(at, input_ids=TEXT, prompt_length=range(12)),
        packed,
        {},
        {"mask": False},
        {},
    ),
    "another idx": (other_index, windows, {"dtype": "int32"}, {"document_index": False}, {}),
}
