"""Torch tensors on the CPU, or on any device that a plain `.to` can reach."""

from typing import Any

import torch
from numpy.typing import NDArray

from streamtok.outputs.base import DirectOutput, Output
from streamtok.outputs.cuda import CudaOutput, TorchGpu, check_gpu
from streamtok.outputs.host import is_numeric, plain


def open_torch(device: Any) -> Output:
    """Make the output for a torch device, its name or its index. None is the CPU."""
    target = _parse_device(device)
    if target.type == "cuda":
        return CudaOutput(TorchGpu(target))
    if target.type == "cpu":
        return DirectOutput(CpuTensors())
    try:
        torch.empty(0, device=target)
    except Exception as error:  # Each backend has its own way of saying that it is missing.
        raise ValueError(
            f"device='{target}' cannot be used with this torch ({torch.__version__}). "
            "Install a build that supports it, or pass device='cpu'."
        ) from error
    # Not every backend may be called from a second thread, so these copy at delivery.
    return DirectOutput(MovedTensors(target), prepares_on="delivery")


def check_torch(device: Any) -> None:
    if (target := _parse_device(device)).type == "cuda":
        check_gpu(target)
    else:
        open_torch(device)


def _parse_device(device: Any) -> torch.device:
    if device is None:
        return torch.device("cpu")
    if isinstance(device, bool) or not isinstance(device, str | int | torch.device):
        raise TypeError(
            f"device must be a torch.device or a name such as 'cuda:0', not {device!r}. "
            "A JAX device or Sharding needs output='jax'."
        )
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a torch device: {error}") from error


class CpuTensors:
    """Tensors over NumPy's arrays."""

    def adopt(self, wide: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(wide)

    def place(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu().contiguous()
        return torch.from_numpy(plain(leaf)) if is_numeric(leaf) else leaf


class MovedTensors(CpuTensors):
    """Tensors widened on the CPU, since few backends have narrow unsigned types, then moved."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def adopt(self, wide: NDArray[Any]) -> torch.Tensor:
        return super().adopt(wide).to(self._device)

    def place(self, leaf: Any) -> Any:
        if is_numeric(leaf):
            leaf = super().place(leaf)
        return leaf.to(self._device).contiguous() if isinstance(leaf, torch.Tensor) else leaf
