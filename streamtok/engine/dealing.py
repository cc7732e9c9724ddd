"""Which rows of a step a rank gets. To balance them it looks up their lengths, and no token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.engine.job import Job
from streamtok.order import NO_POSITION, Indices, balancing
from streamtok.rows import Spans
from streamtok.storage import Session

MOST_DEALT_ROWS = 16_384
"""How many rows of all ranks to look up at once, if a step has fewer."""
_SHORT_ROW_COLUMNS = 16_384
_BATCHES_TO_SORT_ALONE = 32


class Hands(NamedTuple):
    """Every rank's rows in some steps. But for `steps`, each is `[ranks, batches, batch size]`."""

    steps: Indices
    positions: Indices
    columns: Indices
    costs: Indices
    is_free: NDArray[np.bool_]
    """Whether there is a row, and its documents' lengths are known."""


async def dealt(job: Job, session: Session, step: int, most_steps: int) -> tuple[Indices, Indices]:
    """Like `Job.share`, with the rows where the job's balancing puts them."""
    if not job.balancing:
        return await in_thread(partial(job.share, step, most_steps), name="plan")
    hands = await look_up(job, session, step, most_steps)
    hands = await in_thread(partial(balanced, job, hands), name="plan")
    return hands.steps, hands.positions[job.ranks.rank].copy()


async def look_up(job: Job, session: Session, step: int, most_steps: int) -> Hands:
    """Return the hands before balancing, in at least one step."""
    most_steps = min(most_steps, max(1, MOST_DEALT_ROWS // job.step_rows))

    def rows_of_steps() -> tuple[Indices, Indices, Indices]:
        steps, positions = job.share(step, most_steps, every_rank=True)
        return steps, positions, job.order.rows_at(positions[positions != NO_POSITION])

    def measured(spans: Spans) -> Hands:
        is_real = positions != NO_POSITION
        columns, costs, is_free = np.zeros_like(positions), np.zeros_like(positions), is_real.copy()
        columns[is_real] = spans.columns(job.rows.layout.lines)
        costs[is_real] = np.add.reduceat(balancing.cost_of(spans.lengths - 1), spans.edges[:-1])
        is_known = np.array([part.rows.balancing is not None for part in job.rows.parts])
        is_free[is_real] = is_known[spans.corpus[spans.edges[:-1]]]
        return Hands(steps, positions, columns, costs, is_free)

    steps, positions, rows = await in_thread(rows_of_steps, name="plan")
    return await in_thread(partial(measured, await job.rows.spans(session, rows)), name="plan")


def balanced(job: Job, hands: Hands) -> Hands:
    steps, *tables = hands
    moved: list[NDArray[Any]] = [table.copy() for table in tables]
    deal, sizes = _deal_for(job), hands.costs if job.balancing == "cost" else hands.columns
    for first in range(0, len(steps), job.accumulation):
        step = np.s_[:, first : first + job.accumulation]
        if job.spares_short_steps and (hands.positions[step] != NO_POSITION).sum() < job.step_rows:
            continue
        origins = deal(sizes[step], hands.is_free[step])
        for table in moved:
            table[step] = table[step].take(origins)
    return Hands(steps, *moved)


def _deal_for(job: Job) -> Callable[[Indices, NDArray[np.bool_]], Indices]:
    """Choose by the step's shape, and never by the storage, which may differ among ranks.

    A row that changes rank is read by itself, and with checksums that takes in about 4 KiB more.
    So short rows move only where they must.
    """
    if job.balancing == "cost":
        is_short = job.rows.layout.columns <= _SHORT_ROW_COLUMNS
        return balancing.by_cost_with_few_moves if is_short else balancing.by_cost
    has_enough = job.accumulation >= _BATCHES_TO_SORT_ALONE
    return balancing.by_length_with_no_moves if has_enough else balancing.by_length
