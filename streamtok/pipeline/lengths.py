"""How many steps and batches a run has ahead of it."""

from itertools import pairwise

from streamtok.pipeline.run import Run


def epoch_length(run: Run) -> tuple[int, int]:
    """Return the steps and batches in a recipe's run, or else in this epoch, with no skips."""
    if (stop_step := run.stop_step()) is not None:
        return totals(run, stop_step)[:2]
    timeline = run.new_timeline()
    if run.epoch_end == "cross":
        steps = max(1, timeline.pace_of(run.step)[0].steps_in(len(run.rows)))
        return steps, steps * run.job(timeline, run.step).accumulation
    changes = {*run.sizes.schedule, *(pace.step for pace in timeline.paces)}
    epoch = 0 if run.evaluation or len(changes) == 1 else run.epoch
    _, first = timeline.starting_at(epoch * len(run.rows))
    stop = timeline.epoch_stop(first)
    edges = sorted({first, stop - 1, stop, *(step for step in changes if first < step < stop)})
    return stop - first, sum(
        (end - start) * run.job(timeline, start).batches_in(start) for start, end in pairwise(edges)
    )


def totals(run: Run, stop_step: int) -> tuple[int, int, int]:
    """Return the steps, this rank's batches, and the rows that are delivered before a step."""
    timeline, steps, batches, rows = run.ahead(), 0, 0, 0
    changes = {*run.sizes.schedule, *(pace.step for pace in timeline.paces)}
    edges = sorted({min(step, stop_step) for step in (*changes, stop_step)})
    for start, stop in pairwise(edges):
        count = timeline.rows_between(start, stop)
        steps += (more := count // timeline.pace_of(start)[0].step_rows)
        batches, rows = batches + more * run.job(timeline, start).accumulation, rows + count
    return steps, batches, rows
