"""The batch stage: workers write groups of batches, as soon as their blocks arrive."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from streamtok.batch import Group
from streamtok.concurrency.handoff import Credits
from streamtok.core import NO_ID, Problem, assemble
from streamtok.engine.blocks import Arrival, Fetcher
from streamtok.engine.groups import Groups, Stack
from streamtok.engine.job import Job
from streamtok.engine.plan import ReadPlan
from streamtok.engine.stats import Meter
from streamtok.errors import DataError
from streamtok.order import NO_POSITION, Indices
from streamtok.outputs import Output
from streamtok.rows.records import Records
from streamtok.subsets.stitched import fetched_from

WORKERS = 2
_RECORD_BATCHES = 64


@dataclass(slots=True)
class Parcel:
    """Consecutive batches on their way to the training loop."""

    steps: list[int]
    ends_step: list[bool]
    positions: Indices
    """Those of the first batch, which is the only one if there are user stages."""
    contents: Group | Callable[[], Any] | None
    """What is still to be prepared. A function gives the one batch that a user's code makes."""
    sources: Indices | None = None
    """In a mixture, `Batches.corpus` for these batches."""
    prepared: Iterator[tuple[int, bool, int, Any]] | None = None
    """Each batch's step, whether it is the last of that, how many tokens it has, and the batch."""

    def prepare(self, output: Output) -> Iterator[tuple[int, bool, int, Any]]:
        contents, self.contents = self.contents, None
        assert contents is not None
        if isinstance(contents, Group):
            token_counts, batches = contents.token_counts, output.prepare_group(contents)
        else:
            batch = contents()
            inputs = batch.get("inputs") if isinstance(batch, Mapping) else None
            token_counts = [inputs.size if isinstance(inputs, np.ndarray) else 0]
            batches = output.prepare_batch(batch)
        self.prepared = zip(self.steps, self.ends_step, token_counts, batches, strict=False)
        return self.prepared


Made: TypeAlias = list[Parcel | BaseException]


@dataclass
class Batcher:
    job: Job
    groups: Groups
    fetcher: Fetcher
    meter: Meter
    output: Output | None
    """An output that prepares on the workers."""

    def __post_init__(self) -> None:
        rules = []
        rows = self.job.rows
        for corpus, (finds, pad_id) in zip(rows.corpora, rows.layout.labellings, strict=True):
            # One id in both roles is a first token, which makes it a last target as well.
            eos = NO_ID if corpus.eos_id in (None, corpus.bos_id) else corpus.eos_id
            bos = NO_ID if corpus.bos_id is None else corpus.bos_id
            rules.append([finds, eos, bos, pad_id, corpus.vocab_size or 0])
        self._rules = np.array(rules, np.int64)

    def works(
        self, arrivals: Iterable[Arrival], prefetch: Credits, most_batches: int
    ) -> Iterator[Callable[[], Made]]:
        """Yield the writing of each group, once its blocks are there and `prefetch` has room."""
        begun: Group | None = None
        for plan, batches in _grouped(arrivals, most_batches):
            stacks = self.groups.stacks(plan, batches)
            if begun is None and not prefetch.acquire(len(batches)):
                return
            group, begun = begun or self.groups.blank(plan, stacks), None
            if plan.ends_inside(batches[-1]):
                # Written here, so that this part is done before the next plan's worker starts.
                begun = group
                yield self._write(plan, stacks, group).copy
            else:
                yield partial(self._write, plan, stacks, group)
            del group  # Or its memory could not be used again while this waits.

    def _write(self, plan: ReadPlan, stacks: list[Stack], group: Group) -> Made:
        start, stop = stacks[0].start, stacks[-1].stop
        with self.meter.working("batch"):
            good_rows, error = self._assemble(plan, stacks, group)
            if plan.stored:
                self.groups.write_columns(plan, stacks, group)
        self.fetcher.count_written(plan, stop - start)
        steps = plan.batches.steps[start : min(stop, plan.count_whole(good_rows))].tolist()
        if stage := self.job.annotation:
            try:
                for batch in group.batches()[: len(steps)]:
                    group.extras.append(stage.extras(batch))
            except ValueError as refusal:
                count, error = len(group.extras), refusal
                error.add_note(f"In the stage {type(stage).__name__}, at step {steps[count]}.")
                del steps[count:]

        made: Made = []
        if steps:
            del group.token_counts[len(steps) :]
            ends_step = plan.batches.ends_step[start:stop].tolist()
            made.append(parcel := Parcel(steps, ends_step, plan.batches.positions[start], group))
            if plan.batches.corpus.size:
                parcel.sources = plan.batches.corpus[start:stop].copy()
            if self.output is not None:
                parcel.prepare(self.output)
        return made if error is None else [*made, error]

    def _assemble(
        self, plan: ReadPlan, stacks: list[Stack], group: Group
    ) -> tuple[int, Exception | None]:
        """Return how many of the plan's rows come before the first bad one, and its error."""
        layout, outputs = self.job.rows.layout, self.groups.outputs(plan, stacks, group)
        tables = plan.blocks, plan.runs, plan.line_edges, self._rules
        write = partial(assemble, *tables, layout.filler_id, outputs)
        copied: set[int] = set()
        while (fault := write()) and (suspects := _suspects(plan, *fault[:2]) - copied):
            copied |= suspects
            try:
                self.fetcher.read_again(plan, sorted(suspects))
            except DataError:
                if fault[0] == Problem.STALE:
                    raise
                break  # The copy is damaged too, and the fault knows which row that stops.
        if fault is None:
            return plan.num_rows, None
        bad_line = int(plan.line_edges.searchsorted(fault[1], "right")) - 1
        return bad_line // layout.lines, self._error(plan, fault)

    def _error(self, plan: ReadPlan, fault: tuple[int, int, int, int]) -> DataError:
        problem, run, offset, token_id = fault
        number, shard, start, _, _ = plan.places[plan.runs[run, 0]].tolist()
        corpus = fetched_from(self.job.rows.corpora[number])
        if problem == Problem.BAD_ID:
            return corpus.impossible_id_error(corpus.shard_starts[shard] + start + offset, token_id)
        return corpus.shards[shard].damage(Problem(problem), start + offset)


