"""Runs the user's stages on a batch: plain functions on a thread, `async` ones on the loop."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamtok.batch import FinishedBatch, Stage
from streamtok.concurrency import Work, in_thread
from streamtok.engine.batches import Parcel
from streamtok.engine.job import Job
from streamtok.engine.stats import Meter
from streamtok.order import NO_POSITION, row_seeds
from streamtok.outputs import NumpyOutput


async def staged_parcels(
    job: Job, parcels: AsyncIterable[Parcel], meter: Meter
) -> AsyncGenerator[Work[Parcel], None]:
    threads = asyncio.Semaphore(job.buffering.stage_workers)
    async for parcel in parcels:
        yield partial(_run_stages, job, meter, threads, parcel)


async def _run_stages(job: Job, meter: Meter, threads: asyncio.Semaphore, parcel: Parcel) -> Parcel:
    stages = deque(job.user_stages)
    batch: Any = None
    stage: Stage | None = None

    def expand() -> Any:
        ((*_, expanded),) = parcel.prepare(NumpyOutput())
        if not isinstance(expanded, Mapping):
            return expanded
        positions = parcel.positions[parcel.positions != NO_POSITION]
        seeds = np.zeros(job.batch_size if job.pads else len(positions), np.int64)
        seeds[: len(positions)] = row_seeds(job.seed, positions)
        return {**expanded, "row_seeds": seeds}

    def run_plain_stages() -> Any:
        nonlocal stage
        result = expand() if batch is None else batch
        while stages and not _is_async(stages[0]) and not inspect.isawaitable(result):
            stage = stages.popleft()
            result = _checked(stage(result), stage)
        return result

    with meter.working("stages"):
        try:
            while batch is None or stages:
                if batch is not None and _is_async(stages[0]):
                    stage = stages.popleft()
                    batch = stage(batch)
                else:
                    batch = await in_thread(run_plain_stages, threads)
                if inspect.isawaitable(batch):
                    batch = _checked(await batch, stage)
        except Exception as error:
            if stage is not None:
                error.add_note(f"In the stage {_name(stage)}, at step {parcel.steps[0]}.")
            raise
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key != "row_seeds"}
    return replace(parcel, contents=FinishedBatch(batch), prepared=None)


def _is_async(stage: Stage) -> bool:
    return inspect.iscoroutinefunction(stage) or inspect.iscoroutinefunction(type(stage).__call__)


def _name(stage: Stage | None) -> str:
    return getattr(stage, "__qualname__", type(stage).__name__)


def _checked(result: Any, stage: Stage | None) -> Any:
    if result is None:
        raise TypeError(f"The stage {_name(stage)} returned None. It must return the batch.")
    return result
