"""Wires the stages together on a private thread, and gives their batches to the training loop."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from streamtok.batch import HostBatch
from streamtok.concurrency import Budget, Failure, LoopThread, OwnThreads, map_in_order, root_cause
from streamtok.engine.batching import Cutter, Parcel, assemble
from streamtok.engine.fetch import PIECES_AT_ONCE, fetch
from streamtok.engine.handoff import Handoff
from streamtok.engine.job import Job
from streamtok.engine.plan import Schedule, plan_stage
from streamtok.engine.pool import Pool
from streamtok.engine.stats import Meter
from streamtok.engine.user_stages import run_stages
from streamtok.outputs import NumpyArrays, Output
from streamtok.storage import Session

# The pool is what holds fetching back. This only bounds the bookkeeping.
_ARRIVALS_WAITING = 256


class _Ready(NamedTuple):
    batches: deque[tuple[int, Any]]
    """Steps and their host batches or, if they were transferred, their sizes and device batches."""
    on_taken: Callable[[], None]


class Engine:
    """Delivers one job's batches in order. It starts at once, and stays ahead of `take`."""

    def __init__(self, job: Job, output: Output, meter: Meter) -> None:
        self.job = job
        self._sizes = job.sizes()
        self._output = output
        self._meter = meter
        self._transfers = output.transfers and job.buffering.device_prefetch > 0
        self._prefetch = Budget(self._sizes.prefetch)
        self._pool: Pool | None = None
        self._queues: dict[str, MemoryObjectReceiveStream[Any]] = {}
        self._handoff: Handoff[_Ready | Failure] = Handoff()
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
        if not self._handoff.items:
            raise RuntimeError("The pipeline's thread has stopped, as it does at exit.")
        ready = self._handoff.items[0]
        if isinstance(ready, Failure):
            self._handoff.items.popleft()
            raise ready.error
        step, batch = ready.batches.popleft()
        if not ready.batches:
            self._handoff.items.popleft()
            self.thread.call_soon(ready.on_taken)
        num_tokens, prepared = batch if self._transfers else self._prepare(batch)
        batch = self._output.hand_over(prepared)
        self._meter.batches += 1
        self._meter.tokens += num_tokens
        return step, batch

    def stop(self) -> None:
        """Let go of everything, without waiting. Safe from any thread and from a finalizer."""
        if not self.thread.is_inherited:
            self.thread.stop()
            self._handoff.close()

    def queue_depths(self) -> dict[str, int]:
        waiting = [item for item in list(self._handoff.items) if not isinstance(item, Failure)]
        queues = list(self._queues.items())
        depths = {name: stream.statistics().current_buffer_used for name, stream in queues}
        return depths | {"ready": sum(len(ready.batches) for ready in waiting)}

    def pool_bytes(self) -> int:
        pool = self._pool
        return 0 if pool is None else pool.used_bytes

    def _prepare(self, batch: HostBatch) -> tuple[int, Any]:
        prepared = self._output.prepare(batch)
        return batch.num_tokens, prepared

    # The private thread's side

    async def _main(self) -> None:
        try:
            async with Session(self._meter.traffic) as session:
                await self._run(session)
        except Exception as error:
            self._handoff.put(Failure(root_cause(error)))
        finally:
            if self._pool is not None:
                # Now, rather than when the frames of cancelled tasks are collected.
                self._pool.channels.clear()
            self._pool, self._queues = None, {}
            self._handoff.close()

    async def _run(self, session: Session) -> None:
        job, sizes, meter = self.job, self._sizes, self._meter
        self._pool = pool = Pool(sizes.pool_tokens, sizes.pool_dtype, job.rows.channels)
        with _Wiring() as wiring:
            async with anyio.create_task_group() as tasks:
                outbox, pieces = wiring.stream(PIECES_AT_ONCE)
                schedule, planned = Schedule(job, sizes.plan_rows), Budget(sizes.planned_rows)
                tasks.start_soon(plan_stage, job, schedule, pool, planned, session, meter, outbox)

                work = partial(fetch, job.rows.corpora, pool, session, meter)
                arrivals = wiring.map(tasks, work, pieces, PIECES_AT_ONCE, _ARRIVALS_WAITING)
                self._queues = {"fetch": pieces, "batch": arrivals}

                outbox, hops = wiring.stream(1)
                cutter = Cutter(pool, planned, self._prefetch, sizes.hop_batches, outbox)
                tasks.start_soon(cutter.run, arrivals)
                batchers = OwnThreads(job.rows.workers, name="streamtok-batch")
                wiring.callback(batchers.close)
                batch = partial(assemble, job, pool, meter, batchers)
                parcels = wiring.map(tasks, batch, hops, job.rows.workers, 1)

                if job.stages:
                    workers = job.buffering.stage_workers
                    threads = anyio.CapacityLimiter(workers)
                    staged = partial(run_stages, job, NumpyArrays(), meter, threads)
                    parcels = wiring.map(tasks, staged, parcels, workers, 1, isolated=True)

                await self._deliver(parcels)
                tasks.cancel_scope.cancel()

    async def _deliver(self, parcels: MemoryObjectReceiveStream[Parcel | Failure]) -> None:
        on_device = Budget(self.job.buffering.device_prefetch)

        def release_one() -> None:
            on_device.release(1)
            self._prefetch.release(1)

        # One thread, because a device and a stream are current per thread. It starts on first use.
        with ThreadPoolExecutor(1, "streamtok-transfer") as executor:
            async for parcel in parcels:
                if isinstance(parcel, Failure):
                    self._handoff.put(parcel)
                    return
                batches = deque(zip(parcel.steps, parcel.batches, strict=True))
                if not self._transfers:
                    release = partial(self._prefetch.release, len(batches))
                    self._handoff.put(_Ready(batches, release))
                    continue
                for step, batch in batches:
                    await on_device.acquire(1)
                    with self._meter.working("transfer"):
                        prepared = await asyncio.wrap_future(executor.submit(self._prepare, batch))
                    self._handoff.put(_Ready(deque([(step, prepared)]), release_one))


class _Wiring(ExitStack):
    """Makes the streams between stages, and closes them even if a stage never started."""

    def stream(
        self, size: int
    ) -> tuple[MemoryObjectSendStream[Any], MemoryObjectReceiveStream[Any]]:
        outbox, inbox = anyio.create_memory_object_stream[Any](size)
        return self.enter_context(outbox), self.enter_context(inbox)

    def map(
        self,
        tasks: TaskGroup,
        work: Callable[[Any], Awaitable[Any]],
        inbox: MemoryObjectReceiveStream[Any],
        ahead: int,
        size: int,
        *,
        isolated: bool = False,
    ) -> MemoryObjectReceiveStream[Any]:
        outbox, results = self.stream(size)
        tasks.start_soon(partial(map_in_order, work, inbox, outbox, ahead=ahead, isolated=isolated))
        return results
