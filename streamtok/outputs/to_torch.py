"""Torch tensors on the CPU, or on any device that a plain `.to` can reach."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamtok.outputs.base import DirectOutput, Output
from streamtok.outputs.cuda import CudaOutput, TorchGpu
from streamtok.outputs.host import NumpyArrays, is_numeric, plain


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
    return DirectOutput(MovedTensors(target))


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
    """Tensors over NumPy's arrays: NumPy widens without waking torch's thread pool."""

    def __init__(self) -> None:
        self._host = NumpyArrays()

    def upload(self, compact: NDArray[Any]) -> NDArray[Any]:
        return compact

    def widen(self, uploaded: NDArray[Any], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.from_numpy(self._host.widen(uploaded, dtype))

    def widen_pair(
        self, tokens: NDArray[Any], dtype: np.dtype[Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = self._host.widen_pair(tokens, dtype)
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def place(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu().contiguous()
        return torch.from_numpy(plain(leaf)) if is_numeric(leaf) else leaf


class MovedTensors(CpuTensors):
    """Tensors widened on the CPU, since few backends have narrow unsigned types, then moved."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def widen(self, uploaded: NDArray[Any], dtype: np.dtype[Any]) -> torch.Tensor:
        return super().widen(uploaded, dtype).to(self._device)

    def widen_pair(
        self, tokens: NDArray[Any], dtype: np.dtype[Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = super().widen_pair(tokens, dtype)
        return inputs.to(self._device), targets.to(self._device)

    def place(self, leaf: Any) -> Any:
        if is_numeric(leaf):
            leaf = super().place(leaf)
        return leaf.to(self._device).contiguous() if isinstance(leaf, torch.Tensor) else leaf
