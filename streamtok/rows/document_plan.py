"""Decides which pieces of which documents each row holds, in one cached pass over their ends.

The plan is a table on disk: 16 bytes a piece, and 8 more a packed row. Only the part that some
rows need is ever in memory.
"""

import hashlib
import logging
from bisect import bisect_right
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.order import Indices
from streamtok.packing import LOOKAHEAD, Packer, split
from streamtok.rows.spans import Spans
from streamtok.space.boundaries import feed_ends, require_boundaries
from streamtok.space.tables import Append, Tables, cached_tables
from streamtok.storage import Session, with_session

Overflow: TypeAlias = Literal["split", "truncate", "drop", "error"]

_log = logging.getLogger("streamtok")
_PLAN_VERSION = 1
_READS_AT_ONCE = 32


@dataclass
class DocumentCounts:
    """What became of a corpus's documents."""

    documents: int = 0
    too_short: int = 0
    """Documents with no (input, target) pair, such as empty ones. They are in no row."""
    split: int = 0
    truncated: int = 0
    dropped: int = 0
    dropped_tokens: int = 0
    """The tokens of dropped documents, and those cut from truncated ones."""
    pairs: int = 0
    """How many columns the documents fill, over all rows."""


@dataclass(frozen=True)
class Rules:
    limit: int
    """The most pairs that a document may have before it overflows."""
    limit_name: str = field(repr=False)
    overflow: Overflow | None
    """None is an error too, with advice about stored masks."""
    capacity: int | None = None
    """How many pairs a packed row holds. With None, each piece is a row."""
    paired: bool = False
    """Whether each two documents make a row together, or none."""
    distinct_sides: bool = False
    """Whether a pair is dropped if truncating makes its sides equal."""


class DocumentPlan:
    """A plan's summary, and the way to its table. It pickles without the table."""

    def __init__(self, corpus: Corpus, rules: Rules) -> None:
        self.corpus, self.rules = corpus, rules
        self._opened: Tables | None = None
        self.num_rows, self.boundaries_digest, *counts = self._tables.read("summary").tolist()
        self.counts = DocumentCounts(*counts)
        self.shard_edges = self._tables.read("shard_edges")
        self._report()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    @property
    def cache_key(self) -> Any:
        return self.corpus.cache_key and (_PLAN_VERSION, self.corpus.cache_key, self.rules)

    @property
    def _tables(self) -> Tables:
        # Not a `cached_property`, whose lock all plans share: one may be built from another.
        if self._opened is None:
            build = partial(_plan, self.corpus, self.rules)
            self._opened = with_session(
                partial(cached_tables, self.corpus.cache_dir, "rows", self.cache_key, build)
            )
        return self._opened

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return await in_thread(partial(self._look_up, rows))

    def rows_near(self, token: int) -> range:
        def first_token(row: int) -> int:
            return self._look_up(np.array([row])).starts.item(0)

        stop = bisect_right(range(self.num_rows), token, key=first_token)
        # Rows open in stored order, and a piece that fills a gap passes fewer than `LOOKAHEAD`.
        return range(max(0, stop - LOOKAHEAD - 1), stop)

    def _look_up(self, rows: Indices) -> Spans:
        pieces, edges = rows, np.arange(len(rows) + 1)
        if self.rules.capacity is not None:
            firsts, stops = self._tables.pairs_at("rows", rows)
            edges = np.r_[0, np.cumsum(stops - firsts)]
            pieces = np.arange(edges[-1]) + np.repeat(firsts - edges[:-1], stops - firsts)
        elif self.rules.paired:
            pieces, edges = np.add.outer(2 * rows, np.arange(2)).ravel(), edges + edges
        starts, sizes = self._tables.pairs_at("pieces", 2 * pieces)
        return Spans(edges, np.zeros_like(starts), starts, sizes + 1)

    def _report(self) -> None:
        counts, limit = self.counts, f"{self.rules.limit_name}={self.rules.limit}"
        if self.num_rows == 0:
            advice = "Check that the corpus holds whole documents, and any eos_id or bos_id."
            if counts.dropped:
                advice = f"Raise {self.rules.limit_name}."
            if counts.dropped and self.rules.overflow == "drop":
                advice = f'Raise {self.rules.limit_name}, or pass overflow="truncate".'
            raise DataError(
                f"There are no rows: of {counts.documents:,} documents, {counts.dropped:,} were "
                f"dropped as longer than {limit}, and {counts.too_short:,} have under two tokens. "
                f"{advice}"
            )
        _log.log(
            logging.WARNING if counts.truncated or counts.dropped else logging.INFO,
            f"{counts.documents:,} documents make {self.num_rows:,} rows. Of those longer than "
            f"{limit}, {counts.split:,} were split, {counts.truncated:,} truncated and "
            f"{counts.dropped:,} dropped, losing {counts.dropped_tokens:,} tokens. "
            f"{counts.too_short:,} were too short to have a target.",
        )


def checked_overflow(corpus: Corpus, overflow: Overflow | None) -> Overflow | None:
    """Check that a corpus has documents, and settle what `overflow=None` means for it."""
    if not isinstance(corpus, Corpus):
        raise TypeError(f"Pass a corpus from open_corpus, not {type(corpus).__name__}.")
    if overflow not in (None, *get_args(Overflow)):
        raise ValueError(
            f'overflow must be "split", "truncate", "drop" or "error", not {overflow!r}.'
        )
    require_boundaries(corpus)
    return "split" if overflow is None and not corpus.stores_mask else overflow


async def _plan(corpus: Corpus, rules: Rules, session: Session, append: Append) -> None:
    planner = Planner(corpus, rules, append)
    await feed_ends(corpus, session, planner.add, "Planning rows of")
    await in_thread(planner.finish)


