"""Covers the spans of many rows with few, large blocks. Pure NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamtok.corpus import Corpus
from streamtok.order import BLOCK_TOKENS, Indices
from streamtok.rows import Spans

_MAX_BLOCK_TOKENS = 2 * BLOCK_TOKENS
_MAX_GAP_TOKENS = BLOCK_TOKENS // 8


class Cover(NamedTuple):
    blocks: Indices
    """Rows of `(corpus, shard, start in it, length, first row to need it)`, by that row."""
    runs: Indices
    """The spans, cut at shard edges, as `core.assemble` takes them."""
    span_edges: Indices
    """Span `i` is made of runs `span_edges[i]` to `span_edges[i + 1]`."""


class Shards:
    """All the shards of some corpora, end to end, so that one number places any token."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        if sum(map(len, corpora)) >> 63:
            raise ValueError("The sources together have more than 2**63 tokens.")
        self._bases = np.cumsum([0, *map(len, corpora)])
        places, starts = [], []
        for number, corpus in enumerate(corpora):
            own = np.array(corpus.shard_starts)
            kept = np.flatnonzero(np.diff(own.clip(0, len(corpus))))
            places.append([np.full_like(kept, number), kept, self._bases[number] + own[kept]])
            starts.append(self._bases[number] + own[kept].clip(0))
        self._corpus, self._number, self._origin = np.hstack(places)
        self._edges = np.concatenate([*starts, self._bases[-1:]])

    def cover(self, spans: Spans, groups: Indices | None) -> Cover:
        """Join spans that touch, and read across short gaps between rows of the same group.

        Gaps between groups are left alone: what lies there is another rank's to fetch.
        """
        starts, rows, rules = self._bases[spans.corpus] + spans.starts, spans.owners, spans.corpus
        stops, span_edges = starts + spans.lengths, np.arange(len(starts) + 1)
        runs = np.zeros((len(starts), 5), np.int64)
        if len(starts) == 0:
            return Cover(runs, runs, span_edges)
        shards = self._edges.searchsorted(starts, "right") - 1
        if len(crossing := np.flatnonzero(stops > self._edges[shards + 1])):
            counts = np.ones_like(shards)
            counts[crossing] = self._edges.searchsorted(stops[crossing]) - shards[crossing]
            span_edges = np.r_[0, np.cumsum(counts)]
            span = np.repeat(np.arange(len(counts)), counts)
            nth = np.arange(len(span)) - span_edges[span]
            shards, rows, rules = shards[span] + nth, rows[span], rules[span]
            starts = np.maximum(starts[span], self._edges[shards])
            stops = np.minimum(stops[span], self._edges[shards + 1])
            runs = np.zeros((len(span), 5), np.int64)
            runs[:, 4] = nth > 0
        runs[:, 2], runs[:, 3] = stops - starts, rules

        order = np.argsort(starts)
        lows, highs, rows, shards = starts[order], stops[order], rows[order], shards[order]
        allowed = 0 if groups is None else (np.diff(groups[rows]) == 0) * _MAX_GAP_TOKENS
        opens = np.r_[True, (lows[1:] - highs[:-1] > allowed) | (shards[1:] != shards[:-1])]
        # Long stretches are cut up, to be fetched concurrently and begin to arrive early.
        opens[1:] |= np.diff((lows - np.maximum.accumulate(lows * opens)) // _MAX_BLOCK_TOKENS) != 0

        firsts = np.flatnonzero(opens)
        lows, shards, first_rows = lows[firsts], shards[firsts], np.minimum.reduceat(rows, firsts)
        lengths, by_need = np.maximum.reduceat(highs, firsts) - lows, np.argsort(first_rows)
        block = np.empty_like(order)
        block[order] = np.repeat(np.argsort(by_need), np.diff(firsts, append=len(order)))
        runs[:, 0], runs[:, 1] = block, starts - lows[by_need][block]
        places = self._corpus[shards], self._number[shards], lows - self._origin[shards]
        return Cover(np.stack([*places, lengths, first_rows], axis=1)[by_need], runs, span_edges)
