"""Reads the fields that were kept with a corpus's documents, a shard at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus.boundaries import _indexed_run
from streamtok.corpus.space import TokenSpace
from streamtok.errors import DataError, name_some
from streamtok.formats import Shard
from streamtok.formats.support.kept import KeptColumn, dtype_of
from streamtok.storage import Session, with_session


def column_names(corpus: TokenSpace) -> list[str]:
    """Return the columns that every shard has."""
    each = [_columns(shard) for shard in corpus.shards]
    return [name for name in each[0] if all(name in own for own in each)]


def read_column(corpus: TokenSpace, name: str) -> NDArray[Any]:
    chunks = [chunk[name] for chunk in column_chunks(corpus, [name])]
    return np.concatenate([np.empty(0, _dtype(corpus, name)), *chunks])


def column_chunks(
    corpus: TokenSpace, names: Iterable[str], *, as_stored: bool = False
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the values of some consecutive documents at a time. Those `as_stored` are objects."""
    dtypes = {name: _dtype(corpus, name) for name in names}
    if as_stored:
        dtypes = dict.fromkeys(dtypes, np.dtype(object))

    async def read(shard: Shard, start: int, session: Session) -> dict[str, NDArray[Any]]:
        run = await _indexed_run(corpus, session, shard, start)
        held, columns = slice(run.first, run.stop), _columns(shard)
        return {name: (await columns[name].values(session, dtypes[name]))[held] for name in dtypes}

    for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False):
        if corpus.num_tokens:
            yield with_session(partial(read, shard, start))


def _columns(shard: Shard) -> dict[str, KeptColumn]:
    # Columns go with the stored documents, so not with those that separators mark.
    return {} if shard.documents is None else getattr(shard, "columns", {})


def _dtype(corpus: TokenSpace, name: str) -> np.dtype[Any]:
    for shard in corpus.shards:
        if name not in (own := _columns(shard)):
            raise DataError(
                f"{shard.url} has no column {name!r}. It has {name_some([*own]) or 'none'}. A "
                "column is stored by st.write(keep=[...]) or `streamtok tokenize --keep`."
            )
    return dtype_of({kind for shard in corpus.shards for kind in _columns(shard)[name].kinds})
