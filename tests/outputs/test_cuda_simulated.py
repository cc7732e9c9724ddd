"""What only a simulated GPU can show: that each step is needed, and which calls are made."""

import threading

import pytest
import torch

import streamtok as st
from streamtok.outputs import open_output
from streamtok.outputs.to_torch import MovedOutput
from tests.outputs.batches import NOT_NUMERIC_ARRAYS, counting_batch, deliver
from tests.outputs.gpus import SimulatedGpu
from tests.outputs.test_cuda import WAYS, masked_rows, on_cpu, pipeline


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu().install(monkeypatch)


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize(("slow", "call"), [("copies", "wait_event"), ("kernels", "record_stream")])
def test_leaving_out_the_wait_or_record_stream_gives_wrong_tokens(monkeypatch, slow, call, options):
    gpu = SimulatedGpu(slow).install(monkeypatch)
    monkeypatch.setattr(gpu, call, lambda _: None)
    assert gpu.train(pipeline(device="cuda", **options)) != on_cpu(**options)


def test_a_thread_that_heeds_captures_breaks_them(gpu, monkeypatch):
    with gpu.capture():
        assert len(list(pipeline(device="cuda"))) == 100
        monkeypatch.setattr(gpu, "ignore_captures", lambda: None)
        with pytest.raises(RuntimeError, match="capturing"):
            list(pipeline(device="cuda"))


def test_a_batch_waits_for_its_own_copies_and_not_for_later_ones(gpu):
    output = open_output("torch", "cuda")
    gpu.synchronize()
    first = output.prepare_group(counting_batch(0))
    _second = output.prepare_group(counting_batch(1))
    queued = len(gpu.side.pending)
    _batch = next(first)
    assert len(gpu.side.pending) == queued  # The host has waited for nothing.

    gpu.consumers[0].event().synchronize()
    assert 2 <= len(gpu.side.pending) <= queued - 2


def test_a_group_is_written_to_pinned_memory_copied_once_and_widened_once(gpu):
    batches = list(pipeline(device="cuda"))
    groups = {batch["inputs"].untyped_storage().data_ptr() for batch in batches}

    assert gpu.pinning_threads == {"streamtok-batch"}
    assert len(gpu.uploads) == len(groups) == gpu.launches / 2 < 15
    assert sum(nbytes for nbytes, _ in gpu.uploads) == 100 * 4 * 33 * 2


def test_varlen_costs_a_row_nothing_but_its_offsets(gpu):
    def uploaded(*stages):
        gpu.uploads.clear()
        batches = list(st.Pipeline(masked_rows(), 4, device="cuda", stages=stages, prefetch=1))
        return sum(nbytes for nbytes, _ in gpu.uploads), batches

    plain_bytes, _ = uploaded()
    varlen_bytes, batches = uploaded(st.varlen())
    assert varlen_bytes == plain_bytes + sum(batch["cu_seqlens"].nbytes for batch in batches)


@pytest.mark.parametrize("device_prefetch", [0, 2])
def test_one_thread_copies_and_it_is_the_callers_only_without_device_prefetch(gpu, device_prefetch):
    list(pipeline(device="cuda", device_prefetch=device_prefetch))
    (thread,) = {thread for _, thread in gpu.uploads}
    assert (thread is threading.current_thread()) == (device_prefetch == 0)
    assert (gpu.pinning_threads == {thread.name}) == (device_prefetch == 0)


@pytest.mark.parametrize("leaf", NOT_NUMERIC_ARRAYS)
def test_what_is_not_an_array_of_numbers_stays_on_the_host(gpu, leaf):
    assert deliver(open_output("torch", "cuda"), {"x": leaf})["x"] is leaf


class GpuWithNoDriver(SimulatedGpu):
    def ignore_captures(self):
        raise OSError("libcuda.so.1: cannot open shared object file")


class GpuThatWidensWithSign(SimulatedGpu):
    def copy(self, source, target):
        is_unsigned = source.dtype == torch.uint16
        return super().copy(source.view(torch.int16) if is_unsigned else source, target)


@pytest.mark.parametrize("broken", [GpuWithNoDriver, GpuThatWidensWithSign])
def test_a_device_that_fails_its_check_gets_plain_copies(monkeypatch, caplog, broken):
    broken().install(monkeypatch)
    assert isinstance(open_output("torch", "cuda"), MovedOutput)
    assert caplog.text.count("failed its check") == 1
