"""Takes documents out of the loss. The stored corpus applies that, so all its parts inherit it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from streamtok.space.boundaries import count_documents, documents_at
from streamtok.space.muted import NOTHING_MUTED, Muted
from streamtok.space.tokens import Part, TokenSpace
from streamtok.storage import Session, with_session
from streamtok.subsets.stitched import Space, stored_corpus


def mute(corpus: Space, documents: Iterable[int]) -> Space:
    stored, muted = stored_corpus(corpus), corpus.muted or NOTHING_MUTED
    is_lazy = isinstance(documents, Iterable) and not hasattr(documents, "__array__")
    numbers = np.asarray([*documents] if is_lazy else documents)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(
            f"mute takes a list of document numbers, not {type(documents).__name__} of "
            f"{numbers.dtype} in shape {numbers.shape}."
        )
    if not numbers.size:
        return with_muted(corpus, muted)
    count = with_session(partial(count_documents, stored))
    if len(absent := numbers[(numbers < 0) | (numbers >= count)]):
        raise ValueError(
            f"There is no document {absent[0]}: they are numbered from 0 to {count - 1:,}."
        )
    numbers = numbers.astype(np.int64)
    is_paired = any(shard.pairs for shard in stored.shards)
    if is_paired:  # One side alone would turn the comparison into another.
        numbers = np.r_[numbers, numbers ^ 1]
    starts, stops = with_session(partial(documents_at, stored, numbers=np.unique(numbers)))
    shift = stored.slice_start
    if not is_paired and with_session(partial(_starts_documents_with_bos, stored)):
        shift += 1  # A BOS is the last target of the document before it.
    return with_muted(corpus, muted.adding(starts + shift, stops + shift))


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
