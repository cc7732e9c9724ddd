"""Which rows of each source a mixture has not served. See `order.remainder` for plain rows."""

import numpy as np

from streamtok.mixing.sequences import BlendedOrder, Progress, Sequences
from streamtok.order import Timeline
from streamtok.order.remainder import RowSet, not_served_again, outside, unskipped

_NO_PLACES = np.empty(0, np.int64)


def mixed_remainder(
    order: BlendedOrder, timeline: Timeline, position: int, end: int, *, current: bool
) -> list[RowSet]:
    """Return each source's rows, in order of name. The blend's epoch stops at `end`."""
    sequences = order.sequences
    stretches: list[tuple[Progress, Progress | None]] = [
        (order.progress(start), order.progress(stop))
        for start, stop in unskipped(timeline, position, end)
        if stop < end
    ]
    # The last runs on, through the rows that the mixture was never going to reach.
    last = max([position, *(stop for start, stop in timeline.skips if start < end)])
    stretches.append((order.progress(min(last, end)), None))
    epochs = order.progress(position if current else 0).served // sequences.sizes
    remainders = [RowSet(epoch=epoch) for epoch in epochs.tolist()]
    for first, then in stretches:
        for source, left in enumerate(remainders):
            _add_between(left, sequences, source, first, then)

    dropped = timeline.dropped_before(position)
    if len(dropped):
        rows = order.rows_at(dropped[order.epochs_at(dropped) == 0])
        rows = not_served_again(order, rows, position)
        for source, left in enumerate(remainders):
            in_source = rows - sequences.first_rows[source]
            if left.epoch == 0:
                left.add(in_source[(in_source >= 0) & (in_source < sequences.sizes[source])])
    return remainders


def _add_between(
    left: RowSet, sequences: Sequences, source: int, first: Progress, then: Progress | None
) -> None:
    """Add what a source serves of an epoch between two points, or from the first on."""
    end = (left.epoch + 1) * int(sequences.sizes[source])
    start = min(first.reach(source), end)
    stop = end if then is None else min(then.reach(source), end)
    owed = first.backlog.get(source, _NO_PLACES)
    still_owed = _NO_PLACES if then is None else then.backlog.get(source, _NO_PLACES)
    first_owed = int(still_owed.min(initial=stop))
    in_blocks, blocks = sequences.blocks_in(source, start, first_owed, left.epoch)
    places = np.setdiff1d(np.r_[owed, outside(in_blocks, start, stop)], still_owed)
    places = places[places < end]
    rows = sequences.rows_in(np.full_like(places, source), places) if len(places) else places
    left.add(rows - sequences.first_rows[source], blocks)
