"""A run: all about a pipeline that changes, and the moves of its cursor between batches."""

import logging
from dataclasses import replace
from typing import Any

from streamtok.engine import Job
from streamtok.errors import DataError
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import FileOrder, Order, Pace, Ranks, Timeline
from streamtok.pipeline.batch_sizes import BatchSizes, times
from streamtok.pipeline.loops import Cursor, Loops
from streamtok.pipeline.parallelism import refuse_model_parallelism
from streamtok.pipeline.ranks import GROUP, first_ranks, group_ranks
from streamtok.pipeline.settings import Settings
from streamtok.pipeline.state import State

_log = logging.getLogger("streamtok")


class Run:
    def __init__(self, settings: Settings, sizes: BatchSizes) -> None:
        self.settings = settings
        self.sizes = sizes
        self.device = settings.device
        """The user's, or a trainer's."""
        self.new_rows = settings.rows.each_row_once() if settings.evaluation else settings.rows
        self.rows = self.new_rows
        """With the past that a state may give a mixture."""
        self.order: Order = FileOrder(len(self.rows))
        if not settings.evaluation:
            self.order = self.rows.order(settings.shuffle, settings.seed)

        self.ranks, self.follows_group = first_ranks(settings)
        self.are_ranks_fixed = False
        """They are from the first batch on."""
        self.has_met_peers = False
        self.disagreement: str | None = None
        if self.follows_group:
            refuse_model_parallelism()
        self.check_fit(sizes, self.ranks)

        self.loops = Loops(Cursor(self._new_timeline(), 0))
        self.is_placed = False
        self.placed_step = 0
        """Where `seek` or a state last put the cursor. A trainer's run starts there."""
        self.skipped_steps: list[range] = []

    def __getstate__(self) -> dict[str, Any]:
        # A copy's meter starts again, so it cannot tell that batches have been delivered.
        return vars(self) | {"is_placed": not self.is_fresh}

    # Where it stands

    @property
    def cursor(self) -> Cursor:
        return self.loops.cursor

    @property
    def step(self) -> int:
        return self.cursor.step or self.cursor.next_step

    @property
    def epoch(self) -> int:
        return self.cursor.position // len(self.rows)

    @property
    def batch_size(self) -> int:
        return self.sizes.at(self.cursor.next_step)

    @property
    def last_step(self) -> int:
        return MAX_POSITION // (4 * max(pace.step_rows for pace in self.cursor.timeline.paces))

    @property
    def is_fresh(self) -> bool:
        """Until a batch or a state comes, it is not settled which rows a skipped step holds."""
        return not (self.is_placed or self.loops.meter.batches)

    def next_cursor(self) -> Cursor:
        """Return where a new loop would start."""
        starts_over = self.settings.evaluation and self.loops.running is None
        return self.cursor._replace(step=0) if starts_over else self.cursor

    def ahead(self, cursor: Cursor | None = None) -> Cursor:
        """Return a cursor whose steps to come have this run's sizes. Its past stays."""
        timeline, step = cursor or self.cursor
        return Cursor(timeline.following(step, self._step_rows(), self.settings.epoch_end), step)

    def epoch_steps(self) -> int:
        timeline = self._new_timeline()
        if len(timeline.paces) == 1 or self.settings.extent == "endless":
            return max(1, timeline.pace_of(self.step)[0].steps_in(len(self.rows)))
        start = 0 if self.settings.evaluation else self.epoch * len(self.rows)
        _, first = timeline.starting_at(start)
        return timeline.epoch_stop(first) - first

    def state(self) -> State:
        return State(
            step=self.step,
            timeline=self.cursor.timeline,
            seed=self.settings.seed,
            shuffle=self.rows.shuffle_record(self.settings.shuffle),
            rows=self.rows.identity(),
            batch_sizes=(self.sizes, self.ranks.world_size) if self.sizes.assigned else None,
        )

    # Moves

    def seek_step(self, step: int) -> None:
        timeline = self.cursor.timeline
        step = timeline.next_step(step)
        self.sizes = self.sizes_from(step)
        self.place(Cursor(timeline, step))

    def seek_position(self, position: int) -> None:
        timeline, step = self.ahead().timeline.starting_at(position)
        step = timeline.next_step(checked_int("step", step, 0, self.last_step))
        self.sizes, self.is_placed = self.sizes_from(step), True
        self.place(self.ahead(Cursor(timeline, step)))

    def place(self, cursor: Cursor) -> None:
        self.placed_step = cursor.step
        self.loops.move(cursor)

    def skip(self, ranges: list[range]) -> None:
        self.skipped_steps += ranges
        self.loops.retime(self.ahead().timeline.skipping(ranges))

    def resize(self, batch_size: int) -> None:
        self.check_fit(BatchSizes.of(batch_size), self.ranks)
        has_past = self.cursor.step and not self.settings.evaluation
        self.sizes = self.sizes.assigning(self.cursor.next_step if has_past else 0, batch_size)
        self.loops.retime(self.ahead().timeline)

    def sizes_from(self, step: int) -> BatchSizes:
        """A size that has just been set is meant for the next batch, wherever the cursor goes."""
        just_set = self.sizes.assigned.get(self.cursor.next_step)
        if just_set is None or step >= self.cursor.step:
            return self.sizes
        return self.sizes.assigning(step, just_set)

    def follow_group(self) -> None:
        """Take the ranks of a process group that has begun since, unless they are fixed."""
        if self.are_ranks_fixed or not self.follows_group:
            return
        ranks = group_ranks()
        if ranks is None or ranks == self.ranks:
            return
        self.check_fit(self.sizes, ranks)
        _log.warning("Now rank %d of %d, from %s.", ranks.rank, ranks.world_size, GROUP)
        self.ranks, self.has_met_peers = ranks, False
        if self.is_fresh:  # Any steps named so far were meant at the real world size.
            self.loops.retime(self._new_timeline().skipping(self.skipped_steps))
        else:
            self.loops.retime(self.ahead().timeline)

    def _step_rows(self) -> dict[int, int]:
        """Return the rows in a step over all ranks, by the first step that has so many."""
        return times(self.sizes.schedule, self.ranks.world_size)

    def _new_timeline(self) -> Timeline:
        step_rows = self._step_rows()
        return self._steady(step_rows[0]).following(0, step_rows, self.settings.epoch_end)

    def _steady(self, step_rows: int) -> Timeline:
        return Timeline(len(self.rows), (Pace(0, 0, step_rows, self.settings.epoch_end),))

    # As work for an engine

    def job(
        self, timeline: Timeline, batch_size: int, first_step: int = 0, stop_step: int | None = None
    ) -> Job:
        return Job(
            rows=self.rows,
            order=self.order,
            timeline=timeline,
            ranks=self.ranks,
            batch_size=batch_size,
            first_step=first_step,
            stop_step=stop_step,
            pads=self.settings.last_batch == "pad",
            seed=self.settings.seed,
            stages=self.settings.stages,
            buffering=self.settings.buffering,
        )

    def whole_job(self) -> Job:
        timeline = self.ahead().timeline
        return self.job(timeline, timeline.paces[-1].step_rows // self.ranks.world_size)

    def check_fit(self, sizes: BatchSizes, ranks: Ranks) -> None:
        """Check that the largest batch fits the rows and the memory."""
        batch_size = max(sizes.schedule.values())
        step_rows = batch_size * ranks.world_size
        if self.settings.epoch_end == "drop" and len(self.rows) < step_rows:
            raise DataError(
                f"An epoch would be empty: there are {len(self.rows):,} rows, and one step needs "
                f"batch_size={batch_size} on each of {ranks.world_size} ranks. Use a smaller "
                'batch_size or more data, or last_batch="keep" or "pad".'
            )
        job = replace(self.job(self._steady(step_rows), batch_size), ranks=ranks)
        if not job.sizes().holds_a_round:
            enough = replace(job, buffering=replace(job.buffering, memory_bytes=None))
            _log.warning(
                "memory_bytes is %.3g MiB, so rows will be read a few at a time, which is slow. "
                "%d MiB would avoid that. In a new run, so would shuffling fewer blocks at a "
                "time: shuffle=st.Lanes(count).",
                (job.buffering.memory_bytes or 0) / 2**20,
                -(-enough.sizes().memory_bytes // 2**20),
            )
