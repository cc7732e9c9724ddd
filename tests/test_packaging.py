"""A wheel, an sdist and a git URL each install outside the checkout and do the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import streamtok as st

ROOT = Path(__file__).resolve().parents[1]
JOB = """
import pathlib, sys, numpy, streamtok as st
assert pathlib.Path(st.__file__).with_name("py.typed").is_relative_to(sys.argv[1])
assert pathlib.Path(st.__file__).with_name("py.typed").exists()
numpy.arange(1001, dtype="uint16").tofile("train.bin")
pipeline = st.Pipeline(st.windows(st.open_corpus("train.bin", dtype="uint16"), 10), 4)
print(sum(int(batch["targets"].sum()) for batch in pipeline))
"""

pytestmark = pytest.mark.slow


def run(*command, **options):
    job = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    copy = folder / "repository"
    shutil.copytree(ROOT / "streamtok", copy / "streamtok", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
        run(*git, *arguments)
    run(sys.executable, "-m", "build", "--outdir", folder, copy)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    assert wheel.name.startswith(f"streamtok-{st.__version__}-cp311-abi3-")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_trains_and_has_the_command(sources, kind, tmp_path):
    target = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, sources[kind])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert run(sys.executable, "-c", JOB, target, **options) == f"{sum(range(1001))}\n"
    command = [target / "bin/streamtok", "inspect", "train.bin", "--dtype", "uint16", "--json"]
    assert "1001" in run(*command, **options)
