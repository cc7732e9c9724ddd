"""The plan stage: this rank's next batches, and the blocks that hold their rows. It reads no token.

A plan ends where no block is partly served, which may be inside a batch. Such a batch is in both
plans, and each writes its own rows.
"""

from bisect import bisect_right
from collections.abc import AsyncGenerator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.core import Block
from streamtok.engine.cover import Cover, Shards
from streamtok.engine.dealing import MOST_DEALT_ROWS, dealt
from streamtok.engine.job import Job, Sizes
from streamtok.engine.stats import Meter
from streamtok.order import NO_POSITION, Indices
from streamtok.rows import Spans
from streamtok.rows.layout import Layout
from streamtok.rows.windows import shifted
from streamtok.storage import Session

_FIRST_PLAN_ROWS = 256
_LONG_ROUND_ROWS = 4096
_LARGE_PLAN_ROWS = 32_768
_MOST_EPOCHS_PER_PLAN = 32
_SPARE_READING = 0.1
"""How much of other ranks' rows to read across, as a share of what is used, to save requests."""


class Batches(NamedTuple):
    """An entry for each batch. The last two have a column for each row, if anything needs them."""

    steps: Indices
    ends_step: NDArray[Any]
    widths: Indices
    positions: Indices
    corpus: Indices


class Lineup(NamedTuple):
    """Consecutive rows of this rank, and the batches that they are in."""

    positions: Indices
    spans: Spans
    batches: Batches
    edges: Indices
    """Batch `i` holds rows `edges[i]` to `edges[i + 1]`. The first and last may lie outside."""

    def joined(self, later: "Lineup") -> "Lineup":
        return Lineup(
            np.r_[self.positions, later.positions],
            Spans.concatenate([self.spans, later.spans]),
            Batches(*map(np.concatenate, zip(self.batches, later.batches, strict=True))),
            np.r_[self.edges, self.edges[-1] + later.edges[1:]],
        )

    def split(self, row: int) -> tuple["Lineup", "Lineup"]:
        ended = int(self.edges[1:].searchsorted(row, "right"))
        begun = max(ended, int(self.edges[:-1].searchsorted(row)))
        head = Batches(*(table[:begun] for table in self.batches)), self.edges[: begun + 1]
        tail = Batches(*(table[ended:] for table in self.batches)), self.edges[ended:] - row
        return (
            Lineup(self.positions[:row], self.spans.of_rows(0, row), *head),
            Lineup(self.positions[row:], self.spans.of_rows(row, len(self.positions)), *tail),
        )


class ReadPlan:
    """Rows whose blocks are in memory together. `Lineup` and `Cover` say what its tables hold."""

    def __init__(self, lineup: Lineup, cover: Cover, layout: Layout) -> None:
        self.batches, self.num_rows = lineup.batches, len(lineup.positions)
        self.edges: list[int] = lineup.edges.tolist()
        self.places, self.runs, span_edges = cover
        self.line_edges = span_edges[lineup.spans.edges] if layout.lines == 1 else span_edges
        self.stored = layout.stored.look_up(lineup.spans) if layout.stored.dtypes else None
        self.blocks: list[Block | None] = [None] * len(self.places)
        self.weight = 1 + (self.num_rows > _LARGE_PLAN_ROWS)  # As how many open plans it counts.
        self.unwritten = len(self.batches.steps)

    def count_whole(self, num_rows: int) -> int:
        """Return how many batches have ended within the first rows."""
        return max(0, bisect_right(self.edges, num_rows) - 1)

    def ends_inside(self, nth: int) -> bool:
        """Whether a batch goes on in the next plan."""
        return self.edges[nth + 1] > self.num_rows


