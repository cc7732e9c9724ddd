"""Runs the user's stages on a batch: plain functions on a thread, `async` ones on the loop."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtok.batch import Stage
from streamtok.concurrency import Work, in_thread
from streamtok.engine.batches import Parcel
from streamtok.engine.job import Job
from streamtok.engine.stats import Meter
from streamtok.order import NO_POSITION
from streamtok.order.orders import row_seeds
from streamtok.outputs import NumpyOutput


async def staged_parcels(
    job: Job, parcels: AsyncIterable[Parcel], meter: Meter
) -> AsyncGenerator[Work[Parcel], None]:
    threads = asyncio.Semaphore(job.buffering.stage_workers)
    async for parcel in parcels:
        yield partial(_run_stages, job, meter, threads, parcel)


async def _run_stages(job: Job, meter: Meter, threads: asyncio.Semaphore, parcel: Parcel) -> Parcel:
    with meter.working("stages"):
        if callable(parcel.contents):  # It may run a user's dataset.
            batch = await in_thread(partial(_seeded_batch, job, parcel), threads)
        else:
            batch = _seeded_batch(job, parcel)
        for stage in job.user_stages:
            name = getattr(stage, "__qualname__", type(stage).__name__)
            try:
                call = partial(stage, batch)
                batch = call() if _is_async(stage) else await in_thread(call, threads)
                batch = await batch if inspect.isawaitable(batch) else batch
                if batch is None:
                    raise TypeError(f"The stage {name} returned None. It must return the batch.")
            except Exception as error:
                error.add_note(f"In the stage {name}, at step {parcel.steps[0]}.")
                raise
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key != "row_seeds"}
    return replace(parcel, contents=lambda: batch, prepared=None)


def _seeded_batch(job: Job, parcel: Parcel) -> Any:
    ((*_, batch),) = parcel.prepare(NumpyOutput())
    if not isinstance(batch, Mapping):
        return batch
    positions = parcel.positions[parcel.positions != NO_POSITION]
    seeds = np.zeros(job.batch_size if job.pads else len(positions), np.int64)
    seeds[: len(positions)] = row_seeds(job.seed, positions)
    return {**batch, "row_seeds": seeds}


def _is_async(stage: Stage) -> bool:
    return inspect.iscoroutinefunction(stage) or inspect.iscoroutinefunction(type(stage).__call__)
