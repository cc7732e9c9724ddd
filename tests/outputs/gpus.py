"""A real GPU and a simulated one, with one interface for tests.

The simulated one is as unhelpful as CUDA's rules allow, so that a race shows every time. Streams
run nothing until someone needs the result. Memory that is freed is overwritten as soon as its own
stream gets there, and any stream that it was recorded on. Its tensors are CPU tensors.
"""

import gc
import os
import threading
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from streamtok.outputs import to_torch
from tests.outputs.batches import as_lists

GARBAGE = 0xAB


class RealGpu:
    def launch_read(self, batch):
        """Queue a kernel that reads a batch late. Its result is there after `synchronize`."""
        assert all(leaf.is_cuda for leaf in batch.values() if torch.is_tensor(leaf))
        torch.cuda._sleep(2_000_000)
        return {key: leaf.clone() if torch.is_tensor(leaf) else leaf for key, leaf in batch.items()}

    def synchronize(self):
        torch.cuda.synchronize()

    def train(self, batches):
        """Queue a kernel on each batch and drop it, as a loop does. Return what they read."""
        seen = [self.launch_read(batch) for batch in batches]
        self.synchronize()
        return [as_lists(batch) for batch in seen]

    def new_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    @contextmanager
    def capture(self):
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.ones(4, device="cuda")
            yield

    def allocated_bytes(self):
        return torch.cuda.memory_allocated()

    @contextmanager
    def out_of_memory(self):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


class Stream:
    def __init__(self):
        self.pending = deque()
        self.done = 0

    def event(self):
        return Event(self, self.done + len(self.pending))


@dataclass(eq=False)
class Event:
    stream: Stream
    position: int

    def synchronize(self):
        while self.stream.done < self.position:
            self.stream.pending.popleft()()
            self.stream.done += 1


@dataclass
class Allocation:
    block: np.ndarray
    stream: Stream | None
    """None for pinned memory."""
    other_streams: set = field(default_factory=set)


class SimulatedGpu(RealGpu):
    """Also stands in for `outputs.cuda.Gpu`."""

    def __init__(self, slow="copies"):
        self.side, self.consumers = Stream(), [Stream()]
        self.slow = slow
        self.uploads = []
        """The size of each, and the thread that made it."""
        self.pinning_threads, self.launches = set(), 0
        self._allocations = {}
        self._thread, self._lock = threading.local(), threading.RLock()
        self._capturing_thread, self._is_full, self._pid = None, False, os.getpid()

    def install(self, monkeypatch):
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
        monkeypatch.setattr(to_torch, "Gpu", lambda device: self)
        fresh_cache = to_torch.cache(to_torch._working_gpu.__wrapped__)
        monkeypatch.setattr(to_torch, "_working_gpu", fresh_cache)
        to_torch.open_torch("cuda")
        self.uploads, self.pinning_threads, self.launches = [], set(), 0
        return self

    # What streamtok calls

    def ignore_captures(self):
        self._thread.ignores_captures = True

    def side_stream(self):
        return self._use(self.side)

    def current_stream_id(self):
        return id(self._current)

    def pinned_empty(self, shape, dtype):
        self.pinning_threads.add(threading.current_thread().name)
        return self._allocate(shape, dtype, None)

    def empty(self, shape, dtype):
        if self._is_full:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self._allocate(shape, dtype, self._current)

    def copy(self, source, target):
        with self._lock:
            if self._allocation(source).stream is None:
                self.uploads.append((source.nbytes, threading.current_thread()))
            self.launches += 1
            origin, memory = self._memory(source), self._memory(target)
            self._current.pending.append(lambda: memory.copy_(origin))
            return target

    def record_event(self):
        with self._lock:
            event = self._current.event()
        weakref.finalize(event, self._abort_in_child)
        return event

    def wait_event(self, event):
        assert weakref.getweakrefcount(event) == 1, "older torch leaves those dangling"
        with self._lock:
            self._current.pending.append(Event(event.stream, event.position).synchronize)

    def record_stream(self, tensor):
        self._allocation(tensor).other_streams.add(self._current)

    # What tests call

    def launch_read(self, batch):
        seen = dict(batch)
        for key in [key for key in batch if torch.is_tensor(batch[key])]:
            memory, seen[key] = self._memory(batch[key]), torch.empty_like(batch[key])
            self._current.pending.append(lambda key=key, memory=memory: seen[key].copy_(memory))
        return seen

    def synchronize(self):
        """Slow copies expose a missing wait, and slow kernels a missing `record_stream`."""
        order = 1 if self.slow == "copies" else -1
        with self._lock:
            for stream in [*reversed(self.consumers), self.side][::order]:
                stream.event().synchronize()

    def new_stream(self):
        self.consumers.append(Stream())
        return self._use(self.consumers[-1])

    @contextmanager
    def capture(self):
        self._capturing_thread = threading.current_thread()
        yield
        self._capturing_thread = None

    def allocated_bytes(self):
        return sum(allocation.block.nbytes for allocation in list(self._allocations.values()))

    @contextmanager
    def out_of_memory(self):
        self._is_full = True
        yield
        self._is_full = False

    @property
    def _current(self):
        return getattr(self._thread, "stream", self.consumers[0])

    @contextmanager
    def _use(self, stream):
        previous, self._thread.stream = self._current, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def _allocate(self, shape, dtype, stream):
        is_exempt = getattr(self._thread, "ignores_captures", False)
        if self._capturing_thread not in (None, threading.current_thread()) and not is_exempt:
            raise RuntimeError("operation not permitted when stream is capturing")
        count = torch.Size(shape).numel()
        block = np.full(count * dtype.itemsize // 8 * 8 + 8, GARBAGE, np.uint8)
        self._allocations[block.ctypes.data] = Allocation(block, stream)
        weakref.finalize(owner := block[:], self._free, block.ctypes.data)
        return torch.from_numpy(owner).view(dtype)[:count].view(shape).data

    def _allocation(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        assert address in self._allocations, "a copy from unpinned memory blocks the host"
        return self._allocations[address]

    def _memory(self, tensor):
        """Queued work refers to the memory alone, and does not keep the tensor alive."""
        whole = torch.from_numpy(self._allocation(tensor).block).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _free(self, address):
        self._abort_in_child()
        with self._lock:
            freed = self._allocations.pop(address)
            if freed.stream is not None:
                events = [other.event() for other in freed.other_streams]

                def overwrite():
                    if all(event.stream.done >= event.position for event in events):
                        freed.block.fill(GARBAGE)

                freed.stream.pending.append(overwrite)

    def _abort_in_child(self):
        if os.getpid() != self._pid:
            os._exit(134)
