"""Loops over a pipeline: how long they are, and when their engines start and stop.

An engine lives only while a loop needs it. Nothing but the user refers to the iterator, so when a
`break` or an exception drops it, its finalizer stops the engine.
"""

import asyncio
import gc
import sys
import weakref
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

from streamtok.batch import Batch
from streamtok.engine import Engine, Meter
from streamtok.errors import UsageError
from streamtok.order import Timeline
from streamtok.outputs import open_output
from streamtok.pipeline import peers
from streamtok.pipeline.ranks import default_group
from streamtok.pipeline.run import Loop, Run
from streamtok.rows.checks import step_of_repeat

T = TypeVar("T")


class LoopIterator(Generic[T]):
    """Gives a pipeline's batches, or a list of them for each step, to `for` and `async for`."""

    def __init__(self, run: Run, *, gives_steps: bool) -> None:
        self._run, self._loop = run, Loop(gives_steps=gives_steps)
        run.cursor, run.taken = run.next_place()
        weakref.finalize(self, run.finish, self._loop)

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    # A traceback keeps its frames' variables, and with `self` among them, the engine running.

    def __next__(self) -> T:
        run, loop = self._run, self._loop
        try:
            with loop.turn:
                try:
                    while (engine := _running_engine(run, loop)) is not None:
                        if ready := _take(run, loop, engine):
                            return ready[0]
                        engine.wait()
                except BaseException:  # Ctrl-C may come between taking a batch and counting it.
                    run.release(loop)
                    raise
        finally:
            del self
        run.join()
        raise StopIteration

    async def __anext__(self) -> T:
        run, loop = self._run, self._loop
        try:
            # Always yield, or with batches always ready a cancellation would go unnoticed.
            await asyncio.sleep(0)
            while True:
                with loop.turn:
                    if (engine := _running_engine(run, loop)) is None:
                        break
                    if ready := _take(run, loop, engine):
                        return ready[0]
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
        return length(self._run)[0]

    def __iter__(self) -> LoopIterator[list[Batch]]:
        return LoopIterator(self._run, gives_steps=True)

    __aiter__ = __iter__


def length(run: Run, stop: int | None = None) -> tuple[int, int]:
    """Count the steps and batches in a recipe's run, up to `stop`, or else in a whole epoch."""
    first, stop = 0, run.stop_step() if stop is None else stop
    timeline = run.new_timeline() if stop is None else run.ahead()
    changes = run.changes(timeline)
    if stop is None and run.epoch_end == "cross":
        steps = max(1, timeline.pace_of(run.step)[0].steps_in(len(run.rows)))
        return steps, steps * run.job(run.step, timeline).accumulation
    if stop is None:
        epoch = 0 if run.evaluation or len(changes) == 1 else run.epoch
        _, first = timeline.starting_at(epoch * len(run.rows))
        stop = timeline.epoch_stop(first)
    edges = {step for step in (first, *changes, stop - 1, stop) if first <= step <= stop}
    steps = batches = 0
    for start, end in pairwise(sorted(edges)):
        job = run.job(start, timeline)
        count = timeline.rows_between(start, end) // job.step_rows if run.end else end - start
        steps, batches = steps + count, batches + count * job.batches_in(start)
    return steps, batches


def peek(run: Run) -> Batch:
    """Fetch the next batch with an engine of its own."""
    peers.check_ranks(run)
    cursor, first_batch = run.next_place()
    timeline = run.resized(run.timeline, cursor)
    if run.is_past_end(step := timeline.next_step(cursor)):
        raise UsageError("The recipe's run is over, so there is no next batch.")
    engine = _launch(run, timeline, step, first_batch, step + 1, Meter())
    try:
        while (taken := engine.take()) is None:
            engine.wait()
    finally:
        engine.stop()
    engine.thread.join()
    return taken[2]


