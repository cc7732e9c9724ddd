"""Rows of whole documents: one to a row, several side by side, or a pair one above the other."""

import logging
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from streamtok.concurrency import in_thread
from streamtok.corpus import Corpus
from streamtok.limits import MAX_SEQ_LEN, checked_int
from streamtok.order import Indices
from streamtok.order.balancing import Balancing
from streamtok.order.orders import default_block_rows
from streamtok.packing import LOOKAHEAD
from streamtok.rows.base import Rows
from streamtok.rows.checks import count_without_targets, require_targets
from streamtok.rows.document_plan import DocumentCounts, Overflow, Rules, plan, stored_columns
from streamtok.rows.layout import Labelling, Layout, Spans
from streamtok.space.tables import Append, cached_tables
from streamtok.storage import Session, with_session

_PLAN_VERSION = 1
_MAX_PAD_ID = (1 << 32) - 1
_MOST_COUNTED_TOKENS = 1 << 30  # Unasked. More would hold up the start.
_log = logging.getLogger("streamtok")


def documents(
    corpus: Corpus,
    max_len: int,
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    overflow: Overflow | None = None,
    columns: Iterable[str] = (),
) -> "Documents":
    """View a corpus as one document per row. The first call reads all boundaries, and is cached.

    A document of n tokens fills n - 1 columns, and one more with `bos_id`. `rows.counts` says what
    was split, truncated or dropped.

    Args:
        corpus: Tokens with a document index, an `eos_id` or a `bos_id`.
        max_len: The most columns that a document may fill.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        multiple_of: A batch's width is rounded up to a multiple of this, which limits how many
            shapes a compiler sees.
        overflow: What becomes of a longer document: `"split"` over several rows, `"truncate"`,
            `"drop"` or `"error"`. By default it is split, or an error if there is a stored mask.
        columns: Stored columns of numbers to put in each batch, as `[B]`, under their own names.
    """
    rules = Rules(max_len, "max_len", overflow).checked(corpus)
    return Documents(corpus, rules, pad_id, multiple_of, columns)


def packed(
    corpus: Corpus,
    seq_len: int,
    *,
    pad_id: int = 0,
    overflow: Overflow | None = None,
    max_document_len: int | None = None,
    columns: Iterable[str] = (),
) -> "Packed":
    """View a corpus as rows of whole documents. The first call plans them, and is cached.

    `rows.padding` is the share of columns left unused, and `rows.counts` says what was split,
    truncated or dropped.

    Args:
        corpus: Tokens with a document index, an `eos_id` or a `bos_id`.
        seq_len: How many columns a batch has.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        overflow: What becomes of a document that is too long: `"split"` into pieces, `"truncate"`,
            `"drop"` or `"error"`. By default it is split, or an error if there is a stored mask.
        max_document_len: The most columns that one document may fill. By default `seq_len`.
        columns: Stored columns of numbers to put in each batch, as `[B, T]`, under their own names.
    """
    seq_len = checked_int("seq_len", seq_len, 1, MAX_SEQ_LEN)
    name = "seq_len" if max_document_len is None else "max_document_len"
    limit = seq_len if max_document_len is None else checked_int(name, max_document_len, 1, seq_len)
    rules = Rules(limit, name, overflow, capacity=seq_len).checked(corpus)
    return Packed(corpus, rules, pad_id, seq_len, columns)


def pairs(
    corpus: Corpus,
    max_len: int,
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    overflow: Literal["truncate", "drop", "error"] | None = None,
    columns: Iterable[str] = (),
) -> "Documents":
    """View a corpus of preference pairs as one pair per row.

    A batch's arrays are `[B, 2, T]`: chosen, then rejected. `loss_mask` covers the answers.

    Args:
        corpus: What `tokenize` wrote from `chosen` and `rejected`, or `st.write(..., pairs=True)`.
        max_len: The most columns that a side may fill. One of n tokens fills n - 1.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        multiple_of: A batch's width is rounded up to a multiple of this.
        overflow: What becomes of a longer side: `"truncate"` cuts its end off, and `"drop"` leaves
            out the whole pair. By default it is an error. A pair from `tokenize` is also left
            out if cutting makes its sides equal.
        columns: Stored columns of numbers to put in each batch, as `[B]`, under their own names.
    """
    rules = Rules(max_len, "max_len", overflow, paired=True).checked(corpus)
    return Documents(corpus, rules, pad_id, multiple_of, columns)


