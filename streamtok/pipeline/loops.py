"""Loops over a pipeline: what `for` and `async for` share, and when an engine starts and stops.

An engine lives only while a loop needs it. Nothing but the user refers to the iterator, so when a
`break` or an exception drops it, its finalizer stops the engine.
"""

import asyncio
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from streamtok.batch import Batch
from streamtok.concurrency import LoopThread
from streamtok.engine import Engine, Meter
from streamtok.errors import UsageError
from streamtok.order import Timeline


@dataclass
class Cursor:
    """Where a pipeline stands, and which loop, if any, is moving it."""

    timeline: Timeline
    step: int = 0
    begun_epoch: int | None = None
    """An epoch that a loop has delivered from, and that a new loop therefore leaves behind."""
    meter: Meter = field(default_factory=Meter)
    loop: "Loop | None" = None
    """A finalizer may clear it at any moment, so read it once."""
    last_thread: LoopThread | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy made inside a loop has that loop's epoch to finish.
        unfinished = {} if self.loop is None else {"begun_epoch": None}
        return vars(self) | {"meter": Meter(), "loop": None, "last_thread": None} | unfinished

    def move(self, timeline: Timeline, step: int) -> None:
        """Go elsewhere. The next batch comes from there, whichever iterator asks for it."""
        if (loop := self.loop) is not None:
            loop.epoch = None
            loop.release()
        self.timeline, self.step, self.begun_epoch = timeline, step, None

    def retime(self, timeline: Timeline) -> None:
        """Change the steps ahead. A running loop drops what it has fetched, and goes on."""
        self.timeline = timeline
        if (loop := self.loop) is not None:
            loop.stop_engine()

    def close(self) -> None:
        if (loop := self.loop) is not None:
            loop.finish()
        self.join()

    def join(self) -> None:
        if self.last_thread is not None:
            self.last_thread.join()


class Loop:
    """One pass of `for` or `async for`."""

    def __init__(
        self,
        cursor: Cursor,
        timeline_ahead: Callable[[], Timeline],
        launch: Callable[[Timeline, int, int | None], Engine],
        follow_ranks: Callable[[], None],
        *,
        repeats: bool,
    ) -> None:
        self._cursor = cursor
        self._timeline_ahead = timeline_ahead
        self._launch = launch
        self._follow_ranks = follow_ranks
        self._repeats = repeats
        self._is_finished = False
        self.engine: Engine | None = None
        self.epoch: int | None = None
        """The epoch that this loop has delivered from, and will end with."""

    def next(self) -> Batch:
        while (engine := self._running_engine()) is not None:
            if engine.is_ready:
                return self._take(engine)
            try:
                engine.wait()
            except BaseException:
                self.release()
                raise
        self._cursor.join()
        raise StopIteration

    async def next_async(self) -> Batch:
        # Always yield, or with batches always ready a cancellation would go unnoticed.
        await asyncio.sleep(0)
        while (engine := self._running_engine()) is not None:
            if engine.is_ready:
                return self._take(engine)
            await engine.wait_async()
        self._cursor.join()
        raise StopAsyncIteration

    def stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.stop()

    def release(self) -> None:
        """Stop fetching, and let another loop have the cursor. Asking for a batch takes it back."""
        self.stop_engine()
        if self._cursor.loop is self:
            self._cursor.loop = None
            self._cursor.meter.stop_clock()

    def finish(self) -> None:
        self._is_finished = True
        self.release()

    def _running_engine(self) -> Engine | None:
        if self._is_finished:
            return None
        self._follow_ranks()
        if self.engine is None or self.engine.thread.is_inherited:
            self._start_engine()
        return self.engine

    def _start_engine(self) -> None:
        cursor = self._cursor
        self._refuse_second_loop()
        timeline = self._timeline_ahead()
        step, stop_step = timeline.next_step(cursor.step), None
        if not self._repeats:
            epoch = timeline.position(step) // timeline.num_rows
            if self.epoch is None and epoch == cursor.begun_epoch:
                step = timeline.epoch_stop(step)
            elif self.epoch not in (None, epoch):
                return self.finish()
            stop_step = timeline.epoch_stop(step)
        cursor.join()
        self.engine = self._launch(timeline, step, stop_step)
        cursor.loop, cursor.last_thread = self, self.engine.thread
        cursor.meter.start_clock()
        return None

    def _refuse_second_loop(self) -> None:
        if self._cursor.loop not in (None, self):
            gc.collect()  # The other iterator may be garbage that is caught in a cycle.
        other = self._cursor.loop
        if other is None or other is self or (other.engine and other.engine.thread.is_inherited):
            return
        raise UsageError(
            "Two iterators are using one pipeline at once, and would take each other's batches. "
            "Finish, close or delete the first one, or build a second Pipeline on the same rows."
        )

    def _take(self, engine: Engine) -> Batch:
        cursor, job = self._cursor, engine.job
        try:
            step, batch = engine.take()
        except KeyboardInterrupt:
            self.release()
            raise
        except BaseException as error:
            cursor.move(job.timeline, max(cursor.step, job.first_step))
            if isinstance(error, StopIteration | StopAsyncIteration):
                raise RuntimeError("A stage or dataset raised StopIteration.") from error
            raise
        # Only now, so that an iterator that delivered nothing changes nothing.
        cursor.timeline, cursor.step = job.timeline, step + 1
        if job.stop_step is not None:
            if self.epoch is None:
                self.epoch = job.timeline.position(step) // job.timeline.num_rows
                cursor.begun_epoch = self.epoch
            if job.timeline.next_step(step + 1) >= job.stop_step:
                self.finish()
        return batch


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
