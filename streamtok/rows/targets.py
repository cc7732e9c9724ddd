"""Refuses rows that would teach a model nothing, or what it was meant to avoid."""

from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.rows.base import Rows
from streamtok.storage import Session, with_session

_FIRST_TOKENS = 1 << 14
_MOST_TOKENS = 1 << 22


def check_corpus(corpus: Corpus, *, paired: bool) -> None:
    if not isinstance(corpus, Corpus):
        raise TypeError(f"Pass a corpus from open_corpus, not {type(corpus).__name__}.")
    for shard in corpus.shards:
        if shard.pairs == paired or shard.num_tokens == 0:
            continue
        if paired:
            raise DataError(
                f"{shard.url} does not hold preference pairs. Tokenize a file with the columns "
                '"chosen" and "rejected", or write it with st.write(..., pairs=True).'
            )
        raise DataError(
            f"{shard.url} holds preference pairs, so these rows would train on the rejected "
            "answers too. Use st.pairs(corpus, ...)."
        )
    if paired and "slice" in corpus.fingerprint:
        raise ValueError(
            "A slice of tokens could cut a pair in two. Slice the rows: st.pairs(...)[a:b]."
        )


def require_targets(rows: Rows, advice: str = "") -> None:
    """Read the stored mask up to the first row that has a target, which is mostly the first row."""

    async def any_has(session: Session) -> bool:
        async for has_target in have_targets(rows, session):
            if has_target.any():
                return True
        return False

    if rows.corpora[0].has_mask and not with_session(any_has):
        raise DataError(
            f"There is nothing to learn: the loss mask is false in all {len(rows):,} rows. "
            f"{advice}Check that the mask is true for the tokens to train on."
        )


async def have_targets(rows: Rows, session: Session) -> AsyncIterator[NDArray[np.bool_]]:
    """Say of each row whether the stored mask marks a target in it: in a pair, on both sides."""
    first, count = 0, max(1, _FIRST_TOKENS // rows.mean_row_tokens)
    while first < len(rows):
        spans = await rows.spans(session, np.arange(first, min(first + count, len(rows))))
        start, stop = int(spans.starts.min()), int((spans.starts + spans.lengths).max())
        if stop - start > 2 * _MOST_TOKENS and count > 1:  # Much lies between them.
            count //= 2
            continue
        marked = np.flatnonzero(await rows.corpora[0].fetch(session, start, stop, "mask")) + start
        first_targets, stops = spans.starts + 1, spans.starts + spans.lengths
        has_target = marked.searchsorted(stops) > marked.searchsorted(first_targets)
        join = np.logical_or if rows.layout.lines == 1 else np.logical_and
        yield join.reduceat(has_target, spans.edges[:-1])
        first += count
        if stop - start < _MOST_TOKENS // 2:
            count *= 2
