"""One module per contender.

Each has `start(job) -> Running`. One that reads buckets lists in `REMOTE_IMPORTS` what it would
otherwise import on the clock, and one with a format of its own has `convert(shards, folder)`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.compare.job import ROW_TOKENS

Pairs = Iterator[tuple[Any, Any]]


@dataclass(frozen=True)
class Running:
    pairs: Pairs
    state: Callable[[int], Any] | None = None
    """Given how many batches were delivered, returns what `Job.state` needs to resume there."""


def shifted(batches: Iterable[Any]) -> Pairs:
    """Turn batches of whole rows into inputs and targets, in one copy each."""
    import torch  # Not above, or Grain's spawned workers would import it on the clock.

    for batch in batches:
        rows = np.asarray(batch)
        inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
        yield torch.from_numpy(inputs), torch.from_numpy(targets)


def stack(rows: list[Any]) -> np.ndarray:
    """Collate without widening. Arrays also leave a worker faster than tensors do."""
    return np.concatenate(rows).reshape(len(rows), ROW_TOKENS)


def whole_rows(shard: str) -> np.ndarray:
    """Map a raw shard as a plain array of rows, which is quicker to index than a memmap."""
    tokens = np.asarray(np.memmap(shard, np.uint16, "r"))
    return tokens[: len(tokens) // ROW_TOKENS * ROW_TOKENS].reshape(-1, ROW_TOKENS)
