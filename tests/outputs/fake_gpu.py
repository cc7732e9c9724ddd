"""A simulated GPU, as unhelpful as CUDA's rules allow, so that a race shows every time.

Streams run nothing until someone needs the result. Like torch's caching allocator, a stream takes
back a freed block at once, unless the block was recorded on another stream that is still behind.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.outputs.batches import as_lists


class Stream:
    def __init__(self):
        self.pending = deque()
        self.done = 0
        self.free = []  # (block, events that must pass before it is used again)

    def event(self):
        return Event(self, self.done + len(self.pending))


@dataclass
class Event:
    stream: Stream
    position: int

    @property
    def passed(self):
        return self.stream.done >= self.position

    def synchronize(self):
        while not self.passed:
            self.stream.pending[0]()
            self.stream.pending.popleft()
            self.stream.done += 1


@dataclass
class Storage:
    """Device memory. Queued work refers to the memory alone, and does not keep this alive."""

    other_streams: set = field(default_factory=set)


@dataclass
class DeviceTensor:
    storage: Storage
    memory: torch.Tensor

    def __getitem__(self, index):
        return DeviceTensor(self.storage, self.memory[index])


class FakeGpu:
    def __init__(self):
        self.side = Stream()
        self.default = Stream()
        self.uploaded_bytes = 0
        self.uploading_threads = set()
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._pinned = weakref.WeakValueDictionary()

    @property
    def current(self):
        return getattr(self._thread, "stream", self.default)

    @contextmanager
    def use(self, stream):
        previous, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def side_stream(self):
        return self.use(self.side)

    def pinned_empty(self, shape, dtype):
        pinned = torch.empty(shape, dtype=dtype)
        self._pinned[id(pinned)] = pinned
        return pinned

    def copy(self, source, dtype):
        with self._lock:
            if isinstance(source, DeviceTensor):
                origin = source.memory
            else:
                assert self._pinned.get(id(source)) is source, "an unpinned copy blocks the host"
                self.uploaded_bytes += source.nbytes
                self.uploading_threads.add(threading.current_thread())
                origin = source
            target = self._allocate(origin.shape, dtype)
            memory = target.memory
            self.current.pending.append(lambda: memory.copy_(origin))
            return target

    def record_event(self):
        with self._lock:
            return self.current.event()

    def wait_event(self, event):
        with self._lock:
            self.current.pending.append(event.synchronize)

    def record_stream(self, tensor):
        tensor.storage.other_streams.add(self.current)

    def launch_read(self, batch):
        """Queue a kernel that reads a batch. The dict it returns is filled once the kernel runs."""
        memories = {key: tensor.memory for key, tensor in batch.items()}
        seen = {}
        with self._lock:
            self.current.pending.append(
                lambda: seen.update({key: view.numpy().copy() for key, view in memories.items()})
            )
        return seen

    def synchronize(self, *streams):
        """Run all that is queued on these streams, one stream after the other."""
        with self._lock:
            for stream in streams:
                stream.event().synchronize()

    def train(self, batches, schedule):
        """Queue a kernel on each batch and drop it, as a loop does. Return what they read."""
        seen = [self.launch_read(batch) for batch in batches]
        self.synchronize(*(getattr(self, stream) for stream in schedule))
        return [as_lists(batch) for batch in seen]

    def _allocate(self, shape, dtype):
        stream, nbytes = self.current, shape.numel() * dtype.itemsize
        for index, (block, events) in enumerate(stream.free):
            if len(block) == nbytes and all(event.passed for event in events):
                del stream.free[index]
                break
        else:
            block = torch.full((nbytes,), 0xAB, dtype=torch.uint8)
        storage = Storage()
        weakref.finalize(storage, self._release, stream, block, storage.other_streams)
        return DeviceTensor(storage, block.view(dtype).view(shape))

    def _release(self, stream, block, other_streams):
        with self._lock:
            stream.free.append((block, [other.event() for other in other_streams]))


class GpuWithoutWait(FakeGpu):
    def wait_event(self, event):
        pass


class GpuWithoutRecordStream(FakeGpu):
    def record_stream(self, tensor):
        pass


# Which stream runs first: slow copies expose a missing wait, slow kernels a missing record_stream.
SLOW_COPIES = ("default", "side")
SLOW_KERNELS = ("side", "default")
SCHEDULES = [
    (FakeGpu, SLOW_COPIES, True),
    (FakeGpu, SLOW_KERNELS, True),
    (GpuWithoutWait, SLOW_COPIES, False),
    (GpuWithoutRecordStream, SLOW_KERNELS, False),
]
