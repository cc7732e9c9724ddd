"""Where documents end: from a shard's index where it has one, and otherwise from separators.

A scan for separators streams the tokens once and is cached. Ends come in chunks, so memory does
not grow with the number of documents.
"""

import logging
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.errors import DataError
from streamtok.formats import Shard
from streamtok.order import Indices
from streamtok.progress import progress
from streamtok.space.indexes import Scanned, count_ends, starts_between
from streamtok.space.tables import Append, TableIndex, cached_tables
from streamtok.space.tokens import TokenSpace
from streamtok.storage import Session, with_session

Chunk: TypeAlias = Callable[[Session], Awaitable[Indices]]
"""Reads the ends of some consecutive documents."""

_log = logging.getLogger("streamtok")
_CHUNK_DOCUMENTS = 1 << 18
_CLUSTER_DOCUMENTS = 1 << 14
_SCAN_TOKENS = 8 << 20
_SCAN_VERSION = 1
_READS_AT_ONCE = 16
_LONGEST_BOOK_TOKENS = 1 << 22


class _Run(NamedTuple):
    """Documents `first` to `stop` of an index or scan, whose tokens start at `shift`."""

    indexed: Shard | Scanned
    first: int
    stop: int
    shift: int

    async def read(self, session: Session, first: int, stop: int) -> Indices:
        assert self.indexed.documents is not None
        return await self.indexed.documents.ends(session, first, stop)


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


def crossings(corpus: TokenSpace, inputs: NDArray[Any], targets: NDArray[Any]) -> NDArray[np.bool_]:
    """Say which targets begin a new document, going by the separators."""
    if corpus.bos_id is None:
        crosses = inputs == corpus.eos_id
    else:
        crosses = targets == corpus.bos_id
        # One id in both roles is a first token, which makes it a last target as well.
        if corpus.eos_id not in (None, corpus.bos_id):
            crosses |= inputs == corpus.eos_id
    return crosses


async def document_starts(
    corpus: TokenSpace, session: Session, start: int, tokens: NDArray[Any]
) -> Indices:
    """Given a corpus's tokens from `start` on, say which begin a document, from the second on."""
    crosses = np.r_[False, crossings(corpus, tokens[:-1], tokens[1:])]
    done = 0
    while done < len(tokens):
        shard, offset = corpus.origin(start + done)
        first, done = done, min(len(tokens), done + shard.num_tokens - offset)
        if shard.documents is not None:
            found = await starts_between(shard, session, offset, offset + done - first)
        elif shard.finds_starts:
            found = await shard.document_starts(session, offset, tokens[first:done])
        else:
            continue
        crosses[first:done] = False
        crosses[first + found] = True
        crosses[done : done + 1] = True  # Its last document ends with it.
    return np.flatnonzero(crosses[1:]) + 1


async def count_documents(corpus: TokenSpace, session: Session) -> int:
    return sum(run.stop - run.first for run in await _runs(corpus, session))


async def held_documents(corpus: TokenSpace, session: Session) -> list[tuple[Shard, range]]:
    """Return which documents of each shard a fully indexed corpus holds."""
    held = []
    for shard, start in _placed(corpus):
        run = await _indexed_run(corpus, session, shard, start)
        held.append((shard, range(run.first, run.stop)))
    return held


async def documents_in(
    corpus: TokenSpace, session: Session, spans: list[tuple[int, int]]
) -> list[list[int]]:
    """Return the numbers of the documents that have a token in each span, which is in one shard."""
    runs = await _runs(corpus, session)
    numbers = [*accumulate((run.stop - run.first for run in runs), initial=0)]

    async def find(span: tuple[int, int]) -> list[int]:
        nth = bisect_right(runs, span[0], key=lambda run: run.shift) - 1
        run = runs[nth]
        first = await count_ends(run.indexed, session, span[0] - run.shift)
        last = await count_ends(run.indexed, session, span[1] - 1 - run.shift)
        filled = np.flatnonzero(np.diff(await run.read(session, first, last + 1), prepend=-1))
        return (numbers[nth] + first - run.first + filled).tolist()

    return await map_concurrently(find, spans, at_once=_READS_AT_ONCE)


