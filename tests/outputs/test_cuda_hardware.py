"""What only a real GPU can show. These skip without one."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from benchmarks.gpu import summarize_copies
from tests.outputs.batches import as_lists
from tests.outputs.test_cuda import on_cpu, pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


def test_the_host_never_waits_for_the_device():
    torch.cuda.set_sync_debug_mode("error")
    try:
        kept = list(pipeline(device="cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert list(map(as_lists, kept)) == on_cpu()


def test_copies_run_on_their_own_stream(tmp_path):
    pipeline(device="cuda").peek()  # The first use sends tokens of its own.
    with torch.profiler.profile() as profiler:
        for _ in pipeline(device="cuda"):
            torch.cuda._sleep(5_000_000)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    copies = summarize_copies(json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"])

    assert (copies.nbytes, copies.own_stream_share) == (100 * 4 * 33 * 2, 1)


def test_a_graph_that_is_captured_in_mid_loop_replays_on_every_batch():
    graph, results = None, []
    for batch in pipeline(device="cuda", prefetch=6):
        if graph is None:
            static = {key: torch.empty_like(tensor) for key, tensor in batch.items()}
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                copied = {key: tensor + 0 for key, tensor in static.items()}
        for key, tensor in batch.items():
            static[key].copy_(tensor)
        graph.replay()
        results.append({key: tensor.clone() for key, tensor in copied.items()})

    assert list(map(as_lists, results)) == on_cpu()


def test_callables_can_be_graphed_in_mid_loop():
    table, graphed = torch.nn.Embedding(65_536, 8).cuda(), None
    for batch in pipeline(device="cuda", prefetch=6):
        if graphed is None:
            graphed = torch.cuda.make_graphed_callables(table, (batch["inputs"].clone(),))
        assert torch.equal(graphed(batch["inputs"]), table.weight[batch["inputs"]])


@pytest.mark.skipif(find_spec("jax") is None, reason="needs JAX")
def test_jax_gets_the_same_batches_on_its_gpu(pytestconfig):
    script = """
import os, sys
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
from tests.outputs.test_cuda import as_lists, on_cpu, pipeline
if jax.default_backend() != "gpu":
    sys.exit(5)
batches = list(pipeline(output="jax"))
assert {device.platform for batch in batches for device in batch["inputs"].devices()} == {"gpu"}
assert list(map(as_lists, batches)) == on_cpu()
"""
    status = subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath).returncode
    if status == 5:
        pytest.skip("this JAX has no GPU")
    assert status == 0


@needs_two_gpus
@pytest.mark.parametrize("options", [{}, {"device_prefetch": 0}])
def test_copying_to_another_gpu_leaves_the_current_one_as_it_was(options):
    with torch.cuda.device(0):
        assert next(iter(pipeline(device="cuda:1", **options)))["inputs"].device.index == 1
        assert torch.cuda.current_device() == 0


@needs_two_gpus
def test_cuda_means_the_callers_gpu_and_gpu_0_is_left_alone(pytestconfig):
    script = (
        "import torch; from tests.outputs.test_cuda import pipeline;"
        "torch.cuda.set_device(1);"
        "assert {batch['inputs'].device.index for batch in pipeline(device='cuda')} == {1};"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
