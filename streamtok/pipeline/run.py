"""A run: a pipeline's settings, where its cursor stands, and the engines that it starts."""

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from streamtok.batch import Batch, Stage
from streamtok.concurrency import LoopThread
from streamtok.engine import Buffering, Engine, Job, Meter
from streamtok.errors import DataError, UsageError
from streamtok.limits import MAX_POSITION
from streamtok.order import EpochEnd, FileOrder, Order, Pace, Ranks, Shuffle, Timeline
from streamtok.outputs import open_output
from streamtok.pipeline.batch_sizes import BatchSizes, check_divides, times
from streamtok.pipeline.peers import Meetings
from streamtok.pipeline.ranks import group_ranks, refuse_dataloader_workers
from streamtok.pipeline.state import State
from streamtok.provenance.dry_run import memory_warning
from streamtok.rows import Rows
from streamtok.rows.muting import muted_records
from streamtok.rows.repeats import step_of_repeat

_log = logging.getLogger("streamtok")
RUNS: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Loop:
    """Where one pass of `for` or `async for` stands. It has an engine for each batch size."""

    def __init__(self, *, gives_steps: bool = False) -> None:
        self.gives_steps = gives_steps
        self.gathered: list[Batch] = []
        """Batches that wait for the rest of their step. They do not count as delivered."""
        self.engine: Engine | None = None
        self.is_finished = False
        self.epoch: int | None = None
        """The epoch that it has delivered from, and will end with."""
        self.cursor = self.taken = 0
        """How far it has come. An evaluation goes by this, and not by the run's cursor."""
        self.turn = threading.RLock()  # Threads that share an iterator take turns.
        self.checked_group: Callable[[], object] = lambda: None
        """Weak, or `destroy_process_group` could not free it."""

    def gather(self, batch: Batch) -> list[Batch]:
        """Return the batches of a step if this one ends it, and otherwise none."""
        self.gathered.append(batch)
        if self.taken:
            return []
        step, self.gathered = self.gathered, []
        return step

    def stop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine is not None:
            engine.stop()


