"""Every call that streamtok makes to CUDA. The tests put a simulated device in its place."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# From cuda.h.
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_THREAD_LOCAL = 1


class Gpu:
    """One CUDA device, through `torch.cuda` alone: its events do not mix with `torch.Event`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._driver = ctypes.CDLL("libcuda.so.1")
        # torch deals its streams from a pool of 32, so a user could capture a graph on one of ours.
        handle = ctypes.c_void_p()
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # Makes the device's context current.
            self._call("cuStreamCreate", ctypes.byref(handle), _STREAM_NON_BLOCKING)
        self._stream = torch.cuda.ExternalStream(handle.value, device)  # type: ignore[no-untyped-call]

    def ignore_captures(self) -> None:
        """From now on, let this thread allocate while another one captures a graph."""
        mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
        self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Queue work and allocate on the transfer stream, then restore the thread's own."""
        # A new thread starts on GPU 0, and leaving a bare stream context would go back there and
        # open a CUDA context on it, from every rank. Leaving a device context does not.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def current_stream_id(self) -> int:
        """Asked at every batch, and far cheaper than `torch.cuda.current_stream`."""
        return torch._C._cuda_getCurrentRawStream(self._index)

    def pinned_empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate page-locked memory, which torch does not use again until its copy is done."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Queue a copy, which also converts, on the current stream."""
        return target.copy_(source, non_blocking=True)

    def record_event(self) -> torch.cuda.Event:
        """Mark the end of the work queued so far on the current stream."""
        return torch.cuda.current_stream(self._device).record_event()

    def wait_event(self, event: torch.cuda.Event) -> None:
        """Hold back later work on the current stream until `event` has passed."""
        torch.cuda.current_stream(self._device).wait_event(event)

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Keep the tensor's memory, once freed, until the current stream has caught up."""
        tensor.record_stream(torch.cuda.current_stream(self._device))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} gave CUDA error {status}")
