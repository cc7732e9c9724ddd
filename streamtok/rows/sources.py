"""A mixture's sources as one run of rows. Sources of a kind are handled together, in one gather."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import CompactBatch
from streamtok.concurrency import map_concurrently
from streamtok.corpus import common_dtype
from streamtok.order import Indices
from streamtok.order.mixture import groups_of
from streamtok.rows.base import Cuts, Rows, RowSlice
from streamtok.rows.documents import Documents
from streamtok.rows.padded import PaddedRows
from streamtok.rows.spans import Fetched, Spans
from streamtok.rows.windows import Windows
from streamtok.storage import Session

Compact: TypeAlias = dict[str, NDArray[Any]]

_INDEXES_AT_ONCE = 16
_WINDOWS = -1


def columns_of(rows: Rows) -> int:
    """Return the `seq_len` or `max_len` of rows of tokens."""
    if isinstance(rows, RowSlice):
        return columns_of(rows.whole)
    return rows.max_len if isinstance(rows, Documents) else cast(Windows, rows).seq_len


def unsliced(rows: Rows) -> tuple[Rows, int]:
    """Return the rows that these are a slice of, or themselves, and where they start in those."""
    return (rows.whole, rows.start) if type(rows) is RowSlice else (rows, 0)


class Sources:
    """Rows are numbered through the sources in order of name. Source `i` reads `corpora[i]`."""

    def __init__(self, given: Mapping[str, Rows]) -> None:
        self.given = list(given)
        self.names = sorted(given)
        self.rows = [given[name] for name in self.names]
        self.corpora = [corpus for rows in self.rows for corpus in rows.corpora]
        assert len(self.corpora) == len(self.rows)
        self.seq_len = columns_of(self.rows[0])
        self.first_rows = np.cumsum([0, *map(len, self.rows)])
        self._labels = np.array(sorted(range(len(given)), key=self.given.__getitem__), np.int16)
        wholes, starts = zip(*map(unsliced, self.rows), strict=True)
        self._wholes = list(map(_at_full_width, wholes))
        self._shifts = np.array(starts) - self.first_rows[:-1]
        self._strides = np.array([w.stride if isinstance(w, Windows) else 0 for w in self._wholes])
        first_of_kind: dict[Hashable, int] = {}
        self._kinds = np.array(
            [first_of_kind.setdefault(_kind(rows), i) for i, rows in enumerate(self._wholes)]
        )
        self._has_padding = any(isinstance(rows, PaddedRows) for rows in wholes)
        self._has_segments = self._has_padding or any(rows.document_masks for rows in wholes)
        self._has_loss_mask = self._has_segments or any(corpus.has_mask for corpus in self.corpora)

    @property
    def row_bytes(self) -> int:
        token_bytes = common_dtype(corpus.dtype for corpus in self.corpora).itemsize
        label_bytes = self._has_segments * 2 * np.min_scalar_type(self.seq_len).itemsize
        column_bytes = token_bytes * (1 + self._has_padding) + self._has_loss_mask + label_bytes
        return max((self.seq_len + 1) * column_bytes, *(rows.row_bytes for rows in self.rows))

    def items(self) -> Iterator[tuple[str, Rows]]:
        return zip(self.names, self.rows, strict=True)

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
        return _taken(Spans.concatenate(parts), np.argsort(grouped))[0]

    def _window_spans(self, sources: Indices, rows: Indices) -> Spans:
        starts, lengths = rows * self._strides[sources], np.full(len(rows), self.seq_len + 1)
        return replace(Spans.one_each(starts, lengths), corpus=sources)

    def assemble(self, fetched: Fetched) -> CompactBatch:
        """Make one batch of all the rows, with the keys of every source, whichever are in it."""
        if self._strides.all():  # A window is one span, which names its source without a search.
            sources = fetched.spans.corpus
            rows = fetched.rows + self._shifts[sources]
        else:
            sources, rows = self.split(fetched.rows)
        labels = {"source": self._labels[sources]}
        if not self._kinds.any():
            return CompactBatch(self._assemble_kind(0, fetched.renumbered(rows)) | labels)
        parts = []
        for kind, here in groups_of(self._kinds[sources]) or [(0, slice(None))]:
            spans, taken = _taken(fetched.spans, np.arange(len(rows))[here])
            own = Fetched(rows[here], spans, fetched.addresses[taken], fetched.channels)
            parts.append((here, self._completed(self._assemble_kind(kind, own), len(own.rows))))
        joined = {}
        for key, first in parts[0][1].items():
            dtypes = {part[key].dtype for _, part in parts}
            dtype = first.dtype if len(dtypes) == 1 else common_dtype(dtypes)
            joined[key] = np.empty((len(rows), first.shape[1]), dtype)
            for here, part in parts:
                joined[key][here] = part[key]
        return CompactBatch(joined | labels)

    def _assemble_kind(self, kind: int, fetched: Fetched) -> Compact:
        rows = self._wholes[kind]
        channels = {channel: fetched.channels[channel] for channel in rows.channels}
        spans = replace(fetched.spans, corpus=np.zeros_like(fetched.spans.corpus))
        own = replace(fetched, spans=spans, channels=channels)
        (batch,) = rows.assemble(own, Cuts([0, len(fetched.rows)]))
        assert isinstance(batch, CompactBatch)
        return batch.compact

    def _completed(self, compact: Compact, num_rows: int) -> Compact:
        """Add the keys that only other sources have: a row that lacks them is one document."""
        shape = (num_rows, self.seq_len)
        defaults: Compact = {}
        if self._has_loss_mask:
            defaults["loss_mask"] = np.broadcast_to(np.True_, shape)
        if self._has_segments:
            columns = np.arange(self.seq_len, dtype=np.min_scalar_type(self.seq_len))
            defaults["segment_ids"] = np.broadcast_to(np.uint8(1), shape)
            defaults["position_ids"] = np.broadcast_to(columns, shape)
        if self._has_padding and (tokens := compact.pop("tokens", None)) is not None:
            compact = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]} | compact
        return compact | {key: array for key, array in defaults.items() if key not in compact}


def _at_full_width(rows: Rows) -> Rows:
    return replace(rows, multiple_of=rows.max_len) if isinstance(rows, Documents) else rows


def _kind(rows: Rows) -> Hashable:
    """Return all that `rows.assemble` depends on: sources of a kind can stand in for each other."""
    (corpus,) = rows.corpora
    documents = (corpus.eos_id, corpus.bos_id, corpus.has_index, corpus.is_fully_indexed)
    if isinstance(rows, Windows):
        return Windows, corpus.has_mask, rows.document_masks and documents
    if isinstance(rows, PaddedRows):
        return PaddedRows, corpus.has_mask, documents, rows.pad_id
    return rows


def _taken(spans: Spans, rows: Indices) -> tuple[Spans, Indices]:
    """Return the spans of some rows, and their indices."""
    counts = np.diff(spans.edges)[rows]
    edges = np.r_[0, np.cumsum(counts)]
    taken = np.repeat(spans.edges[rows] - edges[:-1], counts) + np.arange(edges[-1])
    return Spans(edges, spans.corpus[taken], spans.starts[taken], spans.lengths[taken]), taken
