"""The memory of a group of batches: where it comes from, and where in it each batch lies."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import Field, Group
from streamtok.engine.job import Job, Sizes
from streamtok.engine.plan import ReadPlan

_ALIGNMENT = 64
_LEAST_KEPT_BYTES = 16 << 10  # Below this, malloc is as quick.
_MOST_SPARE_BYTES = 12 << 20
_CORE_OUTPUTS = ("inputs", "targets", "loss_mask", "segment_ids", "position_ids")


class Stack(NamedTuple):
    """Consecutive batches of a plan that have one shape, so that their rows lie side by side."""

    start: int
    stop: int
    num_rows: int
    """In each, with the filler. A batch that has filler is a stack of its own."""
    width: int


class Groups:
    """Makes empty groups for one job. Use it from one thread at a time."""

    def __init__(
        self, job: Job, sizes: Sizes, staging_memory: Callable[[int], Any] | None, *, narrow: bool
    ) -> None:
        self._job, self._staging_memory = job, staging_memory
        self._layout = job.rows.layout
        self._dtypes = job.dtypes(narrow=narrow)
        # The last is for filler, whose corpus is -1.
        self._source_numbers = np.array([*(self._layout.source_numbers or ()), 0])
        batches_bytes = sizes.group_batches * job.batch_bytes(narrow=narrow)
        most_buffers = sizes.prefetch // sizes.group_batches + 2
        self._buffers = Buffers(batches_bytes + len(self._dtypes) * _ALIGNMENT, most_buffers)

    def stacks(self, plan: ReadPlan, batches: range) -> list[Stack]:
        job, edges, widths = self._job, plan.edges, plan.batches.widths

        def kind(nth: int) -> tuple[int, int, int]:
            real_rows = edges[nth + 1] - edges[nth]
            apart = nth if real_rows < job.batch_size else -1
            return job.batch_size if job.pads else real_rows, widths.item(nth), apart

        stacks, start = [], batches.start
        for (num_rows, width, _), alike in groupby(batches, kind):
            stacks.append(Stack(start, start := start + len(list(alike)), num_rows, width))
        return stacks

    def blank(self, plan: ReadPlan, stacks: list[Stack]) -> Group:
        """Allocate a group, and fill in its sources. The core writes neither those nor columns."""
        places, nbytes = {}, 0
        for key, dtype in self._dtypes.items():
            shapes = [
                (stop - start, *self._job.shape(key, num_rows, width))
                for start, stop, num_rows, width in stacks
            ]
            first_byte = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
            nbytes = first_byte + sum(map(math.prod, shapes)) * dtype.itemsize
            places[key] = first_byte, nbytes, shapes

        staging = self._staging_memory and self._staging_memory(nbytes)
        memory = self._buffers.empty(nbytes) if staging is None else staging
        data = np.asarray(memory)
        fields = {
            key: Field(start, data[start:stop].view(self._dtypes[key]), shapes)
            for key, (start, stop, shapes) in places.items()
        }
        if source := fields.get("source"):
            for stack, numbers in zip(stacks, source.stacked(source.values), strict=True):
                corpora = plan.batches.corpus[stack.start : stack.stop, : stack.num_rows]
                numbers[:] = self._source_numbers[corpora]
        for name in self._layout.stored.dtypes:
            fields[name].values[:] = 0  # For padding and filler.

        token_counts = []
        for start, stop, num_rows, width in stacks:
            token_counts += [num_rows * self._layout.lines * width] * (stop - start)
        return Group(memory, fields, token_counts, self._layout.width_varies)

    def write_columns(self, plan: ReadPlan, stacks: list[Stack], group: Group) -> None:
        """Write the stored columns of the rows that are in this plan."""
        assert plan.stored is not None
        spans, columns = plan.stored
        for name, values in columns.items():
            field = group.fields[name]
            for stack, batches in zip(stacks, field.stacked(field.values), strict=True):
                first_row = plan.edges[stack.start]
                start, stop = max(0, first_row), min(plan.edges[stack.stop], plan.num_rows)
                rows = batches.reshape(-1, *batches.shape[2:])[start - first_row : stop - first_row]
                edges = spans.edges[start : stop + 1]
                if self._layout.stored.per_token:
                    widths = spans.lengths[edges[0] : edges[-1]] - 1
                    filled = np.diff(np.r_[0, widths.cumsum()][edges - edges[0]])
                    is_filled = np.arange(stack.width) < filled[:, None]
                    rows[is_filled] = values[edges[0] : edges[-1]].repeat(widths)
                else:
                    rows[:] = values[edges[:-1]]

    def outputs(self, plan: ReadPlan, stacks: list[Stack], group: Group) -> tuple[Any, ...]:
        """Describe each stack to `core.assemble`, as one tall batch."""
        arrays = {key: list(field.stacked(field.values)) for key, field in group.fields.items()}
        arrays["inputs"] = arrays.get("tokens") or arrays["inputs"]
        described, lines = [], self._layout.lines
        for nth, (start, stop, num_rows, width) in enumerate(stacks):
            real_lines = plan.edges[start] * lines, plan.edges[stop] * lines
            outputs = [arrays[key][nth] if key in arrays else None for key in _CORE_OUTPUTS]
            described.append((*real_lines, (stop - start) * num_rows * lines, width, *outputs))
        return tuple(described)


class Buffers:
    """Hands out arrays in memory that is already mapped. Use it from one thread at a time.

    Faulting in the pages of a new array costs several times as much as filling them. The buffers
    are maps of their own, because malloc would keep those that are freed, for each thread apart.

    The caller owns what it is given. Every slice, tensor or memoryview of an array keeps that
    array alive, so its buffer is used again only once it is gone.
    """

    def __init__(self, buffer_bytes: int, most_buffers: int) -> None:
        self._buffer_bytes = buffer_bytes
        # The longest-held first. Forgetting one is always safe: whoever uses it keeps it alive.
        self._lent: deque[tuple[mmap.mmap, weakref.ref[Any]]] = deque(maxlen=most_buffers)

    def empty(self, nbytes: int) -> NDArray[np.uint8]:
        size = self._buffer_bytes
        if nbytes < max(_LEAST_KEPT_BYTES, size // 16, size - _MOST_SPARE_BYTES):
            return np.empty(nbytes, np.uint8)
        for pages, loan in reversed(self._lent):  # The latest may still be in the cache.
            if loan() is None:
                self._lent.remove((pages, loan))
                break
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        array: NDArray[np.uint8] = np.ndarray(nbytes, np.uint8, pages)
        self._lent.append((pages, weakref.ref(array)))
        return array
