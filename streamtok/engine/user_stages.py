"""Runs the user's stages on a batch: plain functions on a thread, `async` ones on the loop."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

import numpy as np

from streamtok.batch import Stage
from streamtok.concurrency import in_thread
from streamtok.concurrency.threads import UNLIMITED
from streamtok.engine.batches import Parcel
from streamtok.engine.job import Job
from streamtok.engine.stats import Meter
from streamtok.order import NO_POSITION
from streamtok.order.orders import row_seeds
from streamtok.outputs import Output


async def run_stages(job: Job, meter: Meter, parcel: Parcel) -> Parcel:
    left, name = deque(job.user_stages), None

    def run_next(batch: Any) -> Any:
        nonlocal name
        name = getattr(left[0], "__qualname__", type(left[0]).__name__)
        return left.popleft()(batch)

    def run_plain(batch: Any) -> Any:
        """Stages that need no awaiting share one trip to a thread."""
        while left and not (batch is None or isawaitable(batch) or _is_async(left[0])):
            batch = run_next(batch)
        return batch

    with meter.working("stages"):
        try:
            batch = await in_thread(lambda: run_plain(_seeded_batch(job, parcel)), UNLIMITED)
            while batch is not None and (left or isawaitable(batch)):
                if isawaitable(batch):
                    batch = await batch
                elif _is_async(left[0]):
                    batch = run_next(batch)
                else:
                    batch = await in_thread(partial(run_plain, batch), UNLIMITED)
            if batch is None:
                culprit = f"stage {name}" if name else "collate function"
                raise TypeError(f"The {culprit} returned None. It must return the batch.")
        except Exception as error:
            if name:
                error.add_note(f"In the stage {name}, at step {parcel.steps[0]}.")
            raise
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key != "row_seeds"}
    return replace(parcel, contents=lambda: batch, prepared=None)


def _seeded_batch(job: Job, parcel: Parcel) -> Any:
    ((*_, batch),) = parcel.prepare(Output())
    if not isinstance(batch, Mapping):
        return batch
    positions = parcel.positions[parcel.positions != NO_POSITION]
    seeds = np.zeros(job.batch_size if job.pads else len(positions), np.int64)
    seeds[: len(positions)] = row_seeds(job.seed, positions)
    return {**batch, "row_seeds": seeds}


def _is_async(stage: Stage) -> bool:
    return iscoroutinefunction(stage) or iscoroutinefunction(type(stage).__call__)
