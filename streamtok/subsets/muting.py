"""Takes documents out of the loss. The stored corpus applies that, so all its parts inherit it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from streamtok.space.boundaries import count_documents, documents_at
from streamtok.space.muted import NOTHING_MUTED, Muted
from streamtok.space.tokens import Part
from streamtok.storage import with_session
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
        return _with_muted(corpus, muted)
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
    # A BOS is the last target of the document before it.
    shift = stored.slice_start + (stored.bos_id is not None and not is_paired)
    return _with_muted(corpus, muted.adding(starts + shift, stops + shift))


def _with_muted(corpus: Space, muted: Muted) -> Space:
    if not corpus.part:
        return replace(corpus, muted=muted)
    whole = _with_muted(corpus.part.whole, muted)
    shards = tuple(replace(cast(Part, shard), whole=whole) for shard in corpus.shards)
    return replace(corpus, shards=shards, muted=muted)
