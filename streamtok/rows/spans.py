"""Spans, which say where rows lie in their corpora."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    def windows(cls, corpus: Indices, starts: Indices, length: int) -> "Spans":
        """One span for each row, all of one length."""
        return cls(np.arange(len(starts) + 1), corpus, starts, np.full(len(starts), length))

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

    def columns(self, lines: int) -> Indices:
        """Return how many columns each row fills. In several lines, each span has its own."""
        join = np.add if lines == 1 else np.maximum
        return join.reduceat(self.lengths - 1, self.edges[:-1])

    def of_rows(self, start: int, stop: int) -> "Spans":
        edges = self.edges[start : stop + 1]
        kept = slice(edges[0], edges[-1])
        return Spans(edges - edges[0], self.corpus[kept], self.starts[kept], self.lengths[kept])