def _suspects(plan: ReadPlan, problem: int, run: int) -> set[int]:
    """Return the blocks that a copy may mend: any if a map went stale, or bytes from a cache."""
    if problem == Problem.STALE:
        return {number for number, block in enumerate(plan.blocks) if block}
    is_bad_sum = problem in (Problem.BAD_TOKEN_SUM, Problem.BAD_MASK_SUM)
    return {plan.runs.item(run, 0)} if is_bad_sum else set()


def _grouped(arrivals: Iterable[Arrival], most_batches: int) -> Iterator[tuple[ReadPlan, range]]:
    """Cut the plans' batches into groups. A batch that is in two plans is a group of its own."""
    size, start = 1, 0  # Starting with one batch makes the first early.
    for plan, ready_rows in arrivals:
        has_all_blocks = ready_rows == plan.num_rows
        ready = len(plan.batches.steps) if has_all_blocks else plan.count_whole(ready_rows)
        while start < ready:
            stop = start + 1 if plan.edges[start] < 0 else min(ready, start + size)
            if stop > start + 1 and plan.ends_inside(stop - 1):
                stop -= 1
            yield plan, range(start, stop)
            start, size = stop, min(2 * size, most_batches)
        if has_all_blocks:
            start = 0


def record_works(
    job: Job, records: Records, prefetch: Credits, meter: Meter
) -> Iterator[Callable[[], Made]]:
    """Records need no plan or blocks: a worker reads each batch."""

    def read(step: int, ends_step: bool, positions: Indices, rows: Indices) -> Made:
        make = partial(records.batch, rows, job.batch_size if job.pads else None)
        if not records.threads:  # Left to whoever takes it.
            return [Parcel([step], [ends_step], positions, make)]
        with meter.working("batch"):
            batch = make()
        return [Parcel([step], [ends_step], positions, lambda: batch)]

    step = job.first_step
    while job.has(step := job.timeline.next_step(step)):
        most_steps = -(-_RECORD_BATCHES // job.accumulation)
        steps, ends_step, positions = job.undelivered(*job.share(step, most_steps))
        is_real = positions != NO_POSITION
        rows = np.split(job.order.rows_at(positions[is_real]), np.cumsum(is_real.sum(axis=1)))
        for batch in zip(steps.tolist(), ends_step.tolist(), positions, rows, strict=False):
            if not prefetch.acquire(1):
                return
            yield partial(read, *batch)
        step = int(steps[-1]) + 1
