"""The CUDA transfer on a real GPU. These skip without one."""

import json
import subprocess
import sys

import pytest
import torch

import streamtok as st
from benchmarks.gpu import summarize_copies
from streamtok.outputs import open_output
from tests.outputs.batches import as_lists, batch_with_every_key, deliver, expected

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


def pipeline(*, vocab_size=65_536, **options):
    """Return a pipeline of 200 batches."""
    corpus = st.synthetic(200 * 8 * 512 + 1, vocab_size=vocab_size)
    return st.Pipeline(st.windows(corpus, 512), 8, **options)


def keep_gpu_busy():
    """Queue a few milliseconds of work, so that the host runs ahead of the device."""
    torch.cuda._sleep(5_000_000)


def assert_equal_to_numpy(batches, **options):
    torch.cuda.synchronize()
    for batch, wanted in zip(batches, pipeline(output="numpy", **options), strict=True):
        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in batch.values())
        assert as_lists(batch) == as_lists(wanted)


def test_every_key_is_widened_on_the_device():
    batch = deliver(open_output("torch", "cuda"), batch_with_every_key())
    on_cpu = deliver(open_output("torch", "cpu"), batch_with_every_key())

    assert as_lists(batch) == expected(batch_with_every_key())
    assert [t.dtype for t in batch.values()] == [t.dtype for t in on_cpu.values()]


@pytest.mark.parametrize("vocab_size", [256, 65_536, 200_000])
def test_batches_kept_while_the_gpu_is_busy_equal_the_numpy_output(vocab_size):
    kept = []
    for batch in pipeline(device="cuda", vocab_size=vocab_size):
        keep_gpu_busy()
        kept.append(batch)

    assert len(kept) == 200
    assert_equal_to_numpy(kept, vocab_size=vocab_size)


@pytest.mark.parametrize("options", [{}, {"device_prefetch": 0}, {"stages": [dict]}])
@pytest.mark.parametrize("own_stream", [False, True])
def test_kernels_that_run_after_a_batch_is_dropped_still_read_it(own_stream, options):
    clones = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        stream = torch.cuda.current_stream()
        for batch in pipeline(device="cuda", **options):
            assert torch.cuda.current_stream() == stream
            keep_gpu_busy()
            clones.append({key: tensor.clone() for key, tensor in batch.items()})

    assert_equal_to_numpy(clones)


def test_the_host_never_waits_for_the_device():
    torch.cuda.set_sync_debug_mode("error")
    try:
        kept = list(pipeline(device="cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert_equal_to_numpy(kept)


def test_copies_run_on_their_own_stream(tmp_path):
    with torch.profiler.profile() as profiler:
        for _ in pipeline(device="cuda"):
            keep_gpu_busy()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    copies = summarize_copies(json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"])

    assert (copies.nbytes, copies.own_stream_share) == (200 * 8 * 513 * 2, 1)


def test_a_graph_can_be_captured_mid_loop_without_device_prefetch():
    graph, results = None, []
    for batch in pipeline(device="cuda", device_prefetch=0):
        if graph is None:
            static = {key: torch.empty_like(tensor) for key, tensor in batch.items()}
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                copied = {key: tensor + 0 for key, tensor in static.items()}
        for key, tensor in batch.items():
            static[key].copy_(tensor)
        graph.replay()
        results.append({key: tensor.clone() for key, tensor in copied.items()})

    assert_equal_to_numpy(results)


@needs_two_gpus
@pytest.mark.parametrize("options", [{}, {"device_prefetch": 0}])
def test_copying_to_another_gpu_leaves_the_current_one_as_it_was(options):
    with torch.cuda.device(0):
        assert next(iter(pipeline(device="cuda:1", **options)))["inputs"].device.index == 1
        assert torch.cuda.current_device() == 0


@needs_two_gpus
def test_cuda_means_the_callers_gpu_and_gpu_0_is_left_alone(pytestconfig):
    script = (
        "import torch; from tests.outputs.test_cuda_hardware import pipeline;"
        "torch.cuda.set_device(1);"
        "assert {batch['inputs'].device.index for batch in pipeline(device='cuda')} == {1};"
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pytestconfig.rootpath)
