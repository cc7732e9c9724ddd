"""CUDA: batches cross the bus compact, on a stream of their own, and are widened on the device.

The host never waits for the device. Two calls make that safe, both at the moment of delivery:
the consumer's stream waits for the batch's event, so no kernel reads an unfinished copy; and each
tensor is recorded on that stream, so its memory is not given to a later batch while queued
kernels still read it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from streamtok.batch import HostBatch
from streamtok.outputs.base import Thread
from streamtok.outputs.host import is_numeric


class Gpu(Protocol):
    """The calls the transfer makes, so that it can be tested on a simulated device."""

    def side_stream(self) -> AbstractContextManager[Any]:
        """Queue work and allocate on the transfer stream, then restore the thread's own."""

    def pinned_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate page-locked host memory, which is not used again until its copy is done."""

    def copy(self, source: Any, dtype: torch.dtype) -> Any:
        """Queue a copy of a host or device tensor into a new, contiguous device tensor."""

    def record_event(self) -> Any:
        """Mark the end of the work queued so far on the current stream."""

    def wait_event(self, event: Any) -> None:
        """Hold back later work on the current stream until `event` has passed."""

    def record_stream(self, tensor: Any) -> None:
        """Keep the tensor's memory, once freed, until the current stream has caught up."""


@dataclass(slots=True)
class InFlight:
    """A batch whose copies are queued. They have finished once `event` has passed."""

    batch: Any
    tensors: list[Any]
    event: Any


class CudaOutput:
    prepares_on: Thread = "transfer"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def prepare(self, batch: HostBatch) -> InFlight:
        arrays = _GpuArrays(self._gpu)
        with self._gpu.side_stream():
            expanded = batch.expand(arrays)
            return InFlight(expanded, arrays.delivered, self._gpu.record_event())

    def hand_over(self, prepared: InFlight) -> Any:
        self._gpu.wait_event(prepared.event)
        for tensor in prepared.tensors:
            self._gpu.record_stream(tensor)
        return prepared.batch


class _GpuArrays:
    """Queues the copies of one batch, and notes which tensors the consumer will get."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.delivered: list[Any] = []

    def upload(self, compact: NDArray[Any]) -> Any:
        # A new pinned tensor each time: torch pools them, and knows when a copy has finished.
        pinned = self._gpu.pinned_empty(compact.shape, _torch_dtype(compact.dtype))
        pinned.numpy()[...] = compact
        return self._gpu.copy(pinned, pinned.dtype)

    def widen(self, uploaded: Any, dtype: np.dtype[Any]) -> Any:
        return self._deliver(self._gpu.copy(uploaded, _torch_dtype(dtype)))

    def place(self, leaf: Any) -> Any:
        if is_numeric(leaf):
            return self._deliver(self.upload(leaf))
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            pinned = self._gpu.pinned_empty(tuple(leaf.shape), leaf.dtype).copy_(leaf.detach())
            return self._deliver(self._gpu.copy(pinned, leaf.dtype))
        # A tensor already on a device stays put: we cannot know which stream is writing it.
        return leaf

    def _deliver(self, tensor: Any) -> Any:
        self.delivered.append(tensor)
        return tensor


def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def check_gpu(device: torch.device) -> None:
    """Counting, unlike `is_available`, does not start CUDA, which would not survive a fork."""
    count = torch.cuda.device_count()
    if count == 0:
        raise ValueError(
            f"device='{device}' needs CUDA, but this torch ({torch.__version__}) finds no GPU. "
            "Check the driver and that torch was built for CUDA, or pass device='cpu'."
        )
    if (device.index or 0) >= count:
        raise ValueError(
            f"device='{device}' does not exist: this process sees {count} GPU(s). Check "
            "CUDA_VISIBLE_DEVICES and LOCAL_RANK."
        )


class TorchGpu:
    """One CUDA device, through `torch.cuda` alone: its events do not mix with `torch.Event`."""

    def __init__(self, device: torch.device) -> None:
        check_gpu(device)
        # The current device belongs to a thread, so settle what "cuda" means on the caller's.
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        # A new thread starts on GPU 0, and leaving a bare stream context would go back there and
        # open a CUDA context on it, from every rank. Leaving a device context does not.
        with torch.cuda.device(self._device), torch.cuda.stream(_transfer_stream(self._device)):
            yield

    def pinned_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def copy(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        target = torch.empty(source.shape, dtype=dtype, device=self._device)
        return target.copy_(source, non_blocking=True)

    def record_event(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def wait_event(self, event: torch.cuda.Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def record_stream(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self._device))


@cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all loops: torch caches freed memory by stream, so each new one would strand some.
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
