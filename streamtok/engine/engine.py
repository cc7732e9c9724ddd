"""Joins the stages on a private thread, and gives their batches to the training loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from streamtok.batch import HostBatch
from streamtok.concurrency import Ahead, Budget, LoopThread, root_cause
from streamtok.engine.batches import WORKERS, Batcher, Parcel, record_parcels
from streamtok.engine.blocks import GROUPS_AT_ONCE, Arrival, Fetcher
from streamtok.engine.handoff import Handoff
from streamtok.engine.job import Job
from streamtok.engine.plan import plans
from streamtok.engine.stats import Meter
from streamtok.engine.user_stages import staged_parcels
from streamtok.outputs import Output
from streamtok.rows.records import Records
from streamtok.storage import Session


class _Ready(NamedTuple):
    batches: deque[tuple[int, Any]]
    """Steps, each with a host batch or with what `_prepare` has already made of one."""
    on_taken: Callable[[], None]


class Engine:
    """Delivers one job's batches in order. It starts at once, and stays ahead of `take`."""

    def __init__(self, job: Job, output: Output, meter: Meter) -> None:
        self.job, self._output, self._meter = job, output, meter
        self._compact = output.prepares_on == "transfer" and not job.stages
        self._sizes = job.sizes(compact=self._compact)
        self._prefetch = Budget(self._sizes.prefetch)
        self._held = Budget(0)
        self._arrivals: Ahead[Arrival] | None = None
        self._handoff: Handoff[_Ready | BaseException] = Handoff()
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
            self.thread.call_soon(ready.on_taken)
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
        waiting = [item for item in list(self._handoff.items) if isinstance(item, _Ready)]
        depths = {"ready": sum(len(ready.batches) for ready in waiting)}
        if (arrivals := self._arrivals) is not None:
            depths |= {"fetch": arrivals.num_running, "batch": arrivals.num_done}
        return depths

    def pool_bytes(self) -> int:
        return self._held.used and self._held.used * self.job.token_bytes

    def _prepare(self, batch: HostBatch) -> tuple[int, Any]:
        return batch.num_tokens, self._output.prepare(batch)

    # The private thread's side

    async def _main(self) -> None:
        try:
            async with Session(self._meter.traffic) as session, anyio.create_task_group() as tasks:
                try:
                    await self._deliver(self._parcels(session, tasks))
                except BaseException as error:
                    await anyio.lowlevel.checkpoint_if_cancelled()
                    self._handoff.put(error)
                tasks.cancel_scope.cancel()
        except Exception as error:
            self._handoff.put(root_cause(error))
        finally:
            self._held, self._arrivals = Budget(0), None
            self._handoff.close()

    def _parcels(self, session: Session, tasks: TaskGroup) -> Ahead[Parcel]:
        job, sizes, meter = self.job, self._sizes, self._meter
        if isinstance(job.rows, Records):
            batches = record_parcels(job, job.rows, self._prefetch, meter)
            parcels = Ahead(tasks, batches, job.rows.threads + 1)
        else:
            fetcher = Fetcher(job, sizes.block_tokens, session, meter)
            groups = fetcher.groups(plans(job, sizes, session, meter, hurries=True), tasks)
            self._held, self._arrivals = fetcher.held, Ahead(tasks, groups, GROUPS_AT_ONCE)
            finishes = self._output.prepares_on == "worker" and not job.stages
            finish = self._prepare if finishes else None
            batcher = Batcher(job, fetcher, self._prefetch, meter, finish, compact=self._compact)
            parcels = Ahead(tasks, batcher.parcels(self._arrivals), WORKERS)
        if job.stages:
            parcels = Ahead(tasks, staged_parcels(job, parcels, meter), job.buffering.stage_workers)
        return parcels

    async def _deliver(self, parcels: AsyncIterable[Parcel]) -> None:
        on_device = Budget(self.job.buffering.device_prefetch)
        transfers = self._output.prepares_on == "transfer" and on_device.total > 0

        def release_one() -> None:
            on_device.release(1)
            self._prefetch.release(1)

        # One thread, because a device and a stream are current per thread. It starts on first use.
        with ThreadPoolExecutor(1, "streamtok-transfer") as executor:
            async for parcel in parcels:
                batches = deque(zip(parcel.steps, parcel.batches, strict=True))
                parcel.batches.clear()  # So that each is free as soon as the loop drops it.
                while transfers and batches:
                    await on_device.acquire(1)
                    step, batch = batches.popleft()
                    with self._meter.working("transfer"):
                        batch = await asyncio.wrap_future(executor.submit(self._prepare, batch))
                    self._handoff.put(_Ready(deque([(step, batch)]), release_one))
                if batches:
                    self._handoff.put(
                        _Ready(batches, partial(self._prefetch.release, len(batches)))
                    )
                if parcel.error is not None:
                    raise parcel.error
