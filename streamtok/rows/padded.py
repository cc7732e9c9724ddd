"""What `documents` and `packed` share: rows of planned pieces, side by side and then padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamtok.corpus import Corpus
from streamtok.order import Indices, default_block_rows
from streamtok.rows.base import Rows
from streamtok.rows.document_plan import DocumentCounts, DocumentPlan
from streamtok.rows.layout import Labelling, Layout
from streamtok.rows.spans import Spans
from streamtok.storage import Session

MAX_PAD_ID = (1 << 32) - 1


@dataclass(frozen=True, eq=False)
class PaddedRows(Rows):
    plan: DocumentPlan
    pad_id: int

    @property
    def corpus(self) -> Corpus:
        return self.plan.corpus

    @property
    def counts(self) -> DocumentCounts:
        """How many documents were split, truncated or dropped, and how many tokens that lost."""
        return self.plan.counts

    def __len__(self) -> int:
        return self.plan.num_rows

    @property
    def corpora(self) -> Sequence[Corpus]:
        return (self.corpus,)

    def _layout(self, columns: int, multiple_of: int) -> Layout:
        # Only with BOS does a piece run on into the next document, by one token.
        labelling = Labelling(finds_documents=self.corpus.bos_id is not None, pad_id=self.pad_id)
        return Layout(
            columns=columns,
            multiple_of=multiple_of,
            labellings=[labelling],
            has_loss_mask=True,
            has_segments=True,
            is_one_span=False,
            filler_id=self.pad_id,
        )

    @property
    def mean_row_tokens(self) -> int:
        # What was dropped or cut off lies between neighbours, and is read across unless it is long.
        return min(-(-self.corpus.num_tokens // len(self)), 8 * self.max_row_tokens)

    @property
    def block_rows(self) -> int:
        return default_block_rows(self.corpus.num_tokens // len(self))

    def shard_edges(self) -> Indices:
        return self.plan.shard_edges

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.plan.spans(session, rows)

    def identity(self) -> dict[str, Any]:
        return {
            "pad_id": self.pad_id,
            "overflow": self.plan.rules.overflow or "error",
            "eos_id": self.corpus.eos_id,
            "bos_id": self.corpus.bos_id,
            "document_boundaries": f"{self.plan.boundaries_digest:012x}",
            "stored_mask": self.corpus.has_mask,
            "data": self.corpus.fingerprint,
        }
