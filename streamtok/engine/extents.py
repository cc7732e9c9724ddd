"""Covers the spans of many rows with few, large reads. Pure NumPy."""

from dataclasses import dataclass

import numpy as np

from streamtok.order import BLOCK_TOKENS, Indices
from streamtok.order.pairs import argsort_pairs
from streamtok.rows import Spans

_MAX_EXTENT_TOKENS = 2 * BLOCK_TOKENS
_MAX_GAP_TOKENS = BLOCK_TOKENS // 8


@dataclass(frozen=True)
class Extents:
    """Runs of tokens to fetch, in the order in which rows first need them."""

    corpus: Indices
    starts: Indices
    lengths: Indices
    first_rows: Indices
    of_span: Indices
    """For each span, the extent that holds it."""


def cover(spans: Spans, groups: Indices | None) -> Extents:
    """Join spans that touch, and read across short gaps between rows of the same group.

    Gaps between groups are left alone: what lies there is another rank's to fetch.

    >>> spans = Spans.one_each(np.array([90, 0, 30, 10]), np.full(4, 10))
    >>> extents = cover(spans, groups=np.array([0, 1, 2, 2]))
    >>> extents.starts.tolist(), extents.lengths.tolist()
    ([90, 0], [10, 40])
    """
    if len(spans.starts) == 0:
        return Extents(*[spans.starts] * 5)
    order = argsort_pairs(spans.corpus, spans.starts)
    corpus, starts, owners = spans.corpus[order], spans.starts[order], spans.owners[order]
    stops = starts + spans.lengths[order]

    allowed: Indices | int = 0
    if groups is not None:
        groups = groups[owners]
        allowed = (groups[1:] == groups[:-1]) * _MAX_GAP_TOKENS
    opens = np.r_[True, (starts[1:] - stops[:-1] > allowed) | (corpus[1:] != corpus[:-1])]
    # Long runs are cut up, so that they are fetched concurrently and their first rows come early.
    pieces = (starts - starts[opens][np.cumsum(opens) - 1]) // _MAX_EXTENT_TOKENS
    opens[1:] |= pieces[1:] != pieces[:-1]

    firsts = np.flatnonzero(opens)
    lengths = np.maximum.reduceat(stops, firsts) - starts[firsts]
    first_rows = np.minimum.reduceat(owners, firsts)
    by_need = np.argsort(first_rows, kind="stable")
    of_span = np.empty_like(order)
    of_span[order] = np.argsort(by_need)[np.cumsum(opens) - 1]
    firsts = firsts[by_need]
    return Extents(corpus[firsts], starts[firsts], lengths[by_need], first_rows[by_need], of_span)
