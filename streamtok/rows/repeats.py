"""Stops a stage before it goes through what `unseen` left of a source for a second time."""

from bisect import bisect_left

from streamtok.errors import DataError, name_some
from streamtok.order import Order, Timeline
from streamtok.rows.base import Rows


def step_of_repeat(rows: Rows, order: Order, timeline: Timeline, step: int, last_step: int) -> int:
    """Return the first step that would repeat a remainder, or 0. Raise if it is `step`."""
    remainders = {
        nth: part
        for nth, part in enumerate(rows.blended)
        if any(corpus.handover.is_for_one_pass for corpus in part.rows.corpora)
    }
    if not remainders:
        return 0

    def repeated_by(step: int) -> list[str]:
        stop = timeline.position(step + 1)
        if not rows.endless:  # Within an epoch, only passes repeat a row, and those were asked for.
            return [part.label for part in remainders.values() if stop > len(rows)]
        served = rows.served(order, stop)
        return [part.label for nth, part in remainders.items() if served[nth] > len(part.rows)]

    if names := repeated_by(step):
        raise DataError(
            f"Step {step:,} would begin to repeat what unseen left of {name_some(names)}. Pass "
            "unseen tokens=, the length of this stage, and it gives the whole source where too "
            "little is left. To go on from here, call it so on this stage's rows and state."
        )
    return bisect_left(range(last_step), True, step, key=lambda later: bool(repeated_by(later)))
