"""Makes blocks: views of their files where the format allows, and otherwise copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streamtok.concurrency import Work, map_concurrently
from streamtok.core import Block, Values, type_of
from streamtok.errors import StorageError
from streamtok.formats.shard import CACHE, InPlace, Shard
from streamtok.order import Indices
from streamtok.space.boundaries import starts_between
from streamtok.storage import Read, Session

_TABLES_AT_ONCE = 16


@dataclass(slots=True)
class Wanted:
    """A block to be, and what has been found of it so far."""

    shard: Shard
    start: int
    length: int
    finds_documents: bool
    muted: Sequence[slice] = ()
    in_place: InPlace | None = None
    tokens: Values | None = None
    mask: Values | None = None
    starts: Indices | None = None

    @property
    def stop(self) -> int:
        return self.start + self.length


async def load(session: Session, wanted: Sequence[Wanted], *, copies: bool = False) -> list[Block]:
    # Tasks cost more than a local shard takes to answer, so only remote ones get them.
    is_remote = any("://" in block.shard.url for block in wanted)
    each = partial(map_concurrently, at_once=_TABLES_AT_ONCE if is_remote else 1)
    reads: list[Read] = []

    async def locate(block: Wanted) -> None:
        # Only a copy can be searched for where documents start, or have its mask changed.
        if not (copies or block.muted or (block.finds_documents and block.shard.finds_starts)):
            block.in_place = await block.shard.in_place(session, block.start, block.stop)
        if block.in_place is None:
            reads.extend(await _copying_reads(session, block))

    async def read_index(block: Wanted) -> None:
        block.starts = await starts_between(block.shard, session, block.start, block.stop)

    async def search_copy(block: Wanted) -> None:
        assert block.tokens is not None
        block.starts = await block.shard.document_starts(session, block.start, block.tokens.data)

    await each(locate, wanted)
    works: list[Work[Any]] = []
    in_place = [(block, block.in_place) for block in wanted if block.in_place]
    if in_files := [block for block, place in in_place if place.tokens.file.store is not CACHE]:
        works.append(partial(_view, session, in_files))
    if in_cache := [block for block, place in in_place if place.tokens.file.store is CACHE]:
        works.append(partial(_view_cached, session, in_cache))
    if reads:
        works.append(partial(session.fill, reads))
    labelled = [block for block in wanted if block.finds_documents]
    if indexed := [block for block in labelled if block.shard.documents is not None]:
        works.append(partial(each, read_index, indexed))
    await map_concurrently(lambda work: work(), works, at_once=max(1, len(works)))
    await each(search_copy, [block for block in labelled if block.shard.finds_starts])
    return [*map(_finished, wanted)]


async def _copying_reads(session: Session, block: Wanted) -> list[Read]:
    shard = block.shard
    block.tokens = Values(np.empty(block.length, shard.dtype))
    reads = [*await shard.token_reads(session, block.start, block.tokens.data)]
    if shard.has_mask or block.muted:
        block.mask = Values(np.empty(block.length, np.uint8))
        reads += await shard.mask_reads(session, block.start, block.mask.data)
    return reads


async def _view(session: Session, blocks: list[Wanted]) -> None:
    places = [block.in_place for block in blocks if block.in_place]
    stored = [part for place in places for part in (place.tokens, place.mask) if part]
    views = await session.view([part[:3] for part in stored])
    values = (Values(view, *part[3:]) for view, part in zip(views, stored, strict=True))
    for block, place in zip(blocks, places, strict=True):
        block.tokens, block.mask = next(values), place.mask and next(values)


async def _view_cached(session: Session, blocks: list[Wanted]) -> None:
    try:
        await _view(session, blocks)
    except StorageError:  # A file is gone or cut short. Copying from it builds it again.
        for block in blocks:
            await session.fill(await _copying_reads(session, block))


def _finished(block: Wanted) -> Block:
    assert block.tokens is not None
    for run in block.muted:
        assert block.mask is not None
        block.mask.data[run] = 0
    token_type, samples = type_of(block.shard.dtype), block.in_place and block.in_place.samples
    return Block(token_type, block.length, block.tokens, block.mask, block.starts, samples)
