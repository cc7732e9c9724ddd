"""The CUDA hand-over. Each test runs on the simulated device, and on a real one if there is one."""

import gc
import io
import multiprocessing
import time
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
import torch

import streamtok as st
from streamtok.outputs import open_output
from streamtok.outputs.cuda import CudaOutput
from streamtok.outputs.mirrors import on_host
from tests.outputs.batches import AWKWARD_ARRAYS, as_lists, deliver
from tests.support.resources import wait_until

WAYS = [{}, {"device_prefetch": 0}, {"stages": [dict]}, {"stages": [st.varlen()]}]


def pipeline(*, vocab_size=65_536, batch_size=4, seq_len=32, **options):
    """Return a pipeline of 100 batches."""
    corpus = st.synthetic(100 * batch_size * seq_len + 1, vocab_size=vocab_size)
    return st.Pipeline(st.windows(corpus, seq_len), batch_size, **options)


def on_cpu(**options):
    return [as_lists(batch) for batch in pipeline(**options)]


def masked_rows():
    tokens = np.random.default_rng(0).integers(0, 9, 3000, np.uint16)
    return st.windows(st.open_corpus(tokens, eos_id=0), 16, document_masks=True)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_the_device_passes_its_check(gpu):
    assert isinstance(open_output("torch", "cuda"), CudaOutput)


@pytest.mark.parametrize("options", WAYS[:3])
def test_muted_documents_stay_out_of_the_loss(gpu, options):
    tokens = np.repeat(np.arange(1, 201, dtype=np.uint16), 10)
    tokens[9::10] = 0
    rows = st.windows(st.open_corpus(tokens, eos_id=0).mute([6, 150]), 16)
    batches = gpu.train(st.Pipeline(rows, 4, device="cuda", **options))

    targets, counted = (np.array([b[key] for b in batches]) for key in ("targets", "loss_mask"))
    assert sorted(targets[~counted]) == [0, 0] + [7] * 9 + [151] * 9


def test_every_key_is_widened_on_the_device(gpu):
    rows = st.mix({"only": masked_rows()})
    batch, wanted = (st.Pipeline(rows, 4, device=device).peek() for device in ("cuda", "cpu"))

    assert gpu.train([batch]) == [as_lists(wanted)]
    assert len(batch) == 6 and all(tensor.is_contiguous() for tensor in batch.values())
    assert [(key, t.dtype) for key, t in batch.items()] == [(k, t.dtype) for k, t in wanted.items()]


@pytest.mark.parametrize("vocab_size", [256, 65_536, 200_000])
def test_batches_that_are_kept_equal_the_cpus(gpu, vocab_size):
    kept = list(pipeline(device="cuda", vocab_size=vocab_size))
    assert gpu.train(kept) == on_cpu(vocab_size=vocab_size)


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("new_stream", [False, True])
def test_kernels_that_run_after_a_batch_is_dropped_still_read_it(gpu, new_stream, options):
    with gpu.new_stream() if new_stream else nullcontext():
        assert gpu.train(pipeline(device="cuda", **options)) == on_cpu(**options)


def test_the_stream_that_counts_is_the_one_current_at_each_delivery(gpu):
    batches, seen = iter(pipeline(device="cuda")), []
    for _ in range(100):
        with gpu.new_stream():
            seen.append(gpu.launch_read(next(batches)))
    gpu.synchronize()

    assert list(map(as_lists, seen)) == on_cpu()


@pytest.mark.asyncio
async def test_async_for_gives_the_same_batches(gpu):
    assert gpu.train([batch async for batch in pipeline(device="cuda")]) == on_cpu()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_every_type_of_row_arrives_as_on_the_cpu(gpu, tmp_path, dtype):
    random = np.random.default_rng(0)
    lengths = random.integers(2, 300, 92)
    sides = [(random.integers(1, 250, n), random.random(n) < 0.8) for n in lengths]
    for name in "documents", "pairs":
        st.write(tmp_path / name, sides, dtype=dtype, pairs=name == "pairs")
    corpus = st.open_corpus(tmp_path / "documents")
    packed = st.packed(corpus, 300, pad_id=70_000)
    masked = st.windows(corpus, 300, document_masks=True)
    for rows in (
        masked,
        packed,
        st.documents(corpus, 300, pad_id=3),
        st.pairs(st.open_corpus(tmp_path / "pairs"), 300, pad_id=3),
        st.mix({"b": packed, "a": masked}),
    ):
        wanted = [as_lists(batch) for batch in st.Pipeline(rows, 3, evaluation=True)]
        assert gpu.train(st.Pipeline(rows, 3, evaluation=True, device="cuda")) == wanted


def test_an_empty_batch_keeps_its_columns(gpu):
    options = {"last_batch": "keep", "rank": 1, "world_size": 2, "device": "cuda"}
    *_, last = st.Pipeline(masked_rows()[:9], 4, **options)
    assert {tuple(tensor.shape) for tensor in last.values()} == {(0, 16)}


