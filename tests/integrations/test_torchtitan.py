"""torchtitan's own trainer, validator and checkpoints, with its debug Llama."""

import importlib.util
import shutil
import signal

import pytest

import streamtok as st
from tests.integrations import setting

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
]
RECIPE = """
seq_len: 16
rows: packed
seed: 3
sources:
  a: {path: data, val: data, mute: [1]}
  b: {path: data, val: false}
phases: [{tokens: 256, weights: {a: 1}}, {tokens: 256, weights: {a: 1, b: 3}}]
skip: [[1, 2]]
"""


def test_two_processes_killed_and_resumed_on_one_have_the_same_losses(tmp_path):
    from tokenizers import Tokenizer, models

    (tmp_path / "tokenizer").mkdir()
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer/tokenizer.json"))
    documents = setting.ragged_corpus()[1]
    masked = [(own, [i > 1 for i in range(len(own))]) for own in documents]
    st.write(tmp_path / "data", masked, dtype="uint16")
    (tmp_path / "run.yaml").write_text(RECIPE)

    two = setting.launch("torchtitan_job", tmp_path, 2, exit_code=-signal.SIGKILL)
    shutil.rmtree(tmp_path / "recipe/checkpoint/step-6")
    one = setting.launch("torchtitan_job", tmp_path, 1)

    assert len(two["losses"][0]) == 6
    assert one["losses"][0] == pytest.approx(two["losses"][0][3:], rel=1e-5)
    assert one["validations"][0] == pytest.approx(two["validations"][0][-1:], rel=1e-5)
    planned = st.Pipeline.from_recipe(tmp_path / "run.yaml", 4, rank=0, world_size=1)
    rows = [batch["inputs"].tolist() for batch in planned][:6]
    first, second, resumed = *two["recipe"], *one["recipe"]
    assert sorted(first["rows"] + second["rows"]) == sorted(row for step in rows for row in step)
    assert sorted(resumed["rows"]) == sorted(row for step in rows[3:] for row in step)
    assert resumed["losses"] == pytest.approx(first["losses"][3:], rel=1e-5)
    assert resumed["validations"] == pytest.approx(first["validations"][-1:], rel=1e-5)
    ((other_size, inside_step),) = one["refusals"]
    assert "global_batch_size must be" in other_size and "ended inside" in inside_step
    (microbatches,) = one["microbatches"]
    assert len(microbatches) == 6
    assert [column for own in microbatches for column in own] == [
        [own[i], own[i + 1] if i else -100, i] for own in documents[:7] for i in range(len(own) - 1)
    ]
