"""Loops over a pipeline: what `for` and `async for` share, and when an engine starts and stops.

An engine lives only while a loop needs it. Nothing but the user refers to the iterator, so when a
`break` or an exception drops it, its finalizer stops the engine.
"""

import asyncio
import gc
import weakref
from dataclasses import dataclass
from typing import Self

from streamtok.batch import Batch
from streamtok.engine import Engine, Meter
from streamtok.errors import UsageError
from streamtok.pipeline import comparing, lengths
from streamtok.pipeline.parallelism import refuse_model_parallelism
from streamtok.pipeline.ranks import default_group
from streamtok.pipeline.run import Loop, Run


class BatchIterator:
    """What `iter(pipeline)` and `aiter(pipeline)` return."""

    def __init__(self, run: Run, loop: Loop) -> None:
        self._run, self._loop = run, loop
        run.cursor, run.taken = run.next_place()
        weakref.finalize(self, run.finish, self._loop)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    # A traceback keeps its frames' variables, and with `self` among them, the engine running.

    def __next__(self) -> Batch:
        run, loop = self._run, self._loop
        try:
            with loop.turn:
                while (engine := _running_engine(run, loop)) is not None:
                    if taken := _take(run, loop, engine):
                        return taken[2]
                    try:
                        engine.wait()
                    except BaseException:
                        run.release(loop)
                        raise
        finally:
            del self
        run.join()
        raise StopIteration

    async def __anext__(self) -> Batch:
        run, loop = self._run, self._loop
        try:
            # Always yield, or with batches always ready a cancellation would go unnoticed.
            await asyncio.sleep(0)
            while True:
                with loop.turn:
                    if (engine := _running_engine(run, loop)) is None:
                        break
                    if taken := _take(run, loop, engine):
                        return taken[2]
                await engine.wait_async()
        finally:
            del self
        run.join()
        raise StopAsyncIteration

    def close(self) -> None:
        """End this loop, and stop fetching for it."""
        self._run.finish(self._loop)

    async def aclose(self) -> None:
        self.close()


@dataclass(frozen=True, repr=False)
class Steps:
    """What `pipeline.steps()` returns. Each loop over it is a loop over the pipeline."""

    _run: Run

    def __len__(self) -> int:
        self._run.follow_group()
        return lengths.epoch_length(self._run)[0]

    def __iter__(self) -> "StepIterator":
        self._run.follow_group()
        return StepIterator(self._run)

    __aiter__ = __iter__


class StepIterator:
    def __init__(self, run: Run) -> None:
        self._loop = Loop(gives_steps=True)
        self._batches = BatchIterator(run, self._loop)
        self.close, self.aclose = self._batches.close, self._batches.aclose

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> list[Batch]:
        try:
            with self._loop.turn:
                while not (step := self._loop.gather(next(self._batches))):
                    pass
                return step
        finally:
            del self

    async def __anext__(self) -> list[Batch]:
        try:
            while not (step := self._loop.gather(await anext(self._batches))):
                pass
            return step
        finally:
            del self


def peek(run: Run) -> Batch:
    """Fetch the next batch with an engine of its own."""
    run.require_group_ranks()
    if run.follows_group and not run.meetings.count:
        refuse_model_parallelism()
    cursor, first_batch = run.next_place()
    timeline = run.resized(run.timeline, cursor)
    step = timeline.next_step(cursor)
    engine = run.launch(timeline, step, first_batch, step + 1, Meter())
    try:
        while (taken := engine.take()) is None:
            engine.wait()
    finally:
        engine.stop()
    engine.thread.join()
    return taken[2]


def _running_engine(run: Run, loop: Loop) -> Engine | None:
    if loop.is_finished:
        return None
    # A process group may begin at any batch, so this only compares objects.
    group = default_group() if run.follows_group else None
    if group is not None and group is not loop.checked_group():
        run.require_group_ranks()
        loop.checked_group = weakref.ref(group)
    if loop.engine is None or loop.engine.thread.is_inherited:
        _start_engine(run, loop)
    elif comparing.has_missed_a_move(run):
        run.release(loop)
        raise UsageError(run.meetings.disagreement)
    return loop.engine


def _start_engine(run: Run, loop: Loop) -> None:
    _take_cursor(run, loop)
    timeline = run.ahead()
    last_epoch = 0 if run.evaluation else loop.epoch
    stop_step = run.stop_step() if run.epoch_end == "cross" else timeline.epoch_stop(run.cursor)
    is_over = stop_step is not None and timeline.next_step(run.cursor) >= stop_step
    if is_over or last_epoch not in (None, timeline.epoch(run.cursor)):
        run.finish(loop)
        return
    comparing.before_fetching(run)
    run.join()
    if loop.gives_steps:
        run.taken, loop.gathered = 0, []
    step, loop.taken = timeline.next_step(run.cursor), run.taken
    loop.engine = run.launch(timeline, step, run.taken, stop_step, run.meter)
    run.running, run.last_thread = loop, loop.engine.thread
    run.meter.start_clock()


def _take_cursor(run: Run, loop: Loop) -> None:
    if run.evaluation:
        if (other := run.running) is not None and other is not loop:
            run.release(other)
        run.cursor, run.taken = loop.cursor, loop.taken
    if run.running not in (None, loop):
        gc.collect()  # The other iterator may be garbage that is caught in a cycle.
    other = run.running
    if other is None or other is loop or (other.engine and other.engine.thread.is_inherited):
        return
    raise UsageError(
        "Two iterators are using one pipeline at once, and would take each other's batches. "
        "Finish, close or delete the first one, or build a second Pipeline on the same rows. "
        "To look at the next batch, call pipeline.peek()."
    )


def _take(run: Run, loop: Loop, engine: Engine) -> tuple[int, bool, Batch] | None:
    """Take a batch from the engine, if one is ready, and move the cursor past it."""
    timeline, stop_step = engine.job.timeline, engine.job.stop_step
    try:
        if (taken := engine.take()) is None:
            return None
    except KeyboardInterrupt:
        run.release(loop)
        raise
    except BaseException:
        run.move(timeline, timeline.next_step(run.cursor), run.taken)
        raise
    # Only now, so that an iterator that delivered nothing changes nothing.
    step, ends_step, _ = taken
    run.timeline, run.unsettled_skips, run.loaded = timeline, None, None
    if loop.epoch is None and run.epoch_end != "cross":
        loop.epoch = timeline.epoch(step)
    if not ends_step:
        run.cursor = loop.cursor = step
        loop.taken += 1
        run.taken = 0 if loop.gives_steps else loop.taken
        return taken
    run.cursor = loop.cursor = step + 1
    run.taken = loop.taken = 0
    if stop_step is not None and timeline.next_step(step + 1) >= stop_step:
        loop.stop_engine()
        if loop.epoch not in (None, timeline.epoch(step + 1)):
            run.finish(loop)
    return taken
