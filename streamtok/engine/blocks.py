"""The fetch stage: loads the plans' blocks, in the order of need and within one limit.

A block is a view of its file where the format allows, and otherwise a copy.
"""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import anyio
import numpy as np

from streamtok.concurrency.handoff import Credits
from streamtok.concurrency.threads import Work, map_concurrently
from streamtok.core import Block, Values, type_of
from streamtok.engine.job import Job
from streamtok.engine.plan import ReadPlan
from streamtok.engine.stats import Meter
from streamtok.errors import StorageError
from streamtok.formats.shard import CACHE, InPlace
from streamtok.order import Indices
from streamtok.space.boundaries import starts_between
from streamtok.space.tokens import TokenSpace
from streamtok.storage import Read, Session, with_session
from streamtok.subsets.stitched import fetched_from

LOADS_AT_ONCE = 16
_PLANS_AT_ONCE = 4
_HEAD_START_S = 0.004
_FIRST_LOAD_TOKENS = 512 << 10
_MOST_LOAD_TOKENS = 16 << 20
_MOST_LOAD_BLOCKS = 256
_TABLES_AT_ONCE = 16

Arrival: TypeAlias = tuple[ReadPlan, int]
"""A plan, and how many of its rows now have all their blocks."""


class Fetcher:
    def __init__(self, job: Job, held: Credits, session: Session, meter: Meter) -> None:
        self._job, self._held, self._session, self._meter = job, held, session, meter
        # The limit on tokens leaves out the plans' own tables, and plans over a small corpus.
        self._open_plans = Credits(_PLANS_AT_ONCE)
        self._counting = threading.Lock()
        self._corpora = [*map(fetched_from, job.rows.corpora)]
        self._finds_documents = [rule.finds_documents for rule in job.rows.layout.labellings]
        self._loaded_tokens = 0

    async def loads(self, plans: AsyncIterator[ReadPlan]) -> AsyncGenerator[Work[Arrival], None]:
        async def arrive(plan: ReadPlan, numbers: range, ready_rows: int) -> Arrival:
            await self._load(plan, numbers, self._session)
            return plan, ready_rows

        async for plan in plans:
            is_first = self._loaded_tokens == 0 and len(plan.batches.steps) == 1
            await self._open_plans.acquire_async(plan.weight)
            for numbers, num_tokens, ready_rows in self._cut_into_loads(plan):
                await self._held.acquire_async(num_tokens)
                yield partial(arrive, plan, numbers, ready_rows)
            del plan
            if is_first:
                # Planning would take the GIL from the first batch. A slow read is not waited for.
                with anyio.move_on_after(_HEAD_START_S):
                    await self._open_plans.wait_for(_PLANS_AT_ONCE)
            await self._open_plans.wait_for(1)

    def count_written(self, plan: ReadPlan, num_batches: int) -> None:
        """Let go of a plan's blocks once all its batches are written. Safe from any thread."""
        with self._counting:
            plan.unwritten -= num_batches
            if not plan.unwritten:
                plan.blocks.clear()
                self._held.release(int(plan.places[:, 3].sum()))
                self._open_plans.release(plan.weight)

    def _cut_into_loads(self, plan: ReadPlan) -> Iterator[tuple[range, int, int]]:
        edges, count = np.r_[0, np.cumsum(plan.places[:, 3])], len(plan.places)
        first_rows, start = np.r_[plan.places[:, 4], plan.num_rows], 0
        while True:
            # They start small, so that the first batches are early, and grow to need fewer hops.
            size = max(self._loaded_tokens // 4, _FIRST_LOAD_TOKENS)
            if self._loaded_tokens == 0:
                size = edges[min(count, first_rows.searchsorted(self._job.batch_size))]
            size = max(1, min(size, _MOST_LOAD_TOKENS, self._held.total // 8))
            filled = int(edges.searchsorted(edges[start] + size))
            stop = min(filled, start + _MOST_LOAD_BLOCKS, count)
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
        wanted = [
            _Wanted(self._corpora[corpus], shard, start, length, self._finds_documents[corpus])
            for corpus, shard, start, length, _ in plan.places[numbers].tolist()
        ]
        with self._meter.working("fetch"):
            await _fetch(session, wanted, copies=copies)
        for number, block in zip(numbers, wanted, strict=True):
            plan.blocks[number] = block.finished()


class _Wanted:
    """A block to be, and what has been found of it so far."""

    tokens: Values
    mask: Values | None = None
    in_place: InPlace | None = None
    starts: Indices | None = None

    def __init__(
        self, corpus: TokenSpace, shard: int, start: int, length: int, finds_documents: bool
    ) -> None:
        self.shard, self.start, self.stop = corpus.shards[shard], start, start + length
        self.finds_documents = finds_documents
        first = corpus.shard_starts[shard] + start
        self.muted = corpus.muted_between(first, first + length)

    async def copying_reads(self, session: Session) -> list[Read]:
        shard, length = self.shard, self.stop - self.start
        self.tokens, self.in_place = Values(np.empty(length, shard.dtype)), None
        reads = [*await shard.token_reads(session, self.start, self.tokens.data)]
        if shard.has_mask or self.muted:
            self.mask = Values(np.empty(length, np.uint8))
            reads += await shard.mask_reads(session, self.start, self.mask.data)
        return reads

    def finished(self) -> Block:
        for run in self.muted:
            assert self.mask is not None
            self.mask.data[run] = 0
        kind, samples = type_of(self.shard.dtype), self.in_place and self.in_place.samples
        return Block(kind, self.stop - self.start, self.tokens, self.mask, self.starts, samples)


async def _fetch(session: Session, wanted: list[_Wanted], *, copies: bool) -> None:
    # Tasks cost more than a local shard takes to answer, so only remote ones get them.
    is_remote = any(block.shard.is_remote for block in wanted)
    each = partial(map_concurrently, at_once=_TABLES_AT_ONCE if is_remote else 1)
    reads: list[Read] = []

    async def locate(block: _Wanted) -> None:
        # Only a copy can be searched for where documents start, or have its mask changed.
        if not (copies or block.muted or (block.finds_documents and block.shard.finds_starts)):
            block.in_place = await block.shard.in_place(session, block.start, block.stop)
        if block.in_place is None:
            reads.extend(await block.copying_reads(session))

    async def read_index(block: _Wanted) -> None:
        block.starts = await starts_between(block.shard, session, block.start, block.stop)

    async def search_copy(block: _Wanted) -> None:
        block.starts = await block.shard.document_starts(session, block.start, block.tokens.data)

    await each(locate, wanted)
    works: list[Work[Any]] = []
    if viewed := [block for block in wanted if block.in_place]:
        works.append(partial(_view, session, viewed))
    if reads:
        works.append(partial(session.fill, reads))
    labelled = [block for block in wanted if block.finds_documents]
    if indexed := [block for block in labelled if block.shard.documents is not None]:
        works.append(partial(each, read_index, indexed))
    await map_concurrently(lambda work: work(), works, at_once=len(works))
    await each(search_copy, [block for block in labelled if block.shard.finds_starts])


async def _view(session: Session, blocks: list[_Wanted]) -> None:
    places = [block.in_place for block in blocks if block.in_place]
    stored = [part for place in places for part in (place.tokens, place.mask) if part]
    try:
        views = await session.view([part[:3] for part in stored])
    except StorageError:
        if not any(part.file.store is CACHE for part in stored):
            raise
        # A cached file may be gone or cut short. Copying from it builds it again.
        for block in blocks:
            await session.fill(await block.copying_reads(session))
        return
    values = (Values(view, *part[3:]) for view, part in zip(views, stored, strict=True))
    for block, place in zip(blocks, places, strict=True):
        block.tokens, block.mask = next(values), place.mask and next(values)
