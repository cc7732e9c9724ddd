"""Lays out a group of batches in one allocation, and says where the core is to write them."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from streamtok.batch import Field, Group
from streamtok.engine.buffers import Buffers
from streamtok.engine.job import Job, Sizes
from streamtok.engine.plan import Plan

_ALIGNMENT = 64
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
        self._source_numbers = np.array(self._layout.source_numbers or (), np.int64)
        batches_bytes = sizes.group_batches * job.batch_bytes(narrow=narrow)
        self._buffers = Buffers(
            batches_bytes + len(self._dtypes) * _ALIGNMENT,
            most_buffers=sizes.prefetch // sizes.group_batches + 2,
        )

    def stacks(self, plan: Plan, batches: range) -> list[Stack]:
        job, edges, widths = self._job, plan.edges, plan.batches.widths

        def kind(nth: int) -> tuple[int, int, int]:
            real_rows = edges[nth + 1] - edges[nth]
            apart = nth if real_rows < job.batch_size else -1
            return job.batch_size if job.pads else real_rows, widths.item(nth), apart

        stacks, start = [], batches.start
        for (num_rows, width, _), alike in groupby(batches, kind):
            stacks.append(Stack(start, start := start + len(list(alike)), num_rows, width))
        return stacks

    def blank(self, plan: Plan, stacks: list[Stack]) -> Group:
        """Allocate a group, and fill in its sources, which is all that the core does not write."""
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
                numbers[:, plan.edges[stack.start + 1] - plan.edges[stack.start] :] = 0

        token_counts = []
        for start, stop, num_rows, width in stacks:
            token_counts += [num_rows * self._layout.lines * width] * (stop - start)
        return Group(memory, fields, token_counts, self._layout.multiple_of < self._layout.columns)

    def outputs(self, plan: Plan, stacks: list[Stack], group: Group) -> tuple[tuple[Any, ...], ...]:
        """Describe each stack to `core.assemble`, as one tall batch."""
        arrays = {key: list(field.stacked(field.values)) for key, field in group.fields.items()}
        arrays["inputs"] = arrays.get("tokens") or arrays["inputs"]
        edges, lines = plan.edges, self._layout.lines
        return tuple(
            (
                edges[start] * lines,
                edges[stop] * lines,
                (stop - start) * num_rows * lines,
                width,
                *(arrays[key][nth] if key in arrays else None for key in _CORE_OUTPUTS),
            )
            for nth, (start, stop, num_rows, width) in enumerate(stacks)
        )
