"""Sorts rows or spans that come from several sources."""

import numpy as np

from streamtok.order.permutation import Indices


def argsort_pairs(sources: Indices, values: Indices) -> Indices:
    """Sort by source, then by value. One key sorts several times faster than two.

    >>> argsort_pairs(np.array([1, 0, 0]), np.array([5, 9, 7])).tolist()
    [2, 1, 0]
    """
    width = int(values.max(initial=0)) + 1
    if width * (int(sources.max(initial=0)) + 1) >> 63:
        return np.lexsort((values, sources))
    return np.argsort(sources * width + values)
