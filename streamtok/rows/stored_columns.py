"""Stored columns of numbers, for batches. They are read once, into tables in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import DELIVERED_DTYPES
from streamtok.concurrency import in_thread
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.order.pairs import groups_of
from streamtok.rows.spans import Spans
from streamtok.space.boundaries import feed_ends
from streamtok.space.columns import column_dtype, column_values
from streamtok.space.tables import Append, Tables, cached_tables
from streamtok.storage import Session, with_session

_BATCH_KEYS = {*DELIVERED_DTYPES, "tokens", "row_seeds", "cu_seqlens", "max_seqlen"}


class StoredColumns(NamedTuple):
    dtypes: Mapping[str, np.dtype[Any]] = {}
    per_token: bool = False
    """Whether a row has a value under each token, and not just one."""
    tables: Sequence[Tables] = ()
    """For each corpus: where its documents end, and the bits of each column, in order of name."""

    def look_up(self, spans: Spans) -> tuple[Spans, dict[str, NDArray[Any]]]:
        """Return spans with the values of the document that each starts in. It blocks."""
        values = {name: np.empty(len(spans.starts), dtype) for name, dtype in self.dtypes.items()}
        for corpus, here in groups_of(spans.corpus):
            documents = self.tables[corpus].count_up_to("ends", spans.starts[here])
            for nth, column in enumerate(values.values()):
                bits = self.tables[corpus].take(str(nth), documents)
                column[here] = bits.view(np.promote_types(column.dtype, np.int64))
        return spans, values


def stored_columns(corpus: Corpus, names: Iterable[str], *, per_token: bool) -> StoredColumns:
    names = sorted({names} if isinstance(names, str) else {*names})
    if not names:
        return StoredColumns()
    if clashes := sorted(_BATCH_KEYS.intersection(names)):
        raise ValueError(f"A batch has its own {clashes[0]!r}. Store the column by another name.")
    key, build = corpus.cache_key and (corpus.cache_key, names), partial(_build, corpus, names)
    tables = with_session(partial(cached_tables, corpus.cache_dir, "columns", key, build))
    return StoredColumns({name: column_dtype(corpus, name) for name in names}, per_token, [tables])


async def _build(corpus: Corpus, names: list[str], session: Session, append: Append) -> None:
    for nth, name in enumerate(names):
        await in_thread(partial(_copy_column, corpus, name, append, table=str(nth)))
    await feed_ends(corpus, session, partial(append, "ends"), "Reading the columns of")


def _copy_column(corpus: Corpus, name: str, append: Append, *, table: str) -> None:
    if (dtype := column_dtype(corpus, name)).hasobject:
        raise DataError(f"The column {name!r} is not all numbers of one type, as a batch needs.")
    is_paired = any(shard.pairs for shard in corpus.shards)
    done = 0
    for values in column_values(corpus, name):
        if len(nulls := done + np.flatnonzero(np.isnan(values))):
            raise DataError(
                f"The column {name!r} is null in document {nulls[0]:,}. Store a number for each, "
                f"or use corpus.select(lambda c: ~np.isnan(c[{name!r}]))."
            )
        if is_paired and len(unlike := done // 2 + np.flatnonzero(values[::2] != values[1::2])):
            raise DataError(
                f"The column {name!r} differs between the sides of pair {unlike[0]:,}, and a "
                "batch has one value for a pair. Store each side's in a column of its own, on both."
            )
        append(table, values.astype(np.promote_types(dtype, np.int64)).view(np.int64))
        done += len(values)
