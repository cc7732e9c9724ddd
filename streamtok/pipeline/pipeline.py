"""`Pipeline`: settings, a cursor, and the wiring from both to an engine."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn, Self

from streamtok import provenance
from streamtok.batch import Batch, Stage
from streamtok.engine import Buffering, Engine, Job, Meter, Stats
from streamtok.errors import CheckpointError, DataError, UsageError
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import EpochEnd, FileOrder, Lanes, Pace, Ranks, Shuffle, Timeline
from streamtok.outputs import check_output, check_output_ranks, check_short_batches, open_output
from streamtok.pipeline import peers, skips, state
from streamtok.pipeline.batch_sizes import BatchSizes, checked_size, times
from streamtok.pipeline.loops import BatchIterator, Cursor, Extent, Loop, Loops, take
from streamtok.pipeline.ranks import (
    GROUP,
    announce,
    checked_ranks,
    detect_ranks,
    group_ranks,
    refuse_dataloader_workers,
)
from streamtok.rows import Rows

_log = logging.getLogger("streamtok")


class Pipeline:
    """Delivers batches of rows to `for` or `async for`, in one order on any number of ranks.

    Building one reads nothing and starts nothing. A loop starts fetching, and leaving it stops.

    Args:
        rows: What to train on, such as `windows(corpus, 2048)`.
        batch_size: Rows per batch on this rank, or a schedule of them: `{first step: size}`.
        shuffle: `True`, or `Lanes` with settings, mixes well and reads in large blocks. `"exact"`
            is a full permutation, at one read per row. `"shards"` permutes only the shards.
            `False` keeps the stored order.
        seed: Picks the order. It must be the same on every rank.
        repeat: If true, a loop is endless and batches run across epoch ends. Otherwise a loop ends
            with its epoch. Either way, a new loop goes on where the last one stopped.
        evaluation: If true, every loop gives each row once, in stored order, from the start. The
            last batch is padded, unless `last_batch` is `"keep"`.
        last_batch: What becomes of an epoch's last, short step: `"drop"` it, `"keep"` it (even
            empty on some ranks), or `"pad"` it with rows whose `loss_mask` is false.
        rank: This process's data-parallel rank. By default from a JAX sharding,
            `torch.distributed`, `RANK`, or mpirun or srun, in that order, and otherwise 0.
        world_size: The number of data-parallel ranks, by default from the same place.
        output: `"torch"`, `"numpy"` or `"jax"`.
        device: A torch device, or a JAX device or `Sharding`.
        stages: Functions from a NumPy batch to a batch, plain or `async`, run in order off the
            caller's thread. They also see `row_seeds`, one per row, to make random ones resumable.
        stage_workers: How many batches may be in `stages` at once.
        prefetch: The most batches made ahead of the loop. By default about 18 MiB of them, and
            from 3 to 256.
        device_prefetch: How many of those are copied to the device ahead. With 0, each is copied
            on the caller's thread as it is delivered.
        memory_bytes: A bound on the tokens and batches held on the host. A low one gives the same
            batches, with less prefetching and smaller reads. The minimum is four rows.
    """

    def __init__(
        self,
        rows: Rows,
        batch_size: int | Mapping[int, int],
        *,
        shuffle: bool | Literal["exact", "shards"] | Lanes = True,
        seed: int = 0,
        repeat: bool = False,
        evaluation: bool = False,
        last_batch: Literal["drop", "keep", "pad"] = "drop",
        rank: int | None = None,
        world_size: int | None = None,
        output: Literal["torch", "numpy", "jax"] = "torch",
        device: Any = None,
        stages: Iterable[Stage] = (),
        stage_workers: int = 1,
        prefetch: int | None = None,
        device_prefetch: int = 2,
        memory_bytes: int | None = None,
    ) -> None:
        if not isinstance(rows, Rows):
            raise TypeError(
                f"A Pipeline takes rows, not {type(rows).__name__}. Wrap a corpus in "
                "st.windows(corpus, seq_len), or a dataset in st.records(dataset)."
            )
        if last_batch not in ("drop", "keep", "pad"):
            raise ValueError(f'last_batch must be "drop", "keep" or "pad", not {last_batch!r}.')
        for name, flag in ("repeat", repeat), ("evaluation", evaluation):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}.")
        if evaluation:
            if repeat or not isinstance(shuffle, bool):
                raise ValueError(
                    "evaluation=True gives each row once, in stored order. Leave out "
                    f"{'repeat' if repeat else 'shuffle'}."
                )
            shuffle, last_batch = False, "keep" if last_batch == "keep" else "pad"
        if len(rows) == 0:
            raise DataError("There are no rows, so an epoch would be empty. Check the slice.")
        self._given_rows = rows
        if evaluation:
            rows = rows.each_row_once()
        self._new_rows = self._rows = rows  # A state may give a mixture a past, in `_rows`.
        self._shuffle = _checked_shuffle(shuffle)
        self._seed = checked_int("seed", seed, -(1 << 64), 1 << 64)
        self._order = FileOrder(len(rows)) if evaluation else rows.order(self._shuffle, self._seed)
        self._last_batch = last_batch
        self._extent: Extent = "whole epoch" if evaluation else "rest of epoch"
        self._epoch_end: EpochEnd = "drop" if last_batch == "drop" else "keep"
        if repeat or (rows.endless and not evaluation):
            self._extent, self._epoch_end = "endless", "cross"
        self._output, self._device = output, device
        self._trainer_device: Any = None
        check_output(output, device)
        if last_batch == "keep" and self._extent != "endless":
            check_short_batches(output, device)
        self._stages = _checked_stages(stages)
        self._buffering = Buffering(
            None if prefetch is None else checked_int("prefetch", prefetch, 1),
            checked_int("device_prefetch", device_prefetch, 0),
            None if memory_bytes is None else checked_int("memory_bytes", memory_bytes, 0),
            checked_int("stage_workers", stage_workers, 1, 1024),
        )
        self._detects_ranks = rank is None and world_size is None
        if self._detects_ranks:
            self._ranks, origin = detect_ranks(output, device)
        else:
            self._ranks, origin = checked_ranks(rank, world_size), "the arguments"
            check_output_ranks(output, device, self._ranks.rank, self._ranks.world_size)
        announce(self._ranks, origin)
        if origin == GROUP:
            peers.refuse_model_parallelism()
        self._has_met_peers = False
        self._disagreement: str | None = None

        self._sizes = BatchSizes.of(batch_size)
        self._check_fit(self._sizes, self._ranks)
        self._loops = Loops(Cursor(self._new_timeline(), 0))
        self._is_placed = False
        self._placed_step = 0  # Where seek or a state last put it: a trainer's run starts there.
        self._skipped_steps: list[range] = []

    def __repr__(self) -> str:
        return (
            f"Pipeline({len(self._rows):,} rows, batch_size={self.batch_size}, "
            f"rank {self._ranks.rank} of {self._ranks.world_size}, step {self.step})"
        )

    def __getstate__(self) -> dict[str, Any]:
        # A copy's meter starts again, so it cannot tell that batches have been delivered.
        return vars(self) | {"_is_placed": not self._is_fresh}

    # Looping

    def __iter__(self) -> BatchIterator:
        refuse_dataloader_workers()
        self._loops.cursor = self._next_cursor()
        return BatchIterator(Loop(self._loops, self, self._extent))

    def __aiter__(self) -> BatchIterator:
        return self.__iter__()

    def peek(self) -> Batch:
        """Return the next batch, and leave it the next. A running loop is not disturbed."""
        cursor = self._ahead(self._next_cursor())
        self._check_layout()
        engine = self._launch(cursor, cursor.next_step + 1, Meter())
        try:
            while not engine.is_ready:
                engine.wait()
            batch = take(engine)[1]
        finally:
            engine.stop()
        engine.thread.join()
        return batch

    def for_evaluation(self, last_batch: Literal["keep", "pad"] = "pad") -> "Pipeline":
        """Return a new pipeline with these rows and settings, and `evaluation=True`."""
        evaluating = Pipeline(
            self.rows,
            next(reversed(self._sizes.schedule.values())),
            seed=self._seed,
            evaluation=True,
            last_batch=last_batch,
            rank=None if self._detects_ranks else self.rank,
            world_size=None if self._detects_ranks else self.world_size,
            output=self._output,
            device=self._device,
            stages=self._stages,
            **vars(self._buffering),
        )
        evaluating._trainer_device = self._trainer_device
        return evaluating

    def __len__(self) -> int:
        """The number of batches in a whole epoch. If their size changes, in the present epoch."""
        start = 0 if self.evaluation else self.epoch * len(self._rows)
        self._current_ranks()
        timeline = self._new_timeline()
        if len(timeline.paces) == 1 or self._extent == "endless":
            return max(1, timeline.pace_of(self.step)[0].steps_in(len(self._rows)))
        _, first = timeline.starting_at(start)
        return timeline.epoch_stop(first) - first

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "A Pipeline cannot be indexed, and needs no DataLoader around it: iterate it directly. "
            "To go to a step, call seek. With Hugging Face, use the Trainer from "
            "streamtok.integrations.huggingface."
        )

    def close(self) -> None:
        """End the running loop, if any, and wait for its threads. A new loop may follow."""
        self._loops.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> Stats:
        """Report speed, waiting, traffic, queue depths and the bottleneck."""
        engine = loop.engine if (loop := self._loops.running) else None
        depths = {"fetch": 0, "batch": 0, "ready": 0} | (engine.queue_depths() if engine else {})
        return self._loops.meter.stats(depths, engine.pool_bytes() if engine else 0)

    # The cursor

    @property
    def rows(self) -> Rows:
        """The rows that it delivers."""
        return self._given_rows

    @property
    def last_batch(self) -> Literal["drop", "keep", "pad"]:
        """What becomes of an epoch's last, short step."""
        return self._last_batch

    @property
    def seed(self) -> int:
        """What picks the order."""
        return self._seed

    @property
    def evaluation(self) -> bool:
        """Whether every loop gives all rows, from the start."""
        return self._extent == "whole epoch"

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._current_ranks().rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._current_ranks().world_size

    @property
    def step(self) -> int:
        """The step that the run has reached, counted from 0 across epochs.

        In a loop, the batch in hand is `step - 1`. The next is `step`, unless that is skipped.
        """
        return self._cursor.step or self._cursor.next_step

    @property
    def position(self) -> int:
        """Where the next batch starts in the order, in rows over all ranks and epochs."""
        self._current_ranks()
        return self._cursor.position

    @property
    def epoch(self) -> int:
        """The epoch that the next batch starts in."""
        return self.position // len(self._rows)

    @property
    def batch_size(self) -> int:
        """Rows in this rank's next batch. It may be set between batches, on every rank alike."""
        return self._sizes.at(self._cursor.next_step)

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        if checked_size(batch_size) != self.batch_size:
            step = self._cursor.next_step if self._cursor.step and not self.evaluation else 0
            sizes = self._sizes.assigning(step, checked_size(batch_size))
            self._check_fit(BatchSizes.of(batch_size), self._current_ranks())
            self._sizes = sizes
            self._loops.retime(self._ahead().timeline)

    def seek(self, step: int | None = None, *, position: int | None = None) -> None:
        """Make `step` the next one, or start the next one at `position`. Nothing is read.

        A position counts rows over all ranks and epochs, and may lie inside a step.
        """
        if (step is None) == (position is None):
            raise TypeError("seek takes a step or a position: seek(7) or seek(position=224).")
        if self.evaluation and (step or position):
            raise UsageError(
                "With evaluation=True every loop starts at step 0, so there is nowhere to seek to. "
                "To evaluate on some of the rows, build the pipeline on a slice of them."
            )
        self._current_ranks()
        timeline = self._cursor.timeline
        if position is not None:
            position = checked_int("position", position, 0, MAX_POSITION // 4)
            timeline, step = self._ahead().timeline.starting_at(position)
            self._is_placed = True
        assert step is not None
        step = timeline.next_step(self._checked_step(step))
        self._sizes = self._sizes_from(step)
        cursor, self._placed_step = Cursor(timeline, step), step
        self._loops.move(cursor if position is None else self._ahead(cursor))

    def skip(self, steps: Iterable[int]) -> None:
        """Leave out these steps, and change no other. Call it on every rank alike.

        It is their rows that stay out: in checkpoints, at another batch or world size, and after
        loading an older state.
        """
        timeline = self._ahead().timeline
        if ranges := skips.checked_ranges(steps, self._last_step):
            self._skipped_steps += ranges
            self._loops.retime(timeline.skipping(ranges))

    def state_dict(self) -> dict[str, str]:
        """Return a small state, equal on every rank, that counts the rows delivered so far."""
        return state.encode(self._state())

    def load_state_dict(self, state_dict: Mapping[str, Any], *, forget_skips: bool = False) -> None:
        """Go on from a saved state, at this pipeline's batch size and world size.

        Args:
            state_dict: What `state_dict` returned.
            forget_skips: If true, the skips that lie past a change of a mixture's weights are
                dropped. Those steps hold other rows now, so such a state is otherwise refused.

        Raises:
            CheckpointError: If it is damaged, or from other data, rows, seed or shuffle.
        """
        self._current_ranks()
        rows, saved, differences = self._new_rows.continuing(
            state.decode(state_dict), self._shuffle
        )
        if saved.seed != self._seed:
            differences.append(f"seed was {saved.seed} and is now {self._seed}")
        if differences:
            raise CheckpointError(
                f"The state is from another run: {'; '.join(differences)}. Resuming would repeat "
                "or lose rows. Build the pipeline as it was, or start without the state."
            )
        is_same = rows is self._rows or self.evaluation
        order = self._order if is_same else rows.order(self._shuffle, self._seed)
        changed = rows.first_change(saved.rows)
        timeline = skips.before_change(saved.timeline, changed, forget_skips)
        earlier = self._cursor.timeline
        if earlier.skips and not self._is_fresh:
            changed = rows.first_change(self._rows.identity())
            earlier = skips.before_change(earlier, changed, forget_skips)
        step = 0 if self.evaluation else saved.step
        sizes = self._sizes_from(step)
        if saved.batch_sizes is not None:
            sizes = sizes.resuming(*saved.batch_sizes, self._ranks.world_size)
        if sizes.schedule != self._sizes.schedule:
            self._check_fit(sizes, self._ranks)
        self._sizes, self._rows, self._order = sizes, rows, order
        timeline = self._ahead(Cursor(timeline, step)).timeline
        if self._is_fresh:
            timeline = timeline.skipping(self._skipped_steps)
        else:
            timeline = skips.with_skips_of(earlier, timeline, step)
        self._is_placed, self._placed_step, self._disagreement = True, step, None
        self._loops.move(Cursor(timeline, step))

    # Looking, without reading tokens

    def locate(self, step: int, *, rank: int | None = None) -> list[provenance.Origin]:
        """Say where each row of a step comes from, on this rank or another."""
        job = self._whole_run()
        if rank is not None:
            job = replace(job, ranks=checked_ranks(rank, job.ranks.world_size))
        return provenance.locate(job, self._checked_step(step))

    def find(
        self,
        token_offset: int,
        *,
        shard: str | os.PathLike[str] | None = None,
        source: str | None = None,
        epoch: int = 0,
    ) -> list[provenance.Sighting]:
        """Say at which steps and ranks a token is, or was, trained on. For windows and mixtures.

        The list has an entry for each window that holds the token, and is empty if it is dropped,
        skipped or never reached.

        Args:
            token_offset: Where the token is: in `shard`, or without one, in the corpus.
            shard: A shard's path or URL, or an end of it that no other has.
            source: Which source of a mixture to look in. With `shard`, all by default.
            epoch: Which pass over the corpus. In a mixture, each source counts its own.
        """
        return provenance.find(self._whole_run(), token_offset, shard, source, epoch)

    def plan(self, tokens: float, *, tokens_per_s: float | None = None) -> provenance.Plan:
        """Work out what a run of so many tokens takes from each source, and needs of a rank.

        Both arguments count over all ranks. `tokens_per_s` gives the bandwidth.
        """
        return provenance.plan(self._whole_run(), tokens, tokens_per_s)

    # Wiring

    def _deliver_on(self, device: Any) -> None:
        """From the next engine on, put torch batches on a trainer's device. The user's own wins."""
        if self._output == "torch" and self._device is None:
            check_output(self._output, device)
            self._trainer_device = device

    def _state(self) -> state.State:
        self._current_ranks()
        shuffle = self._rows.shuffle_record(self._shuffle)
        sizes = (self._sizes, self._ranks.world_size) if self._sizes.assigned else None
        timeline, rows = self._cursor.timeline, self._rows.identity()
        return state.State(self.step, timeline, self._seed, shuffle, rows, sizes)

    @property
    def _cursor(self) -> Cursor:
        return self._loops.cursor

    def _next_cursor(self) -> Cursor:
        self._current_ranks()
        starts_over = self.evaluation and self._loops.running is None
        return self._cursor._replace(step=0) if starts_over else self._cursor

    @property
    def _last_step(self) -> int:
        return MAX_POSITION // (4 * max(pace.step_rows for pace in self._cursor.timeline.paces))

    def _checked_step(self, step: int) -> int:
        return checked_int("step", step, 0, self._last_step)

    @property
    def _is_fresh(self) -> bool:
        """Until a batch or a state comes, it is not settled which rows a skipped step holds."""
        return not (self._is_placed or self._loops.meter.batches)

    def _current_ranks(self) -> Ranks:
        """Look again, as the pipeline may have been built before `init_process_group`."""
        if self._detects_ranks:
            ranks, origin = detect_ranks(self._output, self._device)
            if ranks != self._ranks and origin == GROUP:
                self._check_fit(self._sizes, ranks)
                _log.warning("Now rank %d of %d, from %s.", ranks.rank, ranks.world_size, origin)
                self._ranks, self._has_met_peers = ranks, False
                if self._is_fresh:  # Any steps named so far were meant at the real world size.
                    self._loops.retime(self._new_timeline().skipping(self._skipped_steps))
                else:
                    self._loops.retime(self._ahead().timeline)
        return self._ranks

    def _follow_group(self) -> None:
        """Notice a process group that began during a loop. Cheap enough to ask at every batch."""
        if self._detects_ranks and group_ranks() not in (None, self._ranks):
            self._current_ranks()

    def _check_layout(self) -> None:
        """Look again, as the mesh may have been made after the pipeline."""
        is_due = self._detects_ranks and not self._has_met_peers
        if is_due and detect_ranks(self._output, self._device)[1] == GROUP:
            peers.refuse_model_parallelism()

    def _meet_peers(self, cursor: Cursor) -> None:
        """Compare with the other ranks at the first batch. Later, each may loop in its own way."""
        if not self._has_met_peers and group_ranks() is not None:
            self._check_layout()
            own = replace(self._state(), timeline=cursor.timeline)
            if not (self._shuffle or self._rows.shift_limit or self._stages):
                own = replace(own, seed=0)  # Nothing depends on it.
            rows = [self._new_rows.identity(), self.evaluation]
            self._disagreement = peers.disagreement(rows, self._ranks, own)
            self._has_met_peers = True
        if self._disagreement is not None:
            raise UsageError(self._disagreement)

    def _new_timeline(self) -> Timeline:
        sizes = times(self._sizes.schedule, self._ranks.world_size)
        timeline = Timeline(len(self._rows), (Pace(0, 0, sizes[0], self._epoch_end),))
        return timeline.following(0, sizes, self._epoch_end)

    def _ahead(self, cursor: Cursor | None = None) -> Cursor:
        """Return a cursor whose steps to come have this pipeline's sizes. Its past stays."""
        sizes = times(self._sizes.schedule, self._current_ranks().world_size)
        timeline, step = cursor or self._cursor
        return Cursor(timeline.following(step, sizes, self._epoch_end), step)

    def _sizes_from(self, step: int) -> BatchSizes:
        """A size that has just been set is meant for the next batch, wherever the cursor goes."""
        just_set = self._sizes.assigned.get(self._cursor.next_step)
        if just_set is None or step >= self._cursor.step:
            return self._sizes
        return self._sizes.assigning(step, just_set)

    def _check_fit(self, sizes: BatchSizes, ranks: Ranks) -> None:
        batch_size = max(sizes.schedule.values())
        step_rows = batch_size * ranks.world_size
        if self._epoch_end == "drop" and len(self._rows) < step_rows:
            raise DataError(
                f"An epoch would be empty: there are {len(self._rows):,} rows, and one step needs "
                f"batch_size={batch_size} on each of {ranks.world_size} ranks. Use a smaller "
                'batch_size or more data, or last_batch="keep" or "pad".'
            )
        timeline = Timeline(len(self._rows), (Pace(0, 0, step_rows, self._epoch_end),))
        job = replace(self._job(timeline, batch_size, 0, None), ranks=ranks)
        if not job.sizes().holds_a_round:
            enough = replace(job, buffering=replace(job.buffering, memory_bytes=None))
            _log.warning(
                "memory_bytes is %.3g MiB, so rows will be read a few at a time, which is slow. "
                "%d MiB would avoid that. In a new run, so would shuffling fewer blocks at a "
                "time: shuffle=st.Lanes(count).",
                (self._buffering.memory_bytes or 0) / 2**20,
                -(-enough.sizes().memory_bytes // 2**20),
            )

    def _job(
        self, timeline: Timeline, batch_size: int, first_step: int, stop_step: int | None
    ) -> Job:
        return Job(
            rows=self._rows,
            order=self._order,
            timeline=timeline,
            ranks=self._ranks,
            batch_size=batch_size,
            first_step=first_step,
            stop_step=stop_step,
            pads=self._last_batch == "pad",
            seed=self._seed,
            stages=self._stages,
            buffering=self._buffering,
        )

    def _whole_run(self) -> Job:
        timeline = self._ahead().timeline
        return self._job(timeline, timeline.paces[-1].step_rows // self._ranks.world_size, 0, None)

    def _launch(self, cursor: Cursor, stop_step: int | None, meter: Meter) -> Engine:
        """Start an engine, which runs up to `stop_step` or the next change of batch size."""
        refuse_dataloader_workers()  # A worker may have inherited an iterator made before it.
        timeline, step = cursor.timeline, cursor.next_step
        pace, next_change = timeline.pace_of(step)
        if pace != timeline.paces[-1]:
            stop_step = min(next_change, stop_step or next_change)
        job = self._job(timeline, pace.step_rows // self._ranks.world_size, step, stop_step)
        device = self._trainer_device if self._device is None else self._device
        return Engine(job, open_output(self._output, device), meter)


def _checked_shuffle(shuffle: object) -> Shuffle:
    if shuffle is True:
        return Lanes()
    if shuffle is False or isinstance(shuffle, Lanes) or shuffle in ("exact", "shards"):
        return shuffle
    raise ValueError(f'shuffle must be True, False, "exact", "shards" or Lanes, not {shuffle!r}.')


def _checked_stages(stages: Iterable[Stage]) -> tuple[Stage, ...]:
    listed = tuple(stages) if isinstance(stages, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(f"stages must be a list of functions from batch to batch, not {stages!r}.")
    return listed
