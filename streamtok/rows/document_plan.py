"""The cached tables behind rows of documents: the pieces in each row, and their stored columns.

The plan takes one pass over the documents' ends, and 16 bytes a piece, and 8 more a packed row.
Only the part that some rows need is ever in memory.
"""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES
from streamtok.concurrency import in_thread, map_concurrently
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import MAX_SEQ_LEN, checked_int
from streamtok.order import Indices
from streamtok.packing import Packer, split
from streamtok.rows.checks import check_corpus
from streamtok.rows.layout import StoredColumns
from streamtok.rows.text import SIDES
from streamtok.space.boundaries import feed_ends, require_boundaries
from streamtok.space.columns import column_dtype, column_values
from streamtok.space.tables import Append, cached_tables
from streamtok.storage import Session, with_session

Overflow: TypeAlias = Literal["split", "truncate", "drop", "error"]

_log = logging.getLogger("streamtok")
_READS_AT_ONCE = 32
_BATCH_KEYS = {*DELIVERED_DTYPES, "tokens", "row_seeds", "cu_seqlens", "max_seqlen"}


@dataclass(frozen=True)
class Rules:
    limit: int
    """The most pairs that a document may have before it overflows."""
    limit_name: str = field(repr=False)
    overflow: Overflow | None
    capacity: int | None = None
    """How many pairs a packed row holds. With None, each piece is a row."""
    paired: bool = False
    """Whether each two documents make a row together, or none."""

    def checked(self, corpus: Corpus) -> "Rules":
        """Check a caller's arguments, and settle what `overflow=None` means for a corpus."""
        check_corpus(corpus, paired=self.paired)
        require_boundaries(corpus)
        limit, overflow = checked_int(self.limit_name, self.limit, 1, MAX_SEQ_LEN), self.overflow
        choices = [choice for choice in get_args(Overflow) if choice != "split" or not self.paired]
        if overflow is None:
            overflow = "error" if self.paired or corpus.stores_mask else "split"
        if overflow not in choices:
            raise ValueError(f"overflow must be one of {choices}, not {overflow!r}.")
        return replace(self, limit=limit, overflow=overflow)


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

    def report(self, num_rows: int, rules: Rules) -> None:
        fate = (
            f"Of {self.documents:,} documents, {self.too_short:,} were too short to have a target. "
            f"Of those longer than {rules.limit_name}={rules.limit}, {self.split:,} were split, "
            f"{self.truncated:,} truncated and {self.dropped:,} dropped, losing "
            f"{self.dropped_tokens:,} tokens."
        )
        if num_rows == 0:
            advice = f"Raise {rules.limit_name}." if self.dropped else "Check any eos_id or bos_id."
            raise DataError(f"There are no rows. {fate} {advice}")
        level = logging.WARNING if self.truncated or self.dropped else logging.INFO
        _log.log(level, f"There are {num_rows:,} rows. {fate}")


async def plan(corpus: Corpus, rules: Rules, session: Session, append: Append) -> None:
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
        # Only where the corpus says so: states that were saved over older ones count on every row.
        distinct = all((shard.tokenizer or {}).get("distinct_sides") for shard in corpus.shards)
        self._drops_equal_sides = distinct and rules.paired and rules.overflow == "truncate"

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
        if self._drops_equal_sides:
            sizes = self._without(self._equal_once_cut(starts, lengths).repeat(2), sizes, lengths)
        sizes = self._within_limit(starts, lengths, sizes)
        if self._rules.paired:
            widowed = (sizes > 0) & (sizes.reshape(-1, 2)[:, ::-1].ravel() == 0)
            sizes = self._without(widowed, sizes, sizes + 1)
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

    def _without(self, dropped: NDArray[np.bool_], sizes: Indices, lengths: Indices) -> Indices:
        self._counts.dropped += int(dropped.sum())
        self._counts.dropped_tokens += int(lengths[dropped].sum())
        return np.where(dropped, 0, sizes)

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
            return self._without(too_long, sizes, lengths)
        elif count:
            first = int(too_long.argmax())
            shard, offset = self._corpus.origin(int(starts[first]))
            number = counts.documents + first
            what, hint = f"Document {number:,}", ' With "split" it goes on in other rows.'
            if rules.paired:
                what, hint = f"The {SIDES[number % 2]} side of pair {number // 2:,}", ""
            elif self._corpus.stores_mask:
                hint = " The corpus has a loss mask, so a split could part prompt and answer."
            raise DataError(
                f"{what}, at token offset {offset:,} of {shard.url}, has {lengths[first]:,} tokens "
                f"and needs {sizes[first]:,} columns, more than {rules.limit_name}={rules.limit}. "
                f'Raise {rules.limit_name}, or pass overflow="drop" to leave it out, or "truncate" '
                f"to cut its end off.{hint}"
            )
        return sizes

    def _write(self, starts: Indices, sizes: Indices, *, is_last: bool = False) -> None:
        row_starts = starts[::2] if self._rules.paired else starts
        if self._packer is not None:
            starts, sizes, openers = self._packer.add(starts, sizes, is_last=is_last)
            self._append("rows", self._num_pieces + openers)
            row_starts = starts[openers]
        self._append("pieces", np.stack([starts, sizes], axis=1))
        self._shard_edges += row_starts.searchsorted(self._shard_starts)
        self._num_pieces += len(starts)
        self._num_rows += len(row_starts)


def stored_columns(corpus: Corpus, names: Iterable[str], *, per_token: bool) -> StoredColumns:
    names = sorted({names} if isinstance(names, str) else {*names})
    if not names:
        return StoredColumns()
    if clashes := sorted(_BATCH_KEYS.intersection(names)):
        raise ValueError(f"A batch has its own {clashes[0]!r}. Store the column by another name.")
    key = corpus.cache_key and (corpus.cache_key, names)
    build = partial(_copy_columns, corpus, names)
    tables = with_session(partial(cached_tables, corpus.cache_dir, "columns", key, build))
    return StoredColumns({name: column_dtype(corpus, name) for name in names}, per_token, [tables])


async def _copy_columns(corpus: Corpus, names: list[str], session: Session, append: Append) -> None:
    for nth, name in enumerate(names):
        await in_thread(partial(_copy_column, corpus, name, append, table=str(nth)))
    await feed_ends(corpus, session, partial(append, "ends"), "Reading the columns of")


def _copy_column(corpus: Corpus, name: str, append: Append, *, table: str) -> None:
    if (dtype := column_dtype(corpus, name)).hasobject:
        raise DataError(f"The column {name!r} is not all numbers of one type, as a batch needs.")
    is_paired = any(shard.pairs for shard in corpus.shards)
    done = 0
    for values in column_values(corpus, name):
        if len(nulls := done + np.flatnonzero(np.isnan(values))):
            raise DataError(
                f"The column {name!r} is null in document {nulls[0]:,}. Store a number for each, "
                f"or use corpus.select(lambda c: ~np.isnan(c[{name!r}]))."
            )
        if is_paired and len(unlike := done // 2 + np.flatnonzero(values[::2] != values[1::2])):
            raise DataError(
                f"The column {name!r} differs between the sides of pair {unlike[0]:,}, and a "
                "batch has one value for a pair. Store each side's in a column of its own, on both."
            )
        append(table, values.astype(np.promote_types(dtype, np.int64)).view(np.int64))
        done += len(values)
