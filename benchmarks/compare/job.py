"""What a worker process is asked to do. Both Python environments import this."""

from dataclasses import dataclass, field
from typing import Any

BATCH_SIZE, SEQ_LEN = 32, 2048
BATCH_TOKENS = BATCH_SIZE * SEQ_LEN
ROW_TOKENS = SEQ_LEN + 1
TOKEN_BYTES = 2
START_UP_BATCHES = 8
"""The time cap runs from here, by when a loader's workers have all begun to deliver."""
MOST_STEPS = 1700
"""Ends a run behind a step. By then streamtok has changed all its open blocks, at step 1,536."""


@dataclass(frozen=True)
class Job:
    loader: str
    """The name of a module in `loaders`."""
    source: str
    """A folder or an `s3://` prefix that holds the loader's layout."""
    shard_tokens: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    cap_s: float = 0
    """How long to go on after start-up, or infinity. With 0, only the first batch is taken."""
    step_s: float = 0
    """How long the loop sleeps after each batch, as if it waited for a GPU."""
    saves: bool = False
    """Whether to save a state in the middle of the run."""
    state: Any = None
    """A state to resume from, as an earlier run saved it."""
    has_links: bool = False
    """Whether some shards are hard links to others."""
    tree: str | None = None
    """The source tree to import streamtok from, if not this one."""
    scratch: str = ""
    """An empty folder, for caches."""

    @property
    def is_remote(self) -> bool:
        return self.source.startswith("s3://")

    @property
    def shards(self) -> list[str]:
        return [f"{self.source}/train_{number}.bin" for number in range(len(self.shard_tokens))]

    @property
    def epoch_batches(self) -> int:
        return (sum(self.shard_tokens) - 1) // BATCH_TOKENS
