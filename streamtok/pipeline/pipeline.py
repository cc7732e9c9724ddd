"""`Pipeline`, as users see it. It checks arguments, and leaves the work to its `Run`."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from functools import wraps
from typing import Any, Literal, NoReturn, Self, TypeVar, cast

from streamtok import provenance
from streamtok.batch import Batch, Stage
from streamtok.engine import Buffering, Stats
from streamtok.errors import DataError, UsageError
from streamtok.limits import MAX_BATCH_ROWS, MAX_POSITION, check_flags, checked_int
from streamtok.order import Lanes, Ranks
from streamtok.outputs import check_output, sharding_ranks
from streamtok.pipeline import loops, moves, state
from streamtok.pipeline.batch_sizes import BatchSizes
from streamtok.pipeline.ranks import checked_ranks
from streamtok.pipeline.run import Run
from streamtok.recipes import building, edits, schema
from streamtok.rows import Rows

_Init = TypeVar("_Init", bound=Callable[..., None])


def _noting_keywords(init: _Init) -> _Init:
    """Record which options were passed, as a trainer may choose the others."""

    @wraps(init)
    def noting(self: "Pipeline", *args: Any, **keywords: Any) -> None:
        self._given = frozenset(keywords)
        init(self, *args, **keywords)

    return cast(_Init, noting)


class Pipeline(AbstractContextManager["Pipeline"], AbstractAsyncContextManager["Pipeline"]):
    """Delivers batches of rows to `for` or `async for`, in one order on any number of ranks.

    Building one reads nothing and starts nothing. A loop starts fetching, and leaving it stops.

    Args:
        rows: What to train on, such as `windows(corpus, 2048)`.
        batch_size: Rows per batch on this rank, or a schedule of them: `{first step: size}`.
        global_batch_size: Rows in one optimizer step over all ranks, or a schedule of them. A step
            is then several batches on each rank. Without it, a step is one batch.
        balance: If true, a step's rows are dealt to ranks and batches by their documents' lengths,
            so that ranks take equally long and batches have little padding.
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
        prefetch: The most batches made ahead of the loop. By default about 36 MiB of them, and
            from 3 to 384.
        device_prefetch: How many groups of batches, each of at most 12 MiB or one batch, are copied
            to the device ahead. With 0, a group is copied on the caller's thread when its first
            batch is asked for.
        memory_bytes: A bound on the tokens and batches held on the host. A low one gives the same
            batches, with less prefetching and smaller reads. The minimum is four rows.
        forget_muted: If true, a state loads even if it had muted documents that these rows have
            not, whether you or a trainer loads it.
    """

    _given: frozenset[str]
    _recipe: schema.Recipe | None = None

    @_noting_keywords
    def __init__(
        self,
        rows: Rows,
        batch_size: int | Mapping[int, int],
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        balance: bool = False,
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
        forget_muted: bool = False,
    ) -> None:
        if not isinstance(rows, Rows):
            raise TypeError(
                f"A Pipeline takes rows, not {type(rows).__name__}. Wrap a corpus in "
                "st.windows(corpus, seq_len), or a dataset in st.records(dataset)."
            )
        if len(rows) == 0:
            raise DataError("There are no rows, so an epoch would be empty. Check the slice.")
        if last_batch not in ("drop", "keep", "pad"):
            raise ValueError(f'last_batch must be "drop", "keep" or "pad", not {last_batch!r}.')
        if not (isinstance(shuffle, bool | Lanes) or shuffle in ("exact", "shards")):
            raise ValueError(f'shuffle takes a bool, "exact", "shards" or Lanes, not {shuffle!r}.')
        check_flags(
            repeat=repeat, evaluation=evaluation, balance=balance, forget_muted=forget_muted
        )
        if evaluation:
            if repeat or not isinstance(shuffle, bool):
                option = "repeat" if repeat else "shuffle"
                raise ValueError(f"An evaluation is one pass, in stored order. Leave out {option}.")
            shuffle, last_batch = False, "keep" if last_batch == "keep" else "pad"
        check_output(output, device)
        ranks = None if rank is None and world_size is None else checked_ranks(rank, world_size)
        has_short_batches = last_batch == "keep" and (evaluation or not (repeat or rows.endless))
        if implied := sharding_ranks(output, device, ranks, has_short_batches=has_short_batches):
            ranks = ranks or Ranks(*implied)
        global_sizes = None
        if global_batch_size is not None:
            global_sizes = BatchSizes.of(global_batch_size, "global_batch_size")
        self._run_as_left = Run(
            given_rows=rows,
            sizes=BatchSizes.of(batch_size),
            global_sizes=global_sizes,
            balance=balance,
            forget_muted=forget_muted,
            shuffle=Lanes() if shuffle is True else shuffle,
            seed=checked_int("seed", seed, -(1 << 64), 1 << 64),
            repeat=repeat,
            evaluation=evaluation,
            last_batch=last_batch,
            given_ranks=ranks,
            output=output,
            given_device=device,
            stages=tuple(stages),
            buffering=Buffering(
                None if prefetch is None else checked_int("prefetch", prefetch, 1),
                checked_int("device_prefetch", device_prefetch, 0),
                None if memory_bytes is None else checked_int("memory_bytes", memory_bytes, 0),
                checked_int("stage_workers", stage_workers, 1, 1024),
            ),
        )

    @classmethod
    def from_recipe(
        cls,
        path: str | os.PathLike[str],
        batch_size: int | Mapping[int, int],
        *,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Build the run that a YAML file describes. It ends with the last whole step of its phases.

        Args:
            path: The recipe. Relative paths in it count from its folder.
            batch_size: Rows per batch on this rank.
            storage_options: Added to those of every source: for keys, which a recipe may not hold.
            options: Keywords of `Pipeline`, but for those that the file decides, such as `seed`.
                With `evaluation=True`, the rows are those of each source's `val` split.
        """
        recipe = schema.read_recipe(path)
        if options.get("evaluation"):
            rows = building.validation_rows(recipe, storage_options)
            options.setdefault("seed", recipe.seed)
            return cls(rows, batch_size, **options)
        options = recipe.settings_with(options)
        rows = building.training_rows(recipe, storage_options)
        with recipe.at("with these arguments"):
            pipeline = cls(rows, batch_size, **options)
        run, pipeline._recipe = pipeline._run, recipe
        run.end, run.recipe_skips = recipe.num_rows, tuple(recipe.skip)
        with recipe.at("phases"):
            if run.stop_step() == 0:
                raise ValueError(f"They have {run.end:,} rows, which is less than one step.")
        with recipe.at("skip"):
            moves.skip(run, recipe.skipped_steps)
        return pipeline

    @property
    def _run(self) -> Run:
        """The run, which may have been built before `init_process_group`, at today's ranks."""
        self._run_as_left.follow_group()
        return self._run_as_left

    def __repr__(self) -> str:
        return (
            f"Pipeline({len(self._run.rows):,} rows, batch_size={self.batch_size}, "
            f"rank {self.rank} of {self.world_size}, step {self.step})"
        )

    # Looping

    def __iter__(self) -> loops.LoopIterator[Batch]:
        return loops.LoopIterator(self._run, gives_steps=False)

    __aiter__ = __iter__

    def steps(self) -> loops.Steps:
        """Loop over whole steps, with `for` or `async for`. Each is a list of this rank's batches.

        Its `len` is the number of steps in an epoch. A step that a plain loop has begun is given
        again from its start.
        """
        return loops.Steps(self._run)

    def peek(self) -> Batch:
        """Return the next batch, and leave it the next. A running loop is not disturbed."""
        return loops.peek(self._run)

    def for_evaluation(self, last_batch: Literal["keep", "pad"] = "pad") -> "Pipeline":
        """Return a new pipeline with these rows and settings, and `evaluation=True`."""
        run = self._run
        rank, world_size = run.given_ranks or (None, None)
        evaluating = Pipeline(
            self.rows,
            next(reversed(run.sizes.schedule.values())),
            seed=run.seed,
            evaluation=True,
            last_batch=last_batch,
            rank=rank,
            world_size=world_size,
            output=run.output,
            device=run.given_device,
            stages=run.stages,
            **vars(run.buffering),
        )
        evaluating._run.device = run.device
        return evaluating

    def _deliver_on(self, device: Any) -> None:
        """From the next engine on, put torch batches on a trainer's device. The user's own wins."""
        if self._run.output == "torch" and self._run.given_device is None:
            check_output("torch", device)
            self._run.device = device

    def __len__(self) -> int:
        """The number of batches in a whole epoch. If their size changes, in the present epoch."""
        return loops.length(self._run)[1]

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "A Pipeline cannot be indexed: iterate it, with no DataLoader, and seek to a step. "
            "With Hugging Face, use the Trainer from streamtok.integrations.huggingface."
        )

    def close(self) -> None:
        """End the running loop, if any, and wait for its threads. A new loop may follow."""
        run = self._run_as_left
        if (loop := run.running) is not None:
            run.finish(loop)
        run.join()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def stats(self, reset: bool = False) -> Stats:
        """Report speed, waiting, traffic, queue depths and the bottleneck, since the last reset.

        With `reset=True`, the counts start again after this report.
        """
        run = self._run_as_left
        engine = loop.engine if (loop := run.running) else None
        depths = {"fetch": 0, "batch": 0, "ready": 0} | (engine.queue_depths() if engine else {})
        sources = [part.label for part in run.rows.parts]
        return run.meter.stats(depths, engine.pool_bytes() if engine else 0, sources, reset=reset)

    # The cursor

    @property
    def rows(self) -> Rows:
        """The rows that it delivers."""
        return self._run_as_left.given_rows

    @property
    def last_batch(self) -> Literal["drop", "keep", "pad"]:
        """What becomes of an epoch's last, short step."""
        return self._run_as_left.last_batch

    @property
    def seed(self) -> int:
        """What picks the order."""
        return self._run_as_left.seed

    @property
    def evaluation(self) -> bool:
        """Whether every loop gives all rows, from the start."""
        return self._run_as_left.evaluation

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._run.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._run.ranks.world_size

    @property
    def step(self) -> int:
        """The step that the run has reached, counted from 0 across epochs.

        It moves on with a step's last batch, so in a loop that batch, or the list from `steps`, is
        of `step - 1`. The next is of `step`, unless that is skipped.
        """
        return self._run.step

    @property
    def position(self) -> int:
        """Where the next step starts in the order, in rows over all ranks and epochs."""
        return self._run.timeline.position(self._run.cursor)

    @property
    def epoch(self) -> int:
        """The epoch that the next step starts in. For a mixture by weights 0, unless `repeat`."""
        return 0 if self._run.rows.endless and not self._run.repeat else self._run.epoch

    @property
    def global_batch_size(self) -> int:
        """Rows in the next step over all ranks, if it is full."""
        return self._run.step_sizes.at(self._run.next_step)

    @property
    def accumulation(self) -> int:
        """Batches in the next step on each rank, if it is full."""
        return self.global_batch_size // (self.batch_size * self.world_size)

    @property
    def batch_size(self) -> int:
        """Rows in this rank's next batch. It may be set between steps, on every rank alike."""
        return self._run.sizes.at(self._run.next_step)

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        if (size := checked_int("batch_size", batch_size, 1, MAX_BATCH_ROWS)) != self.batch_size:
            moves.resize(self._run, size)

    def seek(self, step: int | None = None, *, position: int | None = None) -> None:
        """Make `step` the next one, or start the next one at `position`. Nothing is read.

        A position counts rows over all ranks and epochs, and may lie inside a step.
        """
        if (step is None) == (position is None):
            raise TypeError("seek takes a step or a position: seek(7) or seek(position=224).")
        if self.evaluation and (step or position):
            raise UsageError("Every evaluation starts at step 0. To leave out rows, slice them.")
        if position is not None:
            moves.seek_position(self._run, checked_int("position", position, 0, MAX_POSITION // 4))
        elif step is not None:
            moves.seek(self._run, self._run.timeline, step)

    def skip(self, steps: Iterable[int]) -> None:
        """Leave out these steps, and change no other. Call it on every rank alike.

        It is their rows that stay out: in checkpoints, at another batch or world size, and after
        loading an older state. In a new job that loads a state, the numbers mean that run's steps
        until the first batch, and are refused if this pipeline's steps would hold other rows.
        """
        if ranges := moves.as_ranges(steps):
            moves.skip(self._run, ranges)

    def state_dict(self) -> dict[str, str]:
        """Return a small state, equal on every rank, that counts the steps delivered in full."""
        return state.encode(self._run.state())

    def load_state_dict(self, state_dict: Mapping[str, Any], *, forget_skips: bool = False) -> None:
        """Go on from a saved state, at this pipeline's batch size and world size.

        Args:
            state_dict: What `state_dict` returned.
            forget_skips: If true, the skips that lie past a change of a mixture's weights are
                dropped. Those steps hold other rows now, so such a state is otherwise refused.

        Raises:
            CheckpointError: If it is damaged, or from other data, rows, seed or shuffle.
        """
        saved = state.decode(state_dict)
        # The Trainer, whose files have this key, chooses a seed where the user has not.
        takes_seed = "first_epoch" in state_dict and "seed" not in self._given
        run = self._run
        if self._recipe:
            saved = edits.continuing(self._recipe, self.rows, saved, run.step_sizes.at)
            if self._recipe.global_batch_size and saved.whole_steps:
                saved = replace(saved, timeline=run.resized(saved.timeline, saved.step))
        with edits.naming_edits(self._recipe, self.rows, saved):
            moves.resume(run, saved, forget_skips=forget_skips, takes_seed=takes_seed)
        self._given |= {"seed"}

    # Looking, without reading tokens

    def locate(self, step: int, *, rank: int | None = None) -> list[provenance.Origin]:
        """Say where each row of a step comes from, on this rank or another, batch after batch."""
        job = self._run.job(checked_int("step", step, 0, self._run.last_step))
        if self._run.is_past_end(step):
            raise ValueError(f"The recipe's last step is {(self._run.stop_step() or 0) - 1}.")
        self._run.has_told_steps |= step >= self.step
        if rank is not None:
            job = replace(job, ranks=checked_ranks(rank, job.ranks.world_size))
        return list(provenance.locate(job))

    def find(
        self,
        token_offset: int,
        *,
        shard: str | os.PathLike[str] | None = None,
        source: str | None = None,
        epoch: int = 0,
    ) -> list[provenance.Sighting]:
        """Say at which steps and ranks a token is, or was, trained on.

        The list has an entry for each row that holds the token, muted or not. It is empty if the
        token is dropped, cut off, skipped or never reached.

        Args:
            token_offset: Where the token is: in `shard`, or without one, in the corpus. Records
                have no tokens, so for them it is the number of a row.
            shard: A shard's path or URL, or an end of it that no other has.
            source: Which source of a mixture to look in. With `shard`, all by default.
            epoch: Which pass over the corpus. In a mixture, each source counts its own.
        """
        self._run.has_told_steps = True
        found = provenance.find(self._run.job, token_offset, shard, source, epoch)
        return [sighting for sighting in found if not self._run.is_past_end(sighting.step)]

    def plan(
        self, tokens: float | None = None, *, tokens_per_s: float | None = None
    ) -> provenance.Plan:
        """Work out what a run of so many tokens takes from each source, and needs of a rank.

        Both arguments count over all ranks. `tokens_per_s` gives the bandwidth. A recipe needs no
        `tokens`: its whole run is the default, and the most.
        """
        run, timeline = self._run, self._run.ahead()
        if (stop_step := run.stop_step()) is not None:
            in_run = timeline.rows_between(0, stop_step) * self.rows.layout.columns
            tokens = in_run if tokens is None else min(tokens, in_run)
        elif tokens is None:
            raise TypeError("Only a recipe has an end, so a plan needs tokens= as its budget.")
        return provenance.plan(run.job(max(run.changes(timeline))), tokens, tokens_per_s)
