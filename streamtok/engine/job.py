"""What one run of the engine is to deliver, and how much memory it may use to do so."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from streamtok.batch import Stage
from streamtok.limits import MAX_BATCH_BYTES
from streamtok.order import Indices, Order, Ranks, Timeline
from streamtok.rows import Rows
from streamtok.rows.records import Records

_MIB = 1 << 20
_QUEUED_BYTES = 18 * _MIB
_PLAN_TOKENS = 8 * _MIB
_PLAN_ROWS = 16_384
_LEAST_HELD_ROWS = 4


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
    plan_rows: int = 0
    """How many rows to plan at once, if a round has fewer."""
    block_tokens: int = 0
    """How many tokens the blocks may hold."""
    holds_a_round: bool = True
    memory_bytes: int = 0
    """The most that blocks and batches hold together, beside the batch that comes next."""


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

    def has(self, step: int) -> bool:
        return self.stop_step is None or step < self.stop_step

    def share(self, step: int, most_steps: int) -> tuple[Indices, Indices]:
        """Return some steps from `step` on, and for each a row of this rank's positions."""
        if self.stop_step is not None:
            most_steps = min(most_steps, self.stop_step - step)
        return self.timeline.share(step, most_steps, self.ranks, self.order.lanes)

    @cached_property
    def token_bytes(self) -> int:
        return max(corpus.dtype.itemsize + corpus.has_mask for corpus in self.rows.corpora)

    def sizes(self, *, compact: bool = False) -> Sizes:
        """Divide memory between blocks and batches, or say why it can't be."""
        rows, limit, prefetch = self.rows, self.buffering.memory_bytes, self.buffering.prefetch
        workers = self.buffering.stage_workers
        if isinstance(rows, Records):
            return Sizes(prefetch or max(8, 2 * rows.threads, 2 * workers))
        layout = rows.layout
        columns = self.batch_size * layout.lines * layout.widest
        if 16 * columns > MAX_BATCH_BYTES:
            raise ValueError(
                f"A batch of {self.batch_size:,} rows of {layout.widest:,} tokens is above the "
                f"limit of {MAX_BATCH_BYTES >> 30} GiB. batch_size counts rows."
            )
        labels = (layout.has_loss_mask or self.pads) + 12 * layout.has_segments
        batch_bytes = columns * (16 + labels)
        if compact:
            batch_bytes = columns * (self.token_bytes * (2 - layout.is_one_span) + -(-labels // 2))
        if prefetch is None:
            most = max(8, 2 * workers) if self.stages else 256
            prefetch = min(max(_QUEUED_BYTES // batch_bytes, 3, workers), most)
            if limit is not None:
                prefetch = min(prefetch, 1 + limit // 4 // batch_bytes)

        plan_rows = max(1, min(_PLAN_TOKENS // rows.mean_row_tokens, _PLAN_ROWS))
        round_tokens = -(-self.order.round_rows // self.ranks.world_size) * rows.mean_row_tokens
        open_tokens = max(round_tokens, plan_rows * rows.mean_row_tokens)
        # All lanes change block together, so leave room to fetch the next round early.
        ahead_bytes = min(max(open_tokens * self.token_bytes, 32 * _MIB), 200 * _MIB)
        least_tokens = _LEAST_HELD_ROWS * rows.max_row_tokens
        block_tokens = open_tokens + ahead_bytes // self.token_bytes + least_tokens
        if limit is not None:
            if limit < (minimum := least_tokens * self.token_bytes):
                raise ValueError(
                    f"memory_bytes={limit} is too small: the minimum for rows of "
                    f"{layout.columns:,} tokens is {minimum} bytes."
                )
            prefetch = min(prefetch, 1 + (limit - minimum) // 2 // batch_bytes)
            spare_bytes = limit - (prefetch - 1) * batch_bytes
            block_tokens = min(block_tokens, spare_bytes // self.token_bytes)
        memory_bytes = block_tokens * self.token_bytes + (prefetch - 1) * batch_bytes
        return Sizes(prefetch, plan_rows, block_tokens, block_tokens >= round_tokens, memory_bytes)
