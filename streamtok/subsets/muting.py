"""Takes documents out of the loss. The stored corpus applies that, so all its parts inherit it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from streamtok.formats.base import for_each
from streamtok.space.boundaries import documents_of
from streamtok.space.muted import NOTHING_MUTED, Muted
from streamtok.space.tokens import Part, Space, TokenSpace, stored_corpus
from streamtok.storage import Session, with_session
from streamtok.subsets.selecting import as_array, checked_numbers


def mute(corpus: Space, documents: Iterable[int]) -> Space:
    stored, muted = stored_corpus(corpus), corpus.muted or NOTHING_MUTED
    if not (numbers := as_array(documents)).size:
        return with_muted(corpus, muted)
    in_corpus = documents_of(stored)
    numbers = checked_numbers(numbers, in_corpus.count)
    is_paired = any(shard.pairs for shard in stored.shards)
    if is_paired:  # One side alone would turn the comparison into another.
        numbers = np.r_[numbers, numbers ^ 1]

    async def span(session: Session, number: int) -> list[int]:
        return [0, *await in_corpus.ends(session, max(0, number - 1), number + 1)][-2:]

    found = with_session(lambda session: for_each(partial(span, session), set(numbers.tolist())))
    spans = stored.slice_start + np.array(found)
    if not is_paired and with_session(partial(_starts_documents_with_bos, stored)):
        spans += 1  # A BOS is the last target of the document before it.
    return with_muted(corpus, muted.adding(*spans.T))


async def _starts_documents_with_bos(stored: TokenSpace, session: Session) -> bool:
    """An index outranks `bos_id`, which may be an id that ends its documents."""
    indexed = [shard for shard in stored.shards if shard.num_tokens and shard.documents is not None]
    if stored.bos_id is None or not indexed:
        return stored.bos_id is not None
    first_token = np.empty(1, stored.dtype)
    await session.fill(await indexed[0].token_reads(session, 0, first_token))
    return bool(first_token[0] == stored.bos_id)


def with_muted(corpus: Space, muted: Muted) -> Space:
    if not corpus.part:
        return replace(corpus, muted=muted)
    whole = with_muted(corpus.part.whole, muted)
    shards = tuple(replace(cast(Part, shard), whole=whole) for shard in corpus.shards)
    return replace(corpus, shards=shards, muted=muted)
