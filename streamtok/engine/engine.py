"""Joins the stages on a private thread, and gives their batches to the training loop."""

from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamtok.concurrency.handoff import Credits, Empty, Handoff, await_in_order, work_in_order
from streamtok.concurrency.threads import LoopThread, in_thread, root_cause
from streamtok.engine.batches import WORKERS, Batcher, Parcel, record_works
from streamtok.engine.blocks import LOADS_AT_ONCE, Arrival, Fetcher
from streamtok.engine.groups import Groups
from streamtok.engine.job import Job
from streamtok.engine.plan import plans
from streamtok.engine.stats import Meter
from streamtok.engine.user_stages import run_stages
from streamtok.outputs import Output
from streamtok.rows.records import Records
from streamtok.storage import Session


class Engine:
    """Delivers one job's batches in order. It starts at once, and stays ahead of `take`."""

    def __init__(self, job: Job, output: Output, meter: Meter) -> None:
        self.job, self._output, self._meter = job, output, meter
        self._transfers = output.transfers and job.buffering.device_prefetch > 0
        self._is_narrow = output.transfers and not job.user_stages
        self._sizes = job.sizes(narrow=self._is_narrow)
        self._prefetch = Credits(self._sizes.prefetch)
        self._device_prefetch = Credits(job.buffering.device_prefetch)
        self._held = Credits(self._sizes.block_tokens)
        self._arrivals: Handoff[Arrival] = Handoff()
        self._ready: Handoff[Parcel] = Handoff()
        # Where a stage is left out, the one before it fills that stage's queue.
        self._staged = Handoff[Parcel]() if self._transfers else self._ready
        self._written = Handoff[Parcel]() if job.user_stages else self._staged
        self._in_hand: Parcel | None = None
        self._left_in_hand = 0
        self.thread = LoopThread(self._main, name="streamtok")
        self.thread.start()

    # The training loop's side

    def wait(self) -> None:
        with self._meter.waiting:
            self._ready.wait()

    async def wait_async(self) -> None:
        with self._meter.waiting:
            await self._ready.wait_async()

    def take(self) -> tuple[int, bool, Any] | None:
        """Return the next batch's step, whether it ends that, and the batch. None if it must wait.

        Raises what stopped it.
        """
        try:
            if (parcel := self._in_hand or self._next_parcel()) is None:
                return None
            step, ends_step, tokens, batch = next(parcel.prepared or parcel.prepare(self._output))
        except (StopIteration, StopAsyncIteration) as error:
            raise RuntimeError("A stage or dataset raised StopIteration.") from error
        self._left_in_hand -= 1
        if not self._left_in_hand:
            self._in_hand = None
            self._prefetch.release(len(parcel.steps))
            if self._transfers:
                self._device_prefetch.release(1)
        self._meter.batches += 1
        self._meter.tokens += tokens
        return step, ends_step, batch

    def stop(self) -> None:
        """Let go of everything, without waiting. Safe from any thread and from a finalizer."""
        if not self.thread.is_inherited:
            self._ready.abandon()
            self.thread.stop()
            self._in_hand = None

    def queue_depths(self) -> dict[str, int]:
        waiting = [item for item in list(self._ready.items) if isinstance(item, Parcel)]
        return {
            "fetch": self._meter.busy["fetch"],
            "batch": len(self._arrivals.items),
            "ready": self._left_in_hand + sum(len(parcel.steps) for parcel in waiting),
        }

    def pool_bytes(self) -> int:
        num_tokens = self._held.count_used()
        return num_tokens and num_tokens * self.job.token_bytes

    def _next_parcel(self) -> Parcel | None:
        was_closed = self._ready.is_closed
        try:
            self._in_hand = parcel = self._ready.take()
        except Empty:
            if was_closed and not self._ready.is_abandoned:
                raise RuntimeError("The pipeline's thread has stopped, as at exit.") from None
            return None
        self._left_in_hand = len(parcel.steps)
        if parcel.sources is not None:
            self._meter.expect(parcel.sources, self.job.rows.layout)
        return parcel

    # The private thread's side

    async def _main(self) -> None:
        try:
            async with Session(self._meter.traffic) as session, anyio.create_task_group() as tasks:
                self._start_stages(session, tasks)
        except Exception as error:
            self._ready.put(root_cause(error))
        finally:
            for queue in self._arrivals, self._written, self._staged:
                if queue is not self._ready:
                    queue.abandon()
            for gate in self._held, self._prefetch, self._device_prefetch, self._ready:
                gate.close()

    def _start_stages(self, session: Session, tasks: TaskGroup) -> None:
        job, sizes, meter, output = self.job, self._sizes, self._meter, self._output
        if isinstance(job.rows, Records):
            works = record_works(job, job.rows, self._prefetch, meter)
            workers = max(1, min(job.rows.threads, sizes.prefetch))
        else:
            fetcher = Fetcher(job, self._held, session, meter)
            loads = fetcher.loads(plans(job, sizes, session, meter, hurries=True))
            tasks.start_soon(await_in_order, loads, LOADS_AT_ONCE, self._arrivals)

            staging_memory = output.staging_memory if self._transfers and self._is_narrow else None
            groups = Groups(job, sizes, staging_memory, narrow=self._is_narrow)
            workers_prepare = not (output.transfers or job.user_stages)
            batcher = Batcher(job, groups, fetcher, meter, output if workers_prepare else None)
            works = batcher.works(self._arrivals, self._prefetch, sizes.group_batches)
            workers = WORKERS
        tasks.start_soon(work_in_order, works, workers, self._written)
        if job.user_stages:
            staging = (partial(run_stages, job, meter, parcel) async for parcel in self._written)
            tasks.start_soon(await_in_order, staging, job.buffering.stage_workers, self._staged)
        if self._transfers:
            tasks.start_soon(partial(in_thread, self._transfer, name="transfer"))

    def _transfer(self) -> None:
        """Copy parcels to the device on one thread, as a device and a stream are per thread."""
        try:
            self._output.enter_thread()
            for parcel in self._staged:
                if not self._device_prefetch.acquire(1):
                    return
                with self._meter.working("transfer"):
                    parcel.prepare(self._output)
                self._ready.put(parcel)
                del parcel
        except BaseException as error:
            self._ready.put(error)
