"""Provenance: from a step to the tokens in it, and back. It is arithmetic, and reads no tokens."""

import os
from collections.abc import Iterator
from dataclasses import InitVar, dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from streamtok.corpus import Corpus
from streamtok.corpus.naming import RowDocuments
from streamtok.corpus.stitched import from_stored, stored_corpus, stored_spans
from streamtok.engine import Job
from streamtok.errors import name_some
from streamtok.limits import MAX_POSITION, checked_int
from streamtok.order import NO_POSITION, Indices, Ranks
from streamtok.rows import Rows
from streamtok.rows.mixture import Mixture, MixtureSlice
from streamtok.rows.shifts import epochs_at, shift_of, shifted
from streamtok.rows.sources import unsliced
from streamtok.rows.windows import Windows
from streamtok.storage import with_session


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
        vars(self)["_lookup"] = lookup or (RowDocuments(()), 0)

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
        return documents.columns(row)


@dataclass(frozen=True)
class Sighting:
    """A place where a token is trained on.

    Attributes:
        step: The step.
        rank: The rank, at the pipeline's world size.
        row: The row of that rank's batch.
        column: The token is `inputs[row, column]` and `targets[row, column - 1]`, where those
            exist: a window's first token is only an input, and its last only a target.
        source: The source's name in a mixture, and otherwise None.
    """

    step: int
    rank: int
    row: int
    column: int
    source: str | None


def locate(job: Job, step: int) -> list[Origin]:
    if job.timeline.next_step(step) != step:
        raise ValueError(
            f"Step {step} is skipped, so it holds no rows. To see what it would have held, locate "
            "it on a pipeline without that skip."
        )
    positions = job.timeline.share(step, 1, job.ranks, job.order.lanes).positions[0]
    positions = positions[positions != NO_POSITION]
    rows, epochs = job.order.rows_at(positions), epochs_at(job.rows, job.order, positions)
    spans = with_session(partial(job.rows.spans, rows=rows))
    spans = shifted(spans, job.rows, job.order, job.seed, positions)
    corpora = job.rows.corpora
    found: list[list[Span]] = [[] for _ in rows]
    documents = RowDocuments(corpora)
    whole = job.rows.whole if isinstance(job.rows, MixtureSlice) else job.rows
    sources = whole.sources.rows if isinstance(whole, Mixture) else [whole]
    table = np.stack([spans.owners, spans.corpus, spans.starts, spans.starts + spans.lengths], 1)
    for owner, number, start, stop in table.tolist():
        corpus = corpora[number]
        for first, end in stored_spans(corpus, start, stop):
            shard, offset = stored_corpus(corpus).origin(first)
            found[owner].append(Span(shard.url, offset, end - first))
        # A piece may run on to the BOS of a document that it holds nothing else of.
        is_piece = not isinstance(unsliced(sources[number])[0], Windows)
        documents.add(owner, number, start, stop - is_piece)
    origins = []
    for nth, (source, row) in enumerate(_in_sources(job.rows, rows)):
        url, at, _ = found[nth][0] if found[nth] else (None, None, 0)
        origins.append(
            Origin(source, row, epochs.item(nth), url, at, (*found[nth],), (documents, nth))
        )
    return origins


def _in_sources(rows: Rows, numbers: Indices) -> list[tuple[str | None, int]]:
    if isinstance(rows, MixtureSlice):
        return _in_sources(rows.whole, rows.in_whole(numbers))
    if not isinstance(rows, Mixture):
        return [(None, number) for number in numbers.tolist()]
    sources, _ = rows.sources.split(numbers)
    own = (numbers - rows.sources.first_rows[sources]).tolist()
    return [(rows.sources.names[source], row) for source, row in zip(sources, own, strict=True)]


