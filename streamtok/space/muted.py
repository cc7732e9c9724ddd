"""The tokens that `mute` has taken out of the loss, and how a state records them."""

import base64
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamtok.order import Indices


@dataclass(frozen=True, eq=False)
class Muted:
    """Runs of tokens that rise and do not touch, in a corpus as it was opened."""

    starts: Indices
    stops: Indices

    def adding(self, starts: Indices, stops: Indices) -> "Muted":
        """
        >>> NOTHING_MUTED.adding(np.array([7, 0, 2, 5]), np.array([9, 2, 4, 5]))
        Muted(starts=array([0, 7]), stops=array([4, 9]))
        """
        is_filled = starts < stops
        starts = np.sort(np.r_[self.starts, starts[is_filled]])
        stops = np.sort(np.r_[self.stops, stops[is_filled]])
        touching = np.flatnonzero(starts[1:] <= stops[:-1])
        return Muted(np.delete(starts, touching + 1), np.delete(stops, touching))

    def between(self, start: int, stop: int) -> list[slice]:
        """Return those of some tokens that are muted, counted from `start`."""
        near = slice(self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop))
        runs = np.c_[self.starts[near], self.stops[near]].clip(start, stop) - start
        return [slice(*run) for run in runs.tolist()]

    def first_lacking(self, other: "Muted") -> int | None:
        """Return the first token that is muted in `other` and not here."""
        holders = self.starts.searchsorted(other.starts, "right")
        muted_until = np.maximum(np.r_[0, self.stops][holders], other.starts)
        lacking: Indices = muted_until[muted_until < other.stops]
        return lacking.item(0) if len(lacking) else None

    @cached_property
    def record(self) -> str:
        """Gaps and lengths in turn, as little-endian int64, a byte of all of them at a time."""
        steps = np.diff(np.c_[self.starts, self.stops].ravel(), prepend=0).astype("<i8")
        planes = steps.view(np.uint8).reshape(-1, 8).T
        return base64.b64encode(zlib.compress(planes.tobytes())).decode()

    @classmethod
    def from_record(cls, record: str) -> "Muted":
        planes = np.frombuffer(zlib.decompress(base64.b64decode(record)), np.uint8).reshape(8, -1)
        edges = planes.T.copy().view("<i8").cumsum()
        return cls(edges[0::2], edges[1::2])


NOTHING_MUTED = Muted(np.empty(0, np.int64), np.empty(0, np.int64))
