"""The plan stage: works out this rank's rows a round at a time, and where to fetch them to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from anyio.streams.memory import MemoryObjectSendStream

from streamtok.concurrency import Budget, Failure, in_thread, root_cause
from streamtok.engine.extents import Extents, cover
from streamtok.engine.job import LEAST_POOL_ROWS, Job
from streamtok.engine.pool import Pool
from streamtok.engine.stats import Meter
from streamtok.order import NO_POSITION, Indices
from streamtok.rows import Fetched, Spans
from streamtok.storage import Session

_FIRST_PLAN_ROWS = 256
_MOST_EPOCHS_PER_PLAN = 32
_FIRST_PIECE_TOKENS = 512 << 10
_MOST_PIECE_TOKENS = 16 << 20
_PIECE_EXTENTS = 256


@dataclass(frozen=True)
class Lineup:
    """Consecutive rows of this rank, and the batches that end among them."""

    positions: Indices
    steps: Indices
    batch_stops: Indices
    """How many of the rows come before each batch's end. The first may have begun earlier."""

    def split(self, num_rows: int) -> tuple["Lineup", "Lineup"]:
        count = np.searchsorted(self.batch_stops, num_rows, side="right")
        return (
            Lineup(self.positions[:num_rows], self.steps[:count], self.batch_stops[:count]),
            Lineup(
                self.positions[num_rows:], self.steps[count:], self.batch_stops[count:] - num_rows
            ),
        )


@dataclass(frozen=True)
class Plan:
    """Rows that are in the pool together."""

    lineup: Lineup
    fetched: Fetched
    extents: Extents
    marks: Indices
    """Where each extent goes in the pool."""
    needed_from: Indices
    """For each row, and for the end, the first mark that it or any later row needs."""

    def weight(self, planned: Budget) -> int:
        """How much it counts against the limit on rows planned ahead."""
        return min(len(self.fetched.rows) + 1, planned.total)


@dataclass(frozen=True)
class Piece:
    """Some extents of a plan, fetched together. With them, its first `ready_rows` are complete."""

    plan: Plan
    extents: slice
    ready_rows: int
    stop_mark: int
    is_last: bool


