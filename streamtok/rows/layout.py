"""A layout: all that the engine needs to know, beyond their spans, to make batches of some rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamtok.rows.stored_columns import StoredColumns


class Labelling(NamedTuple):
    """How the spans of one corpus are labelled."""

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
