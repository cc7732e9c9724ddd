"""The one shard of a selection: some documents of another corpus, back to back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from streamtok.order import Indices
from streamtok.space.tables import Tables
from streamtok.space.tokens import TokenSpace
from streamtok.subsets.stitched import Listed, Space, Stretches

_BYTES_AT_ONCE = 1 << 15


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selected(Stretches):
    places: Listed
    bits: NDArray[np.uint8]
    """One for each document of `whole`. They stay in memory, since the cache is built from them."""
    is_selection: bool = True
    tables: Tables

    def file_starts(self) -> Indices:
        return self.tables.read("files")

    def flags(self) -> Iterator[NDArray[np.bool_]]:
        """Some False may follow the last document."""
        for first in range(0, len(self.bits), _BYTES_AT_ONCE):
            some = self.bits[first : first + _BYTES_AT_ONCE]
            yield np.unpackbits(some, bitorder="little").view(bool)


def in_place_selection(corpus: TokenSpace) -> Selected | None:
    return cast(Selected, corpus.part) if corpus.part and corpus.part.is_read_in_place else None


def fetched_from(corpus: Space) -> Space:
    """Return the corpus whose blocks the engine fetches to make rows of this one."""
    shard = in_place_selection(corpus)
    return corpus if shard is None else fetched_from(cast(Space, shard.whole))