class Planner:
    """Takes document ends in order, and writes the plan's tables."""

    def __init__(self, corpus: Corpus, rules: Rules, append: Append) -> None:
        self._corpus, self._rules, self._append = corpus, rules, append
        self._packer = None if rules.capacity is None else Packer(rules.capacity)
        self._counts = DocumentCounts()
        self._digest = hashlib.blake2b(digest_size=6)
        self._last_end = self._num_pieces = self._num_rows = 0
        self._unpaired = np.empty(0, np.int64)
        self._shard_starts = corpus.file_starts
        self._shard_edges = np.zeros_like(self._shard_starts)

    def add(self, ends: Indices) -> None:
        if self._rules.paired:
            ends = np.r_[self._unpaired, ends]
            ends, self._unpaired = np.split(ends, [len(ends) // 2 * 2])
            if len(ends) == 0:
                return
        starts = np.r_[self._last_end, ends[:-1]]
        lengths = ends - starts
        sizes = np.maximum(lengths - 1, 0)
        if self._corpus.bos_id is not None and not self._rules.paired:
            sizes += (lengths > 0) & (ends < self._corpus.num_tokens)
        self._counts.too_short += int((sizes == 0).sum())
        if self._rules.distinct_sides and self._rules.overflow == "truncate":
            equal = self._equal_once_cut(starts, lengths).repeat(2)
            self._counts.dropped += int(equal.sum())
            self._counts.dropped_tokens += int(lengths[equal].sum())
            sizes[equal] = 0
        sizes = self._within_limit(starts, lengths, sizes)
        if self._rules.paired:
            widowed = (sizes > 0) & (sizes.reshape(-1, 2)[:, ::-1].ravel() == 0)
            self._counts.dropped += int(widowed.sum())
            self._counts.dropped_tokens += int((sizes[widowed] + 1).sum())
            sizes[widowed] = 0
        self._counts.documents += len(ends)
        self._counts.pairs += int(sizes.sum())
        self._digest.update(ends[lengths > 0].astype("<i8").tobytes())
        self._last_end = int(ends[-1])
        for pieces in split(starts, sizes, self._rules.limit):
            self._write(*pieces)

    def finish(self) -> None:
        if len(self._unpaired):
            raise DataError("The corpus has an odd number of documents, so they are not pairs.")
        self._write(np.empty(0, np.int64), np.empty(0, np.int64), is_last=True)
        if self._packer is not None:
            self._append("rows", np.array([self._num_pieces]))
        summary = [self._num_rows, int(self._digest.hexdigest(), 16), *astuple(self._counts)]
        self._append("summary", np.array(summary))
        self._append("shard_edges", self._shard_edges)

    def _equal_once_cut(self, starts: Indices, lengths: Indices) -> NDArray[np.bool_]:
        kept = self._rules.limit + 1
        equal = (lengths[::2] >= kept) & (lengths[1::2] >= kept)

        async def compare(session: Session) -> list[bool]:
            async def is_equal(pair: list[int]) -> bool:
                one, other = [await self._corpus.fetch(session, at, at + kept) for at in pair]
                return np.array_equal(one, other)

            pairs = starts.reshape(-1, 2)[equal].tolist()
            return await map_concurrently(is_equal, pairs, at_once=_READS_AT_ONCE)

        if equal.any():
            equal[equal] = with_session(compare)
        return equal

    def _within_limit(self, starts: Indices, lengths: Indices, sizes: Indices) -> Indices:
        rules, counts = self._rules, self._counts
        too_long = sizes > rules.limit
        count = int(too_long.sum())
        if rules.overflow == "split":
            counts.split += count
        elif rules.overflow == "truncate":
            counts.truncated += count
            counts.dropped_tokens += int((lengths[too_long] - rules.limit - 1).sum())
            return np.minimum(sizes, rules.limit)
        elif rules.overflow == "drop":
            counts.dropped += count
            counts.dropped_tokens += int(lengths[too_long].sum())
            return np.where(too_long, 0, sizes)
        elif count:
            first = int(too_long.argmax())
            shard, offset = self._corpus.origin(int(starts[first]))
            number = counts.documents + first
            side = ("chosen", "rejected")[number % 2]
            what = (
                f"The {side} side of pair {number // 2:,}"
                if rules.paired
                else f"Document {number:,}"
            )
            raise DataError(
                f"{what}, at token offset {offset:,} of {shard.url}, has {lengths[first]:,} tokens "
                f"and needs {sizes[first]:,} columns, more than {rules.limit_name}={rules.limit}. "
                f"Raise {rules.limit_name}, or pass {self._overflow_advice()}"
            )
        return sizes

    def _overflow_advice(self) -> str:
        if self._rules.paired:
            return 'overflow="drop" to leave such pairs out, or "truncate" to cut their ends off.'
        if self._corpus.stores_mask:
            return (
                'overflow="drop" to leave such documents out, or "truncate" to cut their ends off. '
                'The corpus has a loss mask, so "split" could cut an answer from its prompt.'
            )
        return 'overflow="split", "truncate" or "drop".'

    def _write(self, starts: Indices, sizes: Indices, *, is_last: bool = False) -> None:
        row_starts = starts
        if self._packer is not None:
            starts, sizes, openers = self._packer.add(starts, sizes, is_last=is_last)
            self._append("rows", self._num_pieces + openers)
            row_starts = starts[openers]
        elif self._rules.paired:
            row_starts = starts[::2]
        self._append("pieces", np.stack([starts, sizes], axis=1))
        self._shard_edges += row_starts.searchsorted(self._shard_starts)
        self._num_pieces += len(starts)
        self._num_rows += len(row_starts)
