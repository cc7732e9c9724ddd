"""A corpus made of stretches of another, back to back. Where two meet is a *seam*."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.order import Indices
from streamtok.order.orders import BLOCK_TOKENS, Blocks
from streamtok.space.boundaries import document_starts, has_boundaries
from streamtok.space.tables import Append, Tables
from streamtok.space.tokens import Channel, Part, Space, TokenSpace
from streamtok.storage import Read, Session

_SEARCHED_TOKENS = 1 << 28
_PAGE_STRETCHES = 256
MAX_GAP_TOKENS = BLOCK_TOKENS // 8


@dataclass(frozen=True)
class Computed:
    """Equally long stretches, one for each block, from `first_row * stride + offset` on."""

    blocks: Blocks
    stride: int
    offset: int
    length: int

    @property
    def num_tokens(self) -> int:
        return len(self.blocks.numbers) * self.length

    def around(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """Return where the stretches of these tokens start in the whole, and their edges here."""
        nth = np.arange(start // self.length, -(-stop // self.length) + 1)
        first_rows = self.blocks.first_rows(self.blocks.numbers.start + nth[:-1])
        return first_rows * self.stride + self.offset, nth * self.length


class Listed:
    """Like `Computed`, for stretches in a table. Only each page's first edge is kept in memory."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._count = tables.length("origins")
        self._pages = tables.read("pages")
        self.num_tokens = tables.read("edges", self._count).item()

    def around(self, start: int, stop: int) -> tuple[Indices, Indices]:
        first, end = self._pages.searchsorted((start + 1, stop)).tolist()
        first, end = (first - 1) * _PAGE_STRETCHES, min(end * _PAGE_STRETCHES, self._count)
        return self._tables.read("origins", first, end), self._tables.read("edges", first, end + 1)

    def covering(self, starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
        """Return the origins and first edges of stretches that hold all these tokens, in order."""
        size = len(self._pages) + 1
        begun = np.bincount(self._pages.searchsorted(starts, "right") - 1, minlength=size)
        ended = np.bincount(self._pages.searchsorted(stops), minlength=size)
        pages = np.flatnonzero(np.cumsum(begun - ended) > 0)
        numbers = np.add.outer(pages * _PAGE_STRETCHES, np.arange(_PAGE_STRETCHES)).ravel()
        numbers = numbers[numbers < self._count]
        return self._tables.take("origins", numbers), self._tables.take("edges", numbers)


class Lister:
    """Writes the tables that `Listed` reads."""

    def __init__(self, append: Append) -> None:
        self._append, self._count, self.num_tokens = append, 0, 0
        append("edges", np.zeros(1, np.int64))

    def add(self, starts: Indices, stops: Indices) -> None:
        edges = self.num_tokens + np.r_[0, np.cumsum(stops - starts)]
        self._append("origins", starts)
        self._append("edges", edges[1:])
        self._append("pages", edges[:-1][-self._count % _PAGE_STRETCHES :: _PAGE_STRETCHES])
        self._count, self.num_tokens = self._count + len(starts), edges.item(-1)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Stretches(Part):
    places: Computed | Listed

    @property
    def has_mask(self) -> bool:
        return self.bits is None or self.whole.has_mask

    @property
    def stores_mask(self) -> bool:
        return self.whole.stores_mask

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return await self._reads(session, "tokens", start, out)

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        if self.whole.has_mask:
            await session.fill(await self._reads(session, "mask", start, out))
        else:
            out.fill(1)
        if self.bits is None:  # Unless it begins a document, a token after a seam is no target.
            out[self._seams(start, start + len(out))] = 0
        return []

    async def document_starts(self, session: Session, start: int, tokens: NDArray[Any]) -> Indices:
        found, done = [self._seams(start, start + len(tokens))], 0
        for first, stop in self.runs(start, start + len(tokens)).tolist():
            stretch = tokens[done : done + stop - first]
            found.append(done + await document_starts(self.whole, session, first, stretch))
            done += len(stretch)
        return np.sort(np.concatenate(found))

    def runs(self, start: int, stop: int) -> Indices:
        origins, edges = self.places.around(start, stop)
        kept = edges.clip(start, stop)
        runs = (origins - edges[:-1])[:, None] + np.stack([kept[:-1], kept[1:]], axis=1)
        return runs[np.diff(kept) > 0]

    def _seams(self, start: int, stop: int) -> Indices:
        edges = self.places.around(start, stop)[1]
        return edges[(edges >= start) & (edges < stop)] - start

    async def _reads(
        self, session: Session, channel: Channel, start: int, out: NDArray[Any]
    ) -> list[Read]:
        """Stretches that lie close together are read as one, and then copied out."""
        runs, done = self.runs(start, start + len(out)), 0
        gaps = runs[1:, 0] - runs[:-1, 1]
        reads: list[Read] = []
        copies = []
        for cluster in np.split(runs, 1 + np.flatnonzero((gaps < -1) | (gaps > MAX_GAP_TOKENS))):
            part = with_gaps = out[done : done + int(np.diff(cluster).sum())]
            first, stop = int(cluster[0, 0]), int(cluster[-1, 1])
            if len(cluster) > 1:
                with_gaps = np.empty(stop - first, out.dtype)
                copies.append((part, with_gaps, cluster - first))
            reads += await self.whole.reads(session, channel, first, with_gaps)
            done += len(part)
        if not copies:
            return reads
        await session.fill(reads)
        for part, with_gaps, cluster in copies:
            np.concatenate([with_gaps[first:stop] for first, stop in cluster.tolist()], out=part)
        return []


def stitched(
    whole: Space, places: Sequence[Computed | Listed], recipe: object, *, cuts_documents: bool
) -> Space | None:
    """Join stretches of a corpus, if there are any. `recipe` is all else that decided them."""
    shards = tuple(
        Stretches(
            url=f"<part of {whole.shards[0].url}>",
            format="stitched",
            dtype=whole.dtype,
            num_tokens=group.num_tokens,
            signature=nth,  # Cached scans and plans tell equally long shards apart by it.
            finds_starts=cuts_documents and has_boundaries(whole),
            whole=whole,
            places=group,
        )
        for nth, group in enumerate(group for group in places if group.num_tokens)
    )
    if not shards:
        return None
    num_tokens, data = sum(shard.num_tokens for shard in shards), dict(whole.fingerprint)
    named = (data["num_tokens"], data["sample"], tuple(data.pop("slice", ())), recipe)
    sample = hashlib.blake2b(ascii(named).encode(), digest_size=8).hexdigest()
    data |= {"num_tokens": num_tokens, "sample": sample}
    return replace(whole, shards=shards, num_tokens=num_tokens, first_token=0, fingerprint=data)


def in_place_selection(corpus: TokenSpace) -> Stretches | None:
    return cast(Stretches, corpus.part) if corpus.part and corpus.part.is_read_in_place else None


def fetched_from(corpus: Space) -> Space:
    """Return the corpus whose blocks the engine fetches to make rows of this one."""
    shard = in_place_selection(corpus)
    return corpus if shard is None else fetched_from(cast(Space, shard.whole))


def from_stored(corpus: TokenSpace, token: int) -> list[int]:
    """Return where a token of `stored_corpus(corpus)` is in `corpus`, if it is there at all."""
    if not corpus.part:
        return [token] if 0 <= token < len(corpus) else []
    found = []
    for inner in from_stored(corpus.part.whole, token):
        for first in range(0, len(corpus), _SEARCHED_TOKENS):
            stop = min(first + _SEARCHED_TOKENS, len(corpus))
            starts, stops = corpus.runs_in_whole(first, stop).T
            offsets = first + np.cumsum(stops - starts) - stops + inner
            found += offsets[(starts <= inner) & (inner < stops)].tolist()
    return found
