"""From a token to the steps that train on it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamtok.engine import Job
from streamtok.engine.dealing import balanced, look_up
from streamtok.errors import name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import NO_POSITION
from streamtok.rows import Rows
from streamtok.rows.base import Part
from streamtok.rows.windows import shift_of
from streamtok.space.tokens import stored_corpus
from streamtok.storage import with_session
from streamtok.subsets.stitched import from_stored


@dataclass(frozen=True)
class Sighting:
    """A place where a token is trained on.

    Attributes:
        step: The step.
        rank: The rank, at the pipeline's world size.
        row: The row of that rank's batch. In a step of several, it counts on through them.
        column: The token is `inputs[row, column]` and `targets[row, column - 1]`, but the first
            of a window or a document is only an input, and the last only a target.
        source: The source's name in a mixture, and otherwise None.
        side: In a preference pair, 0 for the chosen and 1 for the rejected. Otherwise None.
    """

    step: int
    rank: int
    row: int
    column: int
    source: str | None
    side: int | None = None


def find(
    job_at: Callable[[int], Job],
    token_offset: int,
    shard: str | os.PathLike[str] | None,
    source: str | None,
    epoch: int,
) -> list[Sighting]:
    job = job_at(0)
    epoch = checked_int("epoch", epoch, 0, MAX_POSITION // 4 // len(job.rows))
    parts = [part for part in job.rows.parts if source in (None, part.name)]
    if not parts:
        names = name_some([part.label for part in job.rows.parts], most=20)
        raise ValueError(f"There is no source {source!r}, only {names}.")
    if shard is not None:
        if not job.rows.corpora:
            raise ValueError("Records have no shards. Pass find the number of a row.")
        tokens = _in_shard(parts, os.fspath(shard), token_offset)
    elif len(parts) > 1:
        raise ValueError("In a mixture, say what token_offset counts in: pass source or shard.")
    else:
        rows = parts[0].rows
        last = len(rows.corpora[0] if rows.corpora else rows) - 1
        tokens = [(parts[0], checked_int("token_offset", token_offset, 0, last))]
    found = []
    for part, token in tokens:
        unshifted = token - shift_of(part.rows, job.seed, epoch)
        for row, column, side in _cells_holding(part.rows, unshifted):
            for number in job.rows.numbers_of(part.first_row + row):
                position = job.order.position_of(number, epoch)
                if position is not None and (step := job.timeline.step_at(position)) is not None:
                    seat = _seat(job_at(step), position)
                    found.append(Sighting(step, *seat, column, part.name, side))
    return sorted(found, key=lambda sighting: (sighting.step, sighting.rank, sighting.row))


def _in_shard(parts: list[Part], name: str, token_offset: int) -> list[tuple[Part, int]]:
    """Return the token's offset in each corpus that has it. The end of a path will do as a name."""
    uses = defaultdict(list)
    for part in parts:
        stored = stored_corpus(part.rows.corpora[0])
        for shard, start in zip(stored.shards, stored.shard_starts, strict=False):
            uses[shard.url].append((part, start, shard.num_tokens))
    urls = [url for url in uses if url in (name, os.path.abspath(os.path.expanduser(name)))]
    urls = urls or [url for url in uses if url.endswith(f"/{name}")]
    if not urls:
        raise ValueError(f"There is no shard {name!r}. The shards are {name_some([*uses])}.")
    if len(urls) > 1 or (len(uses[urls[0]]) > 1 and name.startswith("<")):
        raise ValueError(f"{name!r} may mean {name_some(urls)}. Give the whole path, or a source.")
    found = []
    for part, start, num_tokens in uses[urls[0]]:
        stored_token = start + checked_int("token_offset", token_offset, 0, num_tokens - 1)
        found += [(part, token) for token in from_stored(part.rows.corpora[0], stored_token)]
    return found


def _cells_holding(rows: Rows, token: int) -> Iterator[tuple[int, int, int | None]]:
    """Yield the row, the column and a pair's side of each place that has a token."""
    if not rows.corpora:
        yield token, 0, None
        return
    if not (near := rows.rows_near(token)):
        return
    spans = with_session(partial(rows.spans, rows=np.arange(near.start, near.stop)))
    owners, offsets = spans.owners, token - spans.starts
    for span in np.flatnonzero((offsets >= 0) & (offsets < spans.lengths)).tolist():
        row, first_span = near[owners[span]], spans.edges.item(owners[span])
        if rows.layout.lines > 1:
            yield row, offsets.item(span), span - first_span
        else:
            yield row, int((spans.lengths[first_span:span] - 1).sum() + offsets[span]), None


def _seat(job: Job, position: int) -> tuple[int, int]:
    """Return the rank that gets a row, and its number there."""
    if job.balancing:
        hands = with_session(partial(look_up, job, step=job.first_step, most_steps=1))
        positions = balanced(job, hands).positions
    else:
        positions = job.share(job.first_step, 1, every_rank=True)[1]
    rank = np.argwhere(positions == position).item(0)
    return rank, positions[rank][positions[rank] != NO_POSITION].tolist().index(position)
