"""The dry run: what a token budget draws from each source, and what that costs a rank."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from streamtok.concurrency import map_concurrently
from streamtok.engine import Job, Meter, dealing
from streamtok.engine.cover import Shards
from streamtok.engine.plan import plans
from streamtok.errors import name_some, printable
from streamtok.limits import MAX_TOKENS, checked_int
from streamtok.order import Indices, Timeline
from streamtok.rows.base import Rows, unsliced
from streamtok.rows.documents import Documents
from streamtok.storage import Session, with_session

_HEAVY_EPOCHS = 4
_WASTEFUL_FETCH = 1.25
_SAMPLED_ROWS = 1024
_MOST_ROWS_PER_LANE = 4
_STRETCHES = 24
_BARS = " ▁▂▃▄▅▆▇█"
_MASKS_AT_ONCE = 32


@dataclass(frozen=True)
class SourcePlan:
    """What a run takes from one source.

    Attributes:
        share: Its fraction of the run's rows.
        trained_share: Its fraction of the targets that count in the loss, from a sample of rows.
        shares: Its `share` of each of 24 equal stretches of the run.
        passes: Its `epochs` by the end of each stretch.
    """

    share: float
    rows: int
    tokens: int
    epochs: float
    trained_share: float
    shares: list[float]
    passes: list[float]

    def __str__(self) -> str:
        peak = max(self.shares) or 1
        bars = [_BARS[math.ceil(share / peak * (len(_BARS) - 1))] for share in self.shares]
        passes = [str(math.ceil(count)) if count <= 9 else "+" for count in self.passes]
        return (
            f"{self.share:8.2%} {self.tokens:22,} {self.epochs:10,.2f} {self.trained_share:8.1%}  "
            f"{''.join(bars):{_STRETCHES}}  {''.join(passes)}"
        )


@dataclass(frozen=True)
class Dealing:
    """How a sample of steps fares. `time` is over an even split, if ranks meet at every batch."""

    time: float
    padding: float
    bytes_per_step: float
    requests_per_step: float

    def __str__(self) -> str:
        return (
            f"{self.time:.2f} times as long as an even split, {self.padding:.0%} padding, and "
            f"{self.bytes_per_step / 1e3:,.1f} kB in {self.requests_per_step:,.2f} requests"
        )


@dataclass(frozen=True)
class Plan:
    """What a run will train on, and what a rank needs for it. Print it for a table.

    Attributes:
        steps: How many steps the budget takes, at the run's batch sizes and world size.
        tokens: The tokens in those steps. Padding counts where rows have a fixed width.
        sources: What each source gives. Rows that are not a mixture are named `"corpus"`.
        memory_bytes: The most that a rank holds in fetched tokens and waiting batches.
        bytes_per_step: What a rank fetches for a step, averaged over a thousand rows or more.
        requests_per_step: In how many requests.
        bytes_per_s: The bandwidth that a rank needs, if `tokens_per_s` was given.
        warnings: Heavy repetition, unused sources, poor mixing and wasteful fetching.
        unbalanced: A step's time, padding and fetching without `balance`. None if that option
            would change nothing.
        balanced: The same with it.
    """

    steps: int
    tokens: int
    sources: dict[str, SourcePlan]
    memory_bytes: int
    bytes_per_step: float
    requests_per_step: float
    bytes_per_s: float | None
    warnings: list[str]
    unbalanced: Dealing | None = None
    balanced: Dealing | None = None

    def __str__(self) -> str:
        width = max(len(printable(name)) for name in ["source", *self.sources])
        speed = "" if self.bytes_per_s is None else f", or {self.bytes_per_s / 1e6:,.2f} MB/s"
        lines = [
            f"{self.tokens:,} tokens in {self.steps:,} steps",
            "",
            f"{'source':{width}} {'share':>8} {'tokens':>22} {'epochs':>10} {'trained':>8}  "
            f"{'share over the run':{_STRETCHES}}  pass over the run",
            *(f"{printable(name):{width}} {source}" for name, source in self.sources.items()),
            "",
            f"A rank holds up to {self.memory_bytes / 2**20:,.0f} MiB.",
            f"It fetches {self.bytes_per_step / 1e3:,.1f} kB a step, in "
            f"{self.requests_per_step:,.2f} requests{speed}.",
        ]
        if self.balanced is not None:
            lines.append(f"With balance=False, a step takes {self.unbalanced}.")
            lines.append(f"With balance=True, a step takes {self.balanced}.")
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def plan(job: Job, tokens: float, tokens_per_s: float | None) -> Plan:
    rows = job.rows
    if not rows.corpora:
        raise TypeError("A dry run counts tokens, and records do not say how many they hold.")
    if isinstance(tokens, float) and tokens.is_integer():
        tokens = int(tokens)
    tokens = checked_int("tokens", tokens, 1, MAX_TOKENS)  # type: ignore[arg-type]
    if tokens_per_s is not None and not 0 < tokens_per_s < np.inf:
        raise ValueError(f"tokens_per_s must be a positive number, not {tokens_per_s!r}.")
    columns, step_rows = rows.layout.columns, job.step_rows
    if type(whole := unsliced(rows)[0]) is Documents:  # These have no fixed width.
        columns = round(whole.counts.pairs / len(whole))
    steps, total = _steps_for(job.timeline, -(-tokens // columns))
    sources = _sources(job, total, columns)
    job = replace(job, first_step=job.timeline.next_step(job.first_step))
    if job.timeline.paces[-1].epoch_end != "cross":
        job = replace(job, stop_step=job.timeline.epoch_stop(job.first_step))
    bytes_per_step, requests_per_step, waste = with_session(partial(_fetching, job))
    unbalanced = balanced = None
    if replace(job, balance=True).balancing:
        unbalanced = with_session(partial(_dealing, replace(job, balance=False)))
        balanced = with_session(partial(_dealing, replace(job, balance=True)))
    return Plan(
        steps=steps,
        tokens=total * columns,
        sources=sources,
        memory_bytes=job.sizes().memory_bytes,
        bytes_per_step=bytes_per_step,
        requests_per_step=requests_per_step,
        bytes_per_s=tokens_per_s and bytes_per_step * tokens_per_s / (columns * step_rows),
        warnings=_warnings(job, sources, waste),
        unbalanced=unbalanced,
        balanced=balanced,
    )


def _steps_for(timeline: Timeline, num_rows: int) -> tuple[int, int]:
    """Return how many full steps it takes to serve so many rows, and how many those hold."""
    steps = total = 0
    for pace in timeline.paces:
        room = timeline.pace_of(pace.step)[1] - pace.step
        count = min(room, max(0, -(-(num_rows - total) // pace.step_rows)))
        steps, total = steps + count, total + count * pace.step_rows
    return steps, total


def _sources(job: Job, total: int, columns: int) -> dict[str, SourcePlan]:
    parts, served = job.rows.blended, cache(partial(job.rows.served, job.order))

    def drawn_in(num_rows: int) -> Indices:
        """Count each source's rows among the first that are not skipped."""
        kept = job.timeline.unskipped(0, job.timeline.advanced(0, num_rows))
        return sum((served(stop) - served(start) for start, stop in kept), start=served(0))

    async def sample(session: Session) -> list[float]:
        count = max(16, _SAMPLED_ROWS // len(parts))
        return [await _targets_per_row(part.rows, count, session) for part in parts]

    edges = sorted({total * nth // _STRETCHES for nth in range(_STRETCHES + 1)})
    drawn = np.array([drawn_in(edge) for edge in edges]).T
    targets = drawn[:, -1] * np.array(with_session(sample))
    return {
        part.label: SourcePlan(
            share=int(counts[-1]) / total,
            rows=int(counts[-1]),
            tokens=int(counts[-1]) * columns,
            epochs=int(counts[-1]) / len(part.rows),
            trained_share=float(trained),
            shares=(np.diff(counts) / np.diff(edges)).tolist(),
            passes=(counts[1:] / len(part.rows)).tolist(),
        )
        for part, counts, trained in zip(parts, drawn, targets / (targets.sum() or 1), strict=True)
    }


async def _targets_per_row(rows: Rows, count: int, session: Session) -> float:
    """Padding is no target, and nor is what a corpus's mask leaves out."""
    numbers = np.random.default_rng(0).choice(len(rows), min(count, len(rows)), replace=False)
    spans = await rows.spans(session, np.sort(numbers))
    if not any(corpus.has_mask for corpus in rows.corpora):
        return float((spans.lengths - 1).sum() / len(numbers))

    async def targets_in(span: list[int]) -> int:
        corpus, start, length = span
        mask = await rows.corpora[corpus].fetch(session, start + 1, start + length, "mask")
        return int(np.count_nonzero(mask))

    listed = np.c_[spans.corpus, spans.starts, spans.lengths].tolist()
    return sum(await map_concurrently(targets_in, listed, at_once=_MASKS_AT_ONCE)) / len(numbers)


async def _fetching(job: Job, session: Session) -> tuple[float, float, float]:
    """Plan reads as the engine would. Return bytes and reads a step, and bytes per byte used."""
    # Only a balanced rank's reads are short enough for this to tell.
    overhead = Shards(job.rows.corpora).read_overhead if job.balancing else 0
    token_bytes = np.array([corpus.dtype.itemsize + corpus.has_mask for corpus in job.rows.corpora])
    most_dealt = dealing.MOST_DEALT_ROWS / job.ranks.world_size
    enough_rows = min(_SAMPLED_ROWS, most_dealt) if job.balancing else _SAMPLED_ROWS
    num_rows = fetched = used = reads = 0
    async for part in plans(job, job.sizes(), session, Meter()):
        fetched += int((part.places[:, 3] + overhead) @ token_bytes[part.places[:, 0]])
        used += int(part.runs[:, 2] @ token_bytes[part.runs[:, 3]])
        reads, num_rows = reads + len(part.places), num_rows + part.num_rows
        if num_rows >= enough_rows:
            break
    steps = max(1, num_rows) / (job.batch_size * job.accumulation)
    return fetched / steps, reads / steps, fetched / max(1, used)


async def _dealing(job: Job, session: Session) -> Dealing:
    hands = await dealing.look_up(job, session, job.first_step, dealing.MOST_DEALT_ROWS)
    if job.balancing:
        hands = dealing.balanced(job, hands)
    costs = (hands.costs * hands.is_free).sum(axis=2, dtype=float)
    multiple_of = job.rows.layout.multiple_of
    widths = -(-hands.columns.max(axis=2) // multiple_of) * multiple_of
    cells = (widths * (hands.columns > 0).sum(axis=2)).sum()
    even = costs.mean(axis=0).sum()
    time = costs.max(axis=0).sum() / even if even else 1.0
    fetched, reads, _ = await _fetching(job, session)
    return Dealing(float(time), float(1 - hands.columns.sum() / cells), fetched, reads)


def _warnings(job: Job, sources: dict[str, SourcePlan], waste: float) -> list[str]:
    found = [
        f"{printable(name)} is repeated heavily, for {source.epochs:,.1f} epochs."
        for name, source in sources.items()
        if source.epochs > _HEAVY_EPOCHS
    ]
    if unused := [name for name, source in sources.items() if source.rows == 0]:
        found.append(f"Nothing is drawn from {name_some(unused)} within this budget.")
    lanes = job.order.lanes
    if job.order.round_rows > lanes > 0 and job.step_rows > _MOST_ROWS_PER_LANE * lanes:
        found.append(
            f"A step of {job.step_rows:,} rows from only {lanes:,} places is poorly mixed. Pass "
            f"shuffle=st.Lanes({min(job.step_rows, 1 << 16)}) now: a run cannot change its shuffle."
        )
    if waste > _WASTEFUL_FETCH:
        advice = " Pass shuffle=st.Lanes(count) with a count that the world size divides."
        is_uneven = lanes > 1 and lanes % job.ranks.world_size and not job.balancing
        found.append(
            f"A rank fetches {waste:.1f} bytes for each that it uses.{advice if is_uneven else ''}"
        )
    if warning := memory_warning(job):
        found.append(warning)
    return found


def memory_warning(job: Job) -> str | None:
    if job.sizes().holds_a_round:
        return None
    enough = replace(job, buffering=replace(job.buffering, memory_bytes=None)).sizes()
    return (
        f"memory_bytes is {(job.buffering.memory_bytes or 0) / 2**20:.3g} MiB, so rows will be "
        f"read a few at a time, which is slow. {-(-enough.memory_bytes // 2**20)} MiB would avoid "
        "that. In a new run, so would shuffling fewer blocks at a time: shuffle=st.Lanes(count)."
    )
