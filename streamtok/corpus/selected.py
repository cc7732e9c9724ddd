"""The one shard of a selection: some documents of another corpus, back to back."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import in_thread
from streamtok.corpus.space import TokenSpace
from streamtok.corpus.stitched import Listed, Space, Stretches
from streamtok.corpus.tables import Tables
from streamtok.order import Indices
from streamtok.storage import Session

_WORDS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class TableIndex:
    tables: Tables
    num_documents: int

    async def ends(self, session: Session, first: int, stop: int) -> Indices:
        return await in_thread(partial(self.tables.read, "ends", first, stop))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selected(Stretches):
    places: Listed
    tables: Tables
    file_starts: Indices
    """Where the tokens from each file of `whole` start, then where the last end."""
    is_read_in_place: bool
    """Whether the engine reads the blocks of `whole`. If not, it keeps copies without the gaps."""
    pairs: bool
    tokenizer: dict[str, Any] | None

    def flags(self) -> Iterator[NDArray[np.bool_]]:
        """Say of each document of `whole` whether it is kept. Some False may follow the last."""
        count = self.tables.length("flags")
        for first in range(0, count, _WORDS_AT_ONCE):
            words = self.tables.read("flags", first, min(count, first + _WORDS_AT_ONCE))
            yield np.unpackbits(words.view(np.uint8), bitorder="little").view(bool)


def in_place_selection(corpus: TokenSpace) -> Selected | None:
    shard = corpus.shards[0]
    return shard if isinstance(shard, Selected) and shard.is_read_in_place else None


def fetched_from(corpus: Space) -> Space:
    """Return the corpus whose blocks the engine fetches to make rows of this one."""
    shard = in_place_selection(corpus)
    return corpus if shard is None else fetched_from(cast(Space, shard.whole))
