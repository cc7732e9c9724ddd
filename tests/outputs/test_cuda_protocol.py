"""The CUDA transfer on a simulated GPU, where leaving out a step gives wrong tokens every time."""

import numpy as np
import pytest
import torch

from streamtok.batch import FinishedBatch
from streamtok.outputs.cuda import CudaOutput
from tests.outputs.batches import (
    AWKWARD_ARRAYS,
    NOT_NUMERIC_ARRAYS,
    as_lists,
    batch_with_every_key,
    counting_batch,
    deliver,
    expected,
)
from tests.outputs.fake_gpu import SCHEDULES, SLOW_COPIES, SLOW_KERNELS, FakeGpu, Stream


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(("gpu_type", "schedule", "is_right"), SCHEDULES)
def test_kernels_read_the_right_tokens_only_with_both_the_wait_and_record_stream(
    gpu_type, schedule, is_right, finished
):
    gpu = gpu_type()
    output = CudaOutput(gpu)
    batches = [counting_batch(step) for step in range(10)]
    wanted = [expected(batch) for batch in batches]
    if finished:
        batches = [FinishedBatch({k: np.array(v) for k, v in batch.items()}) for batch in wanted]

    seen = gpu.train((deliver(output, batch) for batch in batches), schedule)

    assert (seen == wanted) == is_right


@pytest.mark.parametrize("schedule", [SLOW_COPIES, SLOW_KERNELS])
def test_the_stream_that_counts_is_the_one_current_at_delivery(schedule):
    gpu = FakeGpu()
    output = CudaOutput(gpu)
    gpu.own = Stream()
    ahead = output.prepare(counting_batch(0))
    seen = []
    with gpu.use(gpu.own):
        for step in range(1, 6):
            seen.append(gpu.launch_read(output.hand_over(ahead)))
            ahead = output.prepare(counting_batch(step))
            assert gpu.current is gpu.own
    gpu.synchronize(*(gpu.side if name == "side" else gpu.own for name in schedule))

    assert list(map(as_lists, seen)) == [expected(counting_batch(step)) for step in range(5)]


def test_a_batch_waits_for_its_own_copies_and_not_for_later_ones():
    gpu = FakeGpu()
    output = CudaOutput(gpu)
    first, second = output.prepare(counting_batch(0)), output.prepare(counting_batch(1))
    output.hand_over(first)
    assert gpu.side.done == 0  # The host has waited for nothing.

    gpu.synchronize(gpu.default)
    assert first.event.passed and not second.event.passed


def test_tokens_cross_the_bus_once_in_their_stored_dtype():
    gpu = FakeGpu()
    batch = deliver(CudaOutput(gpu), counting_batch(0, rows=4, seq_len=8))

    assert gpu.uploaded_bytes == 4 * 9 * 2
    assert {tensor.memory.dtype for tensor in batch.values()} == {torch.int64}


@pytest.mark.parametrize(
    "make", [batch_with_every_key, lambda: counting_batch(1, dtype=">u4")], ids=["keys", "endian"]
)
def test_fetched_memory_may_be_overwritten_as_soon_as_a_batch_is_prepared(make):
    gpu = FakeGpu()
    compact = make()
    batch = deliver(CudaOutput(gpu), compact)
    for array in compact.compact.values():
        array[...] = 0

    assert gpu.train([batch], SLOW_COPIES) == [expected(make())]


def test_an_empty_batch_keeps_its_columns():
    assert deliver(CudaOutput(FakeGpu()), counting_batch(0, rows=0))["inputs"].memory.shape == (
        0,
        8,
    )


@pytest.mark.filterwarnings("error")
def test_any_array_or_host_tensor_from_a_stage_is_pinned_and_copied():
    gpu = FakeGpu()
    leaves = AWKWARD_ARRAYS | {"tensor": torch.arange(6).view(2, 3).T}
    batch = deliver(CudaOutput(gpu), FinishedBatch(leaves))

    assert gpu.train([batch], SLOW_COPIES) == [as_lists(leaves)]


@pytest.mark.parametrize("leaf", NOT_NUMERIC_ARRAYS)
def test_anything_else_stays_on_the_host(leaf):
    assert deliver(CudaOutput(FakeGpu()), FinishedBatch({"x": leaf}))["x"] is leaf
