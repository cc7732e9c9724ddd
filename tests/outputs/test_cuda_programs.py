"""Whole programs around the CUDA hand-over, on the simulated device and on a real one."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.outputs.gpus import SimulatedGpu
from tests.outputs.test_cuda import pipeline

pytestmark = pytest.mark.slow


def delivered(gpu, **options):
    """On the simulated device, torch's own kernels can read a batch only once it is there."""
    for batch in pipeline(device="cuda", **options):
        if isinstance(gpu, SimulatedGpu):
            gpu.synchronize()
        yield batch


def test_a_compiled_function_is_compiled_once_for_all_the_batches_of_a_group(gpu):
    def score(inputs, targets):
        return (3 * inputs - targets).sum()

    torch.compiler.reset()
    unaligned = {"batch_size": 3, "seq_len": 31}
    is_simulated = isinstance(gpu, SimulatedGpu)
    options = {"backend": "aot_eager"} if is_simulated else {"mode": "reduce-overhead"}
    compiled = torch.compile(score, fullgraph=True, **options)
    with torch._dynamo.config.patch(error_on_recompile=True):
        scores = [compiled(**batch).item() for batch in delivered(gpu, **unaligned)]

    assert scores == [score(**batch).item() for batch in pipeline(**unaligned)]


def test_fsdp2_trains_as_on_batches_from_the_cpu(gpu, tmp_path):
    device, backend = ("cpu", "gloo") if isinstance(gpu, SimulatedGpu) else ("cuda", "nccl")

    def losses(batches):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(256, 8), torch.nn.Linear(8, 256, bias=False))
        fully_shard(model.to(device), mesh=init_device_mesh(device, (1,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            logits, targets = model(batch["inputs"].to(device)), batch["targets"].to(device)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    dist.init_process_group(backend, f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wanted = list(losses(pipeline(vocab_size=256)))
        assert list(losses(delivered(gpu, vocab_size=256))) == pytest.approx(wanted, rel=1e-4)
    finally:
        dist.destroy_process_group()


def test_a_program_that_ends_in_mid_loop_exits_quietly(gpu, pytestconfig):
    script = f"""
import pytest
from tests.outputs.gpus import SimulatedGpu
from tests.outputs.test_cuda import pipeline
if {isinstance(gpu, SimulatedGpu)}:
    SimulatedGpu().install(pytest.MonkeyPatch())
batches = iter(pipeline(device="cuda", repeat=True))
kept = [next(batches) for _ in range(20)]
"""
    command, root = [sys.executable, "-W", "ignore", "-c", script], pytestconfig.rootpath
    job = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=root)
    assert (job.returncode, job.stderr) == (0, "")
