"""The batch stage: cuts fetched rows into batches, many to a thread hop, and frees the pool."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from streamtok.concurrency import Budget, Failure, OwnThreads, in_thread
from streamtok.engine.fetch import Arrival, BadRow
from streamtok.engine.job import Job
from streamtok.engine.plan import Plan
from streamtok.engine.pool import Lease, Pool
from streamtok.engine.stats import Meter
from streamtok.order import Indices
from streamtok.rows import Cuts, Fetched


@dataclass(frozen=True)
class Hop:
    """The rows of some whole batches."""

    steps: list[int]
    edges: list[int]
    positions: Indices
    parts: list[Fetched]
    """Several only for a batch whose rows come from more than one plan."""
    lease: Lease


@dataclass(frozen=True)
class Parcel:
    """Consecutive batches on their way to the training loop."""

    steps: list[int]
    batches: list[Any]
    positions: Indices


class Cutter:
    """Turns arrivals into hops as soon as whole batches are there and the prefetch limit allows."""

    def __init__(
        self,
        pool: Pool,
        planned: Budget,
        prefetch: Budget,
        hop_batches: int,
        outbox: MemoryObjectSendStream[Hop | Failure],
    ) -> None:
        self._pool = pool
        self._planned = planned
        self._prefetch = prefetch
        self._hop_batches = hop_batches
        self._outbox = outbox
        # Starting small makes the first batch early.
        self._next_hop_batches = 1
        self._row = self._batch = 0
        self._carried: list[tuple[Indices, Fetched]] = []

    async def run(self, inbox: MemoryObjectReceiveStream[Arrival | Failure]) -> None:
        bad_row: BadRow | None = None
        waiting: tuple[Plan, int] | None = None
        with self._outbox:
            async for arrival in inbox:
                if isinstance(arrival, Failure):
                    if waiting is not None:
                        await self._cut(*waiting)
                    await self._outbox.send(arrival)
                    return
                piece = arrival.piece
                if arrival.bad_row and (bad_row is None or arrival.bad_row.row < bad_row.row):
                    bad_row = arrival.bad_row
                if bad_row is not None and bad_row.row < piece.ready_rows:
                    await self._cut(piece.plan, bad_row.row)
                    await self._outbox.send(Failure(bad_row.error))
                    return
                waiting = (piece.plan, piece.ready_rows)
                # If the next piece is here already, its rows can share a hop with these.
                if piece.is_last or inbox.statistics().current_buffer_used == 0:
                    await self._cut(*waiting)
                    waiting = None
                if piece.is_last:
                    await self._carry_rest(piece.plan)
                    self._planned.release(piece.plan.weight(self._planned))

    async def _cut(self, plan: Plan, ready_rows: int) -> None:
        lineup = plan.lineup
        ready_batches = int(np.searchsorted(lineup.batch_stops, ready_rows, side="right"))
        while self._batch < ready_batches:
            count = 1 if self._carried else min(self._next_hop_batches, ready_batches - self._batch)
            self._next_hop_batches = min(2 * self._next_hop_batches, self._hop_batches)
            await self._prefetch.acquire(count)
            batches = slice(self._batch, self._batch + count)
            start, stop = self._row, int(lineup.batch_stops[batches.stop - 1])
            parts = [
                *self._carried,
                (lineup.positions[start:stop], plan.fetched.of_rows(start, stop)),
            ]
            positions = np.concatenate([positions for positions, _ in parts])
            edges = [0, *(lineup.batch_stops[batches] - stop + len(positions)).tolist()]
            lease = self._pool.lease(int(plan.needed_from[stop]))
            self._row, self._batch, self._carried = stop, batches.stop, []
            steps = lineup.steps[batches].tolist()
            await self._outbox.send(Hop(steps, edges, positions, [p for _, p in parts], lease))

    async def _carry_rest(self, plan: Plan) -> None:
        """Copy out the start of a batch that ends in a later plan, which may need all the pool."""
        start, stop = self._row, len(plan.fetched.rows)
        if start < stop:
            rest = await in_thread(
                partial(Fetched.concatenate, [plan.fetched.of_rows(start, stop)])
            )
            self._carried.append((plan.lineup.positions[start:], rest))
            self._pool.end(self._pool.lease(int(plan.needed_from[stop])))
        self._row = self._batch = 0


async def assemble(job: Job, pool: Pool, meter: Meter, threads: OwnThreads, hop: Hop) -> Parcel:
    def work() -> list[Any]:
        fetched = hop.parts[0] if len(hop.parts) == 1 else Fetched.concatenate(hop.parts)
        return job.rows.assemble(fetched, Cuts(hop.edges, job.batch_size if job.pads else None))

    with meter.working("batch"):
        batches = await threads.run(work)
    pool.end(hop.lease)
    return Parcel(hop.steps, batches, hop.positions)
