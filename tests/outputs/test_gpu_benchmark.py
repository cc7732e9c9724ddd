"""The parts of the GPU benchmark that can be checked without a GPU."""

import json

import pytest
import torch

from benchmarks import gpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_succeeds(capsys):
    gpu.main([])
    assert "no CUDA GPU" in capsys.readouterr().out


@pytest.mark.slow
def test_every_loader_is_timed_and_traced(tmp_path, capsys):
    gpu.main(["--device=cpu", "--tiny", "--workers=0", "--rounds=1", f"--traces={tmp_path}"])

    printed = capsys.readouterr().out
    assert "no GPU" in printed and "1.000x resident" in printed and "1.0x the DataLoader" in printed
    for name in "resident", "streamtok", "DataLoader":
        assert name in printed
        assert json.loads((tmp_path / f"{name}.json").read_bytes())["traceEvents"]


def test_copies_are_compared_with_the_models_stream():
    def event(category, name, stream, start, stop):
        args = {"stream": stream, "bytes": 100}
        return {"cat": category, "name": name, "ts": start, "dur": stop - start, "args": args}

    events = [
        {"name": "process_name"},
        event("kernel", "gemm", 7, 0, 100),
        event("kernel", "gemm", 7, 110, 200),
        event("kernel", "widen", 13, 120, 122),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 13, 90, 120),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 7, 200, 210),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 13, 130, 140),
    ]

    assert gpu.summarize_copies(events) == gpu.Copies(200, 30 / 40, 20 / 40)
    assert gpu.summarize_copies(events[:4]) is None
