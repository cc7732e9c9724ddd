"""Every field of a version 3 state, as it is written and as it is read. Never change the file."""

import json
import zlib
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.support.counting import counting_rows, pipeline, take

RECIPE = """\
seq_len: 8
rows: packed
seed: 1
global_batch_size: {0: 2, 2: 4}
sources:
  a: {path: a.bin, dtype: uint32, eos_id: 1, where: [[length, ">", 3]], mute: [2, 3, 40]}
  b: {path: b.bin, dtype: uint32, eos_id: 1}
phases: [{tokens: 160, weights: {a: 3, b: 1}}, {tokens: 400, weights: {a: 1, b: 1}}]
skip: [[1, 2], [5, 7]]
"""
LATER = """\
after: first.yaml
seq_len: 12
global_batch_size: 2
sources: {a: {path: a.bin}, b: {path: b.bin}}
phases: [{tokens: 240}]
"""


def cooked(folder, text=RECIPE):
    for name, first in ("a", 1000), ("b", 5000):
        tokens = first + np.arange(900, dtype=np.uint32)
        tokens[np.arange(900) ** 2 % 23 < 4] = 1
        tokens.tofile(folder / f"{name}.bin")
    (folder / "first.yaml").write_text(RECIPE)
    (folder / "run.yaml").write_text(text)
    return st.Pipeline.from_recipe(folder / "run.yaml", 2, output="numpy")


def resize(loader):
    take(loader, 2)
    loader.batch_size = 5
    loader.skip([4])
    take(loader, 1)


def recount(loader):
    """The first epoch drops four rows, and would have dropped one in the new steps."""
    old = pipeline(loader.rows, 7)
    old.seek(4)
    loader.load_state_dict(old.state_dict())


RUNS = {
    "recipe": (cooked, lambda loader: loader.seek(4)),
    "after": (lambda folder: cooked(folder, LATER), lambda loader: loader.seek(3)),
    "resized": (lambda _: pipeline(counting_rows(50), 3, rank=1, world_size=2), resize),
    "recounted": (lambda _: pipeline(counting_rows(25), 2, global_batch_size=6), recount),
}


def next_steps(loader):
    """Return the next steps' numbers, each with the targets that it learns."""
    found = []
    for _, step in zip(range(3), loader.steps(), strict=False):
        learnt = [batch["targets"] * batch.get("loss_mask", 1) for batch in step]
        found.append([loader.step - 1, np.concatenate(learnt).tolist()])
    return found


def fields_of(state):
    """Muted documents are deflated, and another build of zlib may give other bytes for them."""
    fields = json.loads(state["streamtok"])
    muted = {name: zlib.decompress(b64decode(text)) for name, text in fields["muted"].items()}
    return fields | {"muted": muted, "checksum": None}


def golden(name):
    return json.loads(Path(__file__).with_name("golden_state_v3.json").read_text())[name]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_still_writes_its_state_and_that_resumes_onto_the_same_rows(name, tmp_path):
    build, train = RUNS[name]
    for place in train, lambda loader: loader.load_state_dict(golden(name)["state"]):
        place(loader := build(tmp_path))
        assert fields_of(loader.state_dict()) == fields_of(golden(name)["state"])
        assert next_steps(loader) == golden(name)["next_steps"]


def test_the_state_knows_which_skips_were_the_recipes(tmp_path):
    loader = cooked(tmp_path, RECIPE.replace(", [5, 7]", ""))
    loader.load_state_dict(golden("recipe")["state"])
    assert [step for step, _ in next_steps(loader)] == [4, 5, 6]


def test_the_state_knows_what_was_dropped_at_an_earlier_size():
    left = st.unseen(counting_rows(25), golden("recounted")["state"]).corpus
    old = pipeline(counting_rows(25), 7)
    trained = np.ravel(take(old) + take(old, 1)).tolist()
    batches = pipeline(st.windows(left, 1), 1)
    targets = [batch["targets"].item() for batch in batches if batch["loss_mask"].item()]
    assert sorted(targets) == [n for n in range(1, 101) if (n - 1) // 4 not in trained]
