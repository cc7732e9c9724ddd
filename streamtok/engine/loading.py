"""Makes blocks: views of their files where the format allows, and otherwise copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streamtok.concurrency import Work, map_concurrently
from streamtok.core import Block, Values, type_of
from streamtok.corpus.indexes import starts_between
from streamtok.formats.shard import InPlace, Shard
from streamtok.order import Indices
from streamtok.storage import Read, Session

_TABLES_AT_ONCE = 16


@dataclass(slots=True)
class Wanted:
    """A block to be, and what has been found of it so far."""

    shard: Shard
    start: int
    length: int
    finds_documents: bool
    in_place: InPlace | None = None
    tokens: Values | None = None
    mask: Values | None = None
    starts: Indices | None = None


async def load(session: Session, wanted: Sequence[Wanted], *, copies: bool = False) -> list[Block]:
    reads: list[Read] = []

    async def locate(own: Wanted) -> None:
        if not copies:
            own.in_place = await own.shard.in_place(session, own.start, own.start + own.length)
        if own.in_place is None:
            own.tokens = Values(np.empty(own.length, own.shard.dtype))
            reads.extend(await own.shard.token_reads(session, own.start, own.tokens.data))
            if own.shard.has_mask:
                own.mask = Values(np.empty(own.length, np.uint8))
                reads.extend(await own.shard.mask_reads(session, own.start, own.mask.data))

    async def view() -> None:
        stored = [part for own in wanted if own.in_place for part in own.in_place[:2] if part]
        views = await session.view([part[:3] for part in stored])
        values = (Values(view, *part[3:]) for view, part in zip(views, stored, strict=True))
        for own in wanted:
            if own.in_place:
                own.tokens, own.mask = next(values), own.in_place.mask and next(values)

    async def read_index(own: Wanted) -> None:
        own.starts = await starts_between(own.shard, session, own.start, own.start + own.length)

    async def search_copy(own: Wanted) -> None:
        assert own.tokens is not None
        own.starts = await own.shard.document_starts(session, own.start, own.tokens.data)

    # Tasks cost more than a local shard takes to answer, so only remote ones get them.
    is_remote = any("://" in own.shard.url for own in wanted)
    each = partial(map_concurrently, at_once=_TABLES_AT_ONCE if is_remote else 1)
    await each(locate, wanted)
    labelled = [own for own in wanted if own.finds_documents]
    works: list[Work[Any]] = [view]
    if reads:
        works.append(partial(session.fill, reads))
    if indexed := [own for own in labelled if own.shard.documents is not None]:
        works.append(partial(each, read_index, indexed))
    await map_concurrently(lambda work: work(), works, at_once=len(works))
    await each(search_copy, [own for own in labelled if own.shard.finds_starts])
    return [*map(_block, wanted)]


def _block(own: Wanted) -> Block:
    assert own.tokens is not None
    samples = own.in_place and own.in_place.samples
    return Block(type_of(own.shard.dtype), own.length, own.tokens, own.mask, own.starts, samples)