def _running_engine(run: Run, loop: Loop) -> Engine | None:
    while not loop.is_finished:  # Another thread may stop an engine as soon as it has started.
        # A process group may begin at any batch, so this only compares objects.
        group = None if run.given_ranks else default_group()
        if group is not None and group is not loop.checked_group():
            peers.check_ranks(run)
            loop.checked_group = weakref.ref(group)
        if (engine := loop.engine) is not None and not engine.thread.is_inherited:
            if not peers.has_missed_a_move(run):
                return engine
            run.release(loop)  # The next engine is refused.
        _start_engine(run, loop)
    return None


def _start_engine(run: Run, loop: Loop) -> None:
    loading = sys.modules.get("torch.utils.data")
    if loading is not None and loading.get_worker_info() is not None:
        raise UsageError(
            "Each DataLoader worker would deliver the same rows, and state_dict() would not count "
            "them. A Pipeline already prefetches: iterate it directly, or pass num_workers=0."
        )
    _take_cursor(run, loop)
    cursor, taken = loop.place
    timeline = run.resized(run.timeline, cursor)
    step, last_epoch = timeline.next_step(cursor), 0 if run.evaluation else loop.epoch
    if run.is_past_end(step) or last_epoch not in (None, timeline.epoch(step)):
        run.finish(loop)
        return
    run.cursor, run.taken = loop.place = cursor, 0 if loop.gives_steps else taken
    peers.compare(run)
    run.join()
    stop_step = run.stop_step() if run.epoch_end == "cross" else timeline.epoch_stop(step)
    loop.gathered = []
    loop.engine = engine = _launch(run, timeline, step, loop.place[1], stop_step, run.meter)
    run.running, run.last_thread, run.are_ranks_fixed = loop, engine.thread, True
    run.meter.clock.start()


def _take_cursor(run: Run, loop: Loop) -> None:
    if run.evaluation:
        if (other := run.running) and other is not loop:
            run.release(other)
        return
    if run.running not in (None, loop):
        gc.collect()  # The other iterator may be garbage that is caught in a cycle.
    other = run.running
    if other and other is not loop and not (other.engine and other.engine.thread.is_inherited):
        raise UsageError(
            "Two iterators of one pipeline would take each other's batches. Finish, close or "
            "delete the first, or build a second Pipeline. To look at the next batch, call peek()."
        )
    loop.place = run.cursor, run.taken


def _launch(
    run: Run, timeline: Timeline, step: int, first_batch: int, stop_step: int | None, meter: Meter
) -> Engine:
    """Start an engine, which runs up to `stop_step` or the next change of either size."""
    stops = [*run.changes(timeline), stop_step or 0]
    if not run.evaluation:
        stops.append(step_of_repeat(run.rows, run.order, timeline, step, run.last_step))
    stop_step = min((stop for stop in stops if stop > step), default=None)
    job = replace(run.job(step, timeline), first_batch=first_batch, stop_step=stop_step)
    return Engine(job, open_output(run.output, run.device), meter)


def _take(run: Run, loop: Loop, engine: Engine) -> tuple[Any] | None:
    """Take the loop's next batch or step, if that is ready, and move the cursor past it."""
    timeline, stop_step = engine.job.timeline, engine.job.stop_step
    while True:
        try:
            if (taken := engine.take()) is None:
                return None
        except BaseException:
            run.move(timeline, timeline.next_step(loop.place[0]), loop.place[1])
            raise
        step, ends_step, item = taken
        if not loop.gives_steps:
            break
        loop.gathered.append(item)
        if ends_step:
            item, loop.gathered = loop.gathered, []
            break
    # Only now, so that an iterator that delivered nothing changes nothing.
    run.timeline, run.early_skips, run.loaded = timeline, None, None
    if loop.epoch is None and timeline.paces[-1].epoch_end != "cross":
        loop.epoch = timeline.epoch(step)
    run.cursor, run.taken = loop.place = (step + 1, 0) if ends_step else (step, loop.place[1] + 1)
    if ends_step and stop_step is not None and timeline.next_step(step + 1) >= stop_step:
        loop.stop_engine()
        if loop.epoch not in (None, timeline.epoch(step + 1)):
            run.finish(loop)
    return (item,)