@dataclass(kw_only=True, eq=False, repr=False)
class Run:
    """`Pipeline` checks the fields, and describes most."""

    new_rows: Rows
    sizes: BatchSizes
    global_sizes: BatchSizes | None
    accumulation: int = 1
    """A trainer's batches in a step. It counts only without `global_sizes`."""
    has_trainer: bool = False
    balance: bool
    forgets_muted: bool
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
    end: int | None = None
    """The position that a recipe's run does not pass."""
    recipe_skips: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        self.rows = self.new_rows
        """With the past that a state may give a mixture."""
        self.order = self.order_of(self.rows, self.seed)
        self.muted = muted_records(self.rows)
        self.check_fit(self.sizes, self.ranks)
        self.timeline = self.new_timeline()
        self.cursor = 0
        """The step after the last one that was delivered, even if that is skipped."""
        self.taken = 0
        """How many batches of the next step have been delivered. No state records them."""
        self.placed_step = 0
        """Where `seek` or a state last put the cursor. A trainer's run starts there."""
        self.unsettled_skips: list[range] | None = []
        """Skipped steps, until a batch, a state or a position settles which rows they hold."""
        self.skipped_batches = False
        """Whether those were named before a trainer made its steps of several batches."""
        self.loaded: Timeline | None = None
        """The run that a new job has loaded. Until the first batch, `skip` means its steps."""
        self.has_told_steps = False
        """Whether `find` or `locate` has gone by this run's steps, which may not be those."""

        self.are_ranks_fixed, self.meetings = False, Meetings()
        RUNS.add(self)

        self.meter = Meter()
        self.running: Loop | None = None
        """The loop that moves the cursor. A finalizer may clear it at any moment: read it once."""
        self.last_thread: LoopThread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"meter": Meter(), "running": None, "last_thread": None}

    def order_of(self, rows: Rows, seed: int) -> Order:
        return FileOrder(len(rows)) if self.evaluation else rows.order(self.shuffle, seed)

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

    @property
    def has_whole_steps(self) -> bool:
        return self.global_sizes is not None or self.accumulation > 1

    def step_rows(self, step: int) -> int:
        if self.global_sizes is not None:
            return self.global_sizes.at(step)
        return self.sizes.at(step) * self.ranks.world_size * self.accumulation

    def next_place(self) -> tuple[int, int]:
        """Return the step at which a new loop would start, and the batch in it."""
        return (0, 0) if self.evaluation and self.running is None else (self.cursor, self.taken)

    def ahead(self) -> Timeline:
        return self.resized(self.timeline, self.cursor)

    def resized(self, timeline: Timeline, step: int) -> Timeline:
        """Return a timeline that has this run's sizes from `step` on. Its past stays."""
        step_rows = times(self.sizes.schedule, self.ranks.world_size * self.accumulation)
        if self.global_sizes is not None:
            step_rows = self.global_sizes.schedule
        return timeline.following(step, step_rows, self.epoch_end, self._parts)

    def stop_step(self) -> int | None:
        """Return the step at which a recipe's run is over: the first that would pass its end."""
        return None if self.end is None else self.ahead().steps_before(self.end)

    def state(self) -> State:
        is_ramped = self.sizes.assigned and self.global_sizes is None
        return State(
            step=self.step,
            timeline=self.timeline,
            seed=self.seed,
            shuffle=self.rows.shuffle_record(self.shuffle),
            rows=self.rows.identity(),
            muted=self.muted,
            batch_sizes=(self.sizes, self.ranks.world_size) if is_ramped else None,
            whole_steps=self.has_whole_steps,
            recipe_skips=self.recipe_skips,
        )

    def new_timeline(self) -> Timeline:
        """Return the steps of a run that has had these sizes from its start, with no skips."""
        return self.resized(self._steady(self.step_rows(0)), 0)

    def _steady(self, step_rows: int) -> Timeline:
        return Timeline(len(self.rows), (Pace(0, 0, step_rows, self.epoch_end, self._parts),))

    @property
    def _parts(self) -> int:
        """A trainer's accumulation only groups the batches, so it drops no more of them."""
        return self.accumulation if self.epoch_end == "drop" else 1

    # Moves

    def adopt(self, **settings: Any) -> None:
        """Take over a trainer's values for some fields. What was skipped or sought stays so."""
        accumulation = settings.get("accumulation", self.accumulation)
        settings["sizes"] = self.sizes.regrouped(self.accumulation, accumulation)
        replace(self, **settings)  # Checks them, before anything has changed.
        is_regrouped = accumulation != self.accumulation
        vars(self).update(settings)
        self.order = self.order_of(self.rows, self.seed)
        timeline, step = self.timeline, self.cursor
        if is_regrouped:
            placed = timeline.position(self.placed_step)
            timeline, step = timeline.recounted(step, self.new_timeline().paces)
            self.placed_step = timeline.starting_at(placed)[1]
            self.skipped_batches = bool(self.unsettled_skips)
        self.move(self.resized(timeline, step), step)

    def note_move(self) -> None:
        if self.meetings.moved_from is None:
            self.meetings.moved_from = self.cursor, self.timeline.position(self.cursor)

    def move(self, timeline: Timeline, cursor: int, taken: int = 0) -> None:
        """Go elsewhere. The next batch comes from there, whichever iterator asks for it."""
        if (loop := self.running) is not None:
            loop.epoch, loop.cursor, loop.taken = None, cursor, taken
            self.release(loop)
        self.timeline, self.cursor, self.taken = timeline, cursor, taken

    def retime(self, timeline: Timeline) -> None:
        """Change the steps ahead. A running loop drops what it has fetched, and goes on."""
        self.note_move()
        if self.taken and timeline.position(self.cursor) != self.timeline.position(self.cursor):
            self.taken = 0  # The step that was begun is skipped.
        self.timeline = timeline
        if (loop := self.running) is not None:
            loop.taken = self.taken
            loop.stop_engine()

    # Ranks

    def follow_group(self) -> None:
        """Take the ranks of a process group that has begun since, unless they are fixed."""
        ranks = group_ranks() if self.follows_group and not self.are_ranks_fixed else None
        if ranks is None or ranks == self.ranks:
            return
        self.check_fit(self.sizes, ranks)
        _log.warning("Now rank %d of %d, from torch.distributed.", ranks.rank, ranks.world_size)
        self.ranks, self.meetings, self.taken = ranks, Meetings(), 0
        if self.unsettled_skips is None:
            self.retime(self.ahead())
        else:  # Any steps named so far were meant at the real world size.
            self.retime(self.new_timeline().skipping(self.unsettled_skips))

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

    # Engines

    def job(self, timeline: Timeline, step: int) -> Job:
        """Return a timeline from `step` on as work, at the batch size of that step."""
        batch_size = -(-timeline.pace_of(step)[0].step_rows // self.ranks.world_size)
        return Job(
            rows=self.rows,
            order=self.order,
            timeline=timeline,
            ranks=self.ranks,
            batch_size=self.sizes.at(step) if self.has_whole_steps else batch_size,
            first_step=step,
            stop_step=None,
            pads=self.pads,
            seed=self.seed,
            stages=self.stages,
            buffering=self.buffering,
            balance=self.balance,
            spares_short_steps=self.has_trainer,
        )

    def check_fit(self, sizes: BatchSizes, ranks: Ranks) -> None:
        """Check that the largest batch fits the rows and the memory."""
        batch_size = max(sizes.schedule.values())
        step_rows = batch_size * ranks.world_size * self.accumulation
        needs = f"batch_size={batch_size} on each of {ranks.world_size} ranks"
        if self.global_sizes is not None:
            for step in sorted({*sizes.schedule, *self.global_sizes.schedule}):
                check_divides(self.global_sizes.at(step), sizes.at(step), ranks.world_size)
            step_rows = max(self.global_sizes.schedule.values())
            needs = f"global_batch_size={step_rows}"
        if self.epoch_end == "drop" and len(self.rows) < step_rows // self._parts:
            raise DataError(
                f"An epoch would be empty: there are {len(self.rows):,} rows, and one step needs "
                f'{needs}. Use a smaller size or more data, or last_batch="keep" or "pad".'
            )
        job = replace(self.job(self._steady(step_rows), 0), ranks=ranks, batch_size=batch_size)
        if warning := memory_warning(job):
            _log.warning(warning)

    def launch(
        self, timeline: Timeline, step: int, first_batch: int, stop_step: int | None, meter: Meter
    ) -> Engine:
        """Start an engine, which runs up to `stop_step` or the next change of either size."""
        refuse_dataloader_workers()  # A worker may have inherited an iterator made before it.
        stops = [*self.sizes.schedule, *(pace.step for pace in timeline.paces), stop_step or 0]
        if not self.evaluation:
            stops.append(step_of_repeat(self.rows, self.order, timeline, step, self.last_step))
        stop_step = min((stop for stop in stops if stop > step), default=None)
        job = replace(self.job(timeline, step), first_batch=first_batch, stop_step=stop_step)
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
