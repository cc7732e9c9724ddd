"""Moves the edges of windows from one epoch to the next. Checkpoints depend on every offset."""

from dataclasses import replace

import numpy as np

from streamtok.order import Indices, Order
from streamtok.order.permutation import key_from, permute
from streamtok.rows.base import Rows
from streamtok.rows.spans import Spans


def shift_of(rows: Rows, seed: int, epoch: int) -> int:
    """Return how many tokens later the rows of one source start in an epoch."""
    return int(_offsets(max(1, rows.shift_limit), seed, np.array([epoch]))[0])


def shifted(spans: Spans, rows: Rows, order: Order, seed: int, positions: Indices) -> Spans:
    """Return the spans of the rows at these positions, where their epochs put them."""
    if not rows.shift_limit:
        return spans
    limits = np.array([part.rows.shift_limit for part in rows.parts])[spans.corpus]
    epochs, starts = order.epochs_at(positions)[spans.owners], spans.starts.copy()
    for limit in np.unique(limits[limits > 0]).tolist():
        starts[limits == limit] += _offsets(limit, seed, epochs[limits == limit])
    return replace(spans, starts=starts)


def _offsets(limit: int, seed: int, epochs: Indices) -> Indices:
    """The first epoch's is 0, and none comes again until all have been used.

    >>> offsets = _offsets(4, 0, np.arange(4)).tolist()
    >>> offsets[0], sorted(offsets)
    (0, [0, 1, 2, 3])
    """
    distinct, which = np.unique(np.r_[0, epochs % limit], return_inverse=True)
    offsets = permute(distinct, limit, key_from("shift", seed))
    return ((offsets - offsets[0]) % limit)[which[1:]]
