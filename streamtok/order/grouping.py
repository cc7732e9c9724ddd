"""Sorts and groups rows or spans that come from several sources."""

import numpy as np

from streamtok.order.permutation import Indices


def groups_of(labels: Indices) -> list[tuple[int, Indices | slice]]:
    """Return each distinct label, ascending, with where it occurs.

    >>> groups_of(np.array([5, 2, 5]))
    [(2, array([1])), (5, array([0, 2]))]
    """
    if len(labels) == 0 or labels.min() == labels.max():
        return [(label, slice(None)) for label in labels[:1].tolist()]
    order = np.argsort(labels, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return [(int(labels[part[0]]), part) for part in parts]


def distinct_pairs(sources: Indices, values: Indices) -> tuple[Indices, Indices]:
    """Return one index for each distinct pair, and for each pair which of those it equals."""
    # One key sorts several times faster than two.
    width = int(values.max(initial=0)) + 1
    fits_one_key = width * (int(sources.max(initial=0)) + 1) < 1 << 63
    order = np.argsort(sources * width + values) if fits_one_key else np.lexsort((values, sources))
    opens = np.r_[True, (np.diff(sources[order]) != 0) | (np.diff(values[order]) != 0)]
    which = np.empty_like(order)
    which[order] = np.cumsum(opens) - 1
    return order[opens], which
