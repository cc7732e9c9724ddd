"""Where documents end: from a shard's index where it has one, and otherwise from separators.

A scan for separators streams the tokens once and is cached. Ends come in chunks, so memory does
not grow with the number of documents.
"""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import for_each, in_thread
from streamtok.errors import DataError
from streamtok.formats import Shard
from streamtok.formats.support.indexes import table
from streamtok.order import Indices
from streamtok.progress import progress
from streamtok.space.tables import Append, cached_tables
from streamtok.space.tokens import TokenSpace
from streamtok.storage import Session, with_session

_log = logging.getLogger("streamtok")
_CHUNK_DOCUMENTS = 1 << 18
_PAGE_DOCUMENTS = 4096
_SCAN_TOKENS = 8 << 20
_SCAN_VERSION = 1
_LONGEST_BOOK_TOKENS = 1 << 22


class _Run(NamedTuple):
    """Documents `first` to `stop` of an index or scan, whose tokens start at `shift`."""

    indexed: Shard
    first: int
    stop: int
    shift: int


class Documents:
    """The documents of a corpus, by their numbers in it. In a slice, one that is cut counts."""

    def __init__(self, runs: list[_Run], num_tokens: int) -> None:
        self.runs, self._num_tokens = [run for run in runs if run.first < run.stop], num_tokens
        self._firsts = [*accumulate((run.stop - run.first for run in self.runs), initial=0)]
        self.count = self._firsts[-1]

    async def ends(self, session: Session, first: int, stop: int) -> Indices:
        """Return where documents `first` to `stop` end."""

        async def read(nth: int) -> Indices:
            run, to_run = self.runs[nth], self.runs[nth].first - self._firsts[nth]
            assert run.indexed.documents is not None
            wanted = max(run.first, first + to_run), min(run.stop, stop + to_run)
            return await run.indexed.documents.ends(session, *wanted) + run.shift

        stop = min(stop, self.count)
        held = range(bisect_right(self._firsts, first) - 1, bisect_left(self._firsts, stop))
        return np.minimum(np.concatenate(await for_each(read, held)), self._num_tokens)

    async def holder(self, session: Session, token: int) -> int:
        """Return the number of the document that holds a token."""
        nth = bisect_right(self.runs, token, key=lambda run: run.shift) - 1
        indexed, first, _, shift = self.runs[nth]
        return self._firsts[nth] + await count_ends(indexed, session, token - shift) - first


def has_boundaries(corpus: TokenSpace) -> bool:
    return _without_boundaries(corpus) is None


def require_boundaries(corpus: TokenSpace) -> None:
    if shard := _without_boundaries(corpus):
        raise DataError(
            f"{shard.url} does not record where its documents end. Pass open_corpus the eos_id "
            "that ends each one, or the bos_id that starts it."
        )


def _without_boundaries(corpus: TokenSpace) -> Shard | None:
    if corpus.eos_id is not None or corpus.bos_id is not None:
        return None
    bare = (s for s in corpus.shards if s.num_tokens and s.documents is None and not s.finds_starts)
    return next(bare, None)


async def document_starts(
    corpus: TokenSpace, session: Session, start: int, tokens: NDArray[Any]
) -> Indices:
    """Given a corpus's tokens from `start` on, say which begin a document, from the second on."""
    begins = np.zeros(len(tokens), bool)
    if corpus.bos_id is not None:
        begins |= tokens == corpus.bos_id
    # One id in both roles is a first token, which makes it a last target as well.
    if corpus.eos_id not in (None, corpus.bos_id):
        begins[1:] |= tokens[:-1] == corpus.eos_id
    for shard, offset, piece in corpus.pieces(start, start + len(tokens)):
        if shard.documents is not None:
            found = await starts_between(shard, session, offset, offset + len(tokens[piece]))
        elif shard.finds_starts:
            found = await shard.document_starts(session, offset, tokens[piece])
        else:
            continue
        begins[piece] = False
        begins[piece.start + found] = True
        begins[piece.stop : piece.stop + 1] = True  # Its last document ends with it.
    return np.flatnonzero(begins[1:]) + 1


async def documents_in(
    corpus: TokenSpace, session: Session, spans: list[tuple[int, int]]
) -> list[list[int]]:
    """Return the numbers of the documents that have a token in each span."""
    documents = await _documents(corpus, session)

    async def find(span: tuple[int, int]) -> list[int]:
        first, last = [await documents.holder(session, token) for token in (span[0], span[1] - 1)]
        ends = await documents.ends(session, first, last + 1)
        return (first + np.flatnonzero(np.diff(ends, prepend=-1))).tolist()

    return await for_each(find, spans)


def documents_of(corpus: TokenSpace) -> Documents:
    return with_session(partial(_documents, corpus))


def document_ends(corpus: TokenSpace) -> Iterator[Indices]:
    documents = documents_of(corpus)
    for first in range(0, documents.count, _CHUNK_DOCUMENTS):
        yield with_session(partial(documents.ends, first=first, stop=first + _CHUNK_DOCUMENTS))


async def feed_ends(
    corpus: TokenSpace, session: Session, take: Callable[[Indices], None], doing: str
) -> None:
    """Give all the document ends to `take`, a chunk at a time, in a thread."""
    documents = await _documents(corpus, session)
    with progress(f"{doing} {corpus.num_tokens:,} tokens", documents.count) as advance:
        for first in range(0, documents.count, _CHUNK_DOCUMENTS):
            ends = await documents.ends(session, first, first + _CHUNK_DOCUMENTS)
            await in_thread(partial(take, ends))
            advance(len(ends))


