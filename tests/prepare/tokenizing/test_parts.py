import json
import os
import subprocess
import sys
import tempfile

import pytest

import streamtok as st
from streamtok.prepare.tokenizing import documents
from tests.cli.running import error_of, run, run_json
from tests.prepare.tokenizing.helpers import (
    BYTES,
    ids_in,
    jsonl,
    lines_of,
    parquet,
    prose,
    texts_in,
)

TEXTS = [f"the naïve {number} " * (1 + number % 7) for number in range(300)]
LARGE_FILES = {
    "a.jsonl": jsonl(TEXTS),
    "a.json": json.dumps(TEXTS, indent=1).encode(),
    "a.csv": "\n".join(["text", *TEXTS]).encode(),
    "a.parquet": parquet(TEXTS),
    "lines.txt": "\n".join(TEXTS).encode(),
    "separated.txt": "\n</s>\n".join(TEXTS).encode(),
    "whole.txt": prose(6000).encode(),
}


@pytest.mark.parametrize("name", LARGE_FILES)
def test_three_parts_of_one_file_give_what_one_process_does(llama, save, out, name, monkeypatch):
    monkeypatch.setattr(documents, "DOCUMENT_CHARS", 1500)
    source = save(name, LARGE_FILES[name])
    splits = ["train"] if name == "whole.txt" else ["train", "val"]
    options = {"tokenizer": llama, "per_line": name == "lines.txt"}
    options["val_fraction"] = 0.3 if "val" in splits else 0
    whole = st.tokenize(source, out / "whole", **options)
    for part, missing in [("2/3", [0, 1]), ("0/3", [1])]:
        report = st.tokenize(source, out / "parts", part=part, **options)
        assert report.missing_parts == missing
        assert name not in ("a.jsonl", "a.parquet", "lines.txt") or 40 < report.num_records < 160
        with pytest.raises(st.DataError):
            st.open_corpus(out / "parts", split="train")
    report = st.tokenize(source, out / "parts", part="1/3", **options)
    assert report.num_records == whole.num_records
    for split in splits:
        assert ids_in(out / "parts", split=split) == ids_in(out / "whole", split=split)


def test_parts_of_different_jobs_are_never_joined(save, out):
    command = ("tokenize", save("a.jsonl", jsonl(TEXTS)), "-o", out, *BYTES, "--part")
    assert "opens once these are too: 1" in run(*command, "0/2").stdout
    assert "parts was 2" in error_of(*command, "1/3")
    assert "--eos-id" in error_of(*command, "1/2", "--eos-id", 0)
    assert "from 0" in error_of(*command, "2/2", status=2)
    save("a.jsonl", jsonl(TEXTS[::-1]))
    assert "input files" in error_of(*command, "1/2")
    run(*command, "1/2", "--overwrite")
    assert run_json(*command, "0/2", "--overwrite")["missing_parts"] == []
    assert texts_in(out) == TEXTS[::-1]


ON_TWO_NODES = """
import os, pathlib, sys
import ray
from ray.cluster_utils import Cluster
from streamtok.cli import app
from streamtok.prepare.tokenizing import cluster as on_ray

notes, run_part = pathlib.Path(sys.argv[1]), on_ray._run_part

def mortal(shared, number):
    from streamtok.prepare.writer.jobs import Part

    (notes / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    if number == 3 and not (notes / "killed").exists():
        (notes / "killed").touch()
        Part.finish = lambda *_: os.kill(os.getpid(), 9)
    return run_part(shared, number)

on_ray._run_part = mortal
ray._private.node.Node.start_api_server = lambda *_, **__: None  # It looks up other hosts.
nodes = Cluster()
try:
    for _ in range(2):
        nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False, resources={"TPU": 0})
    app([*sys.argv[2:], "--ray", nodes.address], standalone_mode=False)
    os.environ["RAY_ADDRESS"] = nodes.address
    app([*sys.argv[2:], "--ray", "--field", "absent", "--overwrite"], standalone_mode=False)
finally:
    nodes.shutdown()
"""


@pytest.mark.slow
def test_a_ray_cluster_that_loses_a_worker_gives_what_one_process_does(llama, save, out, tmp_path):
    pytest.importorskip("ray")
    source = save("a.jsonl", lines_of({"id": n, "text": text} for n, text in enumerate(TEXTS)))
    command = ["tokenize", str(source), "--tokenizer", llama, "--keep", "id"]
    command += ["--shard-tokens", "300", "--val-fraction", "0.2"]
    # Without this file Ray asks each cloud's metadata service where it runs, statistics or not.
    home = save("home/ray_bootstrap_config.yaml", b"provider: {type: local}").parent
    offline = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # Sockets go there.
        result = subprocess.run(
            [sys.executable, "-c", ON_TWO_NODES, tmp_path, *command, "-o", out / "ray"],
            env=os.environ | offline | {"HOME": str(home), "RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    assert "has no field 'absent'" in result.stderr
    assert (tmp_path / "killed").exists()
    assert len([*tmp_path.glob("node-*")]) == 2
    run(*command, "-o", out / "alone")
    for split in ("train", "val"):
        assert ids_in(out / "ray", split=split) == ids_in(out / "alone", split=split)
        ours, theirs = (st.open_corpus(out / each, split=split) for each in ("ray", "alone"))
        assert ours.column("id").tolist() == theirs.column("id").tolist()
