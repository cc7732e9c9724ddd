"""When a run compares itself with the other ranks, and on what."""

import time
from dataclasses import replace

from streamtok.errors import UsageError
from streamtok.pipeline import parallelism, peers
from streamtok.pipeline.ranks import group_ranks
from streamtok.pipeline.run import RUNS, Run

LOOK_EVERY_S = 5.0
_MOST_MEETINGS = 64
_LATE_STEPS = 8
"""How far a rank may go past the place where another was moved, and still make that move."""


def before_fetching(run: Run) -> None:
    """Compare at the first batch, after a move, and in early loops. That fixes the ranks."""
    meetings = run.meetings
    is_due = meetings.moved_from is not None or (
        # So that a rank which was not moved is found out. Each meeting stays in the store.
        meetings.disagreement is None and meetings.count < _MOST_MEETINGS
    )
    if group_ranks() is not None and (not meetings.count or (is_due and not run.evaluation)):
        _meet(run)
    meetings.moved_from = None
    if meetings.disagreement is not None:
        raise UsageError(meetings.disagreement)
    run.are_ranks_fixed = True


def has_missed_a_move(run: Run) -> bool:
    """A rank that stays in its loop meets nobody, so now and then it looks for another's jump."""
    meetings = run.meetings
    if meetings.board is None or time.monotonic() < meetings.looked_at + LOOK_EVERY_S:
        return False
    meetings.looked_at = time.monotonic()
    jump = peers.last_jump(meetings.board)
    # Going back to where this rank has begun too may only undo a look at some batches.
    if jump is None or jump.since not in meetings.places or jump.to in meetings.places:
        return False
    if run.timeline.position(run.cursor) < jump.at + _LATE_STEPS * run.step_rows(run.cursor):
        return False
    found = f"it was moved from position {jump.at} to {jump.to}, and this one was not"
    meetings.disagreement = peers.message(run.ranks, found)
    return True


def _meet(run: Run) -> None:
    meetings = run.meetings
    uses_seed = run.shuffle or run.rows.shift_limit or run.stages
    state = replace(run.state(), timeline=run.ahead(), seed=run.seed if uses_seed else 0)
    dealing = {"batch_size": run.sizes.at(run.next_step), "balance": run.balance}
    occasion: list[object] = [run.new_rows.identity(), run.evaluation]
    if meetings.count:
        step, position = meetings.moved_from or (run.cursor, state.position)
        # Ranks may loop in their own ways, so only those at one step compare.
        occasion += [step, state.seed, state.shuffle]
        meetings.disagreement = peers.disagreement(occasion, run.ranks, state, dealing)
        if meetings.board is not None and position != state.position:
            peers.post_jump(meetings.board, peers.Jump(meetings.since, position, state.position))
            meetings.since = state.position
    else:
        if run.follows_group:  # A mesh may be newer than the pipeline.
            parallelism.refuse_model_parallelism()
            parallelism.refuse_unclear_meshes()
        built = [other.new_rows for other in list(RUNS)]
        other_settings = peers.disagreement(occasion, run.ranks, state, dealing)
        other_rows = peers.other_rows(run.new_rows, run.evaluation, run.ranks, built)
        meetings.disagreement = other_settings or other_rows
        meetings.board = None if run.evaluation else peers.new_board(occasion, run.ranks)
        meetings.since = state.position
    meetings.places.add(state.position)
    meetings.count, meetings.looked_at = meetings.count + 1, time.monotonic()
