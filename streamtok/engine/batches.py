"""The batch stage: workers write batches, several to a call, as soon as their blocks arrive."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES, CompactBatch, HostBatch, WideBatch
from streamtok.concurrency import Credits
from streamtok.core import NO_ID, Problem, assemble
from streamtok.corpus import common_dtype
from streamtok.corpus.selected import fetched_from
from streamtok.engine.blocks import Arrival, Fetcher
from streamtok.engine.buffers import Buffers
from streamtok.engine.job import Job
from streamtok.engine.plan import Plan
from streamtok.engine.stats import Meter
from streamtok.errors import DataError
from streamtok.order import NO_POSITION, Indices
from streamtok.rows.records import Records

WORKERS = 2
_RECORD_STEPS = 64
_Arrays = dict[str, NDArray[Any]]


class Parcel(NamedTuple):
    """Consecutive batches on their way to the training loop."""

    batches: deque[tuple[int, Any]]
    """Steps, each with a host batch, or with a tuple of its size and what the output made of it."""
    on_taken: Callable[[], object]
    positions: Indices
    """Those of the first batch, which is the only one if there are user stages."""


Made: TypeAlias = list[Parcel | BaseException]


class Batcher:
    def __init__(
        self,
        job: Job,
        fetcher: Fetcher,
        prefetch: Credits,
        meter: Meter,
        prepare: Callable[[HostBatch], Any] | None,
        *,
        compact: bool,
    ) -> None:
        self._job, self._fetcher, self._prefetch, self._meter = job, fetcher, prefetch, meter
        self._prepare, self._compact = prepare, compact
        self._layout = layout = job.rows.layout
        self._sources = np.array(layout.source_numbers or (), np.int64)
        rules = []
        for corpus, (finds, pad_id) in zip(job.rows.corpora, layout.labellings, strict=True):
            # One id in both roles is a first token, which makes it a last target as well.
            eos = NO_ID if corpus.eos_id in (None, corpus.bos_id) else corpus.eos_id
            bos = NO_ID if corpus.bos_id is None else corpus.bos_id
            rules.append([finds, eos, bos, pad_id, corpus.vocab_size or 0])
        self._rules = np.array(rules, np.int64)

        labels = ["loss_mask"] * (layout.has_loss_mask or job.pads)
        labels += ["segment_ids", "position_ids"] * layout.has_segments
        self._labels = {key: DELIVERED_DTYPES[key] for key in labels}
        self._token_dtype = DELIVERED_DTYPES["inputs"]
        if compact:
            self._labels |= dict.fromkeys(
                labels[-2:] * layout.has_segments, np.min_scalar_type(layout.widest)
            )
            self._token_dtype = common_dtype(corpus.dtype for corpus in job.rows.corpora)
            if (pad_id := self._rules[:, 3].max()) > np.iinfo(self._token_dtype).max:
                self._token_dtype = common_dtype([self._token_dtype, np.min_scalar_type(pad_id)])
        column_bytes = 2 * self._token_dtype.itemsize + sum(
            d.itemsize for d in self._labels.values()
        )
        batch_bytes = job.batch_size * layout.lines * layout.widest * column_bytes
        self._buffers = Buffers((prefetch.total + 3) * batch_bytes * 3 // 2)

    def works(self, arrivals: Iterable[Arrival]) -> Iterator[Callable[[], Made]]:
        most = 1 if self._job.stages else max(1, self._prefetch.total // 3)
        count, start = 1, 0  # Starting with one batch a call makes the first early.
        begun: list[_Arrays] = []
        for arrival in arrivals:
            plan, edges = arrival.plan, arrival.plan.edges
            is_last = arrival.ready_rows == plan.num_rows
            ready = len(edges) - 1 if is_last else bisect_right(edges, arrival.ready_rows) - 1
            if start == 0:
                unwritten = list(range(len(edges) - 1))
            while start < ready:
                stop, count = min(ready, start + count), min(2 * count, most)
                if not self._prefetch.acquire(stop - start - len(begun)):
                    return
                arrays = begun + [self._blank(plan, nth) for nth in range(start + len(begun), stop)]
                begun = arrays[-1:] if edges[stop] > plan.num_rows else []
                yield partial(self._write, arrival, range(start, stop), arrays, unwritten)
                start = stop
                del arrays
            if is_last:
                start = 0

    def _blank(self, plan: Plan, nth: int) -> _Arrays:
        layout, empty, width = self._layout, self._buffers.empty, plan.batches.widths.item(nth)
        real_rows = plan.edges[nth + 1] - plan.edges[nth]
        num_rows = self._job.batch_size if self._job.pads else real_rows
        shape = (num_rows, width) if layout.lines == 1 else (num_rows, layout.lines, width)
        if self._compact and layout.is_one_span:
            arrays = {"tokens": empty((num_rows, width + 1), self._token_dtype)}
        else:
            both = empty((2, *shape), self._token_dtype)
            arrays = {"inputs": both[0], "targets": both[1]}
        for key, dtype in self._labels.items():
            arrays[key] = empty(shape, dtype)
        if layout.source_numbers is not None:
            arrays["source"] = self._sources[plan.batches.corpus[nth, :num_rows]]
            arrays["source"][real_rows:] = 0
        return arrays

    def _write(
        self, arrival: Arrival, batches: range, arrays: list[_Arrays], unwritten: list[int]
    ) -> Made:
        plan, layout = arrival.plan, self._layout
        with self._meter.working("batch"):
            fault = self._assemble(plan, batches, arrays)
        if fault and fault[0] == Problem.STALE:
            rows = np.clip([plan.edges[batches.start], plan.edges[batches.stop]], 0, plan.num_rows)
            first, stop = plan.line_edges[rows * layout.lines]
            self._fetcher.read_again(plan, np.unique(plan.runs[first:stop, 0]).tolist())
            fault = self._assemble(plan, batches, arrays)
        # A countdown: of two workers that end a plan together, only one draws the 0.
        if 0 in [unwritten.pop() for _ in batches]:
            arrival.let_go()

        good_rows = plan.num_rows
        if fault:
            good_rows = (int(plan.line_edges.searchsorted(fault[1], "right")) - 1) // layout.lines
        steps = plan.batches.steps[batches.start : max(0, bisect_right(plan.edges, good_rows) - 1)]
        whole = deque(zip(steps[: len(arrays)].tolist(), map(self._finish, arrays), strict=False))
        on_taken = partial(self._prefetch.release, len(whole))
        made: Made = [Parcel(whole, on_taken, plan.batches.positions[batches.start])] * bool(whole)
        return [*made, self._error(plan, *fault)] if fault else made

    def _finish(self, arrays: _Arrays) -> Any:
        if self._compact:
            return CompactBatch(arrays, self._layout.multiple_of < self._layout.columns)
        return WideBatch(arrays) if self._prepare is None else self._prepare(WideBatch(arrays))

    def _assemble(
        self, plan: Plan, batches: range, arrays: list[_Arrays]
    ) -> tuple[int, int, int, int] | None:
        edges, lines, outputs = plan.edges, self._layout.lines, []
        for nth, own in zip(batches, arrays, strict=True):
            first = own["inputs"] if "inputs" in own else own["tokens"]
            shape = edges[nth] * lines, edges[nth + 1] * lines, len(first) * lines
            labels = own.get("loss_mask"), own.get("segment_ids"), own.get("position_ids")
            width = plan.batches.widths.item(nth)
            outputs.append((*shape, width, first, own.get("targets"), *labels))
        tables = plan.blocks, plan.runs, plan.line_edges, self._rules
        return assemble(*tables, self._layout.filler_id, tuple(outputs))

    def _error(self, plan: Plan, problem: int, run: int, offset: int, token_id: int) -> DataError:
        number, shard, start, _, _ = plan.places[plan.runs[run, 0]].tolist()
        corpus = fetched_from(self._job.rows.corpora[number])
        if problem == Problem.BAD_ID:
            return corpus.impossible_id_error(corpus.shard_starts[shard] + start + offset, token_id)
        return corpus.shards[shard].damage(Problem(problem), start + offset)


def record_works(
    job: Job, records: Records, prefetch: Credits, meter: Meter
) -> Iterator[Callable[[], Made]]:
    """Records need no plan or blocks: a worker reads each batch."""

    def read(step: int, positions: Indices, rows: Indices) -> Made:
        with meter.working("batch"):
            batch = records.batch(rows, job.batch_size if job.pads else None)
        return [Parcel(deque([(step, batch)]), partial(prefetch.release, 1), positions)]

    step = job.first_step
    while job.has(step := job.timeline.next_step(step)):
        steps, positions = job.share(step, _RECORD_STEPS)
        is_real = positions != NO_POSITION
        rows = np.split(job.order.rows_at(positions[is_real]), np.cumsum(is_real.sum(axis=1)))
        for step, own_positions, own_rows in zip(steps.tolist(), positions, rows, strict=False):
            if not prefetch.acquire(1):
                return
            yield partial(read, step, own_positions, own_rows)
        step += 1
