from contextlib import suppress

import pytest
import torch

from tests.outputs.gpus import RealGpu, SimulatedGpu

with suppress(ModuleNotFoundError):
    import jax

    # Four CPU devices can be asked for only before JAX's first computation.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["copies", "kernels", "hardware"])
def gpu(request, monkeypatch):
    """A simulated device with slow copies, one with slow kernels, and a real one."""
    if request.param != "hardware":
        return SimulatedGpu(slow=request.param).install(monkeypatch)
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return RealGpu()
