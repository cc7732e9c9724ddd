"""Host copies of tensors that were delivered on a device, so that reading one waits for nothing."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

# Beside the tensors and not on them, so that a saved batch is plain tensors.
_mirrors: Any = WeakIdKeyDictionary()


def keep_mirror(tensor: torch.Tensor, values: NDArray[Any]) -> None:
    _mirrors[tensor] = tensor._version, values


def on_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's values, perhaps in a narrower dtype. Do not write to them.

    The device is asked only if the tensor has no mirror, or has been changed in place since.
    """
    version, values = _mirrors.get(tensor, (None, None))
    if values is not None and version == tensor._version:
        return values
    return tensor.numpy(force=True)
