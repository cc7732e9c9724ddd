"""Refuses rows that would teach a model nothing, or what it was meant to be kept from.

That is rejected answers, documents that a run had muted, and a second pass over what it left.
"""

from bisect import bisect_left
from functools import partial

import numpy as np

from streamtok.corpus import Corpus
from streamtok.errors import DataError, name_some
from streamtok.limits import MAX_STATE_BYTES
from streamtok.order import Order, Timeline
from streamtok.rows.base import Rows, SavedRun
from streamtok.space.boundaries import documents_in, has_boundaries
from streamtok.space.tokens import Muted, stored_corpus
from streamtok.storage import Session, with_session

_FIRST_TOKENS = 1 << 14
_MOST_TOKENS = 1 << 22
_MOST_RECORD_BYTES = MAX_STATE_BYTES // 2


def check_corpus(corpus: Corpus, *, paired: bool) -> None:
    if not isinstance(corpus, Corpus):
        raise TypeError(f"Pass a corpus from open_corpus, not {type(corpus).__name__}.")
    for shard in corpus.shards:
        if shard.num_tokens and paired and not shard.pairs:
            raise DataError(
                f"{shard.url} does not hold preference pairs. Tokenize a file with the columns "
                '"chosen" and "rejected", or write it with st.write(..., pairs=True).'
            )
        if shard.num_tokens and shard.pairs and not paired:
            raise DataError(f"{shard.url} holds rejected answers too. Use st.pairs(corpus, ...).")
    if paired and "slice" in corpus.fingerprint:
        raise ValueError("A slice could cut a pair in two. Slice the rows: st.pairs(...)[a:b].")


def require_targets(rows: Rows, advice: str = "") -> None:
    """Read the stored mask up to the first row that has a target, which is mostly the first row."""
    counting = partial(count_without_targets, rows, until_one_has=True)
    if rows.corpora[0].has_mask and with_session(counting) == len(rows):
        raise DataError(
            f"There is nothing to learn: the loss mask is false in all {len(rows):,} rows. "
            f"{advice}Check that the mask is true for the tokens to train on."
        )


async def count_without_targets(rows: Rows, session: Session, until_one_has: bool = False) -> int:
    """Count the rows that the stored mask marks no target in. A pair needs one on each side."""
    first, count, lacking = 0, max(1, _FIRST_TOKENS // rows.mean_row_tokens), 0
    while first < len(rows) and not (until_one_has and lacking < first):
        spans = await rows.spans(session, np.arange(first, min(first + count, len(rows))))
        start, stop = int(spans.starts.min()), int((spans.starts + spans.lengths).max())
        if stop - start > 2 * _MOST_TOKENS and count > 1:  # Much lies between them.
            count //= 2
            continue
        marked = np.flatnonzero(await rows.corpora[0].fetch(session, start, stop, "mask")) + start
        first_targets, stops = spans.starts + 1, spans.starts + spans.lengths
        has_target = marked.searchsorted(stops) > marked.searchsorted(first_targets)
        join = np.logical_or if rows.layout.lines == 1 else np.logical_and
        lacking += int((~join.reduceat(has_target, spans.edges[:-1])).sum())
        first += count
        if stop - start < _MOST_TOKENS // 2:
            count *= 2
    return lacking


def muted_records(rows: Rows) -> dict[str, str]:
    """By source. Rows that are not mixed have the name `""`."""
    records = {
        part.name or "": corpus.muted.record
        for part, corpus in zip(rows.parts, rows.corpora, strict=False)
        if corpus.muted and len(corpus.muted.starts)
    }
    if sum(map(len, records.values())) > _MOST_RECORD_BYTES:
        raise DataError("A state cannot hold so many muted documents. Use corpus.select instead.")
    return records


def unmuted(rows: Rows, saved: SavedRun) -> list[str]:
    """For each source, name the first document that the run had muted and these rows have not."""
    found = []
    for part, corpus in zip(rows.parts, rows.corpora, strict=False):
        record, muted = saved.muted.get(part.name or ""), corpus.muted or Muted()
        if record is None or (token := muted.first_lacking(Muted.from_record(record))) is None:
            continue
        stored, what = stored_corpus(corpus), f"token {token}"
        token -= stored.slice_start
        if has_boundaries(stored) and 0 <= token < len(stored):
            ((number,),) = with_session(partial(documents_in, stored, spans=[(token, token + 1)]))
            what = f"document {number}"
        found.append(what if part.name is None else f"{what} of {part.name!r}")
    return found


def step_of_repeat(rows: Rows, order: Order, timeline: Timeline, step: int, last_step: int) -> int:
    """Return the first step that would repeat what `unseen` left, or 0. Raise if it is `step`."""
    remainders = {
        nth: part
        for nth, part in enumerate(rows.blended)
        if any(corpus.handover.is_for_one_pass for corpus in part.rows.corpora)
    }
    if not remainders:
        return 0

    def repeated_by(step: int) -> list[str]:
        stop = timeline.position(step + 1)
        if not rows.endless:  # Within an epoch, only passes repeat a row, and those were asked for.
            return [part.label for part in remainders.values() if stop > len(rows)]
        served = rows.served(order, stop)
        return [part.label for nth, part in remainders.items() if served[nth] > len(part.rows)]

    if names := repeated_by(step):
        raise DataError(
            f"Step {step:,} would begin to repeat what unseen left of {name_some(names)}. Pass "
            "unseen tokens=, the length of this stage, and it gives the whole source where too "
            "little is left. To go on from here, call it so on this stage's rows and state."
        )
    return bisect_left(range(last_step), True, step, key=lambda later: bool(repeated_by(later)))
