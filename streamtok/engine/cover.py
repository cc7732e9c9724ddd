"""Covers the spans of many rows with few, large blocks. Pure NumPy."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from streamtok.formats.layout import SPAN_BYTES
from streamtok.order import Indices
from streamtok.order.grouping import groups_of
from streamtok.order.orders import BLOCK_TOKENS
from streamtok.rows import Spans
from streamtok.space.tokens import TokenSpace
from streamtok.subsets.stitched import MAX_GAP_TOKENS, Listed, in_place_selection

_MAX_BLOCK_TOKENS = 2 * BLOCK_TOKENS


class Cover(NamedTuple):
    places: Indices
    """Blocks, as `(corpus, shard, start in it, length, first row to need it)`, by that row.

    The shard is one of `fetched_from(corpus)`.
    """
    runs: Indices
    """The spans, cut at shard edges and at what a selection leaves out,
    as `core.assemble` takes them."""
    span_edges: Indices
    """Span `i` is made of runs `span_edges[i]` to `span_edges[i + 1]`."""


class Shards:
    """All the shards of some corpora, end to end, so that one number places any token."""

    def __init__(self, corpora: Sequence[TokenSpace]) -> None:
        self._given_bases, self._selections = _bases_of(corpora), []
        while any(map(in_place_selection, corpora)):
            self._selections.append(_Selections(corpora))
            corpora = self._selections[-1].wholes
        bases = _bases_of(corpora)
        sizes = [corpus.dtype.itemsize for corpus in corpora if corpus.shards[0].part_sums]
        self.read_overhead = SPAN_BYTES // min(sizes) if sizes else 0
        """About how many tokens a read takes in beside its own, as checksums cover whole spans."""
        places, starts = [], []
        for number, corpus in enumerate(corpora):
            shard_starts = np.array(corpus.shard_starts)
            kept = np.flatnonzero(np.diff(shard_starts.clip(0, len(corpus))))
            places.append([np.full_like(kept, number), kept, bases[number] + shard_starts[kept]])
            starts.append(bases[number] + shard_starts[kept].clip(0))
        self._corpus, self._number, self._origin = np.hstack(places)
        self._edges = np.concatenate([*starts, bases[-1:]])

    def cover(self, spans: Spans, groups: Indices | None, spare: float = 0.0) -> Cover:
        """Join spans that touch, and read across short gaps between rows of the same group.

        Gaps between groups are left alone: what lies there is another rank's to fetch. Only the
        shortest are read across, up to `spare` tokens for each that is used.
        """
        rows, rules = spans.owners, spans.corpus
        starts = self._given_bases[spans.corpus] + spans.starts
        stops, span_edges = starts + spans.lengths, np.arange(len(starts) + 1)
        if len(starts) == 0:
            return Cover(np.zeros((0, 5), np.int64), np.zeros((0, 5), np.int64), span_edges)
        span = span_edges[:-1]
        for selections in self._selections:
            edges, shifts = selections.stretches(spans.corpus[span], starts, stops)
            stretches, starts, stops, span = _cut(edges, starts, stops, span)
            starts, stops = starts + (shifts := shifts[stretches]), stops + shifts
        shards, starts, stops, span = _cut(self._edges, starts, stops, span)
        runs = np.zeros((len(starts), 5), np.int64)
        if len(span) > len(rows):
            runs[1:, 4] = continues = span[1:] == span[:-1]
            span_edges = np.flatnonzero(np.r_[True, ~continues, True])
            rows, rules = rows[span], rules[span]
        runs[:, 2], runs[:, 3] = stops - starts, rules

        order = np.argsort(starts)
        lows, highs, rows, shards = starts[order], stops[order], rows[order], shards[order]
        allowed = 0 if groups is None else (np.diff(groups[rows]) == 0) * MAX_GAP_TOKENS
        gaps = lows[1:] - highs[:-1]
        opens = np.r_[True, (gaps > allowed) | (shards[1:] != shards[:-1])]
        if spare:
            shortest = np.flatnonzero(opens[1:] & (gaps <= MAX_GAP_TOKENS) & (np.diff(shards) == 0))
            shortest = shortest[np.argsort(gaps[shortest])]
            added = gaps[shortest] - self.read_overhead
            wasted = self.read_overhead * opens.sum() + added.cumsum()
            opens[1 + shortest[(added <= 0) | (wasted <= spare * runs[:, 2].sum())]] = False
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


class _Selections:
    """Some corpora end to end, among which each selection is to be replaced by its whole."""

    def __init__(self, corpora: Sequence[TokenSpace]) -> None:
        self._corpora, self._shards = corpora, [*map(in_place_selection, corpora)]
        pairs = zip(corpora, self._shards, strict=True)
        self.wholes = [corpus if shard is None else shard.whole for corpus, shard in pairs]
        self._bases, self._whole_bases = _bases_of(corpora), _bases_of(self.wholes)

    def stretches(
        self, numbers: Indices, starts: Indices, stops: Indices
    ) -> tuple[Indices, Indices]:
        """Return the edges of stretches that hold these tokens, and how far on each one's lie."""
        edges, shifts = [], []
        for number, here in groups_of(numbers):
            corpus, shard, base = self._corpora[number], self._shards[number], self._bases[number]
            origins, firsts, zero = np.zeros(1, np.int64), np.zeros(1, np.int64), base
            if shard is not None:
                zero = base - corpus.first_token
                places = cast(Listed, shard.places)
                origins, firsts = places.covering(starts[here] - zero, stops[here] - zero)
            edges.append((zero + firsts).clip(base, self._bases[number + 1]))
            shifts.append(self._whole_bases[number] + origins - (zero + firsts))
        return np.concatenate([*edges, self._bases[-1:]]), np.concatenate(shifts)


def _bases_of(corpora: Sequence[TokenSpace]) -> Indices:
    if sum(map(len, corpora)) >> 63:
        raise ValueError("The sources together have more than 2**63 tokens.")
    return np.cumsum([0, *map(len, corpora)])


def _cut(
    edges: Indices, starts: Indices, stops: Indices, span: Indices
) -> tuple[Indices, Indices, Indices, Indices]:
    """Cut runs at some edges. Return the edge before each part, its start and stop, and its span.

    >>> _cut(np.array([0, 5, 9]), np.array([6, 3]), np.array([7, 8]), np.array([0, 1]))
    (array([1, 0, 1]), array([6, 3, 5]), array([7, 5, 8]), array([0, 1, 1]))
    """
    cells = edges.searchsorted(starts, "right") - 1
    crossing = np.flatnonzero(stops > edges[cells + 1])
    if len(crossing) == 0:
        return cells, starts, stops, span
    counts = np.ones_like(cells)
    counts[crossing] = edges.searchsorted(stops[crossing]) - cells[crossing]
    run = np.repeat(np.arange(len(counts)), counts)
    cells = (cells - np.cumsum(counts) + counts)[run] + np.arange(len(run))
    starts, stops = np.maximum(starts[run], edges[cells]), np.minimum(stops[run], edges[cells + 1])
    return cells, starts, stops, span[run]
