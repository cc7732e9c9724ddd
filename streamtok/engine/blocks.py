"""The fetch stage: loads the plans' blocks, in the order of need and within one limit."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import anyio
import numpy as np

from streamtok.concurrency import Budget, Work, map_concurrently
from streamtok.core import Block, Values, type_of
from streamtok.corpus.indexes import starts_between
from streamtok.corpus.selected import fetched_from
from streamtok.engine.job import Job
from streamtok.engine.plan import Plan
from streamtok.engine.stats import Meter
from streamtok.formats.shard import InPlace
from streamtok.order import Indices
from streamtok.storage import Read, Session, with_session

GROUPS_AT_ONCE = 16
_PLANS_AT_ONCE = 4
_LARGE_PLAN_ROWS = 32_768
_HEAD_START_S = 0.004
_FIRST_GROUP_TOKENS = 512 << 10
_MOST_GROUP_TOKENS = 16 << 20
_MOST_GROUP_BLOCKS = 256


class Arrival(NamedTuple):
    plan: Plan
    ready_rows: int
    """How many of the plan's rows now have all their blocks."""
    let_go: Callable[[], None]
    """Frees the plan's blocks, from any thread, once all its rows are written."""


class Fetcher:
    def __init__(self, job: Job, most_tokens: int, session: Session, meter: Meter) -> None:
        self.held = Budget(most_tokens)
        self._job, self._session, self._meter = job, session, meter
        self._corpora = [*map(fetched_from, job.rows.corpora)]
        self._finds_documents = [own.finds_documents for own in job.rows.layout.labellings]
        self._loaded_tokens = 0

    async def groups(self, plans: AsyncIterator[Plan]) -> AsyncGenerator[Work[Arrival], None]:
        # The limit on tokens leaves out the plans' own tables, and plans over a small corpus.
        open_plans, loop = Budget(_PLANS_AT_ONCE), asyncio.get_running_loop()

        async def arrive(numbers: range, arrival: Arrival) -> Arrival:
            await self._load(arrival.plan, numbers, self._session)
            return arrival

        def weight(plan: Plan) -> int:
            return 1 + (plan.num_rows > _LARGE_PLAN_ROWS)

        def let_go(plan: Plan) -> None:
            plan.blocks.clear()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self.held.release, int(plan.places[:, 3].sum()))
                loop.call_soon_threadsafe(open_plans.release, weight(plan))

        async for plan in plans:
            is_first = self._loaded_tokens == 0 and len(plan.batches.steps) == 1
            await open_plans.acquire(weight(plan))
            for numbers, num_tokens, ready_rows in self._grouped(plan):
                await self.held.acquire(num_tokens)
                yield partial(arrive, numbers, Arrival(plan, ready_rows, partial(let_go, plan)))
            del plan
            if is_first:
                # Planning would take the GIL from the first batch. A slow read is not waited for.
                with anyio.move_on_after(_HEAD_START_S):
                    await open_plans.wait_for(_PLANS_AT_ONCE)
            await open_plans.wait_for(1)

    def _grouped(self, plan: Plan) -> Iterator[tuple[range, int, int]]:
        edges, count = np.r_[0, np.cumsum(plan.places[:, 3])], len(plan.places)
        first_rows, start = np.r_[plan.places[:, 4], plan.num_rows], 0
        while True:
            # They start small, so that the first batches are early, and grow to need fewer hops.
            size = max(self._loaded_tokens // 4, _FIRST_GROUP_TOKENS)
            if self._loaded_tokens == 0:
                size = edges[min(count, first_rows.searchsorted(self._job.batch_size))]
            size = max(1, min(size, _MOST_GROUP_TOKENS, self.held.total // 8))
            stop = min(
                int(edges.searchsorted(edges[start] + size)), start + _MOST_GROUP_BLOCKS, count
            )
            self._loaded_tokens += (num_tokens := int(edges[stop] - edges[start]))
            yield range(start, stop), num_tokens, int(first_rows[stop])
            if (start := stop) == count:
                return

    def read_again(self, plan: Plan, numbers: Sequence[int]) -> None:
        """Replace maps with copies, which says what became of a file or gets past the fault."""
        shards = (self._corpora[c].shards[s] for c, s in plan.places[numbers, :2].tolist())
        local = [n for n, shard in zip(numbers, shards, strict=True) if "://" not in shard.url]
        with_session(partial(self._load, plan, local, copies=True))

    async def _load(
        self, plan: Plan, numbers: Sequence[int], session: Session, *, copies: bool = False
    ) -> None:
        """Make some blocks: views of their files if the format allows, and otherwise copies."""
        places = plan.places[numbers].tolist()
        shards = [self._corpora[place[0]].shards[place[1]] for place in places]
        reads: list[Read] = []
        copied: dict[int, tuple[Values, Values | None]] = {}
        starts: dict[int, Indices] = {}

        async def find(nth: int) -> InPlace | None:
            shard, (_, _, start, length, _) = shards[nth], places[nth]
            if not copies and (found := await shard.in_place(session, start, start + length)):
                return found
            tokens, mask = np.empty(length, shard.dtype), None
            reads.extend(await shard.token_reads(session, start, tokens))
            if shard.has_mask:
                mask = Values(np.empty(length, np.uint8))
                reads.extend(await shard.mask_reads(session, start, mask.data))
            copied[nth] = Values(tokens), mask
            return None

        async def find_starts(nth: int) -> None:
            _, _, start, length, _ = places[nth]
            starts[nth] = await starts_between(shards[nth], session, start, start + length)

        async def find_starts_in_copy(nth: int) -> None:
            tokens = copied[nth][0].data
            starts[nth] = await shards[nth].document_starts(session, places[nth][2], tokens)

        with self._meter.working("fetch"):
            # Tasks cost more than most shards take to answer, so only remote tables get them.
            at_once = 16 if any("://" in shard.url for shard in shards) else 1
            found = await map_concurrently(find, range(len(shards)), at_once=at_once)
            stored = [part for own in found if own for part in own[:2] if part]
            indexed = [
                nth
                for nth, shard in enumerate(shards)
                if shard.documents is not None and self._finds_documents[places[nth][0]]
            ]
            works: list[Work[Any]] = [partial(session.view, [part[:3] for part in stored])]
            works += [partial(session.fill, reads)] * bool(reads)
            works += [partial(map_concurrently, find_starts, indexed, at_once=at_once)] * bool(
                indexed
            )
            views, *_ = await map_concurrently(lambda work: work(), works, at_once=len(works))
            stitched = [
                nth
                for nth in copied
                if shards[nth].finds_starts and self._finds_documents[places[nth][0]]
            ]
            await map_concurrently(find_starts_in_copy, stitched, at_once=at_once)
        values = (Values(view, *part[3:]) for view, part in zip(views, stored, strict=True))
        for nth, own in enumerate(found):
            tokens, mask = (next(values), own.mask and next(values)) if own else copied[nth]
            kind, length, samples = type_of(shards[nth].dtype), places[nth][3], own and own.samples
            plan.blocks[numbers[nth]] = Block(kind, length, tokens, mask, starts.get(nth), samples)
