"""The fetch stage: reads pieces into the pool, and looks for ids outside the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamtok.concurrency import in_thread, map_concurrently
from streamtok.corpus import Channel, Corpus
from streamtok.engine.plan import Piece
from streamtok.engine.pool import Pool
from streamtok.engine.stats import Meter
from streamtok.errors import DataError
from streamtok.storage import Read, Session

PIECES_AT_ONCE = 16


@dataclass(frozen=True)
class BadRow:
    row: int
    error: DataError


@dataclass(frozen=True)
class Arrival:
    piece: Piece
    bad_row: BadRow | None
    """The first row of the plan that holds an impossible id from this piece."""


async def fetch(
    corpora: Sequence[Corpus], pool: Pool, session: Session, meter: Meter, piece: Piece
) -> Arrival:
    extents, chosen = piece.plan.extents, piece.extents
    runs = list(
        zip(
            [corpora[index] for index in extents.corpus[chosen].tolist()],
            extents.starts[chosen].tolist(),
            (piece.plan.marks[chosen] % pool.capacity).tolist(),
            extents.lengths[chosen].tolist(),
            strict=True,
        )
    )

    async def reads_for(wanted: tuple[Channel, tuple[Corpus, int, int, int]]) -> list[Read]:
        channel, (corpus, start, address, length) = wanted
        out = pool.channels[channel][address : address + length]
        return await corpus.reads(session, channel, start, out)

    with meter.working("fetch"):
        wanted = [(channel, run) for channel in pool.channels for run in runs]
        # Tasks cost more than most shards take to answer, so only those with an index get them.
        indexed = any(corpus.reads_index(pool.channels) for corpus in {run[0] for run in runs})
        groups = await map_concurrently(reads_for, wanted, at_once=16 if indexed else 1)
        await session.fill([read for group in groups for read in group])
        checked = [run for run in runs if run[0].vocab_size is not None]
        if not checked:
            return Arrival(piece, None)
        return Arrival(piece, await in_thread(partial(_first_bad_row, piece, checked, pool)))


def _first_bad_row(
    piece: Piece, runs: list[tuple[Corpus, int, int, int]], pool: Pool
) -> BadRow | None:
    tokens, fetched = pool.channels["tokens"], piece.plan.fetched
    regions: list[tuple[Corpus, int, int]] = []
    for corpus, _, address, length in runs:
        joins = regions and regions[-1][0] is corpus and regions[-1][2] == address
        regions.append((corpus, regions.pop()[1] if joins else address, address + length))
    found = []
    for corpus, start, stop in regions:
        bad = start + corpus.impossible_ids(tokens[start:stop])
        if len(bad) == 0:
            continue
        # An id in a gap that was only read across harms no row.
        nearest = np.r_[bad, pool.capacity][np.searchsorted(bad, fetched.addresses)]
        for span in np.flatnonzero(nearest < fetched.addresses + fetched.spans.lengths)[:1]:
            token = fetched.spans.starts[span] + nearest[span] - fetched.addresses[span]
            error = corpus.impossible_id_error(int(token), int(tokens[nearest[span]]))
            found.append(BadRow(int(fetched.spans.owners[span]), error))
    return min(found, key=lambda bad_row: bad_row.row, default=None)
