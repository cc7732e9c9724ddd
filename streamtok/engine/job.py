"""What one run of the engine is to deliver, and how much memory it may use to do so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamtok.batch import Stage
from streamtok.corpus import common_dtype
from streamtok.limits import MAX_BATCH_BYTES
from streamtok.order import Order, Ranks, Timeline
from streamtok.rows import Rows

_MIB = 1 << 20
_QUEUED_BYTES = 64 * _MIB
_PLAN_TOKENS = 8 * _MIB
_PLAN_ROWS = 16_384
# int64 inputs, targets and positions, int32 segments and a mask.
_EXPANDED_BYTES_PER_TOKEN = 29
# Beyond the prefetched ones: a batch that spans two plans is copied twice on its way.
_BATCHES_IN_TRANSIT = 2
LEAST_POOL_ROWS = 4


@dataclass(frozen=True)
class Buffering:
    """The user's limits. None leaves the choice to `sizes`."""

    prefetch: int | None
    device_prefetch: int
    memory_bytes: int | None
    stage_workers: int


@dataclass(frozen=True)
class Sizes:
    prefetch: int
    """How many batches may exist that the loop has not taken."""
    hop_batches: int
    """How many batches one call to a worker thread makes. Hops cost more than copying does."""
    plan_rows: int
    """How many rows to plan at once, if a round has fewer."""
    planned_rows: int
    """How many rows may be planned and not yet batched."""
    pool_tokens: int
    pool_dtype: np.dtype[Any]
    holds_a_round: bool
    memory_bytes: int
    """The most that the pool and the batches hold together."""


@dataclass(frozen=True)
class Job:
    rows: Rows
    order: Order
    timeline: Timeline
    ranks: Ranks
    batch_size: int
    first_step: int
    stop_step: int | None
    pads: bool
    seed: int
    stages: Sequence[Stage]
    buffering: Buffering

    def sizes(self) -> Sizes:
        """Divide memory between fetched blocks and finished batches, or say why it can't be."""
        rows, limit = self.rows, self.buffering.memory_bytes
        dtype = common_dtype([np.dtype(np.uint8), *(corpus.dtype for corpus in rows.corpora)])
        token_bytes = dtype.itemsize + len(rows.channels) - 1
        expanded_bytes = self.batch_size * rows.max_row_tokens * _EXPANDED_BYTES_PER_TOKEN
        if self.batch_size * rows.max_row_tokens * 16 > MAX_BATCH_BYTES:
            raise ValueError(
                f"A batch of {self.batch_size:,} rows of {rows.max_row_tokens - 1:,} tokens is "
                f"above the limit of {MAX_BATCH_BYTES >> 30} GiB. batch_size counts rows."
            )
        batch_bytes = self.batch_size * rows.row_bytes + (expanded_bytes if self.stages else 0)

        one_at_a_time = bool(self.stages) or rows.fails_by_batch
        prefetch = self.buffering.prefetch
        if prefetch is None:
            workers = max(rows.workers, self.buffering.stage_workers)
            most = max(8, 2 * workers) if one_at_a_time else 256
            prefetch = min(max(_QUEUED_BYTES // max(1, batch_bytes), 2, workers), most)
            if limit is not None:
                prefetch = max(1, min(prefetch, limit // 4 // max(1, batch_bytes) - 2))

        plan_rows = max(1, min(_PLAN_TOKENS // max(1, rows.mean_row_tokens), _PLAN_ROWS))
        round_rows = -(-self.order.round_rows // self.ranks.world_size)
        round_tokens = round_rows * rows.mean_row_tokens
        open_tokens = max(round_tokens, plan_rows * rows.mean_row_tokens)
        # All lanes change block together, so leave room to fetch part of the next round early.
        ahead_bytes = min(max(open_tokens * token_bytes, 32 * _MIB), 64 * _MIB)
        least_tokens = LEAST_POOL_ROWS * rows.max_row_tokens
        pool_tokens = open_tokens + ahead_bytes // token_bytes + least_tokens if least_tokens else 0
        queued_bytes = (prefetch + _BATCHES_IN_TRANSIT) * batch_bytes
        if limit is not None:
            minimum = queued_bytes + least_tokens * token_bytes
            if limit < minimum:
                raise ValueError(
                    f"memory_bytes={limit} is too small: the minimum for batch_size="
                    f"{self.batch_size} and prefetch={prefetch} is {minimum} bytes."
                )
            pool_tokens = min(pool_tokens, (limit - queued_bytes) // token_bytes)
        return Sizes(
            prefetch=prefetch,
            hop_batches=1 if one_at_a_time else max(1, prefetch // 3),
            plan_rows=plan_rows,
            planned_rows=2 * round_rows + 3 * plan_rows,
            pool_tokens=pool_tokens,
            pool_dtype=dtype,
            holds_a_round=pool_tokens >= round_tokens,
            memory_bytes=pool_tokens * token_bytes + queued_bytes,
        )
