"""Torch tensors: on the CPU, on a GPU, or on any device that a plain `.to` can reach."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray

from streamtok.batch import Group, map_leaves
from streamtok.outputs.cuda import CudaOutput, Gpu, try_out
from streamtok.outputs.host import Output, is_numeric, plain

_log = logging.getLogger("streamtok")


def open_torch(device: Any) -> Output:
    """Make the output for a torch device, its name or its index. None is the CPU."""
    target = checked_device(device)
    if target.type == "cuda":
        if target.index is None:
            target = torch.device("cuda", torch.cuda.current_device())
        if (gpu := _working_gpu(target)) is not None:
            return CudaOutput(gpu)
    return CpuOutput() if target.type == "cpu" else MovedOutput(target)


@cache
def _working_gpu(device: torch.device) -> Gpu | None:
    # One for all loops: torch caches freed memory by stream, so each new one would strand some.
    try:
        try_out(gpu := Gpu(device))
    except torch.OutOfMemoryError:
        raise  # That says nothing of the next attempt.
    except Exception as error:
        message = "Copying ahead to %s failed its check (%s), so the loop waits for each copy."
        _log.warning(message, device, str(error))
        return None
    return gpu


def checked_device(device: Any) -> torch.device:
    try:
        target = torch.device("cpu" if device is None else device)
    except TypeError as error:
        advice = "A JAX device or Sharding needs output='jax'."
        raise TypeError(f"device={device!r} is not a torch device. {advice}") from error
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from error
    if target.type == "cuda":
        # Counting, unlike `is_available`, does not start CUDA, which would not survive a fork.
        if (target.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(
                f"device='{target}' does not exist: torch {torch.__version__} sees {count} GPU(s). "
                "Check CUDA_VISIBLE_DEVICES, LOCAL_RANK, the driver, and that torch has CUDA."
            )
        return target
    try:
        torch.empty(0, device=target)
    except Exception as error:  # Each backend has its own way of saying that it is missing.
        advice = "Install a build that supports it, or pass device='cpu'."
        raise ValueError(f"device='{target}' cannot be used with this torch. {advice}") from error
    return target


class CpuOutput(Output):
    """Tensors over NumPy's arrays. Each has a storage of its own, so saving one saves no more."""

    def adopt(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array)

    def place(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu().contiguous()
        return torch.from_numpy(plain(leaf)) if is_numeric(leaf) else leaf


class MovedOutput(CpuOutput):
    """Tensors widened on the CPU, since few backends have narrow unsigned types, then moved."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare_group(self, group: Group) -> Iterator[Any]:
        # Moved as each is taken, as not every backend may be called from a second thread.
        return (map_leaves(self.place, batch) for batch in group.batches())

    def place(self, leaf: Any) -> Any:
        if is_numeric(leaf):
            leaf = super().place(leaf)
        return leaf.to(self._device).contiguous() if isinstance(leaf, torch.Tensor) else leaf