async def plans(
    job: Job, sizes: Sizes, session: Session, meter: Meter, *, hurries: bool = False
) -> AsyncGenerator[ReadPlan, None]:
    """If it `hurries`, the first batch does not wait while a long round is worked out."""
    order, timeline, world_size = job.order, job.timeline, job.ranks.world_size
    shards, step = Shards(job.rows.corpora), timeline.next_step(job.first_step)
    waiting: Lineup | None = None
    plan_rows = min(sizes.plan_rows, max(_FIRST_PLAN_ROWS, job.batch_size))
    most_rows = _MOST_EPOCHS_PER_PLAN * len(job.rows)
    if job.balancing:  # It works through the rows of all ranks, so every round is long.
        most_rows = min(most_rows, MOST_DEALT_ROWS)
    else:
        hurries &= min(order.round_rows, len(job.rows)) > _LONG_ROUND_ROWS * world_size
    next_plan = meter.working("plan")(partial(_next_plan, job, sizes, shards))

    while waiting or job.has(step):
        with meter.working("plan"):
            start = int(waiting.positions[0]) if waiting else timeline.position(step)
            wanted = min(plan_rows * world_size, most_rows)
            stop = order.round_stop(start + max(0, wanted - order.round_rows))
            if hurries:
                stop = min(stop, start + job.batch_size * world_size)
            while job.has(step) and (position := timeline.position(step)) < stop:
                count = -(-(stop - position) // job.step_rows)
                later = await _line_up(job, session, step, count)
                waiting = waiting.joined(later) if waiting else later
                step = timeline.next_step(int(later.batches.steps[-1]) + 1)
                del later
            assert waiting is not None
            # Balanced steps are in no order of position, so they are planned whole.
            cut = len(waiting.positions) if job.balancing else waiting.positions.searchsorted(stop)
            taken, waiting = waiting.split(int(cut))
            left, is_whole = [taken] if len(taken.batches.steps) else [], True
            # A copy, or it would keep the whole round's tables alive.
            waiting = deepcopy(waiting) if len(waiting.positions) else None
            del taken
            plan_rows, hurries = min(2 * plan_rows, sizes.plan_rows), False
        while left:
            yield await in_thread(partial(next_plan, left, is_whole), name="plan")
            is_whole = False


async def _line_up(job: Job, session: Session, step: int, most_steps: int) -> Lineup:
    steps, ends_step, positions = job.undelivered(*await dealt(job, session, step, most_steps))
    is_real = positions != NO_POSITION
    rows = await in_thread(partial(job.order.rows_at, positions[is_real]), name="plan")
    spans, layout = await job.rows.spans(session, rows), job.rows.layout
    spans = shifted(spans, job.rows, job.order, job.seed, positions[is_real])
    none = np.empty((len(steps), 0), np.int64)
    corpus, widths = none, np.full(len(steps), layout.widest)
    if layout.source_numbers is not None:
        corpus = np.full_like(positions, -1)  # For rows that are filler, or absent.
        corpus[is_real] = spans.corpus[spans.edges[:-1]]
    if layout.width_varies:
        columns = np.ones_like(positions)
        columns[is_real] = spans.columns(layout.lines)
        widths = -(-columns.max(axis=1) // layout.multiple_of) * layout.multiple_of
    edges = np.r_[0, np.cumsum(is_real.sum(axis=1))]
    batches = Batches(steps, ends_step, widths, positions if job.user_stages else none, corpus)
    return Lineup(positions[is_real], spans, batches, edges)


def _next_plan(
    job: Job, sizes: Sizes, shards: Shards, left: list[Lineup], is_whole: bool
) -> ReadPlan:
    """Take a whole lineup off a stack if memory can hold its blocks, or else its first part.

    Parts have small reads, and leave room to fetch the next.
    """
    lineup, spare = left.pop(), _SPARE_READING if job.balancing else 0.0
    cover = shards.cover(lineup.spans, _neighbours(job, lineup), spare) if is_whole else None
    if cover is None or cover.places[:, 3].sum() > sizes.block_tokens:
        while len(lineup.positions) > 1 and lineup.spans.lengths.sum() > sizes.block_tokens // 2:
            lineup, later = lineup.split(len(lineup.positions) // 2)
            left.append(later)
        cover = shards.cover(lineup.spans, None)
    return ReadPlan(lineup, cover, job.rows.layout)


def _neighbours(job: Job, lineup: Lineup) -> Indices | None:
    """Number the rows that lie together alike: those of a lane, or without lanes of a batch."""
    if job.balancing:
        return None
    if not job.order.lanes:
        return lineup.edges.searchsorted(np.arange(len(lineup.positions)), "right")
    return lineup.positions % job.order.lanes if job.order.round_rows > 1 else None
