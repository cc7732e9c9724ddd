"""What one run of the engine is to deliver, and how much memory it may use to do so."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES, Annotation, Stage
from streamtok.corpus import common_dtype
from streamtok.limits import MAX_BATCH_BYTES
from streamtok.order import Indices, Order, Ranks, Timeline
from streamtok.order.balancing import Balancing
from streamtok.rows import Rows
from streamtok.rows.records import Records

_MIB = 1 << 20
_GROUP_BYTES = 12 * _MIB  # As delivered.
_GROUPS_AHEAD = 3
_MOST_PREFETCH = 384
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
    group_batches: int = 1
    """How many batches may share an allocation."""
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
    balance: bool = False
    spares_short_steps: bool = False
    """Whether a short step is left as a trainer would make it: not filled up, and not balanced."""
    first_batch: int = 0
    """How many batches of `first_step` have been delivered already."""

    @property
    def step_rows(self) -> int:
        return self.timeline.pace_of(self.first_step)[0].step_rows

    @property
    def accumulation(self) -> int:
        return -(-self.step_rows // (self.batch_size * self.ranks.world_size))

    @cached_property
    def balancing(self) -> Balancing | None:
        """What its steps are dealt by, if that is asked for and can change anything."""
        has_choice = self.accumulation > 1 or min(self.batch_size, self.ranks.world_size) > 1
        if not (self.balance and has_choice):
            return None
        kinds = {part.rows.balancing for part in self.rows.parts}
        return "cost" if "cost" in kinds else "length" if "length" in kinds else None

    def batches_in(self, step: int) -> int:
        if (self.pads and not self.spares_short_steps) or self.accumulation == 1:
            return self.accumulation
        return -(-self.timeline.size(step) // (self.batch_size * self.ranks.world_size))

    def has(self, step: int) -> bool:
        return self.stop_step is None or step < self.stop_step

    def share(
        self, step: int, most_steps: int, *, every_rank: bool = False
    ) -> tuple[Indices, Indices]:
        """Return the step and positions of each batch in some steps, before any balancing."""
        if self.stop_step is not None:
            most_steps = min(most_steps, self.stop_step - step)
        steps, positions = self.timeline.share(
            step, most_steps, self.ranks, self.order.lanes, self.batch_size, every_rank
        )
        # A short step ends its epoch, and with that the job.
        count = len(steps) - self.accumulation + self.batches_in(int(steps[-1]))
        return steps[:count], positions[..., :count, :]

    def undelivered(
        self, steps: Indices, positions: Indices
    ) -> tuple[Indices, NDArray[np.bool_], Indices]:
        """Of a share's batches still to come, return the steps, which end one, and positions."""
        start = self.first_batch if steps[0] == self.first_step else 0
        ends_step = np.r_[steps[1:] != steps[:-1], True]
        return steps[start:], ends_step[start:], positions[start:]

    @cached_property
    def token_bytes(self) -> int:
        return max(corpus.dtype.itemsize + corpus.has_mask for corpus in self.rows.corpora)

    @cached_property
    def annotation(self) -> Annotation | None:
        """The only stage, if workers can run it."""
        stage = self.stages[0] if len(self.stages) == 1 else None
        has_groups = not isinstance(self.rows, Records)
        return stage if has_groups and isinstance(stage, Annotation) else None

    @property
    def user_stages(self) -> Sequence[Stage]:
        return () if self.annotation else self.stages

    def dtypes(self, *, narrow: bool) -> dict[str, np.dtype[Any]]:
        """Return the fields of a group: as they are delivered, or as narrow as they can be."""
        layout = self.rows.layout
        keys = ["inputs", "targets"]
        if layout.has_loss_mask or self.pads:
            keys += ["loss_mask"]
        if layout.has_segments:
            keys += ["segment_ids", "position_ids"]
        if layout.source_numbers is not None:
            keys += ["source"]
        dtypes = {key: DELIVERED_DTYPES[key] for key in keys} | dict(layout.stored.dtypes)
        if not narrow:
            return dtypes
        if layout.has_segments:
            dtypes["segment_ids"] = dtypes["position_ids"] = np.min_scalar_type(layout.widest)
        tokens = common_dtype(corpus.dtype for corpus in self.rows.corpora)
        pad_id = max(layout.filler_id, *(labelling.pad_id for labelling in layout.labellings))
        if pad_id > np.iinfo(tokens).max:
            tokens = common_dtype([tokens, np.min_scalar_type(pad_id)])
        if layout.is_one_span:
            return {"tokens": tokens} | {key: dtypes[key] for key in keys[2:]}
        return dtypes | {"inputs": tokens, "targets": tokens}

    def shape(self, key: str, num_rows: int, width: int) -> tuple[int, ...]:
        """Return the shape that a field has in one batch."""
        layout = self.rows.layout
        if key == "source" or (key in layout.stored.dtypes and not layout.stored.per_token):
            return (num_rows,)
        if key == "tokens":
            return num_rows, width + 1
        return (num_rows, width) if layout.lines == 1 else (num_rows, layout.lines, width)

    def batch_bytes(self, *, narrow: bool) -> int:
        return sum(
            math.prod(self.shape(key, self.batch_size, self.rows.layout.widest)) * dtype.itemsize
            for key, dtype in self.dtypes(narrow=narrow).items()
        )

    def sizes(self, *, narrow: bool = False) -> Sizes:
        """Divide memory between blocks and batches, or say why it can't be."""
        rows, prefetch, workers = self.rows, self.buffering.prefetch, self.buffering.stage_workers
        limit = sys.maxsize if self.buffering.memory_bytes is None else self.buffering.memory_bytes
        if isinstance(rows, Records):
            return Sizes(prefetch or max(8, 2 * rows.threads, 2 * workers))
        layout = rows.layout
        if 16 * self.batch_size * layout.lines * layout.widest > MAX_BATCH_BYTES:
            raise ValueError(
                f"A batch of {self.batch_size:,} rows of {layout.widest:,} tokens is above the "
                f"limit of {MAX_BATCH_BYTES >> 30} GiB. batch_size counts rows."
            )
        batch_bytes = self.batch_bytes(narrow=narrow)
        full_group = max(1, _GROUP_BYTES // self.batch_bytes(narrow=False))
        if prefetch is None:
            most = max(8, 2 * workers) if self.user_stages else _MOST_PREFETCH
            prefetch = min(max(_GROUPS_AHEAD * full_group, workers), most)
            prefetch = min(prefetch, 1 + limit // 4 // batch_bytes)

        least_tokens = _LEAST_HELD_ROWS * rows.max_row_tokens
        if limit < (minimum := least_tokens * self.token_bytes):
            raise ValueError(f"memory_bytes={limit}, but these rows' minimum is {minimum} bytes.")
        prefetch = min(prefetch, 1 + (limit - minimum) // 2 // batch_bytes)
        group = 1 if self.user_stages else max(1, min(full_group, prefetch // _GROUPS_AHEAD))
        # The batch in the loop's hands holds the rest of its group.
        held_bytes = (prefetch - 1 + group - 1) * batch_bytes

        plan_rows = max(1, min(_PLAN_TOKENS // rows.mean_row_tokens, _PLAN_ROWS))
        round_tokens = -(-self.order.round_rows // self.ranks.world_size) * rows.mean_row_tokens
        open_tokens = max(round_tokens, plan_rows * rows.mean_row_tokens)
        # All lanes change block together, so leave room to fetch the next round early.
        ahead_bytes = min(max(open_tokens * self.token_bytes, 32 * _MIB), 200 * _MIB)
        block_tokens = open_tokens + ahead_bytes // self.token_bytes + least_tokens
        block_tokens = min(block_tokens, (limit - held_bytes) // self.token_bytes)
        holds_a_round = block_tokens >= round_tokens
        memory_bytes = block_tokens * self.token_bytes + held_bytes
        return Sizes(prefetch, group, plan_rows, block_tokens, holds_a_round, memory_bytes)
