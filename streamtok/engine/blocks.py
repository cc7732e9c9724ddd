"""The fetch stage: loads the plans' blocks, in the order of need and within one limit."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np

from streamtok.concurrency import Budget, Work
from streamtok.engine.job import Job
from streamtok.engine.loading import Wanted, load
from streamtok.engine.plan import ReadPlan
from streamtok.engine.stats import Meter
from streamtok.storage import Session, with_session
from streamtok.subsets.stitched import fetched_from

LOADS_AT_ONCE = 16
_PLANS_AT_ONCE = 4
_LARGE_PLAN_ROWS = 32_768
_HEAD_START_S = 0.004
_FIRST_LOAD_TOKENS = 512 << 10
_MOST_LOAD_TOKENS = 16 << 20
_MOST_LOAD_BLOCKS = 256


class Arrival(NamedTuple):
    plan: ReadPlan
    ready_rows: int
    """How many of the plan's rows now have all their blocks."""
    let_go: Callable[[], None]
    """Frees the plan's blocks, from any thread, once all its rows are written."""


class Fetcher:
    def __init__(self, job: Job, most_tokens: int, session: Session, meter: Meter) -> None:
        self.held = Budget(most_tokens)
        self._job, self._session, self._meter = job, session, meter
        self._corpora = [*map(fetched_from, job.rows.corpora)]
        self._finds_documents = [rule.finds_documents for rule in job.rows.layout.labellings]
        self._loaded_tokens = 0

    async def loads(self, plans: AsyncIterator[ReadPlan]) -> AsyncGenerator[Work[Arrival], None]:
        # The limit on tokens leaves out the plans' own tables, and plans over a small corpus.
        open_plans, loop = Budget(_PLANS_AT_ONCE), asyncio.get_running_loop()

        async def arrive(numbers: range, arrival: Arrival) -> Arrival:
            await self._load(arrival.plan, numbers, self._session)
            return arrival

        def weight(plan: ReadPlan) -> int:
            return 1 + (plan.num_rows > _LARGE_PLAN_ROWS)

        def let_go(plan: ReadPlan) -> None:
            plan.blocks.clear()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self.held.release, int(plan.places[:, 3].sum()))
                loop.call_soon_threadsafe(open_plans.release, weight(plan))

        async for plan in plans:
            is_first = self._loaded_tokens == 0 and len(plan.batches.steps) == 1
            await open_plans.acquire(weight(plan))
            for numbers, num_tokens, ready_rows in self._cut_into_loads(plan):
                await self.held.acquire(num_tokens)
                yield partial(arrive, numbers, Arrival(plan, ready_rows, partial(let_go, plan)))
            del plan
            if is_first:
                # Planning would take the GIL from the first batch. A slow read is not waited for.
                with anyio.move_on_after(_HEAD_START_S):
                    await open_plans.wait_for(_PLANS_AT_ONCE)
            await open_plans.wait_for(1)

    def _cut_into_loads(self, plan: ReadPlan) -> Iterator[tuple[range, int, int]]:
        edges, count = np.r_[0, np.cumsum(plan.places[:, 3])], len(plan.places)
        first_rows, start = np.r_[plan.places[:, 4], plan.num_rows], 0
        while True:
            # They start small, so that the first batches are early, and grow to need fewer hops.
            size = max(self._loaded_tokens // 4, _FIRST_LOAD_TOKENS)
            if self._loaded_tokens == 0:
                size = edges[min(count, first_rows.searchsorted(self._job.batch_size))]
            size = max(1, min(size, _MOST_LOAD_TOKENS, self.held.total // 8))
            stop = min(
                int(edges.searchsorted(edges[start] + size)), start + _MOST_LOAD_BLOCKS, count
            )
            self._loaded_tokens += (num_tokens := int(edges[stop] - edges[start]))
            yield range(start, stop), num_tokens, int(first_rows[stop])
            if (start := stop) == count:
                return

    def read_again(self, plan: ReadPlan, numbers: Sequence[int]) -> None:
        """Replace blocks with copies, which says what became of a file or gets past the fault."""
        with_session(partial(self._load, plan, numbers, copies=True))

    async def _load(
        self, plan: ReadPlan, numbers: Sequence[int], session: Session, *, copies: bool = False
    ) -> None:
        wanted = [self._wanted(*place) for place in plan.places[numbers].tolist()]
        with self._meter.working("fetch"):
            blocks = await load(session, wanted, copies=copies)
        for number, block in zip(numbers, blocks, strict=True):
            plan.blocks[number] = block

    def _wanted(self, corpus: int, shard: int, start: int, length: int, _: int) -> Wanted:
        fetched = self._corpora[corpus]
        first = fetched.shard_starts[shard] + start
        muted = fetched.muted_between(first, first + length)
        return Wanted(fetched.shards[shard], start, length, self._finds_documents[corpus], muted)
