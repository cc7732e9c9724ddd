"""Takes documents out of the loss. The stored corpus applies that, so all its parts inherit it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from streamtok.concurrency import for_each
from streamtok.order import Indices
from streamtok.space.boundaries import Documents, documents_of
from streamtok.space.muted import NOTHING_MUTED, Muted
from streamtok.space.tokens import Part, Space, TokenSpace, stored_corpus
from streamtok.storage import Session, with_session
from streamtok.subsets.selecting import as_array, checked_numbers

_CLUSTER_DOCUMENTS = 1 << 14


def mute(corpus: Space, documents: Iterable[int]) -> Space:
    stored, muted = stored_corpus(corpus), corpus.muted or NOTHING_MUTED
    if not (numbers := as_array(documents)).size:
        return with_muted(corpus, muted)
    in_corpus = documents_of(stored)
    numbers = checked_numbers(numbers, in_corpus.count)
    is_paired = any(shard.pairs for shard in stored.shards)
    if is_paired:  # One side alone would turn the comparison into another.
        numbers = np.r_[numbers, numbers ^ 1]
    spans = stored.slice_start + with_session(partial(_spans, in_corpus, np.unique(numbers)))
    if not is_paired and with_session(partial(_starts_documents_with_bos, stored)):
        spans += 1  # A BOS is the last target of the document before it.
    return with_muted(corpus, muted.adding(*spans.T))


async def _spans(documents: Documents, numbers: Indices, session: Session) -> Indices:
    """Return the start and stop of each. Those that lie close together take one read."""

    async def read(cluster: Indices) -> Indices:
        first = max(0, cluster.item(0) - 1)
        edges = np.r_[0, await documents.ends(session, first, cluster.item(-1) + 1)]
        return np.c_[edges[cluster - first], edges[cluster - first + 1]]

    clusters = np.split(numbers, 1 + np.flatnonzero(np.diff(numbers // _CLUSTER_DOCUMENTS)))
    return np.concatenate(await for_each(read, clusters))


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
