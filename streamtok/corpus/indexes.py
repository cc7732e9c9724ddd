"""Finds documents by token offset in a shard's stored index, reading a page of it at a time."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

import anyio
import numpy as np

from streamtok.formats import Shard
from streamtok.order import Indices
from streamtok.storage import Session

_PAGE_DOCUMENTS = 4096
_MOST_PAGES = 512  # 16 MiB.


@dataclass
class _Page:
    ends: Indices | None = None
    loading: anyio.Lock = field(default_factory=anyio.Lock)


# Kept by session, so that a corpus stays plain data and a mixture has one bound for all sources.
_pages: WeakKeyDictionary[Session, OrderedDict[tuple[Shard, int], _Page]] = WeakKeyDictionary()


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
    assert shard.documents is not None
    pages = _pages.setdefault(session, OrderedDict())
    page = pages.get((shard, number)) or pages.setdefault((shard, number), _Page())
    pages.move_to_end((shard, number))
    if len(pages) > _MOST_PAGES:
        pages.popitem(last=False)
    if page.ends is None:
        async with page.loading:
            if page.ends is None:
                first = number * _PAGE_DOCUMENTS
                stop = min(first + _PAGE_DOCUMENTS, shard.documents.num_documents)
                page.ends = await shard.documents.ends(session, first, stop)
    return page.ends
