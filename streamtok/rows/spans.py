"""Spans, which say where rows lie in their corpora, and the same spans once they are in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import Channel
from streamtok.masks.runs import runs_from
from streamtok.order import Indices


@dataclass(frozen=True)
class Spans:
    """Non-empty runs of tokens. Row `i` is made of spans `edges[i]` to `edges[i + 1]`."""

    edges: Indices
    corpus: Indices
    """For each span, an index into `Rows.corpora`."""
    starts: Indices
    lengths: Indices

    @classmethod
    def one_each(cls, starts: Indices, lengths: Indices) -> "Spans":
        """One span per row, all in the first corpus."""
        return cls(np.arange(len(starts) + 1), np.zeros_like(starts), starts, lengths)

    @classmethod
    def concatenate(cls, parts: Sequence["Spans"]) -> "Spans":
        counts = np.concatenate([[0], *(np.diff(part.edges) for part in parts)])
        return cls(
            np.cumsum(counts),
            np.concatenate([part.corpus for part in parts]),
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    @property
    def owners(self) -> Indices:
        """For each span, which of the rows it belongs to."""
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))

    def of_rows(self, start: int, stop: int) -> "Spans":
        edges = self.edges[start : stop + 1]
        own = slice(edges[0], edges[-1])
        return Spans(edges - edges[0], self.corpus[own], self.starts[own], self.lengths[own])


@dataclass(frozen=True)
class Fetched:
    """Rows whose spans are in memory. The arrays are shared, and will soon be written over."""

    rows: Indices
    spans: Spans
    addresses: Indices
    """Where each span starts in every one of `channels`."""
    channels: dict[Channel, NDArray[Any]]

    @classmethod
    def concatenate(cls, parts: Sequence["Fetched"]) -> "Fetched":
        """Join rows, and copy their spans out of the shared arrays."""
        spans = Spans.concatenate([part.spans for part in parts])
        channels = {
            channel: np.concatenate([part.joined(channel) for part in parts])
            for channel in parts[0].channels
        }
        rows = np.concatenate([part.rows for part in parts])
        return cls(rows, spans, np.cumsum(spans.lengths) - spans.lengths, channels)

    def of_rows(self, start: int, stop: int) -> "Fetched":
        addresses = self.addresses[self.spans.edges[start] : self.spans.edges[stop]]
        spans = self.spans.of_rows(start, stop)
        return Fetched(self.rows[start:stop], spans, addresses, self.channels)

    def renumbered(self, rows: Indices) -> "Fetched":
        return replace(self, rows=rows)

    def stacked(self, channel: Channel, length: int) -> NDArray[Any]:
        """Copy spans that all have this length into a `[spans, length]` array, in one gather."""
        values = self.channels[channel]
        if len(self.addresses) == 0:
            return np.empty((0, length), values.dtype)
        return runs_from(values, length)[self.addresses].view(values.dtype).reshape(-1, length)

    def joined(self, channel: Channel) -> NDArray[Any]:
        """Copy all spans into one flat array, back to back."""
        values = self.channels[channel]
        ranges = zip(self.addresses.tolist(), self.spans.lengths.tolist(), strict=True)
        # Joining buffers takes the GIL once; np.concatenate would hand it over for every span.
        view = values.data
        pieces = bytearray().join([view[start : start + length] for start, length in ranges])
        return np.frombuffer(pieces, values.dtype)
