"""Rows that were packed or padded to one length before they were stored.

A `.npy` says so by its shape, and a table by its rows' lengths. Such a row is not one document,
and it need not go on in the next. Nothing marks its padding, so that is asked about.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each
from streamtok.errors import DataError
from streamtok.formats.base import OpenOptions, Probe
from streamtok.formats.shard import Array, Shard
from streamtok.storage import Read, Session

_TABLES = ("parquet", "arrow", "mds", "litdata")
_ROWS_COMPARED = 4096
_ROWS_SAMPLED = 32
_TOKENS_SAMPLED = 1 << 20
LEAST_ROWS = 2
"""One row has no other to be as long as."""
_LEAST_REPEATS = 8


async def as_prepacked(shards: list[Shard], probe: Probe) -> list[Shard]:
    """Return the shards, having those with rows of one length mind their edges and padding."""
    options, session = probe.options, probe.session
    shards = await _with_row_tokens(shards, session)
    if options.pad_id is not None:
        if other := next((s for s in shards if s.num_tokens and not s.row_tokens), None):
            raise DataError(f"{other.url} has no rows of one length. Leave pad_id out.")
    elif options.mask is not False:
        unmasked: defaultdict[int, list[Shard]] = defaultdict(list)
        for shard in shards:
            if shard.row_tokens and not shard.has_mask:
                unmasked[shard.row_tokens].append(shard)
        await for_each(lambda size: _refuse_padding(unmasked[size], size, session), unmasked)
    return [_minding_rows(shard, options) if shard.row_tokens else shard for shard in shards]


def _minding_rows(shard: Shard, options: OpenOptions) -> Shard:
    has_separators = options.eos_id is not None or options.bos_id is not None
    is_padded = options.pad_id is not None
    if shard.documents is None:
        finds_starts = has_separators or is_padded
    else:  # A row with a mask is one example, which may have a separator after each turn.
        finds_starts = has_separators and not shard.has_mask
    if is_padded:
        shard = replace(shard, mask=_Unpadded(shard, options), mask_is_filling=not shard.has_mask)
    if not finds_starts or options.document_index is not True:
        return shard
    shard = replace(shard, documents=None, finds_starts=True)
    return _DividedShard(**vars(shard), options=options)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _DividedShard(Shard):
    """Its documents end with each row and at each separator."""

    row_tokens: int
    options: OpenOptions

    async def document_starts(
        self, session: Session, start: int, tokens: NDArray[Any]
    ) -> NDArray[np.int64]:
        bos_id, eos_id = self.options.bos_id, self.options.eos_id
        begins = tokens == (-1 if bos_id is None else bos_id)
        if eos_id not in (None, bos_id):
            begins[1:] |= tokens[:-1] == eos_id
        if self.options.pad_id is not None:  # A run of separators is padding, not empty documents.
            begins[1:] &= tokens[1:] != tokens[:-1]
        begins[-start % self.row_tokens :: self.row_tokens] = True
        return np.flatnonzero(begins)


@dataclass(frozen=True, eq=False)
class _Unpadded(Array):
    """A shard's mask, with no loss on its padding."""

    shard: Shard
    options: OpenOptions

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        shard, row_tokens, pad_id = self.shard, self.shard.row_tokens, self.options.pad_id
        assert row_tokens and pad_id is not None
        # Whether a token is padding depends on the rest of its row.
        skipped = start % row_tokens
        rows = np.empty((-(-(skipped + len(out)) // row_tokens), row_tokens), shard.dtype)
        reads = await shard.token_reads(session, start - skipped, rows.ravel())
        await session.fill([*reads, *await shard.mask_reads(session, start, out)])
        leading, trailing = _runs_at_ends(rows, pad_id)
        if pad_id == self.options.eos_id:  # The first of the run ends the row's last document.
            trailing = np.pad(trailing[:, :-1], ((0, 0), (1, 0)))
        if pad_id == self.options.bos_id:
            leading = np.pad(leading[:, 1:], ((0, 0), (0, 1)))
        out[(leading | trailing).ravel()[skipped : skipped + len(out)]] = 0
        return []


async def _with_row_tokens(shards: list[Shard], session: Session) -> list[Shard]:
    """Note which tables have rows of one length. For each length, the longest table is read."""
    by_length: defaultdict[int, list[Shard]] = defaultdict(list)
    for shard in shards:
        if shard.format in _TABLES and shard.documents and shard.num_tokens:
            length, spare = divmod(shard.num_tokens, shard.documents.num_documents)
            if length > 1 and spare == 0:
                by_length[length].append(shard)

    async def is_even(length: int) -> bool:
        index = max(by_length[length], key=lambda shard: shard.num_tokens).documents
        if index is None or index.num_documents < LEAST_ROWS:
            return False
        ends = await index.ends(session, 0, min(index.num_documents, _ROWS_COMPARED))
        return bool((np.diff(ends, prepend=0) == length).all())

    evenness = zip(by_length, await for_each(is_even, by_length), strict=True)
    lengths = {shard: length for length, even in evenness if even for shard in by_length[length]}
    return [replace(s, row_tokens=lengths[s]) if s in lengths else s for s in shards]


async def _refuse_padding(shards: list[Shard], row_tokens: int, session: Session) -> None:
    """Look at some rows, evenly spread from the first to the last."""
    firsts = np.cumsum([0, *(shard.num_tokens // row_tokens for shard in shards)])
    count = min(_ROWS_SAMPLED, int(firsts[-1]), _TOKENS_SAMPLED // row_tokens)
    numbers = np.linspace(0, firsts[-1] - 1, count).astype(np.int64)
    holders = firsts.searchsorted(numbers, "right") - 1
    rows = np.empty((count, row_tokens), np.int64)

    async def reads_for(nth: int) -> Sequence[Read]:
        start = int(numbers[nth] - firsts[holders[nth]]) * row_tokens
        return await shards[holders[nth]].token_reads(session, start, rows[nth])

    await session.fill([read for some in await for_each(reads_for, range(count)) for read in some])
    if (pad_id := padding_id(rows)) is not None:
        padded = shards[holders[(rows[:, [0, -1]] == pad_id).any(axis=1).argmax()]]
        raise DataError(
            f"The rows of {padded.url} all have {row_tokens:,} tokens, and look padded with the id "
            f"{pad_id}. If they are, pass pad_id={pad_id} to leave that out of the loss, and the "
            "eos_id too if it is the same id. To train on every token, pass mask=False."
        )


def _runs_at_ends(
    rows: NDArray[Any], pad_id: int | NDArray[Any]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Mark the run of `pad_id` that starts each row, and the run that ends it."""
    is_pad = rows == pad_id
    leading = np.logical_and.accumulate(is_pad, axis=1)
    trailing = np.logical_and.accumulate(is_pad[:, ::-1], axis=1)[:, ::-1]
    return leading, trailing


def padding_id(rows: NDArray[Any]) -> int | None:
    """Return the id that these rows look padded with. Text repeats an id anywhere in a row.

    >>> padding_id(np.array([[5, 6] + [0] * 9, range(11)]))
    0
    >>> padding_id(np.array([[5, 0, 0, 0, 0, 6] + [0] * 9, range(15)])) is None
    True
    """
    # Padding lies on one side of some text, so a row that ends as it starts shows none.
    ends = np.hstack([rows[:, :2], rows[:, -2:]])
    rows = rows[(ends != rows[:, :1]).any(axis=1)]
    repeats = rows[:, 1:] == rows[:, :-1]
    at_ends = _runs_at_ends(rows, rows[:, :1])[0] | _runs_at_ends(rows, rows[:, -1:])[1]
    ids, counts = np.unique(rows[:, 1:][repeats & at_ends[:, 1:]], return_counts=True)
    if len(ids) == 0 or counts.max() < _LEAST_REPEATS:
        return None
    commonest = ids[counts.argmax()]
    inside = np.count_nonzero(repeats & ~at_ends[:, 1:] & (rows[:, 1:] == commonest))
    return int(commonest) if counts.max() > 4 * inside else None
