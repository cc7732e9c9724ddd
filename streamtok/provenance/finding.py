"""From a token to the steps that train on it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from streamtok.engine import Job
from streamtok.errors import name_some
from streamtok.formats import Shard
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.rows import Rows
from streamtok.rows.base import Part, unsliced
from streamtok.rows.shifts import shift_of
from streamtok.rows.windows import Windows
from streamtok.subsets.stitched import from_stored, stored_corpus


@dataclass(frozen=True)
class Sighting:
    """A place where a token is trained on.

    Attributes:
        step: The step.
        rank: The rank, at the pipeline's world size.
        row: The row of that rank's batch. In a step of several, it counts on through them.
        column: The token is `inputs[row, column]` and `targets[row, column - 1]`, where those
            exist: a window's first token is only an input, and its last only a target.
        source: The source's name in a mixture, and otherwise None.
    """

    step: int
    rank: int
    row: int
    column: int
    source: str | None


def find(
    job_at: Callable[[int], Job],
    token_offset: int,
    shard: str | os.PathLike[str] | None,
    source: str | None,
    epoch: int,
) -> list[Sighting]:
    job = job_at(0)
    token_offset = checked_int("token_offset", token_offset, 0)
    epoch = checked_int("epoch", epoch, 0, MAX_POSITION // 4 // len(job.rows))
    parts = _parts_to_search(job.rows, source)
    if shard is not None:
        tokens = _in_shard(parts, os.fspath(shard), token_offset)
    elif len(parts) > 1:
        raise ValueError("In a mixture, say what token_offset counts in: pass source or shard.")
    else:
        last = parts[0].rows.corpora[0].num_tokens - 1
        tokens = [(parts[0], checked_int("token_offset", token_offset, 0, last))]
    found = []
    for part, token in tokens:
        unshifted = token - shift_of(part.rows, job.seed, epoch)
        for row, column in _windows_holding(part, unshifted):
            position = job.order.position_of(row, epoch)
            if position is not None and (step := job.timeline.step_at(position)) is not None:
                found.append(Sighting(step, *_seat(job_at(step), position), column, part.name))
    return sorted(found, key=lambda sighting: (sighting.step, sighting.rank, sighting.row))


def _parts_to_search(rows: Rows, source: str | None) -> list[Part]:
    parts = sorted(rows.blended, key=lambda part: part.label)
    if parts[0].name is None:
        if source is not None:
            raise ValueError(f"These rows are not a mixture, so there is no source {source!r}.")
        _require_windows(rows, "These rows")
    if chosen := [part for part in parts if source in (None, part.name)]:
        return chosen
    names = name_some([part.label for part in parts], most=20)
    raise ValueError(f"There is no source {source!r}, only {names}.")


def _require_windows(rows: Rows, which: str) -> tuple[Windows, int]:
    whole, start = unsliced(rows)
    if not isinstance(whole, Windows):
        raise TypeError(f"{which} are not windows. find works only for windows, mixed or not.")
    return whole, start


class _ShardUse(NamedTuple):
    part: Part
    shard: Shard
    start: int
    """Where the shard starts in the part's stored corpus."""


def _in_shard(parts: list[Part], name: str, token_offset: int) -> list[tuple[Part, int]]:
    """Return the token's offset in each corpus that has it. The end of a path will do as a name."""
    uses: list[_ShardUse] = []
    for part in parts:
        stored = stored_corpus(part.rows.corpora[0])
        uses += map(partial(_ShardUse, part), stored.shards, stored.shard_starts)
    spellings = (name, os.path.abspath(os.path.expanduser(name)))
    named = [use for use in uses if use.shard.url in spellings]
    named = named or [use for use in uses if use.shard.url.endswith(f"/{name}")]
    urls = sorted({use.shard.url for use in named})
    if not urls:
        known = name_some([use.shard.url for use in uses])
        raise ValueError(f"There is no shard {name!r}. The shards are {known}.")
    if len(urls) > 1 or (len(named) > 1 and name.startswith("<")):
        raise ValueError(f"{name!r} may mean {name_some(urls)}. Give the whole path, or a source.")
    checked_int("token_offset", token_offset, 0, named[0].shard.num_tokens - 1)
    return [
        (use.part, token)
        for use in named
        for token in from_stored(use.part.rows.corpora[0], use.start + token_offset)
    ]


def _windows_holding(part: Part, token: int) -> Iterator[tuple[int, int]]:
    windows, start = _require_windows(part.rows, f"The rows of {part.name!r}")
    first = max(start, -(-(token - windows.seq_len) // windows.stride))
    for row in range(first, min(start + len(part.rows), token // windows.stride + 1)):
        yield part.first_row + row - start, token - row * windows.stride


def _seat(job: Job, position: int) -> tuple[int, int]:
    """Return the rank that gets a window, and its row there. Balancing moves no window."""
    _, positions = job.share(job.first_step, 1, every_rank=True)
    ((rank, row),) = np.argwhere(positions.reshape(len(positions), -1) == position).tolist()
    return rank, row
