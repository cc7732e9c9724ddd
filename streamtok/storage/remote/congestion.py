"""Learns from a store's latency how many reads to keep in flight, and which ones to hedge.

While more requests at once cost little extra latency, the store and the link have room and the
limit grows. Once latency doubles, requests are only queueing somewhere, and it shrinks. In between
it only creeps up: wide swings open connections, and make Python collect garbage more often.
"""

import math

_FEWEST, _AT_FIRST = 16, 32
_SMALL_BYTES, _SMALL_AT_FIRST = 64 << 10, 128
_MOST_BYTES_IN_FLIGHT = 64 << 20
_OVERDUE_AT_FIRST_S, _OVERDUE_SOONEST_S = 0.5, 0.05
_HEDGE_SHARE = 0.02
_MOST_HEDGE_CREDIT_BYTES = 16 << 20


class Congestion:
    """Bookkeeping only: it is told what happened and never looks at a clock."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._fewest = min(_FEWEST, most)
        self.limit = min(_AT_FIRST, most)
        self._limit_for_small = min(_SMALL_AT_FIRST, most)
        self._in_flight = self._bytes_in_flight = 0
        self._was_full = False
        self._latencies_s: list[float] = []
        self._round_bytes = 0
        self._unloaded_s = math.inf
        self._overdue_s = _OVERDUE_AT_FIRST_S
        self._usual_bytes = 256 << 10
        self._hedge_credit_bytes = 0.0

    def try_start(self, size: int) -> bool:
        """Take a place for a read, if there is one."""
        self._was_full |= self._in_flight >= self.limit
        # Small reads, such as the headers of a corpus that is being opened, hardly load a link.
        limit = self._limit_for_small if size <= _SMALL_BYTES else self.limit
        if self._in_flight >= limit or self._bytes_in_flight >= _MOST_BYTES_IN_FLIGHT:
            return False
        self._in_flight += 1
        self._bytes_in_flight += size
        return True

    def finish(self, size: int) -> None:
        self._in_flight -= 1
        self._bytes_in_flight -= size

    def overdue_s(self, size: int) -> float:
        """How long a read may take before it stands out."""
        return self._overdue_s * max(1.0, size / self._usual_bytes)

    def try_hedge(self, size: int, num_overdue: int) -> bool:
        """Allow a second request, unless the whole store is slow or hedges have had their share."""
        if self._hedge_credit_bytes < 0 or num_overdue > max(4, self.limit // 8):
            return False
        self._hedge_credit_bytes -= size
        return True

    def record(self, size: int, latency_s: float) -> None:
        """Note how long an attempt took: infinitely long, if it failed."""
        if latency_s < math.inf:
            credit = self._hedge_credit_bytes + _HEDGE_SHARE * size
            self._hedge_credit_bytes = min(credit, _MOST_HEDGE_CREDIT_BYTES)
        self._latencies_s.append(latency_s)
        self._round_bytes += size
        if len(self._latencies_s) >= self.limit:
            self._adapt(sorted(self._latencies_s))
            self._latencies_s, self._round_bytes, self._was_full = [], 0, False

    def _adapt(self, latencies_s: list[float]) -> None:
        median_s = latencies_s[len(latencies_s) // 2]
        # At the lowest limit the delay is not of our making, so it becomes the new normal.
        if median_s < self._unloaded_s or self.limit == self._fewest:
            self._unloaded_s = median_s
        if median_s >= 2 * self._unloaded_s:
            self.limit = max(self._fewest, self.limit * 3 // 4)
        elif self._was_full:
            step = self.limit if median_s < 1.5 * self._unloaded_s else 2
            self.limit = min(self._most, self.limit + step)
        self._limit_for_small = self.limit
        if answered_s := [latency_s for latency_s in latencies_s if latency_s < math.inf]:
            self._overdue_s = max(_OVERDUE_SOONEST_S, 2 * answered_s[len(answered_s) * 9 // 10])
            self._usual_bytes = self._round_bytes // len(latencies_s)
