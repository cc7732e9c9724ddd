"""What rows must know of a saved run, to say whether it can go on with them."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

from streamtok.order import Lanes, Shuffle, Timeline


@dataclass(frozen=True)
class SavedRun:
    step: int
    timeline: Timeline
    seed: int
    shuffle: Any
    """As `Rows.shuffle_record` gives it."""
    rows: dict[str, Any]
    """The identity of the rows."""
    muted: dict[str, str] = field(default_factory=dict, kw_only=True)
    """As `muted_records` gives it. No row depends on it."""

    @property
    def position(self) -> int:
        return self.timeline.position(self.step)


Saved = TypeVar("Saved", bound=SavedRun)


def shuffle_from(record: Any) -> Shuffle:
    if not isinstance(record, dict):
        return record
    return "shards" if "shards" in record else Lanes(record["lanes"], record["block_rows"])


def checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