@pytest.mark.filterwarnings("error")
def test_any_array_or_host_tensor_from_a_stage_is_copied(gpu):
    leaves = AWKWARD_ARRAYS | {"tensor": torch.arange(6).view(2, 3).T}
    batch = deliver(open_output("torch", "cuda"), leaves)
    assert gpu.train([batch]) == [as_lists(leaves)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_changing_a_batch_in_place_fails_no_backward_pass_through_its_group(gpu, device):
    batches = list(pipeline(device=device))
    weight = torch.ones((), requires_grad=True, device=batches[0]["inputs"].device)
    loss = (weight * batches[50]["inputs"]).sum()
    for tensor in batches[49]["inputs"], batches[50]["targets"], batches[51]["inputs"]:
        tensor.zero_()
    loss.backward()
    assert weight.grad == batches[50]["inputs"].float().sum()


def test_batches_taken_in_inference_mode_leave_the_next_fit_for_training(gpu):
    batches = iter(st.Pipeline(masked_rows(), 2, device="cuda", device_prefetch=0))
    with torch.inference_mode():
        list(islice(batches, 20))
    assert not next(batches)["inputs"].is_inference()


@pytest.mark.parametrize("options", WAYS)
def test_segment_ids_can_be_read_without_waiting_until_they_are_changed(gpu, options):
    batches = list(st.Pipeline(masked_rows(), 4, device="cuda", **options))
    wanted = [batch["segment_ids"].tolist() for batch in st.Pipeline(masked_rows(), 4)]
    assert [on_host(batch["segment_ids"]).tolist() for batch in batches] == wanted

    gpu.synchronize()
    assert not on_host(batches[9]["segment_ids"].zero_()).any()
    torch.save(batches[8], saved := io.BytesIO())
    saved.seek(0)
    assert torch.load(saved, weights_only=True)["segment_ids"].tolist() == wanted[8]


def test_a_kept_batch_holds_at_most_16_mib_beyond_itself(gpu):
    before = gpu.allocated_bytes()
    with pipeline(device="cuda", seq_len=8192, prefetch=100) as large:
        kept = next(islice(large, 60, None))
    gpu.synchronize()
    assert 1 << 20 < gpu.allocated_bytes() - before <= 2 * kept["inputs"].nbytes + (16 << 20)


@pytest.mark.parametrize("options", WAYS)
def test_graphs_can_be_captured_in_mid_loop_on_any_stream(gpu, options):
    seen = []
    for step, batch in enumerate(pipeline(device="cuda", prefetch=6, **options)):
        seen.append(gpu.launch_read(batch))
        if step < 40:  # More than torch's pool has streams.
            with gpu.capture():
                time.sleep(0.003)  # The engine is replacing the batches just taken.
    gpu.synchronize()
    assert list(map(as_lists, seen)) == on_cpu(**options)


@pytest.mark.parametrize("options", WAYS)
@pytest.mark.parametrize("ending", ["break", "close", "seek", "end"])
def test_a_loop_that_has_ended_holds_nothing_on_the_device(gpu, no_collector, ending, options):
    before = gpu.allocated_bytes()
    source = pipeline(device="cuda", prefetch=12, **options)
    batches = iter(source)
    for _ in range(20):
        next(batches)
    wait_until(lambda: source.stats().queue_depths["ready"] >= 2)
    if ending == "break":
        del batches
    elif ending == "close":
        source.close()
    elif ending == "seek":
        source.seek(3)
    else:
        assert sum(1 for _ in batches) == 80

    wait_until(lambda: gpu.allocated_bytes() == before, timeout_s=5)


def test_a_loop_goes_on_after_the_device_ran_out_of_memory(gpu, no_collector):
    before = gpu.allocated_bytes()
    source, kept = pipeline(device="cuda", seq_len=4096), []
    with gpu.out_of_memory(), pytest.raises(torch.OutOfMemoryError):
        kept.extend(source)
    assert source.step == len(kept)
    kept.extend(source)
    assert gpu.train(kept) == on_cpu(seq_len=4096)
    kept.clear()
    wait_until(lambda: gpu.allocated_bytes() == before, timeout_s=5)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_that_is_forked_in_mid_loop_frees_nothing_of_the_devices(gpu, no_collector):
    source = pipeline(device="cuda")
    held = [iter(source)]
    seen = [gpu.launch_read(batch) for batch in islice(held[0], 20)]
    garbage = [next(held[0])]
    seen.append(gpu.launch_read(garbage[0]))
    garbage.append(garbage)
    del garbage

    def let_go_of_everything():
        held.clear()
        source.close()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=let_go_of_everything)
    child.start()
    child.join(60)

    assert child.exitcode == 0
    rest = gpu.train(held[0])
    assert [*map(as_lists, seen), *rest] == on_cpu()
