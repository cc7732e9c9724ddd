"""CUDA: a group crosses the bus narrow, in one copy on a stream of its own, and is widened there.

The host never waits for the device. Two calls make that safe, both at the moment of delivery:
the consumer's stream waits for the group's event, so no kernel reads an unfinished copy; and each
allocation is recorded on that stream, so its memory is not given to a later group while queued
kernels still read it.
"""

import ctypes
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES, Batch, Field, Group, map_leaves
from streamtok.outputs.host import Output, is_numeric
from streamtok.outputs.mirrors import keep_mirror

# From cuda.h.
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_THREAD_LOCAL = 1

_freed_through_cuda: WeakSet[Any] = WeakSet()


class Gpu:
    """Every call that streamtok makes to CUDA. The tests put a simulated device in its place.

    It goes through `torch.cuda` alone, whose events do not mix with `torch.Event`.
    """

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


class CudaOutput(Output):
    transfers = True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def enter_thread(self) -> None:
        self._gpu.ignore_captures()

    def staging_memory(self, nbytes: int) -> torch.Tensor:
        self.enter_thread()
        with self._gpu.side_stream():
            return _pinned(self._gpu, (nbytes,), torch.uint8)

    def prepare_group(self, group: Group) -> Iterator[Batch]:
        with _transfer(self._gpu) as transfer:
            uploaded = transfer.upload(group.memory)
            arrays: dict[str, list[torch.Tensor]] = {}
            for key, field in group.fields.items():
                arrays |= transfer.widen(uploaded, key, field)
            if segments := group.fields.get("segment_ids"):
                # A copy, or a kept batch would hold pinned memory.
                on_host = segments._replace(values=segments.values.copy()).arrays()
                for tensor, values in zip(arrays["segment_ids"], on_host, strict=True):
                    keep_mirror(tensor, values)
            return transfer.handed_over(group.joined(arrays, transfer.place_extras(group.extras)))

    def prepare_batch(self, batch: Any) -> Iterator[Any]:
        with _transfer(self._gpu) as transfer:
            placed = map_leaves(transfer.place, batch)
            if isinstance(batch, Mapping) and is_numeric(segments := batch.get("segment_ids")):
                keep_mirror(placed["segment_ids"], np.array(segments))
            return transfer.handed_over([placed])


@contextmanager
def _transfer(gpu: Gpu) -> Iterator["_Transfer"]:
    # With no transfer thread this is the caller's, whose mode may end before the group does.
    with gpu.side_stream(), torch.inference_mode(False):
        yield _Transfer(gpu)


