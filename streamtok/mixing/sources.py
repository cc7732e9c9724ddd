"""A mixture's sources as one run of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from streamtok.concurrency import map_concurrently
from streamtok.order import Indices
from streamtok.order.pairs import groups_of
from streamtok.rows.base import Part, Rows, unsliced
from streamtok.rows.layout import Layout
from streamtok.rows.spans import Spans
from streamtok.rows.stored_columns import mixed_columns
from streamtok.rows.windows import Windows
from streamtok.storage import Session

T = TypeVar("T")
_INDEXES_AT_ONCE = 16
_WINDOWS = -1


class Sources:
    """Rows are numbered through the sources in order of name. Source `i` reads `corpora[i]`."""

    def __init__(self, given: Mapping[str, Rows]) -> None:
        self.given = list(given)
        self.names = sorted(given)
        self.rows = [given[name] for name in self.names]
        self.corpora = [corpus for rows in self.rows for corpus in rows.corpora]
        assert len(self.corpora) == len(self.rows)
        self.seq_len = self.rows[0].layout.columns
        self.first_rows = np.cumsum([0, *map(len, self.rows)])
        self.parts = list(map(Part, self.names, self.rows, self.first_rows.tolist()))
        wholes, starts = zip(*map(unsliced, self.rows), strict=True)
        self._wholes = list(wholes)
        self._shifts = np.array(starts) - self.first_rows[:-1]
        self._strides = np.array(
            [whole.stride if isinstance(whole, Windows) else 0 for whole in wholes]
        )
        layouts = [rows.layout for rows in self.rows]
        # A batch has the keys of every source, whichever are in it.
        self.layout = Layout(
            columns=self.seq_len,
            multiple_of=self.seq_len,
            labellings=[layout.labellings[0] for layout in layouts],
            has_loss_mask=any(layout.has_loss_mask for layout in layouts),
            has_segments=any(layout.has_segments for layout in layouts),
            is_one_span=all(layout.is_one_span for layout in layouts),
            lines=layouts[0].lines,
            source_numbers=sorted(range(len(given)), key=self.given.__getitem__),
            stored=mixed_columns({name: rows.layout.stored for name, rows in self.items()}),
        )

    def items(self) -> Iterator[tuple[str, Rows]]:
        return zip(self.names, self.rows, strict=True)

    def as_given(self, by_name: Sequence[T]) -> list[T]:
        """Put a value for each source in the order that the sources were given."""
        values = dict(zip(self.names, by_name, strict=True))
        return [values[name] for name in self.given]

    def split(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return each row's source, and its number among that source's unsliced rows."""
        sources = np.searchsorted(self.first_rows, rows, side="right") - 1
        return sources, rows + self._shifts[sources]

    async def spans(self, session: Session, rows: Indices) -> Spans:
        sources, rows = self.split(rows)
        if self._strides.all():
            return self._window_spans(sources, rows)

        async def spans_of(group: tuple[int, Indices | slice]) -> Spans:
            source, here = group
            if source == _WINDOWS:
                return self._window_spans(sources[here], rows[here])
            spans = await self._wholes[source].spans(session, rows[here])
            return replace(spans, corpus=sources[here][spans.owners])

        groups = groups_of(np.where(self._strides[sources] > 0, _WINDOWS, sources))
        if len(groups) < 2:
            return await spans_of(groups[0] if groups else (_WINDOWS, slice(None)))
        parts = await map_concurrently(spans_of, groups, at_once=_INDEXES_AT_ONCE)
        grouped = np.concatenate([here for _, here in groups])
        return _taken(Spans.concatenate(parts), np.argsort(grouped))

    def _window_spans(self, sources: Indices, rows: Indices) -> Spans:
        starts, lengths = rows * self._strides[sources], np.full(len(rows), self.seq_len + 1)
        return replace(Spans.one_each(starts, lengths), corpus=sources)


def _taken(spans: Spans, rows: Indices) -> Spans:
    counts = np.diff(spans.edges)[rows]
    edges = np.r_[0, np.cumsum(counts)]
    taken = np.repeat(spans.edges[rows] - edges[:-1], counts) + np.arange(edges[-1])
    return Spans(edges, spans.corpus[taken], spans.starts[taken], spans.lengths[taken])
