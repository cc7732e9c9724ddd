"""Starts engines for a run, once it is sure that the ranks share out the rows rightly."""

import weakref
from collections.abc import Callable
from dataclasses import replace

from streamtok.batch import Batch
from streamtok.engine import Engine, Meter
from streamtok.errors import UsageError
from streamtok.outputs import open_output
from streamtok.pipeline import parallelism, peers
from streamtok.pipeline.loops import Cursor, take
from streamtok.pipeline.ranks import default_group, group_ranks, refuse_dataloader_workers
from streamtok.pipeline.run import Run


class LoopWiring:
    """The `Wiring` of one loop."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Weak, or `destroy_process_group` could not free it.
        self._checked_group: Callable[[], object] = lambda: None

    def peek(self) -> Batch:
        run = self._run
        self._follow_group()
        if run.follows_group and not run.has_met_peers:
            parallelism.refuse_model_parallelism()
        cursor = run.ahead(run.next_cursor())
        engine = self._launch(cursor, cursor.next_step + 1, Meter())
        try:
            while not engine.is_ready:
                engine.wait()
            batch = take(engine)[1]
        finally:
            engine.stop()
        engine.thread.join()
        return batch

    def _ahead(self, cursor: Cursor | None = None) -> Cursor:
        return self._run.ahead(cursor)

    def _launch(self, cursor: Cursor, stop_step: int | None, meter: Meter) -> Engine:
        """Start an engine, which runs up to `stop_step` or the next change of batch size."""
        refuse_dataloader_workers()  # A worker may have inherited an iterator made before it.
        run, timeline, step = self._run, cursor.timeline, cursor.next_step
        pace, next_change = timeline.pace_of(step)
        if pace != timeline.paces[-1]:
            stop_step = min(next_change, stop_step or next_change)
        job = run.job(timeline, pace.step_rows // run.ranks.world_size, step, stop_step)
        return Engine(job, open_output(run.settings.output, run.device), meter)

    def _follow_group(self) -> None:
        """Notice a new process group. It is asked at every batch, so it only compares objects."""
        run = self._run
        group = default_group() if run.follows_group else None
        if group is None or group is self._checked_group():
            return
        run.follow_group()
        if (ranks := group_ranks()) is not None and ranks != run.ranks:
            raise UsageError(
                f"This pipeline has delivered batches as rank {run.ranks.rank} of "
                f"{run.ranks.world_size}, and a process group has begun since in which this is "
                f"rank {ranks.rank} of {ranks.world_size}, so rows would be repeated. Call "
                "init_process_group before the first loop; peek() shows a batch without one. Or "
                "build a new pipeline, and load this one's state_dict() into it."
            )
        self._checked_group = weakref.ref(group)

    def _meet_peers(self, cursor: Cursor) -> None:
        """Compare with the other ranks at the first batch. Later, each may loop in its own way."""
        run, settings = self._run, self._run.settings
        if not run.has_met_peers and group_ranks() is not None:
            if run.follows_group:  # A mesh may have been made since the pipeline.
                parallelism.refuse_model_parallelism()
                parallelism.refuse_unclear_meshes()
            state = replace(run.state(), timeline=cursor.timeline)
            if not (settings.shuffle or run.rows.shift_limit or settings.stages):
                state = replace(state, seed=0)  # Nothing depends on it.
            rows = [run.new_rows.identity(), settings.evaluation]
            run.disagreement = peers.disagreement(rows, run.ranks, state)
            run.has_met_peers = True
        if run.disagreement is not None:
            raise UsageError(run.disagreement)
        run.are_ranks_fixed = True
