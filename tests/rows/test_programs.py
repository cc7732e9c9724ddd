"""The example and the benchmark, at a small size."""

import re
import sys

from benchmarks import documents as benchmark
from examples import packed_training


def test_the_packed_training_example_learns(capsys):
    packed_training.main()

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] - 1


def test_the_benchmark_runs_and_its_loops_make_the_same_tensors(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["documents", "--documents", "1500", "--rounds", "1"])

    benchmark.main()

    assert len(re.findall(r"the loop +\d+: \S+x", capsys.readouterr().out)) == 3
