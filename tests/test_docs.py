"""Runs the Python blocks of each page, top to bottom, in an empty folder."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import streamtok as st

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def code_of(page):
    # An included example is run by that example's own test.
    blocks = [code for _, code in BLOCK.findall(page.read_text()) if "--8<--" not in code]
    # test_trl.py runs these, on a tiny model.
    needs_model = r"(SFT|DPO)Trainer\(|make_trainer|from_pretrained\(model"
    blocks = [code for code in blocks if not re.search(needs_model, code)]
    return "\n".join(map(textwrap.dedent, blocks))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, s3):
    for number in range(2):
        tokens = np.random.default_rng(number).integers(50_257, size=200_000, dtype=np.uint16)
        s3.put(f"s3://tokens/web/train_{number}.bin", tokens.tobytes())
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    (tmp_path / "empty").mkdir()
    job = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path / "empty",
        env=os.environ | s3.environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stderr


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: streamtok\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(st.__all__)
