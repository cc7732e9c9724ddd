"""Loops over a pipeline: what `for` and `async for` share, and when an engine starts and stops.

An engine lives only while a loop needs it. Nothing but the user refers to the iterator, so when a
`break` or an exception drops it, its finalizer stops the engine.
"""

import asyncio
import gc
import threading
import weakref
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

from streamtok.batch import Batch
from streamtok.concurrency import LoopThread
from streamtok.engine import Engine, Meter
from streamtok.errors import UsageError
from streamtok.order import Timeline

Extent: TypeAlias = Literal["endless", "rest of epoch", "whole epoch"]
"""What one loop delivers."""


class Cursor(NamedTuple):
    """Where a pipeline stands. `step` comes just after the last one delivered, even if skipped."""

    timeline: Timeline
    step: int

    @property
    def next_step(self) -> int:
        return self.timeline.next_step(self.step)

    @property
    def position(self) -> int:
        return self.timeline.position(self.step)

    @property
    def epoch(self) -> int:
        return self.position // self.timeline.num_rows


class Wiring(Protocol):
    """What a loop needs of its pipeline."""

    def _ahead(self, cursor: Cursor | None = None) -> Cursor: ...
    def _launch(self, cursor: Cursor, stop_step: int | None, meter: Meter) -> Engine: ...
    def _follow_group(self) -> None: ...
    def _meet_peers(self, cursor: Cursor) -> None: ...


class Loops:
    """Holds a pipeline's cursor, and knows which loop, if any, is moving it."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.meter = Meter()
        self.running: Loop | None = None
        """A finalizer may clear it at any moment, so read it once."""
        self.last_thread: LoopThread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Loops, (self.cursor,)

    def move(self, cursor: Cursor) -> None:
        """Go elsewhere. The next batch comes from there, whichever iterator asks for it."""
        if (loop := self.running) is not None:
            loop.epoch, loop.step = None, cursor.step
            loop.release()
        self.cursor = cursor

    def retime(self, timeline: Timeline) -> None:
        """Change the steps ahead. A running loop drops what it has fetched, and goes on."""
        self.cursor = self.cursor._replace(timeline=timeline)
        if (loop := self.running) is not None:
            loop.stop_engine()

    def close(self) -> None:
        if (loop := self.running) is not None:
            loop.finish()
        self.join()

    def join(self) -> None:
        if self.last_thread is not None:
            self.last_thread.join()


class Loop:
    """One pass of `for` or `async for`. It runs an engine for each batch size that it meets."""

    def __init__(self, loops: Loops, pipeline: Wiring, extent: Extent) -> None:
        self._loops = loops
        self._pipeline = pipeline
        self._extent = extent
        self._is_finished = False
        self._turn = threading.RLock()  # Threads that share an iterator take turns.
        self.engine: Engine | None = None
        self.epoch: int | None = None
        """The epoch that this loop has delivered from, and will end with."""
        self.step = 0
        """How far this loop has come. One over a whole epoch goes by this, not by the cursor."""

    def next(self) -> Batch:
        with self._turn:
            while (engine := self._running_engine()) is not None:
                if taken := self._take(engine):
                    return taken[1]
                try:
                    engine.wait()
                except BaseException:
                    self.release()
                    raise
        self._loops.join()
        raise StopIteration

    async def next_async(self) -> Batch:
        # Always yield, or with batches always ready a cancellation would go unnoticed.
        await asyncio.sleep(0)
        while True:
            with self._turn:
                if (engine := self._running_engine()) is None:
                    break
                if taken := self._take(engine):
                    return taken[1]
            await engine.wait_async()
        self._loops.join()
        raise StopAsyncIteration

    def stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.stop()

    def release(self) -> None:
        """Stop fetching, and let another loop have the cursor. Asking for a batch takes it back."""
        self.stop_engine()
        if self._loops.running is self:
            self._loops.running = None
            self._loops.meter.stop_clock()

    def finish(self) -> None:
        self._is_finished = True
        self.release()

    def _running_engine(self) -> Engine | None:
        if self._is_finished:
            return None
        self._pipeline._follow_group()
        if self.engine is None or self.engine.thread.is_inherited:
            self._start_engine()
        return self.engine

    def _start_engine(self) -> None:
        loops = self._loops
        self._take_over()
        cursor, stop_step = self._pipeline._ahead(), None
        if self._extent != "endless":
            first_epoch = 0 if self._extent == "whole epoch" else None
            if (first_epoch if self.epoch is None else self.epoch) not in (None, cursor.epoch):
                return self.finish()
            stop_step = cursor.timeline.epoch_stop(cursor.step)
        self._pipeline._meet_peers(cursor)
        loops.join()
        self.engine = self._pipeline._launch(cursor, stop_step, loops.meter)
        loops.running, loops.last_thread = self, self.engine.thread
        loops.meter.start_clock()
        return None

    def _take_over(self) -> None:
        loops = self._loops
        if self._extent == "whole epoch":
            if (other := loops.running) is not None and other is not self:
                other.release()
            loops.cursor = loops.cursor._replace(step=self.step)
        if loops.running not in (None, self):
            gc.collect()  # The other iterator may be garbage that is caught in a cycle.
        other = loops.running
        if other is None or other is self or (other.engine and other.engine.thread.is_inherited):
            return
        raise UsageError(
            "Two iterators are using one pipeline at once, and would take each other's batches. "
            "Finish, close or delete the first one, or build a second Pipeline on the same rows. "
            "To look at the next batch, call pipeline.peek()."
        )

    def _take(self, engine: Engine) -> tuple[int, Batch] | None:
        """Take a step and its batch, if one is ready, and move the cursor past it."""
        loops, job = self._loops, engine.job
        try:
            if (taken := engine.take()) is None:
                return None
        except KeyboardInterrupt:
            self.release()
            raise
        except BaseException:
            loops.move(Cursor(job.timeline, job.timeline.next_step(loops.cursor.step)))
            raise
        # Only now, so that an iterator that delivered nothing changes nothing.
        step = taken[0]
        self.step = step + 1
        loops.cursor = cursor = Cursor(job.timeline, step + 1)
        if job.stop_step is not None:
            if self.epoch is None and self._extent != "endless":
                self.epoch = Cursor(job.timeline, step).epoch
            if cursor.next_step >= job.stop_step:
                self.stop_engine()
                if self.epoch not in (None, cursor.epoch):
                    self.finish()
        return taken


def take(engine: Engine) -> tuple[int, Batch]:
    """Wait for an engine's next step and its batch."""
    while (taken := engine.take()) is None:
        engine.wait()
    return taken


class BatchIterator:
    """What `iter(pipeline)` and `aiter(pipeline)` return."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        weakref.finalize(self, loop.finish)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    # A traceback keeps its frames' variables, and with `self` among them, the engine running.

    def __next__(self) -> Batch:
        try:
            return self._loop.next()
        finally:
            del self

    async def __anext__(self) -> Batch:
        try:
            return await self._loop.next_async()
        finally:
            del self

    def close(self) -> None:
        """End this loop, and stop fetching for it."""
        self._loop.finish()

    async def aclose(self) -> None:
        self.close()