class Documents(Rows):
    """Rows that a cached plan makes of pieces of documents, and that are then padded."""

    balancing: Balancing = "length"

    def __init__(
        self, corpus: Corpus, rules: Rules, pad_id: int, multiple_of: int, columns: Iterable[str]
    ) -> None:
        self.corpus, self.corpora, self.rules = corpus, [corpus], rules
        self.pad_id = checked_int("pad_id", pad_id, 0, _MAX_PAD_ID)
        # Only with BOS does a piece run on into the next document, by one token.
        runs_on = corpus.bos_id is not None and not rules.paired
        self.layout = Layout(
            columns=rules.capacity or rules.limit,
            multiple_of=checked_int("multiple_of", multiple_of, 1, MAX_SEQ_LEN),
            labellings=[Labelling(finds_documents=runs_on, pad_id=self.pad_id)],
            has_loss_mask=True,
            has_segments=True,
            is_one_span=False,
            lines=2 if rules.paired else 1,
            filler_id=self.pad_id,
            stored=stored_columns(corpus, columns, per_token=bool(rules.capacity)),
        )
        self._key = corpus.cache_key and (_PLAN_VERSION, corpus.cache_key, rules)
        build = partial(plan, corpus, rules)
        opening = partial(cached_tables, corpus.cache_dir, "rows", self._key, build)
        self._plan = with_session(opening)
        self.num_rows, self._boundaries_digest, *counts = self._plan.read("summary").tolist()
        self.counts = DocumentCounts(*counts)
        """How many documents were split, truncated or dropped, and how many tokens that lost."""
        self.counts.report(self.num_rows, rules)

        self.block_rows = default_block_rows(corpus.num_tokens // len(self))
        self.max_row_tokens = self.layout.lines * (rules.limit + 1)
        if rules.capacity:  # A piece of one pair is two tokens.
            self.max_row_tokens = 2 * rules.capacity
        # What was dropped or cut off lies between neighbours, and is read across unless it is long.
        self.mean_row_tokens = min(-(-corpus.num_tokens // len(self)), 8 * self.max_row_tokens)
        if rules.capacity:  # A block's last rows fill their gaps from the next block's documents.
            self.mean_row_tokens += self.mean_row_tokens // 4

        cut = f"Truncating to {rules.limit_name}={rules.limit} may have cut off every answer. "
        require_targets(self, cut if self.counts.truncated else "")
        if corpus.num_tokens <= _MOST_COUNTED_TOKENS and (count := self.without_targets):
            _log.warning("%d of %d rows have no target, so they teach nothing.", count, len(self))

    @cached_property
    def without_targets(self) -> int:
        """How many rows the stored mask leaves no target in. It is read through once to tell."""
        if not self.corpus.stores_mask:
            return 0
        cache_dir, muted = self.corpus.cache_dir, self.corpus.muted
        key = self._key and (self._key, muted and muted.record)
        tables = with_session(partial(cached_tables, cache_dir, "targets", key, self._count))
        return tables.read("count").item()

    async def _count(self, session: Session, append: Append) -> None:
        append("count", np.array([await count_without_targets(self, session)]))

    def shard_edges(self) -> Indices:
        return self._plan.read("shard_edges")

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await in_thread(partial(self._look_up, rows))

    def rows_near(self, token: int) -> range:
        def first_token(row: int) -> int:
            return self._look_up(np.array([row])).starts.item(0)

        stop = bisect_right(range(len(self)), token, key=first_token)
        # Rows open in stored order, and a piece that fills a gap passes fewer than `LOOKAHEAD`.
        return range(max(0, stop - LOOKAHEAD - 1), stop)

    def _look_up(self, rows: Indices) -> Spans:
        firsts, stops = rows * self.layout.lines, (rows + 1) * self.layout.lines
        if self.rules.capacity:
            firsts, stops = self._plan.pairs_at("rows", rows)
        edges = np.r_[0, np.cumsum(stops - firsts)]
        pieces = np.arange(edges[-1]) + np.repeat(firsts - edges[:-1], stops - firsts)
        starts, sizes = self._plan.pairs_at("pieces", 2 * pieces)
        return Spans(edges, np.zeros_like(starts), starts, sizes + 1)

    def identity(self) -> dict[str, Any]:
        limit, capacity = self.rules.limit, self.rules.capacity
        shape = {"rows": "pairs" if self.rules.paired else "documents", "max_len": limit}
        if capacity:
            shape = {"rows": "packed", "seq_len": capacity, "max_document_len": limit}
        return shape | {
            "pad_id": self.pad_id,
            "overflow": self.rules.overflow,
            "eos_id": self.corpus.eos_id,
            "bos_id": self.corpus.bos_id,
            "document_boundaries": f"{self._boundaries_digest:012x}",
            "stored_mask": self.corpus.stores_mask,
            "data": self.corpus.fingerprint,
        }


class Packed(Documents):
    balancing = "cost"

    @property
    def padding(self) -> float:
        """The share of all columns that is padding."""
        return 1 - self.counts.pairs / (len(self) * self.layout.columns)
