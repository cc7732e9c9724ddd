"""What a worker process is asked to do. Both Python environments import this."""

from dataclasses import dataclass, field
from typing import Any

BATCH_SIZE, SEQ_LEN = 32, 2048
BATCH_TOKENS = BATCH_SIZE * SEQ_LEN
ROW_TOKENS = SEQ_LEN + 1
TOKEN_BYTES = 2
START_UP_BATCHES = 8
"""The time cap runs from here, by when a loader's workers have all begun to deliver."""


@dataclass(frozen=True)
class Job:
    loader: str
    """The name of a module in `loaders`."""
    source: str
    """A folder or an `s3://` prefix that holds the loader's layout."""
    scratch: str
    """An empty folder, for caches."""
    shard_tokens: list[int]
    cap_s: float
    """How long to go on after start-up. With 0, only the first batch is taken."""
    options: dict[str, Any] = field(default_factory=dict)
    state: Any = None
    """A state to resume from, as an earlier run saved it."""

    @property
    def is_remote(self) -> bool:
        return self.source.startswith("s3://")

    @property
    def shards(self) -> list[str]:
        return [f"{self.source}/train_{number}.bin" for number in range(len(self.shard_tokens))]

    @property
    def epoch_batches(self) -> int:
        return (sum(self.shard_tokens) - 1) // BATCH_TOKENS
