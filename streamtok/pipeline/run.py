"""A run: a pipeline's settings, where its cursor stands, and the work that lies ahead of it."""

import logging
import threading
import weakref
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from streamtok.batch import Batch, Stage
from streamtok.concurrency.threads import LoopThread
from streamtok.engine import Buffering, Engine, Job, Meter
from streamtok.errors import DataError
from streamtok.limits import MAX_POSITION
from streamtok.order import Order, Pace, Ranks, Shuffle, Timeline
from streamtok.order.orders import FileOrder
from streamtok.order.timeline import EpochEnd
from streamtok.pipeline.batch_sizes import BatchSizes, check_divides, times
from streamtok.pipeline.ranks import environment_ranks, group_ranks
from streamtok.pipeline.state import State
from streamtok.provenance.dry_run import memory_warning
from streamtok.rows import Rows
from streamtok.rows.checks import muted_records

_log = logging.getLogger("streamtok")
RUNS: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Loop:
    """One pass of `for` or `async for`. It has an engine for each batch size."""

    def __init__(self, *, gives_steps: bool) -> None:
        self.gives_steps = gives_steps
        self.gathered: list[Batch] = []
        """Batches that wait for the rest of their step. They do not count as delivered."""
        self.engine: Engine | None = None
        self.is_finished = False
        self.epoch: int | None = None
        """The epoch that it has delivered from, and will end with."""
        self.place = (0, 0)
        """Its next step and batch. An evaluation goes by this: other threads move the cursor."""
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

    given_rows: Rows
    sizes: BatchSizes
    global_sizes: BatchSizes | None
    balance: bool
    forget_muted: bool
    shuffle: Shuffle
    seed: int
    repeat: bool
    evaluation: bool
    last_batch: Literal["drop", "keep", "pad"]
    given_ranks: Ranks | None
    """Without them, it takes those of a process group whenever one begins, until they are fixed."""
    output: Literal["torch", "numpy", "jax"]
    given_device: Any
    stages: tuple[Stage, ...]
    buffering: Buffering
    has_trainer: bool = False
    accumulation: int = 1
    """A trainer's batches in a step, if there are no `global_sizes`."""
    end: int | None = None
    """The position that a recipe's run does not pass."""
    recipe_skips: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        self.ranks = self.given_ranks or group_ranks() or environment_ranks()
        self.device = self.given_device
        self.rows = self.new_rows()
        """With the past that a state may give a mixture."""
        self.order = self.order_of(self.rows, self.seed)
        self.muted = muted_records(self.rows)
        self.checked_with()
        self.timeline = self.new_timeline()
        self.cursor = 0
        """The step after the last one that was delivered, even if that is skipped."""
        self.taken = 0
        """How many batches of the next step have been delivered. No state records them."""
        self.placed_step = 0
        """Where `seek` or a state last put the cursor. A trainer's run starts there."""
        self.early_skips: list[range] | None = []
        """Skipped steps, until a batch, a state or a position settles which rows they hold."""
        self.loaded: Timeline | None = None
        """The steps of the run that a new job has loaded, until its first batch."""
        self.has_told_steps = False
        """Whether `find` or `locate` has named steps ahead, so that the seed must stay."""

        self.are_ranks_fixed = False
        self.meetings: list[int] = []
        """The positions at which it has compared itself with the other ranks."""
        self.disagreement: str | None = None
        self.moved_from: int | None = None
        """The step at which the cursor or the timeline changed, until the ranks have compared."""
        self.jumped_from: int | None = None
        """Likewise, the position that a load or a seek left."""
        self.landed_at = 0
        """The position of its first batch, or of the first after its last jump."""
        self.board: str | None = None
        """The key in the group's store at which its ranks post their jumps and skips."""
        self.looked_at_s = 0.0
        RUNS.add(self)

        self.meter = Meter()
        self.running: Loop | None = None
        """The loop that moves the cursor. A finalizer may clear it at any moment: read it once."""
        self.last_thread: LoopThread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"meter": Meter(), "running": None, "last_thread": None}

    def new_rows(self) -> Rows:
        return self.given_rows.each_row_once() if self.evaluation else self.given_rows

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

    def next_place(self) -> tuple[int, int]:
        """Return the step at which a new loop would start, and the batch in it."""
        return (0, 0) if self.evaluation and self.running is None else (self.cursor, self.taken)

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

    # Its steps

    @property
    def epoch_end(self) -> EpochEnd:
        if self.repeat or (self.rows.endless and not self.evaluation):
            return "cross"
        return "drop" if self.last_batch == "drop" else "keep"

    @property
    def last_step(self) -> int:
        return MAX_POSITION // (4 * max(pace.step_rows for pace in self.timeline.paces))

    @property
    def has_whole_steps(self) -> bool:
        return self.global_sizes is not None or self.accumulation > 1

    @property
    def step_sizes(self) -> BatchSizes:
        """Rows per step over all ranks."""
        batches = self.ranks.world_size * self.accumulation
        return self.global_sizes or BatchSizes(times(self.sizes.schedule, batches))

    def resized(self, timeline: Timeline, step: int) -> Timeline:
        """Return a timeline that has this run's sizes from `step` on. Its past stays."""
        return timeline.following(step, self.step_sizes.schedule, self.epoch_end, self._parts)

    def ahead(self) -> Timeline:
        return self.resized(self.timeline, self.cursor)

    def new_timeline(self) -> Timeline:
        """Return the steps of a run that has had these sizes from its start, with no skips."""
        return self.resized(self._steady(self.step_sizes.at(0)), 0)

    def stop_step(self) -> int | None:
        """Return the step at which a recipe's run is over: the first that would pass its end."""
        return None if self.end is None else self.ahead().steps_before(self.end)

    def is_past_end(self, step: int) -> bool:
        return (stop_step := self.stop_step()) is not None and step >= stop_step

    def changes(self, timeline: Timeline) -> set[int]:
        """Return the steps at which the size of a batch or a step changes, and step 0."""
        return {*self.sizes.schedule, *(pace.step for pace in timeline.paces)}

    def job(self, step: int, timeline: Timeline | None = None) -> Job:
        """Return the run, or a timeline, from `step` on as work, at the batch size of that step."""
        timeline = timeline or self.ahead()
        batch_size = -(-timeline.pace_of(step)[0].step_rows // self.ranks.world_size)
        return Job(
            rows=self.rows,
            order=self.order,
            timeline=timeline,
            ranks=self.ranks,
            batch_size=self.sizes.at(step) if self.has_whole_steps else batch_size,
            first_step=step,
            stop_step=None,
            pads=self.last_batch == "pad",
            seed=self.seed,
            stages=self.stages,
            buffering=self.buffering,
            balance=self.balance,
            spares_short_steps=self.has_trainer,
        )

    def _steady(self, step_rows: int) -> Timeline:
        return Timeline(len(self.rows), (Pace(0, 0, step_rows, self.epoch_end, self._parts),))

    @property
    def _parts(self) -> int:
        """A trainer's accumulation only groups the batches, so it drops no more of them."""
        return self.accumulation if self.epoch_end == "drop" else 1

    # Changes

    def checked_with(self, **settings: Any) -> "Run":
        """Return a copy with other settings, if its largest step fits the rows and the memory."""
        run = copy(self)
        vars(run).update(settings)
        sizes, step_sizes, world_size = run.sizes, run.step_sizes, run.ranks.world_size
        if run.global_sizes is not None:
            for step in sorted({*sizes.schedule, *step_sizes.schedule}):
                check_divides(step_sizes.at(step), sizes.at(step), world_size)
        batch_size, step_rows = max(sizes.schedule.values()), max(step_sizes.schedule.values())
        if run.epoch_end == "drop" and len(run.rows) < step_rows // run._parts:
            raise DataError(
                f"An epoch would be empty: there are {len(run.rows):,} rows, and one step needs "
                f'{step_rows:,}. Lower batch_size or global_batch_size, or use last_batch="pad".'
            )
        job = replace(run.job(0, run._steady(step_rows)), batch_size=batch_size)
        if warning := memory_warning(job):
            _log.warning(warning)
        return run

    def adopt(self, **settings: Any) -> None:
        """Take over a trainer's values for some fields. What was skipped or sought stays so."""
        self.has_trainer |= "accumulation" in settings
        if self.global_sizes is not None:
            settings.pop("accumulation", None)
        if all(getattr(self, name) == value for name, value in settings.items()):
            return
        before, accumulation = self.accumulation, settings.get("accumulation", self.accumulation)
        settings["sizes"] = self.sizes.regrouped(before, accumulation)
        settings["rows"] = settings.get("given_rows", self.rows)
        self.checked_with(**settings)
        vars(self).update(settings)
        self.order = self.order_of(self.rows, self.seed)
        timeline, step = self.timeline, self.cursor
        if accumulation != before:
            placed = timeline.position(self.placed_step)
            timeline, step = timeline.recounted(step, self.new_timeline().paces)
            self.placed_step = timeline.starting_at(placed)[1]
        self.move(self.resized(timeline, step), step)

    def follow_group(self) -> None:
        """Take the ranks of a process group that has begun since, unless they are fixed."""
        ranks = None if self.given_ranks or self.are_ranks_fixed else group_ranks()
        if ranks is None or ranks == self.ranks:
            return
        self.checked_with(ranks=ranks)
        _log.warning("Now rank %d of %d, from torch.distributed.", ranks.rank, ranks.world_size)
        self.ranks, self.meetings, self.taken = ranks, [], 0
        if self.early_skips is None:
            self.retime(self.ahead())
        else:  # Any steps named so far were meant at the real world size.
            self.retime(self.new_timeline().skipping(self.early_skips))

    def retime(self, timeline: Timeline) -> None:
        """Change the steps ahead. A running loop drops what it has fetched, and goes on."""
        if self.moved_from is None:
            self.moved_from = self.cursor
        if timeline.position(self.cursor) != self.timeline.position(self.cursor):
            self.taken = 0  # A step that was begun is skipped.
        self.timeline = timeline
        if (loop := self.running) is not None:
            loop.place = self.cursor, self.taken
            loop.stop_engine()

    def move(self, timeline: Timeline, cursor: int, taken: int = 0) -> None:
        """Go elsewhere. The next batch comes from there, whichever iterator asks for it."""
        self.retime(timeline)
        self.cursor, self.taken = cursor, taken
        if (loop := self.running) is not None:
            loop.epoch, loop.place = None, (cursor, taken)
            self.release(loop)

    def jump(self, timeline: Timeline, step: int, sizes: BatchSizes) -> None:
        """Move for a load or a seek, which the other ranks must make too."""
        if self.jumped_from is None:
            self.jumped_from = self.timeline.position(self.cursor)
        self.sizes, self.placed_step = sizes, step
        self.move(timeline, step)

    # Loops

    def release(self, loop: Loop) -> None:
        """Stop fetching, and let another loop have the cursor. Asking for a batch takes it back."""
        loop.stop_engine()
        if self.running is loop:
            self.running = None
            self.meter.clock.stop()
            if self.evaluation:  # The next loop starts again, so at any ranks it repeats no row.
                self.are_ranks_fixed = False

    def finish(self, loop: Loop) -> None:
        loop.is_finished = True
        self.release(loop)

    def join(self) -> None:
        if self.last_thread is not None:
            self.last_thread.join()
