"""Counts what a pipeline has done, and works out what its training loop has been waiting for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from streamtok.order import Indices
from streamtok.rows.layout import Layout
from streamtok.storage import Traffic

StageName: TypeAlias = Literal["plan", "fetch", "batch", "stages", "transfer"]
_STAGES: tuple[StageName, ...] = get_args(StageName)
_NEGLIGIBLE_WAIT = 0.05


@dataclass(frozen=True)
class Stats:
    """This rank's totals since the pipeline was built, or since `stats(reset=True)`.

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
        source_tokens: `tokens` by source, without the rows that fill up a mixture's last batch.
            Rows that are not mixed are named `"corpus"`.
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
    source_tokens: dict[str, int]

    def as_dict(self) -> dict[str, float]:
        """Return only numbers, for a logger, with keys such as `"source_tokens/web"`.

        `"bottleneck/fetch"` and its like are 1 for the bottleneck, and 0 for the others.
        """
        blamed = {stage: int(stage == self.bottleneck) for stage in ("consumer", *_STAGES)}
        flat: dict[str, Any] = {}
        for name, value in (vars(self) | {"bottleneck": blamed}).items():
            if isinstance(value, dict):
                flat |= {f"{name}/{key}": number for key, number in value.items()}
            else:
                flat[name] = value
        return flat


class _Stopwatch:
    def __init__(self) -> None:
        self.since: float | None = None
        self._earlier_s = 0.0

    def start(self) -> None:
        if self.since is None:
            self.since = time.perf_counter()

    def stop(self, *_: object) -> None:
        self.since, self._earlier_s = None, self.seconds()

    __enter__, __exit__ = start, stop

    def seconds(self) -> float:
        since = self.since
        return self._earlier_s + (0.0 if since is None else time.perf_counter() - since)


class Meter:
    """A wait is blamed on the last stage that has work: any after it have been starved by it."""

    def __init__(self) -> None:
        self.traffic = Traffic()
        self.batches = 0
        self.tokens = 0
        self.clock, self.waiting = _Stopwatch(), _Stopwatch()
        self.busy = dict.fromkeys(_STAGES, 0)
        self._expected: tuple[Indices, int, Indices, int] | None = None
        self._at_reset: dict[str, Any] = {}
        self._blamed_until = 0.0
        self._blame_s = dict.fromkeys(_STAGES, 0.0)

    @contextmanager
    def working(self, stage: StageName) -> Iterator[None]:
        self._assign_blame()
        self.busy[stage] += 1
        try:
            yield
        finally:
            self._assign_blame()
            self.busy[stage] -= 1

    def expect(self, sources: Indices, layout: Layout) -> None:
        """Note the source of each row in a mixture's next batches, so that `take` need not."""
        earlier_tokens = self._source_tokens(len(layout.labellings))
        self._expected = earlier_tokens, self.batches, sources, layout.lines * layout.widest

    def stats(
        self, queue_depths: dict[str, int], pool_bytes: int, sources: list[str], *, reset: bool
    ) -> Stats:
        self._assign_blame()
        by_source = zip(sources, self._source_tokens(len(sources)).tolist(), strict=True)
        # No count is ever set back, as other threads add to them.
        totals: dict[str, Any] = {
            "batches": self.batches,
            "tokens": self.tokens,
            "wait_s": self.waiting.seconds(),
            "elapsed_s": self.clock.seconds(),
            **vars(self.traffic),
            **{str(stage): seconds for stage, seconds in self._blame_s.items()},
            **{f"source/{name}": tokens for name, tokens in by_source},
        }
        since = {key: total - self._at_reset.get(key, 0) for key, total in totals.items()}
        if reset:
            self._at_reset = totals
        elapsed_s = since["elapsed_s"]
        fraction = since["wait_s"] / elapsed_s if elapsed_s else 0.0
        slowest = max(_STAGES, key=since.__getitem__)
        return Stats(
            **{field.name: since[field.name] for field in fields(Stats) if field.name in since},
            tokens_per_s=since["tokens"] / elapsed_s if elapsed_s else 0.0,
            wait_fraction=fraction,
            queue_depths=queue_depths,
            pool_bytes=pool_bytes,
            bottleneck="consumer" if fraction < _NEGLIGIBLE_WAIT else slowest,
            source_tokens={name: since[f"source/{name}"] for name in sources},
        )

    def _source_tokens(self, num_sources: int) -> Indices:
        if self._expected is None:  # There is only one source, or no batch yet.
            return np.full(num_sources, self.tokens)
        earlier_tokens, first_batch, sources, row_tokens = self._expected
        delivered = sources[: self.batches - first_batch]
        rows = np.bincount(delivered[delivered >= 0], minlength=num_sources)
        return earlier_tokens + rows * row_tokens

    def _assign_blame(self) -> None:
        if (since := self.waiting.since) is not None:
            now = time.perf_counter()
            if busy := [stage for stage in _STAGES if self.busy[stage]]:
                self._blame_s[busy[-1]] += now - max(since, self._blamed_until)
            self._blamed_until = now
