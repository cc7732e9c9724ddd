"""Counts what a pipeline has done, and works out what its training loop has been waiting for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from streamtok.storage import Traffic

StageName: TypeAlias = Literal["plan", "fetch", "batch", "stages", "transfer"]
_STAGES: tuple[StageName, ...] = get_args(StageName)
_NEGLIGIBLE_WAIT = 0.05


@dataclass(frozen=True)
class Stats:
    """This rank's totals since the pipeline was built.

    Attributes:
        batches: Batches delivered.
        tokens: Their columns times their rows, padding included.
        elapsed_s: Time during which a loop over the pipeline was running.
        tokens_per_s: `tokens / elapsed_s`.
        wait_s: Time the loop spent waiting for a batch, the first included.
        wait_fraction: `wait_s / elapsed_s`.
        bytes_fetched: Bytes read from storage, prefetched ones included.
        requests: Reads made, retries and hedges included.
        retries: Requests that repeated a failed one.
        hedges: Requests that raced a slow one.
        queue_depths: What is waiting now: `"fetch"` and `"batch"` count sets of blocks on their
            way and arrived, `"ready"` counts batches that the loop could take at once.
        pool_bytes: The size of the blocks now held or on their way, mapped ones included.
        bottleneck: The stage that the loop waited for most: `"plan"`, `"fetch"`, `"batch"`,
            `"stages"` or `"transfer"`. It is `"consumer"` if the loop waited under 5% of the time.
    """

    batches: int
    tokens: int
    elapsed_s: float
    tokens_per_s: float
    wait_s: float
    wait_fraction: float
    bytes_fetched: int
    requests: int
    retries: int
    hedges: int
    queue_depths: dict[str, int]
    pool_bytes: int
    bottleneck: str


class Meter:
    """A wait is blamed on the last stage that has work: any after it have been starved by it."""

    def __init__(self) -> None:
        self.traffic = Traffic()
        self.batches = 0
        self.tokens = 0
        self._wait_s = 0.0
        self._elapsed_s = 0.0
        self._running_since: float | None = None
        self._waiting_since: float | None = None
        self._blamed_until = 0.0
        self._busy = dict.fromkeys(_STAGES, 0)
        self._blame_s = dict.fromkeys(_STAGES, 0.0)

    def start_clock(self) -> None:
        if self._running_since is None:
            self._running_since = time.perf_counter()

    def stop_clock(self) -> None:
        since, self._running_since = self._running_since, None
        self._elapsed_s += _seconds_since(since)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since = since = time.perf_counter()
        try:
            yield
        finally:
            self._waiting_since = None
            self._wait_s += _seconds_since(since)

    @contextmanager
    def working(self, stage: StageName) -> Iterator[None]:
        self._assign_blame()
        self._busy[stage] += 1
        try:
            yield
        finally:
            self._assign_blame()
            self._busy[stage] -= 1

    def stats(self, queue_depths: dict[str, int], pool_bytes: int) -> Stats:
        self._assign_blame()
        wait_s = self._wait_s + _seconds_since(self._waiting_since)
        elapsed_s = self._elapsed_s + _seconds_since(self._running_since)
        fraction = wait_s / elapsed_s if elapsed_s else 0.0
        slowest = max(_STAGES, key=self._blame_s.__getitem__)
        return Stats(
            batches=self.batches,
            tokens=self.tokens,
            elapsed_s=elapsed_s,
            tokens_per_s=self.tokens / elapsed_s if elapsed_s else 0.0,
            wait_s=wait_s,
            wait_fraction=fraction,
            bytes_fetched=self.traffic.bytes_fetched,
            requests=self.traffic.requests,
            retries=self.traffic.retries,
            hedges=self.traffic.hedges,
            queue_depths=queue_depths,
            pool_bytes=pool_bytes,
            bottleneck="consumer" if fraction < _NEGLIGIBLE_WAIT else slowest,
        )

    def _assign_blame(self) -> None:
        if (since := self._waiting_since) is not None:
            now = time.perf_counter()
            if busy := [stage for stage in _STAGES if self._busy[stage]]:
                self._blame_s[busy[-1]] += now - max(since, self._blamed_until)
            self._blamed_until = now


def _seconds_since(moment: float | None) -> float:
    return 0.0 if moment is None else time.perf_counter() - moment
