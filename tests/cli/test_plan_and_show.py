import json
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import streamtok as st
from tests.cli.running import error_of, run, run_json
from tests.mixing.helpers import first
from tests.support.counting import pipeline, write_shards

SCRIPT = """
import numpy as np
import streamtok as st
from neighbour import TEXT

def make_pipeline():
    print("a line that must not spoil the JSON")
    text = st.open_corpus(np.frombuffer(TEXT * 40, np.uint8), eos_id=10)
    count = st.open_corpus(np.arange(4000) % 10 + 48)
    rows = {"text": st.packed(text, 40, pad_id=0), "[red]count": st.windows(count, 40)}
    return st.Pipeline(st.mix(rows, {"text": 1, "[red]count": 1}), 4, output="numpy")

def fixed():
    return st.Pipeline(st.records(range(9)), 2, rank=0, world_size=1, output="numpy")

def nothing():
    pass

if __name__ == "__main__":
    raise SystemExit("training must not start")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text(r'TEXT = b"a cat \x1b[2J sat\n"')
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


@pytest.fixture
def corpus(tmp_path):
    folder = write_shards(tmp_path / "data", np.arange(2001, dtype=np.uint16), [30, 900])
    return [folder, "--dtype", "uint16", "--seq-len", 8, "--batch-size", 3, "--seed", 5]


def test_show_prints_what_each_rank_gets_also_after_a_ramp_up(corpus, tmp_path):
    rows = st.windows(st.open_corpus(corpus[0], dtype="uint16"), 8)
    old = pipeline(rows, 2, seed=5)
    first(old, 7)
    (tmp_path / "state.json").write_text(json.dumps(old.state_dict()), encoding="utf-8-sig")
    options = ["--step", 7, "--world-size", 2, "--state", tmp_path / "state.json"]
    shown = run_json("show", *corpus, *options)["rows"]
    for rank in range(2):
        new = pipeline(rows, 3, seed=5, rank=rank, world_size=2)
        new.load_state_dict(old.state_dict())
        of_rank = [row for row in shown if row["rank"] == rank]
        ids = [[id for span in row["spans"] for id in span["ids"]][:-1] for row in of_rank]
        assert ids == first(new, 1)[0]["inputs"].tolist()


def test_show_decodes_the_users_own_pipeline_and_keeps_text_as_text(script):
    shown = run("show", f"{script}:make_pipeline", "--step", 1, "--rank", 1, "--world-size", 2,
                "--tokenizer", "bytes").stdout  # fmt: skip
    assert shown.startswith("step 1, at world size 2\n")
    assert shown.count("rank 1, row") == shown.count(", in epoch 0") == 4
    assert r"learnt |  cat \x1b[2J sat\n" in shown
    assert "of [red]count" in shown
    assert "0123456789" in shown
    assert "WORLD_SIZE" not in os.environ
    assert len(run_json("show", f"{script}:fixed", "--step", 0)["rows"]) == 2


def test_plan_takes_a_function_or_a_corpus(script, corpus):
    plan = run_json("plan", f"{script}:make_pipeline", "--tokens", "0.32M", "--world-size", 2)
    assert (plan["steps"], plan["sources"]["text"]["share"]) == (1000, 0.5)
    printed = run("plan", *corpus, "--tokens", "24k", "--tokens-per-s", "1e6").stdout
    assert re.search(r"corpus +100.00% +24,000 +12.00", printed)
    assert "MB/s" in printed
    assert "repeated heavily" in printed


def test_mistakes_get_a_message(script, corpus):
    for arguments, words in [
        ([script], "Name the function"),
        ([f"{script}:other"], "no function other"),
        ([f"{script}:nothing"], "must return a Pipeline"),
        ([f"{script}x.py:f"], "no file"),
        ([f"{script}:make_pipeline", "--seed", 1], "--seed is for a corpus"),
        ([f"{script}:fixed", "--world-size", 2], "sets world_size=1"),
        (corpus[:3], "--seq-len"),
    ]:
        assert words in error_of("show", *arguments, "--step", 0, status=2)
    assert "300B" in error_of("plan", *corpus, "--tokens", "lots", status=2)
    assert "not JSON" in error_of("plan", *corpus, "--tokens", 9, "--state", script)
    assert "--tokenizer" in error_of("show", *corpus, "--step", 0, "--tokenizer", "bytes")


def test_the_example_finds_its_planted_document_and_trains_on_without_it(capsys, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "loss_spike.py"))
    example["main"](tmp_path)
    printed, planted = capsys.readouterr().out, example["BAD_TOKENS"]
    assert example["BAD_SHARD"] in printed
    assert f"from token {planted[0]} to token {planted[-1]}" in printed
    spike, after = map(float, re.findall(r"\d\.\d{3}", printed))
    assert after < spike / 4


def test_the_example_of_choosing_data_learns_each_source_once_it_is_mixed_in(capsys, tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "choosing_data.py"))["main"](
        tmp_path
    )
    kept, *stages = capsys.readouterr().out.splitlines()
    first, second, third = ([*map(float, re.findall(r"\d\.\d+", line))] for line in stages)
    assert 300 < int(kept.split()[0]) < 500
    assert max(first[:2]) < 0.5 < 3 < first[2]
    assert sum(third) < sum(second) < 1


def test_show_and_plan_count_optimizer_steps_and_follow_balance(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 30, 48)
    st.write(tmp_path / "data", [[1] * length for length in lengths], dtype="uint16")
    flags = [tmp_path / "data", "--rows", "documents", "--seq-len", 32, "--batch-size", 3]
    flags += ["--global-batch-size", 12, "--balance"]
    rows = st.documents(st.open_corpus(tmp_path / "data"), 32)
    step = [origin.source_row for origin in pipeline(rows, 12).locate(2)]
    shown = [row["source_row"] for row in run_json("show", *flags, "--step", 2)["rows"]]
    assert shown == sorted(step, key=lambda row: -lengths[row])
    plan = run_json("plan", *flags, "--tokens", 24 * round(lengths.mean() - 1))
    assert plan["steps"] == 2
    assert plan["balanced"]["padding"] < plan["unbalanced"]["padding"]
