"""Refuses sources that share tokens: what one has not reached, another may have trained on."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.rows import Rows
from streamtok.rows.base import unsliced
from streamtok.rows.windows import Windows
from streamtok.space.tokens import TokenSpace


def refuse_overlaps(sources: dict[str, Rows]) -> None:
    """Parts of one thing are compared with each other. The first also claims all of that thing."""
    claims: defaultdict[str, list[tuple[int, int, str]]] = defaultdict(list)
    selected: dict[str, NDArray[np.uint8]] = {}

    def claim(name: str, key: object, start: int, length: int) -> bool:
        """Return whether this is the first claim on `key`."""
        claims[repr(key)].append((start, start + length, name))
        return len(claims[repr(key)]) == 1

    def claim_tokens(name: str, corpus: TokenSpace) -> None:
        while part := corpus.part:
            data = {key: value for key, value in corpus.fingerprint.items() if key != "slice"}
            if not claim(name, data, corpus.slice_start, len(corpus)):
                return
            corpus = part.whole
            if part.bits is not None:
                key = repr((corpus.fingerprint, len(part.bits)))
                taken = selected.get(key)
                selected[key] = part.bits if taken is None else taken | part.bits
                if taken is not None and (taken & part.bits).any():
                    raise _overlap(name, "another selection")
                if taken is not None:
                    return
        for shard, offset, piece in corpus.pieces(0, len(corpus)):
            # Shards with no file have no name of their own.
            key = corpus.fingerprint["sample"] if shard.url.startswith("<") else shard.url
            claim(name, key, offset, piece.stop - piece.start)

    for name, rows in sources.items():
        (whole, first_row), corpus = unsliced(rows), rows.corpora[0]
        if isinstance(whole, Windows) and rows is not whole:
            # Slices of windows that meet share a token, which is a target only in the first.
            first = first_row * whole.stride + (first_row > 0)
            corpus = corpus[first : (first_row + len(rows) - 1) * whole.stride + whole.seq_len + 1]
        if isinstance(whole, Windows) or claim(name, whole.identity(), first_row, len(rows)):
            claim_tokens(name, corpus)
    for ranges in claims.values():
        for (_, stop, one), (start, _, other) in pairwise(sorted(ranges)):
            if start < stop and one != other:
                raise _overlap(one, repr(other))


def _overlap(name: str, other: str) -> DataError:
    return DataError(
        f"The source {name!r} and {other} draw on the same tokens, so what is new to one may have "
        "been trained on through the other. Pass tokens=, and each goes on through its own epoch "
        "all the same."
    )