class Schedule:
    """Walks the timeline, and cuts this rank's positions where no block is partly served."""

    def __init__(self, job: Job, plan_rows: int) -> None:
        self._job = job
        self._step = job.timeline.next_step(job.first_step)
        self._waiting = Lineup(*[np.empty(0, np.int64)] * 3)
        self._most_rows = plan_rows
        self._rows = min(plan_rows, max(_FIRST_PLAN_ROWS, job.batch_size))

    @property
    def is_done(self) -> bool:
        return not self._has_steps() and len(self._waiting.steps) == 0

    def take(self) -> Lineup:
        job, waiting = self._job, self._waiting.positions
        start = int(waiting[0]) if len(waiting) else job.timeline.position(self._step)
        wanted = min(self._rows * job.ranks.world_size, _MOST_EPOCHS_PER_PLAN * len(job.rows))
        self._rows = min(2 * self._rows, self._most_rows)
        stop = job.order.round_stop(start + max(0, wanted - job.order.round_rows))
        step_rows = job.batch_size * job.ranks.world_size
        while self._has_steps() and (position := job.timeline.position(self._step)) < stop:
            self._line_up(-(-(stop - position) // step_rows))
        count = int(np.searchsorted(self._waiting.positions, stop))
        taken, self._waiting = self._waiting.split(count)
        return taken

    def _has_steps(self) -> bool:
        return self._job.stop_step is None or self._step < self._job.stop_step

    def _line_up(self, most_steps: int) -> None:
        job, waiting = self._job, self._waiting
        if job.stop_step is not None:
            most_steps = min(most_steps, job.stop_step - self._step)
        steps, positions = job.timeline.share(self._step, most_steps, job.ranks, job.order.lanes)
        real = positions != NO_POSITION
        self._waiting = Lineup(
            np.r_[waiting.positions, positions[real]],
            np.r_[waiting.steps, steps],
            np.r_[waiting.batch_stops, len(waiting.positions) + np.cumsum(real.sum(axis=1))],
        )
        self._step = job.timeline.next_step(int(steps[-1]) + 1)


async def plan_stage(
    job: Job,
    schedule: Schedule,
    pool: Pool,
    planned: Budget,
    session: Session,
    meter: Meter,
    outbox: MemoryObjectSendStream[Piece | Failure],
) -> None:
    def next_rows() -> tuple[Lineup, Indices]:
        lineup = schedule.take()
        return lineup, job.order.rows_at(lineup.positions)

    with outbox:
        while not schedule.is_done:
            try:
                with meter.working("plan"):
                    lineup, rows = await in_thread(next_rows)
                    spans = await job.rows.spans(session, rows)
                    pieces = await in_thread(partial(_pieces, job, pool, lineup, rows, spans))
            except Exception as error:
                await outbox.send(Failure(root_cause(error)))
                return
            for piece in pieces:
                # The pool alone would not hold back plans over a small corpus, which share tokens.
                if piece.extents.start == 0:
                    await planned.acquire(piece.plan.weight(planned))
                await pool.claim(piece.stop_mark)
                await outbox.send(piece)


def _pieces(job: Job, pool: Pool, lineup: Lineup, rows: Indices, spans: Spans) -> list[Piece]:
    # Small beside the pool, so that several can be on their way.
    most_tokens = max(1, min(_MOST_PIECE_TOKENS, pool.capacity // 8))
    pieces = []
    for plan in make_plans(job, pool, lineup, rows, spans):
        marks, stop_marks, start = plan.marks, plan.marks + plan.extents.lengths, 0
        while start < len(marks):
            # They start small, so that the first batch is early, and grow to need fewer hops.
            size = max(marks[start] // 4, _FIRST_PIECE_TOKENS)
            if marks[start] == 0:  # The very first holds just what the first batch needs.
                size = stop_marks[np.searchsorted(plan.extents.first_rows, job.batch_size) - 1]
            stop = int(np.searchsorted(marks, marks[start] + min(size, most_tokens)))
            stop = min(stop, start + _PIECE_EXTENTS)
            if stop == len(marks):
                break
            ready_rows, mark = int(plan.extents.first_rows[stop]), int(stop_marks[stop - 1])
            pieces.append(Piece(plan, slice(start, stop), ready_rows, mark, is_last=False))
            start = stop
        num_rows, mark = len(plan.fetched.rows), int(plan.needed_from[-1])
        pieces.append(Piece(plan, slice(start, None), num_rows, mark, is_last=True))
    return pieces


def make_plans(job: Job, pool: Pool, lineup: Lineup, rows: Indices, spans: Spans) -> Iterator[Plan]:
    """Plan rows as one if the pool can hold them, and otherwise in parts, with smaller reads."""
    lanes = job.order.lanes
    # Rows that lie together: those of a lane, or without lanes those of a batch.
    if lanes:
        groups = lineup.positions % lanes if job.order.round_rows > 1 else None
    else:
        groups = np.searchsorted(lineup.batch_stops, np.arange(len(rows)), side="right")
    extents = cover(spans, groups)
    if pool.fits(extents.lengths):
        yield _lay_out(pool, lineup, rows, spans, extents)
        return
    tokens_before = np.r_[0, np.cumsum(spans.lengths)][spans.edges[:-1]]
    parts = tokens_before // max(1, pool.capacity // LEAST_POOL_ROWS)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), len(rows)]):
        part, lineup = lineup.split(stop - start)
        own_spans = spans.of_rows(start, stop)
        yield _lay_out(pool, part, rows[start:stop], own_spans, cover(own_spans, None))


def _lay_out(pool: Pool, lineup: Lineup, rows: Indices, spans: Spans, extents: Extents) -> Plan:
    assert pool.fits(extents.lengths), "a row is longer than its Rows.max_row_tokens"
    marks = pool.lay_out(extents.lengths)
    addresses = (marks % pool.capacity - extents.starts)[extents.of_span] + spans.starts
    needed = np.r_[marks[extents.of_span], pool.laid_out]
    needed_from = np.minimum.accumulate(needed[::-1])[::-1][spans.edges]
    return Plan(lineup, Fetched(rows, spans, addresses, pool.channels), extents, marks, needed_from)
