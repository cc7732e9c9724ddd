"""The benchmarks of training, at a tiny size. They must compare like with like."""

import re

import pytest

pytestmark = pytest.mark.slow


def test_long_and_short_rows_have_the_same_loss(capsys):
    pytest.importorskip("transformers")
    from benchmarks import attention

    attention.main(["--width=32", "--rounds=1"])

    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses == pytest.approx([losses[0]] * 4, abs=3e-5)


def test_trl_and_streamtok_train_on_steps_of_the_same_size(capsys):
    pytest.importorskip("trl")
    from benchmarks import finetune

    finetune.main(["tiny", "--steps=2"])

    runs = re.findall(r"([\d.]+)x  (\d+) a step, loss ([\d.]+)", capsys.readouterr().out)
    ratios, tokens, losses = ([float(value) for value in part] for part in zip(*runs, strict=True))
    assert len(ratios) == 4 and ratios[0] == 1
    assert tokens[2] == pytest.approx(tokens[0], rel=0.1) and max(tokens[0], tokens[2]) <= 4 * 128
    assert losses == pytest.approx([losses[0]] * 4, rel=0.02)
