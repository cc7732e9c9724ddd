"""A run: a pipeline's settings and cursor, the moves of that cursor, and the engines it starts."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from streamtok.batch import Stage
from streamtok.concurrency import LoopThread
from streamtok.engine import Buffering, Engine, Job, Meter
from streamtok.errors import DataError, UsageError
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import EpochEnd, FileOrder, Order, Pace, Ranks, Shuffle, Timeline
from streamtok.outputs import open_output
from streamtok.pipeline import parallelism, peers
from streamtok.pipeline.batch_sizes import BatchSizes, times
from streamtok.pipeline.ranks import group_ranks, refuse_dataloader_workers
from streamtok.pipeline.state import State
from streamtok.provenance.dry_run import memory_warning
from streamtok.rows import Rows

_log = logging.getLogger("streamtok")


class Loop:
    """Where one pass of `for` or `async for` stands. It has an engine for each batch size."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.is_finished = False
        self.epoch: int | None = None
        """The epoch that it has delivered from, and will end with."""
        self.cursor = 0
        """How far it has come. An evaluation goes by this, and not by the run's cursor."""
        self.turn = threading.RLock()  # Threads that share an iterator take turns.
        self.checked_group: Callable[[], object] = lambda: None
        """Weak, or `destroy_process_group` could not free it."""

    def stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.stop()


