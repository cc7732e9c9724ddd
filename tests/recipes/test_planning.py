"""`plan` and `show` take a recipe."""

import re
from collections import Counter

import numpy as np
import pytest

import streamtok as st
from tests.cli.running import error_of, run, run_json
from tests.recipes.kitchen import edited, steps_of


def test_the_plan_is_of_the_whole_run(cook, folder):
    steps = steps_of(cook())
    counts = Counter(row[0] // 100_000 for rows in steps.values() for row in rows)

    plan = run_json("plan", folder / "run.yaml", "--world-size", 2)

    assert (plan["steps"], plan["tokens"]) == (len(steps), counts.total() * 8)
    assert [source["rows"] for source in plan["sources"].values()] == [counts[n] for n in range(3)]
    assert cook().plan(10**9).steps == len(steps)
    assert cook().plan(128).steps == 2


def test_the_plan_draws_shares_and_passes(cook, folder):
    phases = "{tokens: 4792, weights: {a: 1}}, {tokens: 4792, weights: {b: 1}}, {tokens: 16}"
    cook(f"seq_len: 8\nsources: {{a: {{path: web}}, b: {{path: rust}}}}\nphases: [{phases}]")

    printed = run("plan", folder / "run.yaml", "--batch-size", 1).stdout

    assert re.search(r"\na .*%  █{12} {11}▁  1{9}2{15}\n", printed)
    assert re.search(r"\nb .*%  {1}.?\s{10}▁█{12}  0{11}1{10}2{3}\n", printed)


@pytest.mark.parametrize("rows", ["windows", "packed", "documents"])
def test_the_share_of_trained_tokens_is_that_of_the_batches(tmp_path, rows):
    lengths = np.random.default_rng(0).integers(8, 30, 2000)
    chats = [([1] * length, np.arange(length) >= length - 4) for length in lengths]
    st.write(tmp_path / "chat", chats, dtype="uint16")
    st.write(tmp_path / "text", [[2] * 31] * 1000, dtype="uint16")
    (file := tmp_path / "run.yml").write_text(
        f"seq_len: 32\nrows: {rows}\nsources: {{chat: {{path: chat}}, text: {{path: text}}}}\n"
        "phases: [{tokens: 32K, weights: {chat: 9, text: 1}}]"
    )
    pipeline = st.Pipeline.from_recipe(file, 100, output="numpy")
    targets = np.concatenate([batch["targets"][batch["loss_mask"]] for batch in pipeline])

    text = pipeline.plan().sources["text"]

    assert text.share == pytest.approx(0.1, abs=0.01)
    assert 0.25 < text.trained_share == pytest.approx((targets == 2).mean(), abs=0.02)


def test_show_prints_the_rows_of_a_step(cook, folder):
    expected = steps_of(cook())[27]
    shown = run_json("show", folder / "run.yaml", "--step", 27, "--world-size", 2)["rows"]
    ids = [[n for span in row["spans"] for n in span["ids"]] for row in shown]
    assert sorted(row[1:] for row in ids) == expected
    assert "last step is 29" in error_of("show", folder / "run.yaml", "--step", 30, status=2)


def test_a_mistake_is_to_be_mended_in_the_file(folder):
    (file := folder / "wrong.yaml").write_text(edited(", dtype: uint32", ""))
    assert re.search('wrong.yaml: sources.python: .*dtype="uint', error_of("plan", file))
    assert "--seed is for a corpus" in error_of("plan", file, "--seed", 1, status=2)
    file.write_text(edited("global_batch_size: 8\n", ""))
    assert "--batch-size" in error_of("plan", file, status=2)
    corpus = folder / "web", "--seq-len", 8, "--batch-size", 1
    assert "needs --tokens" in error_of("plan", *corpus, status=2)


def test_find_gives_only_what_the_run_reaches(cook):
    pipeline = cook()
    trained = {row[0] - 200_000 for rows in steps_of(cook()).values() for row in rows}
    offsets = range(1, 3990, 8)
    found = {offset for offset in offsets if pipeline.find(offset, source="rust")}
    assert found == trained.intersection(offsets) != set()