class _Transfer:
    """Queues the copies for some batches, and notes which memory the consumer will get."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._delivered: list[torch.Tensor] = []

    def upload(self, host: NDArray[Any] | torch.Tensor) -> torch.Tensor:
        """Copy to the device, through a new pinned tensor unless `host` is one."""
        if isinstance(host, np.ndarray):
            pinned = _pinned(self._gpu, host.shape, _torch_dtype(host.dtype))
            pinned.numpy()[...] = host
            host = pinned
        return self._gpu.copy(host, self._gpu.empty(host.shape, host.dtype))

    def widen(self, uploaded: torch.Tensor, key: str, field: Field) -> dict[str, list[Any]]:
        """Widen a field of all the batches at once. Return each batch's part, under its keys."""
        stop = field.first_byte + field.values.nbytes
        narrow = uploaded[field.first_byte : stop].view(_torch_dtype(field.values.dtype))
        if key != "tokens":
            dtype = _torch_dtype(DELIVERED_DTYPES.get(key, field.values.dtype))
            return {key: _parts(field, self._converted(narrow, dtype))}
        width = field.stacks[0][-1] - 1
        both = narrow.view(-1, width + 1).unfold(1, width, 1).transpose(0, 1)
        inputs, targets = self._converted(both, torch.int64).flatten(1)
        field = field._replace(stacks=[(*stack[:-1], width) for stack in field.stacks])
        return {"inputs": _parts(field, inputs), "targets": _parts(field, targets)}

    def place_extras(self, extras: list[Batch]) -> list[Batch]:
        """Copy what an annotation added, with one upload for each key."""
        placed = [dict(added) for added in extras]
        for key in [key for added in extras[:1] for key in added if is_numeric(added[key])]:
            joined = self.place(np.concatenate([added[key] for added in extras]))
            parts = joined.unsafe_split_with_sizes([len(added[key]) for added in extras])
            for added, part in zip(placed, parts, strict=True):
                added[key] = part
        return placed

    def place(self, leaf: Any) -> Any:
        if is_numeric(leaf):
            return self._deliver(self.upload(leaf))
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            pinned = _pinned(self._gpu, leaf.shape, leaf.dtype).copy_(leaf.detach())
            return self._deliver(self.upload(pinned))
        # A tensor already on a device stays put: we cannot know which stream is writing it.
        return leaf

    def handed_over(self, batches: list[Any]) -> Iterator[Any]:
        self._event = self._gpu.record_event()
        # Not the event itself: before torch 2.13, a weak reference to one outlives it.
        _freed_through_cuda.add(self)
        return self._hand_over(batches)

    def _hand_over(self, batches: list[Any]) -> Iterator[Any]:
        """Runs on the consumer's thread, whose stream may change from one batch to the next."""
        gpu, streams = self._gpu, set()
        for batch in batches:
            if (stream := gpu.current_stream_id()) not in streams:
                gpu.wait_event(self._event)
                for tensor in self._delivered:
                    gpu.record_stream(tensor)
                streams.add(stream)
            yield batch

    def _converted(self, narrow: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self._deliver(self._gpu.copy(narrow, self._gpu.empty(narrow.shape, dtype)))

    def _deliver(self, tensor: torch.Tensor) -> torch.Tensor:
        _freed_through_cuda.add(tensor.untyped_storage())
        self._delivered.append(tensor)
        return tensor


def _parts(field: Field, wide: torch.Tensor) -> list[torch.Tensor]:
    # Ordinary views share a version, so changing one in place would fail another's backward pass.
    return [
        part
        for stack in field.stacked(wide)
        for part in stack.flatten(0, 1).unsafe_split_with_sizes([stack.shape[1]] * len(stack))
    ]


def _pinned(gpu: Gpu, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    pinned = gpu.pinned_empty(shape, dtype)
    _freed_through_cuda.add(pinned.untyped_storage())
    return pinned


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _never_free_in_child() -> None:
    """A forked process that calls CUDA aborts, as a DataLoader's worker would in a collection."""
    for inherited in list(_freed_through_cuda):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


os.register_at_fork(after_in_child=_never_free_in_child)


def try_out(gpu: Gpu) -> None:
    """Send a few tokens of each width as a loop would, and raise unless they arrive as they are."""
    output = CudaOutput(gpu)

    def send(tokens: NDArray[Any]) -> Iterator[Batch]:
        memory = output.staging_memory(tokens.nbytes)
        values = memory.numpy().view(tokens.dtype)
        values[:] = tokens.ravel()
        fields = {"tokens": Field(0, values, [tokens.shape])}
        return output.prepare_group(Group(memory, fields, [4, 4], width_varies=False))

    with ThreadPoolExecutor(1) as thread:
        for dtype in np.uint8, np.uint16, np.uint32:
            tokens = (np.iinfo(dtype).max - np.arange(12)).astype(dtype).reshape(2, 2, 3)
            _, second = thread.submit(send, tokens).result()
            with gpu.side_stream():
                back = gpu.copy(second["targets"], _pinned(gpu, (2, 2), torch.int64))
                gpu.record_event().synchronize()
            if back.tolist() != tokens[1, :, 1:].tolist():
                raise RuntimeError(f"{np.dtype(dtype)} tokens came back changed")
