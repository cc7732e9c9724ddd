"""From a step to the tokens in it, and from a token to the steps that train on it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamtok.engine import Job
from streamtok.engine.dealing import balanced, dealt, look_up
from streamtok.errors import name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import NO_POSITION
from streamtok.rows import Rows, Spans
from streamtok.rows.base import Part, unsliced
from streamtok.rows.windows import Windows, shift_of, shifted
from streamtok.space.columns import RowDocuments
from streamtok.space.tokens import stored_corpus, stored_spans
from streamtok.storage import with_session
from streamtok.subsets.stitched import from_stored


class Span(NamedTuple):
    """Tokens that lie together in one shard."""

    shard: str
    token_offset: int
    num_tokens: int


@dataclass(frozen=True)
class Origin:
    """Where a row of a batch comes from.

    Attributes:
        source: Its source's name in a mixture, and otherwise None.
        source_row: Its number among the rows of that source.
        epoch: Which pass over those rows this is, as `find` takes it.
        shard: The path or URL of the shard that it starts in. None for records.
        token_offset: Where it starts in that shard, in tokens. None for records.
        spans: All its tokens, in order: several if it is packed, or crosses a shard's edge.
    """

    source: str | None
    source_row: int
    epoch: int
    shard: str | None
    token_offset: int | None
    spans: tuple[Span, ...]
    lookup: InitVar[tuple[RowDocuments, int] | None] = None

    def __post_init__(self, lookup: tuple[RowDocuments, int] | None) -> None:
        vars(self)["_lookup"] = lookup or (RowDocuments(), 0)

    @property
    def documents(self) -> list[int]:
        """The numbers of its documents in the corpus as it was before any `select` or `unseen`.

        They are looked up when asked for, which for files with no index takes one cached scan.
        """
        documents, row = vars(self)["_lookup"]
        return documents.numbers.get(row, [])

    @property
    def columns(self) -> dict[str, list[Any]]:
        """Each stored column's value for each of `documents`."""
        documents, row = vars(self)["_lookup"]
        return documents.columns.get(row, {})


def locate(job: Job) -> Iterator[Origin]:
    step = job.first_step
    if job.timeline.next_step(step) != step:
        raise ValueError(f"Step {step} is skipped. Locate it on a pipeline without that skip.")
    positions = with_session(partial(dealt, job, step=step, most_steps=1))[1]
    positions = positions[positions != NO_POSITION]
    rows = job.order.rows_at(positions)
    spans = with_session(partial(job.rows.spans, rows=rows))
    spans = shifted(spans, job.rows, job.order, job.seed, positions)
    stored, documents = _as_stored(job.rows, spans)
    epochs = job.order.epochs_at(positions).tolist()
    for nth, (source, row) in enumerate(job.rows.in_parts(rows)):
        shard, offset, _ = stored[nth][0] if stored[nth] else (None, None, 0)
        yield Origin(source, row, epochs[nth], shard, offset, tuple(stored[nth]), (documents, nth))


def _as_stored(rows: Rows, spans: Spans) -> tuple[list[list[Span]], RowDocuments]:
    """Return where each row's tokens lie in shards, and a way to look up its documents."""
    corpora, parts = rows.corpora, rows.parts
    stored: list[list[Span]] = [[] for _ in spans.edges[1:]]
    documents = RowDocuments()
    table = np.stack([spans.owners, spans.corpus, spans.starts, spans.starts + spans.lengths], 1)
    for owner, number, start, stop in table.tolist():
        corpus = corpora[number]
        for first, end in stored_spans(corpus, start, stop):
            shard, offset = stored_corpus(corpus).origin(first)
            stored[owner].append(Span(shard.url, offset, end - first))
        # A piece may run on to the BOS of a document that it holds nothing else of.
        is_piece = not isinstance(unsliced(parts[number].rows)[0], Windows)
        documents.add(owner, corpus, start, stop - is_piece)
    return stored, documents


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
        tokens = list(_in_shard(parts, os.fspath(shard), token_offset))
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


def _in_shard(parts: list[Part], name: str, token_offset: int) -> Iterator[tuple[Part, int]]:
    """Yield the token's offset in each corpus that has it. The end of a path will do as a name."""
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
    for part, start, num_tokens in uses[urls[0]]:
        stored_token = start + checked_int("token_offset", token_offset, 0, num_tokens - 1)
        yield from ((part, token) for token in from_stored(part.rows.corpora[0], stored_token))


def _cells_holding(rows: Rows, token: int) -> Iterator[tuple[int, int, int | None]]:
    """Yield the row, the column and a pair's side of each place that has a token."""
    if not rows.corpora:
        yield token, 0, None
        return
    near = rows.rows_near(token)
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
    positions = job.share(job.first_step, 1, every_rank=True)[1]
    if job.balancing:
        hands = with_session(partial(look_up, job, step=job.first_step, most_steps=1))
        positions = balanced(job, hands).positions
    rank = np.argwhere(positions == position).item(0)
    return rank, positions[rank][positions[rank] != NO_POSITION].tolist().index(position)
