"""Small corpora whose tokens say where they are from, and a recipe for them."""

import numpy as np

import streamtok as st

FIRST_IDS = {"web": 0, "python": 100_000, "rust": 200_000}
DOCUMENT_TOKENS, NUM_DOCUMENTS, VAL_ID = 10, 400, 50_000

RECIPE = """\
seq_len: 8
seed: 1
global_batch_size: 8
sources:
  web: {path: web, where: [[score, ">=", 0.5]]}
  python: {path: "python/*.bin", dtype: uint32}
  rust: {path: rust}
groups:
  code: {python: 2, rust: 1}
phases:
  - {tokens: 1_280, weights: {web: 7, code: 3}}
  - {tokens: 0.68K, weights: {web: 1, code: 1}}
skip: [[3, 5], [24, 26]]
"""


def write_corpora(folder):
    for name, first in FIRST_IDS.items():
        for split, start, count in [("train", first, NUM_DOCUMENTS), ("val", first + VAL_ID, 20)]:
            tokens = start + np.arange(count * DOCUMENT_TOKENS, dtype=np.uint32)
            if name == "python":
                (folder / name).mkdir(exist_ok=True)
                tokens.tofile(folder / name / f"{split}.bin")
                continue
            records = [
                {"input_ids": ids, "score": n % 10 / 10, "lang": ["en", "no", None][n % 3]}
                for n, ids in enumerate(tokens.reshape(count, -1))
            ]
            st.write(folder / name, records, dtype="uint32", name=split, keep=["score", "lang"])


def edited(*changes, text=RECIPE):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def steps_of(pipeline, count=None):
    """Return the rows of each step, by its number."""
    found = {}
    for step in pipeline.steps():
        found[pipeline.step - 1] = sorted(row for one in step for row in one["targets"].tolist())
        if len(found) == count:
            break
    return found