def find(
    job: Job,
    token_offset: int,
    shard: str | os.PathLike[str] | None,
    source: str | None,
    epoch: int,
) -> list[Sighting]:
    token_offset = checked_int("token_offset", token_offset, 0)
    epoch = checked_int("epoch", epoch, 0, MAX_POSITION // 4 // len(job.rows))
    candidates = _candidates(job.rows, source)
    if shard is not None:
        tokens = _in_shard(candidates, os.fspath(shard), token_offset)
    elif len(candidates) > 1:
        raise ValueError("In a mixture, say what token_offset counts in: pass source or shard.")
    else:
        last = candidates[0].corpus.num_tokens - 1
        tokens = [(candidates[0], checked_int("token_offset", token_offset, 0, last))]
    found = []
    for candidate, token in tokens:
        for row, column in _windows_holding(
            candidate, token - shift_of(candidate.rows, job.seed, epoch)
        ):
            position = job.order.position_of(row, epoch)
            if position is not None and (step := job.timeline.step_at(position)) is not None:
                found.append(Sighting(step, *_seat(job, step, position), column, candidate.name))
    return sorted(found, key=lambda sighting: (sighting.step, sighting.rank, sighting.row))


class _Candidate(NamedTuple):
    name: str | None
    rows: Rows
    first_row: int

    @property
    def corpus(self) -> Corpus:
        return self.rows.corpora[0]


def _candidates(rows: Rows, source: str | None) -> list[_Candidate]:
    if not isinstance(rows, Mixture):
        if source is not None:
            raise ValueError(f"These rows are not a mixture, so there is no source {source!r}.")
        _require_windows(rows, "These rows")
        return [_Candidate(None, rows, 0)]
    names, first_rows = rows.sources.names, rows.sources.first_rows[:-1].tolist()
    if source is not None and source not in names:
        raise ValueError(f"There is no source {source!r}, only {name_some(names, most=20)}.")
    every = map(_Candidate, names, rows.sources.rows, first_rows)
    return [candidate for candidate in every if source in (None, candidate.name)]


def _require_windows(rows: Rows, which: str) -> tuple[Windows, int]:
    whole, start = unsliced(rows)
    if not isinstance(whole, Windows):
        raise TypeError(f"{which} are not windows. find works only for windows, mixed or not.")
    return whole, start


def _in_shard(
    candidates: list[_Candidate], name: str, token_offset: int
) -> list[tuple[_Candidate, int]]:
    """Return the token's offset in each corpus that has it. The end of a path will do as a name."""
    every = [
        (candidate, shard, start)
        for candidate in candidates
        for stored in [stored_corpus(candidate.corpus)]
        for shard, start in zip(stored.shards, stored.shard_starts, strict=False)
    ]
    spellings = (name, os.path.abspath(os.path.expanduser(name)))
    named = [entry for entry in every if entry[1].url in spellings]
    named = named or [entry for entry in every if entry[1].url.endswith(f"/{name}")]
    urls = sorted({shard.url for _, shard, _ in named})
    if not urls:
        known = name_some([shard.url for _, shard, _ in every])
        raise ValueError(f"There is no shard {name!r}. The shards are {known}.")
    if len(urls) > 1 or (len(named) > 1 and name.startswith("<")):
        raise ValueError(f"{name!r} may mean {name_some(urls)}. Give the whole path, or a source.")
    checked_int("token_offset", token_offset, 0, named[0][1].num_tokens - 1)
    return [
        (own, token)
        for own, _, start in named
        for token in from_stored(own.corpus, start + token_offset)
    ]


def _windows_holding(candidate: _Candidate, token: int) -> Iterator[tuple[int, int]]:
    windows, start = _require_windows(candidate.rows, f"The rows of {candidate.name!r}")
    first = max(start, -(-(token - windows.seq_len) // windows.stride))
    for row in range(first, min(start + len(candidate.rows), token // windows.stride + 1)):
        yield candidate.first_row + row - start, token - row * windows.stride


def _seat(job: Job, step: int, position: int) -> tuple[int, int]:
    """Return the rank that gets a position, and its row in that rank's batch."""
    world_size, lanes = job.ranks.world_size, job.order.lanes
    likely = (position % world_size, position % max(1, lanes) % world_size)
    for rank in chain(likely, range(world_size)):
        own = job.timeline.share(step, 1, Ranks(rank, world_size), lanes).positions[0]
        for row in np.flatnonzero(own == position):
            return rank, int(row)
    raise AssertionError("each position of a step belongs to a rank")
