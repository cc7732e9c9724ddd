"""What `documents` and `packed` share: rows of planned pieces, side by side and then padding."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import CompactBatch, HostBatch
from streamtok.corpus import Channel, Corpus, common_dtype
from streamtok.corpus.boundaries import crossings
from streamtok.masks import label_runs
from streamtok.masks.runs import copy_runs
from streamtok.order import Indices, default_block_rows
from streamtok.rows.base import Cuts, Rows
from streamtok.rows.document_plan import DocumentCounts, DocumentPlan
from streamtok.rows.spans import Fetched, Spans
from streamtok.storage import Session

MAX_PAD_ID = (1 << 32) - 1


@dataclass(frozen=True, eq=False)
class PaddedRows(Rows):
    plan: DocumentPlan
    pad_id: int

    @abstractmethod
    def width(self, longest: int) -> int:
        """Return how many columns a batch has, given how many its fullest row fills."""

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

    @property
    def channels(self) -> Sequence[Channel]:
        if self.corpus.has_index and self.corpus.bos_id is not None:
            return (*super().channels, "starts")
        return super().channels

    @property
    def mean_row_tokens(self) -> int:
        # What was dropped or cut off lies between neighbours, and is read across unless it is long.
        return min(-(-self.corpus.num_tokens // len(self)), 8 * self.max_row_tokens)

    @property
    def row_bytes(self) -> int:
        width = self.width(self.plan.rules.limit)
        token_bytes = self._dtype(self.corpus.dtype).itemsize
        return width * (2 * token_bytes + 1 + 2 * np.min_scalar_type(width).itemsize)

    @property
    def block_rows(self) -> int:
        return default_block_rows(self.corpus.num_tokens // len(self))

    def shard_edges(self) -> Indices:
        return self.plan.shard_edges

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await self.plan.spans(session, rows)

    def assemble(self, fetched: Fetched, cuts: Cuts) -> list[HostBatch]:
        filled = np.diff(np.r_[0, np.cumsum(fetched.spans.lengths - 1)][fetched.spans.edges])
        listed = filled.tolist()
        widths = [self.width(max(listed[a:b], default=1)) for a, b in pairwise(cuts.edges)]
        counts = np.diff(cuts.edges)
        flat = self._lay_out(fetched, padding=np.repeat(widths, counts) - filled)
        batches: list[HostBatch] = []
        start, width_varies = 0, self.width(1) != self.width(self.plan.rules.limit)
        for count, width in zip(counts.tolist(), widths, strict=True):
            own = slice(start, start := start + count * width)
            compact = {key: array[own].reshape(count, width) for key, array in flat.items()}
            batches.append(cuts.pad(CompactBatch(compact, width_varies), self.pad_id))
        return batches

    def _lay_out(self, fetched: Fetched, padding: Indices) -> dict[str, NDArray[Any]]:
        """Put all rows end to end, as runs of columns: a row's pieces, then its padding."""
        spans, tokens = fetched.spans, fetched.channels["tokens"]
        owners, sizes = spans.owners, spans.lengths - 1
        piece_runs = np.arange(len(owners)) + owners
        padding_runs = spans.edges[1:] + np.arange(len(padding))
        ids, lengths = np.zeros((2, len(owners) + len(padding)), np.int64)
        ids[piece_runs] = np.arange(1, len(owners) + 1) - spans.edges[owners]
        lengths[piece_runs], lengths[padding_runs] = sizes, padding
        last_columns, last_tokens = np.cumsum(lengths) - 1, fetched.addresses + sizes
        piece_ends = last_columns[piece_runs]

        def gather(values: NDArray[Any], filler: int) -> NDArray[Any]:
            out = np.full(lengths.sum(), filler, values.dtype)
            copy_runs(values, fetched.addresses, out, piece_ends + 1 - sizes, sizes)
            return out

        segment_ids, position_ids = label_runs(ids, lengths)
        loss_mask = segment_ids != 0
        position_ids *= loss_mask
        if (dtype := self._dtype(tokens.dtype)) == tokens.dtype:
            inputs = gather(tokens, self.pad_id)
        else:
            inputs = np.where(loss_mask, gather(tokens, 0), np.array([self.pad_id], dtype))

        # Each target is the next input, except at the end of a run.
        targets = np.roll(inputs, -1)
        targets[last_columns[padding_runs]] = self.pad_id
        targets[piece_ends] = tokens[last_tokens]

        if self.corpus.has_mask:
            loss_mask = gather(fetched.channels["mask"][1:], 0) != 0
        if self.corpus.bos_id is not None:
            loss_mask[piece_ends[self._ends_astray(fetched, last_tokens)]] = False
        return {
            "inputs": inputs,
            "targets": targets,
            "loss_mask": loss_mask,
            "segment_ids": segment_ids,
            "position_ids": position_ids,
        }

    def _ends_astray(self, fetched: Fetched, last: Indices) -> NDArray[np.bool_]:
        """Say which pieces end on the next document's first token, although that is no BOS."""
        tokens, starts = fetched.channels["tokens"], None
        if self.corpus.has_index:
            starts = fetched.channels["starts"][last - 1], fetched.channels["starts"][last]
        crosses = crossings(self.corpus, tokens[last - 1], tokens[last], starts)
        return crosses & (tokens[last] != self.corpus.bos_id)

    def _dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        if self.pad_id <= np.iinfo(stored).max:
            return stored
        return common_dtype([stored, np.min_scalar_type(self.pad_id)])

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
