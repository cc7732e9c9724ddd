"""Turns the rows that a run was not given into a corpus of their targets.

Each stretch starts one token before its first target, which is that target's input. Changing any
result here changes the checkpoint format of the stage that follows.
"""

import hashlib
from functools import partial

import numpy as np

from streamtok.concurrency import in_thread
from streamtok.corpus.corpus import Corpus
from streamtok.order import Indices
from streamtok.order.orders import Blocks
from streamtok.order.remainder import RowSet, merged
from streamtok.rows import Rows
from streamtok.rows.base import unsliced
from streamtok.rows.windows import Windows
from streamtok.space.tables import Append, Tables, cached_tables
from streamtok.storage import Session, with_session
from streamtok.subsets.stitched import Computed, Listed, Lister, stitched

_MOST_LISTED_BLOCKS = 1 << 20
_ROWS_AT_ONCE = 1 << 16
_CUTTING = {
    "rows",
    "seq_len",
    "stride",
    "max_len",
    "max_document_len",
    "overflow",
    "document_boundaries",
}
"""The keys of an identity that say where rows lie, and do not depend on the format."""


def leftovers(rows: Rows, left: RowSet, run: object, shift: int = 0) -> tuple[Corpus | None, int]:
    """Return the corpus, and how many targets it has to leave out.

    `run` fixed the order, and `shift` is how many tokens later windows start in this epoch.
    """
    whole, first_row = unsliced(rows)
    if isinstance(whole, Windows):
        return _left_of_windows(rows, whole, left, run, shift)
    if not left:
        return None, 0
    corpus, runs = rows.corpora[0], first_row + left.listed(left.blocks)
    recipe = _recipe(run, rows, [], runs)
    key = corpus.cache_key and (corpus.cache_key, recipe)
    build = partial(_list_pieces, whole, runs)
    tables = with_session(partial(cached_tables, corpus.cache_dir, "unseen", key, build))
    return stitched(corpus, [Listed(tables)], recipe, cuts_documents=True), 0


def _left_of_windows(
    rows: Rows, windows: Windows, left: RowSet, run: object, shift: int
) -> tuple[Corpus | None, int]:
    """`rows` are the windows, or a slice of them. Blocks too many to list are computed."""
    first_row = unsliced(rows)[1]
    are_many = sum(len(blocks.numbers) for blocks in left.blocks) > _MOST_LISTED_BLOCKS
    computed = [blocks for blocks in left.blocks if are_many and len(blocks.numbers) > 1]
    runs = first_row + left.listed([blocks for blocks in left.blocks if blocks not in computed])
    stretches, tables = _window_stretches(windows, runs, shift, has_tail=rows is windows), Tables()
    if not left:
        return None, int((np.diff(stretches) - 1).sum())
    Lister(tables.append).add(*stretches.T)

    places: list[Computed | Listed] = [Listed(tables)]
    lost, stride = 0, windows.stride
    shared = max(0, windows.seq_len - stride)
    for blocks in computed:  # Their neighbours are unknown, so keep clear of both.
        length = (blocks.rows - 1) * stride + windows.seq_len + 1 - 2 * shared
        lost += len(blocks.numbers) * min(shared, blocks.rows * stride)
        if length > 1:
            places.append(Computed(blocks, stride, first_row * stride + shared + shift, length))
    recipe = _recipe(run, rows, computed, runs)
    return stitched(windows.corpus, places, recipe, cuts_documents=True), lost


def _recipe(run: object, rows: Rows, computed: list[Blocks], runs: Indices) -> object:
    """Return all that decides which tokens are left, for the fingerprint of their corpus."""
    whole, first_row = unsliced(rows)
    settings = [item for item in sorted(whole.identity().items()) if item[0] in _CUTTING]
    numbers = [(blocks.numbers.start, blocks.numbers.stop, blocks.rows) for blocks in computed]
    listed = hashlib.blake2b(runs.astype("<i8").tobytes()).hexdigest()
    return run, settings, first_row, len(rows), numbers, listed


def _window_stretches(windows: Windows, runs: Indices, shift: int, *, has_tail: bool) -> Indices:
    """The tokens after the last window count as one more row, which no run is given."""
    count, size = len(windows), windows.corpus.num_tokens - shift
    if has_tail:
        runs = merged(np.r_[runs, [[count, count + 1]]])
    # Overlapping windows share this many targets with the next, which is not among the runs.
    shared = max(0, windows.seq_len - windows.stride)
    starts = runs[:, 0] * windows.stride + shared * (runs[:, 0] > 0)
    stops = (runs[:, 1] - 1) * windows.stride + windows.seq_len + 1 - shared * (runs[:, 1] < count)
    stops[runs[:, 1] > count] = size
    return shift + np.stack([starts, stops], axis=1)[stops - starts > 1]


async def _list_pieces(rows: Rows, runs: Indices, session: Session, append: Append) -> None:
    lister, stops = Lister(append), np.cumsum(np.diff(runs))
    for first in range(0, stops[-1], _ROWS_AT_ONCE):
        nth = np.arange(first, min(first + _ROWS_AT_ONCE, stops[-1]))
        numbers = nth + (runs[:, 1] - stops)[stops.searchsorted(nth, "right")]
        spans = await rows.spans(session, numbers)
        # The pieces of a long document overlap by a token, and become whole again.
        pieces = merged(np.stack([spans.starts, spans.starts + spans.lengths], axis=1), overlap=1)
        await in_thread(partial(lister.add, *pieces.T))
