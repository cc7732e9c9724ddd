"""What a state records of muted documents, and whether some rows would unmute any."""

from functools import partial

from streamtok.errors import DataError
from streamtok.limits import MAX_STATE_BYTES
from streamtok.rows.base import Rows
from streamtok.rows.saved_run import SavedRun
from streamtok.space.boundaries import documents_in, has_boundaries
from streamtok.space.muted import NOTHING_MUTED, Muted
from streamtok.space.tokens import stored_corpus
from streamtok.storage import with_session

_MOST_RECORD_BYTES = MAX_STATE_BYTES // 2


def muted_records(rows: Rows) -> dict[str, str]:
    """By source. Rows that are not mixed have the name `""`."""
    records = {
        part.name or "": corpus.muted.record
        for part, corpus in zip(rows.parts, rows.corpora, strict=False)
        if corpus.muted and len(corpus.muted.starts)
    }
    if (size := sum(map(len, records.values()))) > _MOST_RECORD_BYTES:
        raise DataError(
            f"The muted documents would take {size:,} bytes of each state, and one with over "
            f"{_MOST_RECORD_BYTES:,} might not load. Leave so many out with select instead."
        )
    return records


def unmuted(rows: Rows, saved: SavedRun) -> list[str]:
    """For each source, name the first document that the run had muted and these rows have not."""
    found = []
    for part, corpus in zip(rows.parts, rows.corpora, strict=False):
        if (record := saved.muted.get(part.name or "")) is None:
            continue
        token = (corpus.muted or NOTHING_MUTED).first_lacking(Muted.from_record(record))
        if token is None:
            continue
        stored, what = stored_corpus(corpus), f"token {token}"
        token -= stored.slice_start
        if has_boundaries(stored) and 0 <= token < len(stored):
            ((number,),) = with_session(partial(documents_in, stored, spans=[(token, token + 1)]))
            what = f"document {number}"
        found.append(what if part.name is None else f"{what} of {part.name!r}")
    return found