async def documents_at(
    corpus: TokenSpace, session: Session, numbers: Indices
) -> tuple[Indices, Indices]:
    """Return where the documents with some rising numbers start and stop."""
    wanted, done = [], 0
    for run in await _runs(corpus, session):
        low, high = numbers.searchsorted([done, done + run.stop - run.first])
        in_run = numbers[low:high] - done + run.first
        clusters = np.split(in_run, 1 + np.flatnonzero(np.diff(in_run // _CLUSTER_DOCUMENTS)))
        wanted += [(run, cluster) for cluster in clusters if len(cluster)]
        done += run.stop - run.first

    async def read(item: tuple[_Run, Indices]) -> Indices:
        run, cluster = item
        first = max(0, cluster.item(0) - 1)
        edges = np.r_[0, await run.read(session, first, cluster.item(-1) + 1)] + run.shift
        return np.c_[edges[cluster - first], edges[cluster - first + 1]]

    spans = np.concatenate(await map_concurrently(read, wanted, at_once=_READS_AT_ONCE))
    starts, stops = spans.clip(0, corpus.num_tokens).T
    return starts, stops


def document_ends(corpus: TokenSpace) -> Iterator[Indices]:
    for chunk in with_session(partial(_end_chunks, corpus)):
        yield with_session(chunk)


async def _end_chunks(corpus: TokenSpace, session: Session) -> list[Chunk]:
    """Scan if need be, then return readers that give all the document ends when called in turn."""
    chunks: list[list[_Run]] = []
    room = 0
    for indexed, first, stop, shift in await _runs(corpus, session):
        while first < stop:
            if room == 0:
                chunks.append([])
                room = _CHUNK_DOCUMENTS
            count = min(room, stop - first)
            chunks[-1].append(_Run(indexed, first, first + count, shift))
            first, room = first + count, room - count
    return [partial(_read_chunk, runs, corpus.num_tokens) for runs in chunks]


async def feed_ends(
    corpus: TokenSpace, session: Session, take: Callable[[Indices], None], doing: str
) -> None:
    """Give all the document ends to `take`, a chunk at a time, in a thread."""
    chunks = await _end_chunks(corpus, session)
    with progress(f"{doing} {corpus.num_tokens:,} tokens", len(chunks)) as advance:
        for chunk in chunks:
            await in_thread(partial(take, await chunk(session)))
            advance(1)


async def _read_chunk(runs: list[_Run], num_tokens: int, session: Session) -> Indices:
    async def read(run: _Run) -> Indices:
        return await run.read(session, run.first, run.stop) + run.shift

    ends = np.concatenate(await map_concurrently(read, runs, at_once=_READS_AT_ONCE))
    return np.minimum(ends, num_tokens)  # A slice may end inside a document.


async def _runs(corpus: TokenSpace, session: Session) -> list[_Run]:
    require_boundaries(corpus)
    runs = []
    for is_indexed, group in groupby(_placed(corpus), lambda item: item[0].documents is not None):
        placed = list(group)
        if is_indexed:
            runs += [await _indexed_run(corpus, session, *item) for item in placed]
        else:
            start, stop = max(0, placed[0][1]), placed[-1][1] + placed[-1][0].num_tokens
            runs.append(await _scanned_run(corpus[start:stop], session, start))
    return runs


def _placed(corpus: TokenSpace) -> Iterator[tuple[Shard, int]]:
    """Yield the shards that can hold documents, each with where it starts."""
    for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False):
        may_hold_empty_ones = corpus.is_fully_indexed and shard.documents is not None
        if corpus.num_tokens and (shard.num_tokens or may_hold_empty_ones):
            yield shard, start


async def _indexed_run(corpus: TokenSpace, session: Session, shard: Shard, start: int) -> _Run:
    assert shard.documents is not None
    first, stop = 0, shard.documents.num_documents
    if start < 0:
        first = await count_ends(shard, session, -start)
    if (last_end := corpus.num_tokens - start) < shard.num_tokens:
        before = await count_ends(shard, session, last_end - 1)
        stop = max(before + 1, await count_ends(shard, session, last_end))
    return _Run(shard, first, stop, start)


async def _scanned_run(corpus: TokenSpace, session: Session, start: int) -> _Run:
    key = corpus.cache_key and (_SCAN_VERSION, corpus.cache_key)
    tables = await cached_tables(corpus.cache_dir, "ends", key, partial(_scan, corpus), session)
    index = TableIndex(tables)
    if index.num_documents == 1:
        await _doubt_separators(corpus, session)
    return _Run(Scanned(index, corpus.num_tokens), 0, index.num_documents, start)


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
