"""What rows tell the engine: the spans that they lie in, and the layout of their batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.order import Indices
from streamtok.order.grouping import groups_of
from streamtok.space.tables import Tables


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


class StoredColumns(NamedTuple):
    dtypes: Mapping[str, np.dtype[Any]] = {}
    per_token: bool = False
    """Whether a row has a value under each token, and not just one."""
    tables: Sequence[Tables] = ()
    """For each corpus: where its documents end, and the bits of each column, in order of name."""

    def look_up(self, spans: Spans) -> tuple[Spans, dict[str, NDArray[Any]]]:
        """Return spans with the values of the document that each starts in. It blocks."""
        values = {name: np.empty(len(spans.starts), dtype) for name, dtype in self.dtypes.items()}
        for corpus, here in groups_of(spans.corpus):
            documents = self.tables[corpus].count_up_to("ends", spans.starts[here])
            for nth, column in enumerate(values.values()):
                bits = self.tables[corpus].take(str(nth), documents)
                column[here] = bits.view(np.promote_types(column.dtype, np.int64))
        return spans, values


class Labelling(NamedTuple):
    finds_documents: bool = False
    """Whether a target that starts a document ends its segment, and counts only if it is BOS."""
    pad_id: int = 0


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A span of n tokens fills n - 1 columns. A row's spans lie side by side, and then padding."""

    columns: int
    """The most that a row fills."""
    multiple_of: int
    """A batch is as wide as its fullest row, rounded up to a multiple of this."""
    labellings: Sequence[Labelling]
    """One for each of `Rows.corpora`."""
    has_loss_mask: bool
    has_segments: bool
    is_one_span: bool
    """Whether each row is one span that fills it."""
    lines: int = 1
    """Above 1, each row has that many spans, one above the other: `[B, lines, T]`."""
    filler_id: int = 0
    """The token in the rows that fill up a last batch."""
    source_numbers: Sequence[int] | None = None
    """For each corpus, what the batch's `source` says of its rows."""
    stored: StoredColumns = field(default_factory=StoredColumns)

    @property
    def widest(self) -> int:
        return -(-self.columns // self.multiple_of) * self.multiple_of

    @property
    def width_varies(self) -> bool:
        """Whether a batch's rows decide how wide it is."""
        return self.multiple_of < self.columns
