"""A corpus made of stretches of another. Unless they are few, where they lie is computed."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import Channel, Corpus
from streamtok.errors import DataError
from streamtok.formats import Shard
from streamtok.order import Indices
from streamtok.order.orders import Blocks
from streamtok.storage import Read, Session

_SEARCHED_AT_ONCE = 1 << 16
_MOST_LISTED = 1 << 13


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Stretches(Shard):
    """Equally long stretches of `whole`. One starts there at `first_row * stride + offset`."""

    whole: Corpus
    blocks: Blocks
    stride: int
    offset: int
    stretch_tokens: int

    @property
    def has_mask(self) -> bool:
        return self.whole.has_mask

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return await self._reads(session, "tokens", start, out)

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        return await self._reads(session, "mask", start, out)

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop in `whole` of each part of these tokens."""
        first = start // self.stretch_tokens
        origins = self._starts(first, -(-stop // self.stretch_tokens)).tolist()
        for number, origin in enumerate(origins, first):
            at = number * self.stretch_tokens
            yield origin + max(0, start - at), origin + min(self.stretch_tokens, stop - at)

    def offset_of(self, token: int) -> int | None:
        """Search the stretches for a token of `whole`."""
        count = len(self.blocks.numbers)
        for first in range(0, count, _SEARCHED_AT_ONCE):
            offsets = token - self._starts(first, min(count, first + _SEARCHED_AT_ONCE))
            for nth in np.flatnonzero((offsets >= 0) & (offsets < self.stretch_tokens)):
                return int((first + nth) * self.stretch_tokens + offsets[nth])
        return None

    def _starts(self, first: int, stop: int) -> Indices:
        if len(self.blocks.numbers) <= _MOST_LISTED:
            return self._listed_starts[first:stop]
        return self._computed_starts(first, stop)

    @cached_property
    def _listed_starts(self) -> Indices:
        return self._computed_starts(0, len(self.blocks.numbers))

    def _computed_starts(self, first: int, stop: int) -> Indices:
        numbers = self.blocks.numbers.start + np.arange(first, stop)
        return self.blocks.first_rows(numbers) * self.stride + self.offset

    async def _reads(
        self, session: Session, channel: Channel, start: int, out: NDArray[Any]
    ) -> list[Read]:
        reads: list[Read] = []
        for first, stop in self.runs(start, start + len(out)):
            reads += await self.whole.reads(session, channel, first, out[: stop - first])
            out = out[stop - first :]
        return reads


class StitchedCorpus(Corpus):
    """Its shards are all `Stretches`."""

    @classmethod
    def of(cls, shards: Sequence[Stretches], recipe: object) -> Corpus:
        """Join stretches of one corpus. `recipe` is all else that decided their tokens."""
        whole, num_tokens = shards[0].whole, sum(shard.num_tokens for shard in shards)
        data = dict(whole.fingerprint)
        named = (data["num_tokens"], data["sample"], tuple(data.pop("slice", ())), recipe)
        sample = hashlib.blake2b(ascii(named).encode(), digest_size=8).hexdigest()
        plain = replace(
            whole,
            # Cached scans and plans tell equally long shards apart by their signatures.
            shards=tuple(replace(shard, signature=nth) for nth, shard in enumerate(shards)),
            num_tokens=num_tokens,
            first_token=0,
            fingerprint=data | {"num_tokens": num_tokens, "sample": sample},
        )
        return cls(**vars(plain))

    def impossible_id_error(self, token: int, token_id: int) -> DataError:
        stretches, offset = self._stretches_at(token)
        ((origin, _),) = stretches.runs(offset, offset + 1)
        return stretches.whole.impossible_id_error(origin, token_id)

    def _stretches_at(self, token: int) -> tuple[Stretches, int]:
        shard, offset = self.origin(token)
        assert isinstance(shard, Stretches)
        return shard, offset


def stored_runs(corpus: Corpus, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
    """Yield the shard, offset and length of each stored run that these tokens are made of."""
    while start < stop:
        shard, offset = corpus.origin(start)
        length = min(stop - start, shard.num_tokens - offset)
        if isinstance(shard, Stretches):
            for run in shard.runs(offset, offset + length):
                yield from stored_runs(shard.whole, *run)
        else:
            yield shard, offset, length
        start += length


def stored_corpus(corpus: Corpus) -> Corpus:
    """Return the corpus whose shards are the files behind this one."""
    shard = corpus.shards[0]
    return stored_corpus(shard.whole) if isinstance(shard, Stretches) else corpus


def from_stored(corpus: Corpus, token: int) -> int | None:
    """Return where a token of `stored_corpus(corpus)` is in `corpus`, if it is there at all."""
    found: int | None = token
    if isinstance(first := corpus.shards[0], Stretches):
        inner, found = from_stored(first.whole, token), None
        for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False):
            assert isinstance(shard, Stretches)
            if inner is not None and (offset := shard.offset_of(inner)) is not None:
                found = start + offset
    return found if found is not None and 0 <= found < corpus.num_tokens else None