async def _documents(corpus: TokenSpace, session: Session) -> Documents:
    require_boundaries(corpus)
    size, runs = corpus.num_tokens, []
    placed = [
        (shard, start)
        for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False)
        # A shard with no tokens may hold empty documents.
        if size and (shard.num_tokens or (corpus.is_fully_indexed and shard.documents is not None))
    ]
    for is_indexed, group in groupby(placed, lambda item: item[0].documents is not None):
        if is_indexed:
            runs += [await _indexed_run(shard, session, start, size) for shard, start in group]
        else:
            shards, starts = zip(*group, strict=True)
            start, stop = max(0, starts[0]), starts[-1] + shards[-1].num_tokens
            runs.append(await _scanned_run(corpus[start:stop], session, start))
    return Documents(runs, size)


async def _indexed_run(shard: Shard, session: Session, start: int, corpus_tokens: int) -> _Run:
    first = await count_ends(shard, session, -start) if start < 0 else 0
    stop = await count_ends(shard, session, last_end := corpus_tokens - start)
    if last_end < shard.num_tokens:  # A document that is cut counts too.
        stop = max(stop, await count_ends(shard, session, last_end - 1) + 1)
    return _Run(shard, first, stop, start)


async def _scanned_run(corpus: TokenSpace, session: Session, start: int) -> _Run:
    key = corpus.cache_key and (_SCAN_VERSION, corpus.cache_key)
    index = await cached_tables(corpus.cache_dir, "ends", key, partial(_scan, corpus), session)
    if index.num_documents == 1:
        await _doubt_separators(corpus, session)
    # What was scanned is searched as if it were one shard with an index.
    indexed = replace(corpus.shards[0], documents=index, num_tokens=corpus.num_tokens)
    return _Run(indexed, 0, index.num_documents, start)


async def _doubt_separators(corpus: TokenSpace, session: Session) -> None:
    """No separator lies inside these tokens. That is as it should be if one lies at an end."""
    size = corpus.num_tokens
    first, last = [(await corpus.fetch(session, at, at + 1))[0] for at in (0, size - 1)]
    if first == corpus.bos_id or last == corpus.eos_id:
        return
    doubt = (
        f"Neither eos_id={corpus.eos_id} nor bos_id={corpus.bos_id} occurs in {size:,} tokens from "
        f"{corpus.origin(0)[0].url} on, so they would be one document. Check those ids."
    )
    if size > _LONGEST_BOOK_TOKENS and "slice" not in corpus.fingerprint:
        raise DataError(f"{doubt} If it is one, record that: st.write(folder, [tokens], ...).")
    _log.warning("%s", doubt)


async def _scan(corpus: TokenSpace, session: Session, append: Append) -> None:
    size = corpus.num_tokens
    with progress(f"Finding the documents in {size:,} tokens", size) as advance:
        for start in range(0, size - 1, _SCAN_TOKENS):
            tokens = await corpus.fetch(session, start, min(start + _SCAN_TOKENS + 1, size))
            ends = start + await document_starts(corpus, session, start, tokens)
            await in_thread(partial(append, "ends", ends))
            advance(len(tokens) - 1)
    await in_thread(partial(append, "ends", np.array([size])))


# A shard's stored index, which is read a page at a time


async def starts_between(shard: Shard, session: Session, start: int, stop: int) -> Indices:
    """Return which of an indexed shard's tokens start a document, counting from `start`."""
    found = [np.zeros(int(start == 0), np.int64)]
    for number in count(await count_ends(shard, session, start - 1) // _PAGE_DOCUMENTS):
        ends = await _page(shard, session, number)
        first, last = ends.searchsorted((start, stop))
        found.append(ends[first:last] - start)
        if last < len(ends):
            break
    return np.concatenate(found)


async def count_ends(shard: Shard, session: Session, token: int) -> int:
    """Return how many of an indexed shard's documents end at or before offset `token`."""
    assert shard.documents is not None
    if token < 0:
        return 0
    if token >= shard.num_tokens:
        return shard.documents.num_documents
    low, high = 0, -(-shard.documents.num_documents // _PAGE_DOCUMENTS)
    low_token, high_token, probes = 0, shard.num_tokens, 0
    while low < high:
        # Guessing by proportion mostly takes a probe or two. Halving now and then bounds the rest.
        probes += 1
        guess = low + (high - low) * (token - low_token) // (high_token - low_token)
        number = guess if probes % 3 else (low + high) // 2
        ends = await _page(shard, session, number)
        if ends[0] > token:
            high, high_token = number, int(ends[0])
        elif ends[-1] <= token:
            low, low_token = number + 1, int(ends[-1])
        else:
            return number * _PAGE_DOCUMENTS + int(ends.searchsorted(token, side="right"))
    return low * _PAGE_DOCUMENTS


async def _page(shard: Shard, session: Session, number: int) -> Indices:
    index, first = shard.documents, number * _PAGE_DOCUMENTS
    assert index is not None
    stop = min(first + _PAGE_DOCUMENTS, index.num_documents)
    return await table(session, (shard, number), lambda _: index.ends(session, first, stop))
