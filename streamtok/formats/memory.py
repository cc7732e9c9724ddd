"""Shards with no file: a NumPy array, and random tokens computed from their offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.formats.shard import Shard
from streamtok.order.permutation import derive, key_from
from streamtok.storage import File, Read, Session


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ArrayShard(Shard):
    array: NDArray[Any]

    def source_files(self) -> list[File]:
        return []  # Looking for them would pickle the array.

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        tokens = self.array[start : start + len(out)]
        return [Read.computed(partial(np.copyto, out, tokens, casting="unsafe"))]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SyntheticShard(Shard):
    vocab_size: int
    seed: int

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        def fill() -> None:
            noise = derive(key_from("synthetic", self.seed), np.arange(start, start + len(out)))
            out[:] = ((noise >> np.uint64(32)) * np.uint64(self.vocab_size)) >> np.uint64(32)

        return [Read.computed(fill)]
