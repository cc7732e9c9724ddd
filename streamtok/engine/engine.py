"""Joins the stages on a private thread, and gives their batches to the training loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamtok.batch import HostBatch
from streamtok.concurrency import (
    Ahead,
    Budget,
    Credits,
    Handoff,
    LoopThread,
    root_cause,
    work_in_order,
)
from streamtok.engine.batches import WORKERS, Batcher, Parcel, record_works
from streamtok.engine.blocks import GROUPS_AT_ONCE, Arrival, Fetcher
from streamtok.engine.job import Job
from streamtok.engine.plan import plans
from streamtok.engine.stats import Meter
from streamtok.engine.user_stages import staged_parcels
from streamtok.outputs import Output
from streamtok.rows.records import Records
from streamtok.storage import Session


class Engine:
    """Delivers one job's batches in order. It starts at once, and stays ahead of `take`."""

    def __init__(self, job: Job, output: Output, meter: Meter) -> None:
        self.job, self._output, self._meter = job, output, meter
        self._compact = output.prepares_on == "transfer" and not job.stages
        self._sizes = job.sizes(compact=self._compact)
        self._prefetch = Credits(self._sizes.prefetch)
        self._held = Budget(0)
        self._loading: Ahead[Arrival] | None = None
        self._arrivals: Handoff[Arrival] = Handoff()
        self._handoff: Handoff[Parcel] = Handoff()
        self.thread = LoopThread(self._main, name="streamtok")
        self.thread.start()

    # The training loop's side

    @property
    def is_ready(self) -> bool:
        return bool(self._handoff.items) or self._handoff.is_closed

    def wait(self) -> None:
        with self._meter.waiting():
            self._handoff.wait()

    async def wait_async(self) -> None:
        with self._meter.waiting():
            await self._handoff.wait_async()

    def take(self) -> tuple[int, Any]:
        """Return the next step and its batch, once `is_ready`, or raise what stopped it."""
        items, meter = self._handoff.items, self._meter
        if not items:
            raise RuntimeError("The pipeline's thread has stopped, as it does at exit.")
        ready = items[0]
        if isinstance(ready, BaseException):
            items.popleft()
            raise ready
        step, batch = ready.batches.popleft()
        if not ready.batches:
            items.popleft()
            ready.on_taken()
        num_tokens, prepared = batch if type(batch) is tuple else self._prepare(batch)
        batch = self._output.hand_over(prepared)
        meter.batches += 1
        meter.tokens += num_tokens
        return step, batch

    def stop(self) -> None:
        """Let go of everything, without waiting. Safe from any thread and from a finalizer."""
        if not self.thread.is_inherited:
            self.thread.stop()
            self._handoff.close()

    def queue_depths(self) -> dict[str, int]:
        waiting = [item for item in list(self._handoff.items) if isinstance(item, Parcel)]
        ready, loading = sum(len(parcel.batches) for parcel in waiting), self._loading
        fetching = 0 if loading is None else len(loading)
        return {"fetch": fetching, "batch": len(self._arrivals.items), "ready": ready}

    def pool_bytes(self) -> int:
        return self._held.used and self._held.used * self.job.token_bytes

    def _prepare(self, batch: HostBatch) -> tuple[int, Any]:
        return batch.num_tokens, self._output.prepare(batch)

    # The private thread's side

    async def _main(self) -> None:
        try:
            async with Session(self._meter.traffic) as session, anyio.create_task_group() as tasks:
                await self._run(session, tasks)
                tasks.cancel_scope.cancel()
        except Exception as error:
            self._handoff.put(root_cause(error))
        finally:
            self._held, self._loading = Budget(0), None
            self._arrivals.items.clear()
            for queue in self._prefetch, self._arrivals, self._handoff:
                queue.close()

    async def _run(self, session: Session, tasks: TaskGroup) -> None:
        job, sizes, meter = self.job, self._sizes, self._meter
        if isinstance(job.rows, Records):
            works = record_works(job, job.rows, self._prefetch, meter)
            workers = max(1, min(job.rows.threads, sizes.prefetch))
        else:
            fetcher = Fetcher(job, sizes.block_tokens, session, meter)
            groups = fetcher.groups(plans(job, sizes, session, meter, hurries=True))
            self._held, self._loading = fetcher.held, Ahead(tasks, groups, GROUPS_AT_ONCE)
            tasks.start_soon(self._arrivals.fill, self._loading)
            prepares = self._output.prepares_on == "worker" and not job.stages
            prepare = self._prepare if prepares else None
            batcher = Batcher(job, fetcher, self._prefetch, meter, prepare, compact=self._compact)
            works, workers = batcher.works(self._arrivals), WORKERS

        transfers = self._output.prepares_on == "transfer" and job.buffering.device_prefetch > 0
        if not (job.stages or transfers):
            return await work_in_order(works, workers, self._handoff)
        made: Handoff[Parcel] = Handoff()
        tasks.start_soon(work_in_order, works, workers, made)
        parcels: AsyncIterable[Parcel] = made
        if job.stages:
            parcels = Ahead(tasks, staged_parcels(job, made, meter), job.buffering.stage_workers)
        # One thread, because a device and a stream are current per thread. It starts on first use.
        with ThreadPoolExecutor(1, "streamtok-transfer") as executor:
            return await self._handoff.fill(self._sent(parcels, executor) if transfers else parcels)

    async def _sent(
        self, parcels: AsyncIterable[Parcel], executor: Executor
    ) -> AsyncIterator[Parcel]:
        on_device = Budget(self.job.buffering.device_prefetch)

        def on_taken() -> None:
            self.thread.call_soon(partial(on_device.release, 1))
            self._prefetch.release(1)

        async for parcel in parcels:
            while parcel.batches:
                await on_device.acquire(1)
                step, batch = parcel.batches.popleft()
                with self._meter.working("transfer"):
                    batch = await asyncio.wrap_future(executor.submit(self._prepare, batch))
                yield Parcel(deque([(step, batch)]), on_taken, parcel.positions)
