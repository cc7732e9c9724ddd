"""What `documents` and `packed` share: rows of planned pieces, side by side and then padding."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from streamtok.corpus import Corpus
from streamtok.order import Indices, default_block_rows
from streamtok.rows.base import Rows
from streamtok.rows.document_plan import DocumentCounts, DocumentPlan
from streamtok.rows.layout import Labelling, Layout
from streamtok.rows.spans import Spans
from streamtok.rows.stored_columns import StoredColumns
from streamtok.rows.targets import count_without_targets, require_targets
from streamtok.space.tables import Append, cached_tables
from streamtok.storage import Session, with_session

MAX_PAD_ID = (1 << 32) - 1
_MOST_COUNTED_TOKENS = 1 << 30  # Unasked. More would hold up the start.
_log = logging.getLogger("streamtok")


@dataclass(frozen=True, eq=False)
class PaddedRows(Rows):
    plan: DocumentPlan
    pad_id: int
    stored: StoredColumns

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

    def __post_init__(self) -> None:
        limit = f"{self.plan.rules.limit_name}={self.plan.rules.limit}"
        cut = f"Truncating to {limit} may have cut off every answer. " * bool(self.counts.truncated)
        require_targets(self, cut)
        if self.corpus.num_tokens <= _MOST_COUNTED_TOKENS and (count := self.without_targets):
            _log.warning(
                "%d of %d rows have no target, and add nothing to the loss.", count, len(self)
            )

    @cached_property
    def without_targets(self) -> int:
        """How many rows the stored mask leaves no target in. It is read through once to tell."""
        if not self.corpus.stores_mask:
            return 0
        cache_dir, key = self.corpus.cache_dir, self.plan.cache_key
        if key and self.corpus.muted:
            key = key, self.corpus.muted.record
        tables = with_session(partial(cached_tables, cache_dir, "targets", key, self._count))
        return tables.read("count").item()

    async def _count(self, session: Session, append: Append) -> None:
        append("count", np.array([await count_without_targets(self, session)]))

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
            stored=self.stored,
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

    def rows_near(self, token: int) -> range:
        return self.plan.rows_near(token)

    def identity(self) -> dict[str, Any]:
        return {
            "pad_id": self.pad_id,
            "overflow": self.plan.rules.overflow or "error",
            "eos_id": self.corpus.eos_id,
            "bos_id": self.corpus.bos_id,
            "document_boundaries": f"{self.plan.boundaries_digest:012x}",
            "stored_mask": self.corpus.stores_mask,
            "data": self.corpus.fingerprint,
        }