@dataclass(kw_only=True, eq=False, repr=False)
class Run:
    """`Pipeline` checks the fields, and describes most."""

    new_rows: Rows
    sizes: BatchSizes
    shuffle: Shuffle
    seed: int
    evaluation: bool
    epoch_end: EpochEnd
    pads: bool
    ranks: Ranks
    follows_group: bool
    """Whether a process group's ranks take the place of `ranks`, until those are fixed."""
    output: Literal["torch", "numpy", "jax"]
    device: Any
    stages: tuple[Stage, ...]
    buffering: Buffering

    def __post_init__(self) -> None:
        self.rows = self.new_rows
        """With the past that a state may give a mixture."""
        self.order = self.order_of(self.rows)
        self.check_fit(self.sizes, self.ranks)
        self.timeline = self._new_timeline()
        self.cursor = 0
        """The step after the last one that was delivered, even if that is skipped."""
        self.placed_step = 0
        """Where `seek` or a state last put the cursor. A trainer's run starts there."""
        self.unsettled_skips: list[range] | None = []
        """Skipped steps, until a batch, a state or a position settles which rows they hold."""

        self.are_ranks_fixed = self.has_met_peers = False
        self.disagreement: str | None = None

        self.meter = Meter()
        self.running: Loop | None = None
        """The loop that moves the cursor. A finalizer may clear it at any moment: read it once."""
        self.last_thread: LoopThread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"meter": Meter(), "running": None, "last_thread": None}

    def order_of(self, rows: Rows) -> Order:
        return FileOrder(len(rows)) if self.evaluation else rows.order(self.shuffle, self.seed)

    # Where it stands

    @property
    def next_step(self) -> int:
        return self.timeline.next_step(self.cursor)

    @property
    def step(self) -> int:
        return self.cursor or self.next_step

    @property
    def epoch(self) -> int:
        # A run that began on plain rows may have kept their number in its timeline.
        return self.timeline.position(self.cursor) // len(self.rows)

    @property
    def last_step(self) -> int:
        return MAX_POSITION // (4 * max(pace.step_rows for pace in self.timeline.paces))

    def next_cursor(self) -> int:
        """Return where a new loop would start."""
        return 0 if self.evaluation and self.running is None else self.cursor

    def ahead(self) -> Timeline:
        return self.resized(self.timeline, self.cursor)

    def resized(self, timeline: Timeline, step: int) -> Timeline:
        """Return a timeline that has this run's sizes from `step` on. Its past stays."""
        step_rows = times(self.sizes.schedule, self.ranks.world_size)
        return timeline.following(step, step_rows, self.epoch_end)

    def epoch_steps(self) -> int:
        timeline = self._new_timeline()
        if len(timeline.paces) == 1 or self.epoch_end == "cross":
            return max(1, timeline.pace_of(self.step)[0].steps_in(len(self.rows)))
        _, first = timeline.starting_at(0 if self.evaluation else self.epoch * len(self.rows))
        return timeline.epoch_stop(first) - first

    def state(self) -> State:
        return State(
            step=self.step,
            timeline=self.timeline,
            seed=self.seed,
            shuffle=self.rows.shuffle_record(self.shuffle),
            rows=self.rows.identity(),
            batch_sizes=(self.sizes, self.ranks.world_size) if self.sizes.assigned else None,
        )

    def _new_timeline(self) -> Timeline:
        return self.resized(self._steady(self.sizes.at(0) * self.ranks.world_size), 0)

    def _steady(self, step_rows: int) -> Timeline:
        return Timeline(len(self.rows), (Pace(0, 0, step_rows, self.epoch_end),))

    # Moves

    def seek_step(self, step: int) -> None:
        step = self.timeline.next_step(step)
        self.sizes, self.placed_step = self.sizes_from(step), step
        self.move(self.timeline, step)

    def seek_position(self, position: int) -> None:
        timeline, step = self.ahead().starting_at(position)
        step = timeline.next_step(checked_int("step", step, 0, self.last_step))
        self.sizes, self.placed_step, self.unsettled_skips = self.sizes_from(step), step, None
        self.move(self.resized(timeline, step), step)

    def skip(self, ranges: list[range]) -> None:
        if self.unsettled_skips is not None:
            self.unsettled_skips += ranges
        self._retime(self.ahead().skipping(ranges))

    def resize(self, batch_size: int) -> None:
        self.check_fit(BatchSizes.of(batch_size), self.ranks)
        has_past = self.cursor and not self.evaluation
        self.sizes = self.sizes.assigning(self.next_step if has_past else 0, batch_size)
        self._retime(self.ahead())

    def sizes_from(self, step: int) -> BatchSizes:
        """A size that has just been set is meant for the next batch, wherever the cursor goes."""
        just_set = self.sizes.assigned.get(self.next_step)
        if just_set is None or step >= self.cursor:
            return self.sizes
        return self.sizes.assigning(step, just_set)

    def move(self, timeline: Timeline, cursor: int) -> None:
        """Go elsewhere. The next batch comes from there, whichever iterator asks for it."""
        if (loop := self.running) is not None:
            loop.epoch, loop.cursor = None, cursor
            self.release(loop)
        self.timeline, self.cursor = timeline, cursor

    def _retime(self, timeline: Timeline) -> None:
        """Change the steps ahead. A running loop drops what it has fetched, and goes on."""
        self.timeline = timeline
        if (loop := self.running) is not None:
            loop.stop_engine()

    # Ranks

    def follow_group(self) -> None:
        """Take the ranks of a process group that has begun since, unless they are fixed."""
        ranks = group_ranks() if self.follows_group and not self.are_ranks_fixed else None
        if ranks is None or ranks == self.ranks:
            return
        self.check_fit(self.sizes, ranks)
        _log.warning("Now rank %d of %d, from torch.distributed.", ranks.rank, ranks.world_size)
        self.ranks, self.has_met_peers = ranks, False
        if self.unsettled_skips is None:
            self._retime(self.ahead())
        else:  # Any steps named so far were meant at the real world size.
            self._retime(self._new_timeline().skipping(self.unsettled_skips))

    def require_group_ranks(self) -> None:
        self.follow_group()
        if self.follows_group and (ranks := group_ranks()) is not None and ranks != self.ranks:
            raise UsageError(
                f"This pipeline has delivered batches as rank {self.ranks.rank} of "
                f"{self.ranks.world_size}, and a process group has begun since in which this is "
                f"rank {ranks.rank} of {ranks.world_size}, so rows would be repeated. Call "
                "init_process_group before the first loop; peek() shows a batch without one. Or "
                "build a new pipeline, and load this one's state_dict() into it."
            )

    def fix_ranks(self) -> None:
        """Compare with the other ranks at the first batch. Later, each may loop in its own way."""
        if not self.has_met_peers and group_ranks() is not None:
            if self.follows_group:  # A mesh may have been made since the pipeline.
                parallelism.refuse_model_parallelism()
                parallelism.refuse_unclear_meshes()
            uses_seed = self.shuffle or self.rows.shift_limit or self.stages
            state = replace(self.state(), timeline=self.ahead(), seed=self.seed if uses_seed else 0)
            rows = [self.new_rows.identity(), self.evaluation]
            self.disagreement = peers.disagreement(rows, self.ranks, state)
            self.has_met_peers = True
        if self.disagreement is not None:
            raise UsageError(self.disagreement)
        self.are_ranks_fixed = True

    # Engines

    def job(self, timeline: Timeline) -> Job:
        """Return all of a timeline as work, at its last batch size."""
        return Job(
            rows=self.rows,
            order=self.order,
            timeline=timeline,
            ranks=self.ranks,
            batch_size=timeline.paces[-1].step_rows // self.ranks.world_size,
            first_step=0,
            stop_step=None,
            pads=self.pads,
            seed=self.seed,
            stages=self.stages,
            buffering=self.buffering,
        )

    def check_fit(self, sizes: BatchSizes, ranks: Ranks) -> None:
        """Check that the largest batch fits the rows and the memory."""
        batch_size = max(sizes.schedule.values())
        step_rows = batch_size * ranks.world_size
        if self.epoch_end == "drop" and len(self.rows) < step_rows:
            raise DataError(
                f"An epoch would be empty: there are {len(self.rows):,} rows, and one step needs "
                f"batch_size={batch_size} on each of {ranks.world_size} ranks. Use a smaller "
                'batch_size or more data, or last_batch="keep" or "pad".'
            )
        job = replace(self.job(self._steady(step_rows)), ranks=ranks, batch_size=batch_size)
        if warning := memory_warning(job):
            _log.warning(warning)

    def launch(self, timeline: Timeline, step: int, stop_step: int | None, meter: Meter) -> Engine:
        """Start an engine, which runs up to `stop_step` or the next change of batch size."""
        refuse_dataloader_workers()  # A worker may have inherited an iterator made before it.
        pace, next_change = timeline.pace_of(step)
        if pace != timeline.paces[-1]:
            stop_step = min(next_change, stop_step or next_change)
        size = pace.step_rows // self.ranks.world_size
        job = replace(self.job(timeline), batch_size=size, first_step=step, stop_step=stop_step)
        return Engine(job, open_output(self.output, self.device), meter)

    def release(self, loop: Loop) -> None:
        """Stop fetching, and let another loop have the cursor. Asking for a batch takes it back."""
        loop.stop_engine()
        if self.running is loop:
            self.running = None
            self.meter.stop_clock()
            if self.evaluation:  # The next loop starts again, so at any ranks it repeats no row.
                self.are_ranks_fixed = False

    def finish(self, loop: Loop) -> None:
        loop.is_finished = True
        self.release(loop)

    def join(self) -> None:
        if self.last_thread is not None:
            self.last_thread.join()
