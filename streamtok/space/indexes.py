"""Finds documents by token offset in a shard's stored index, reading a page of it at a time."""

from itertools import count

import numpy as np

from streamtok.formats import Shard
from streamtok.formats.support.indexes import table
from streamtok.order import Indices
from streamtok.storage import Session

_PAGE_DOCUMENTS = 4096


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
        if probes % 3:
            number = low + (high - low) * (token - low_token) // (high_token - low_token)
        else:
            number = (low + high) // 2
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
