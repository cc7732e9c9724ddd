"""Reads the fields that were kept with a corpus's documents, a few megabytes at a time."""

import json
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats import Shard
from streamtok.formats.support.kept import KeptColumn, dtype_of
from streamtok.order import Indices
from streamtok.space.boundaries import document_ends, held_documents
from streamtok.space.tokens import Part, TokenSpace
from streamtok.storage import with_session

_BYTES_AT_ONCE = 2 << 20
_PAGE_DOCUMENTS = 1024


def column_names(corpus: TokenSpace) -> list[str]:
    """Return the columns that every shard has."""
    by_shard = [_columns(shard) for shard in _stored(corpus).shards]
    return [name for name in by_shard[0] if all(name in columns for columns in by_shard)]


def read_column(corpus: TokenSpace, name: str) -> NDArray[Any]:
    return np.concatenate([np.empty(0, column_dtype(corpus, name)), *column_values(corpus, name)])


def column_values(
    corpus: TokenSpace, name: str, *, as_stored: bool = False
) -> Iterator[NDArray[Any]]:
    """Yield the values of some documents at a time. Those `as_stored` are objects."""
    dtype = column_dtype(corpus, name)
    if corpus.part and not corpus.part.is_selection:
        yield from _stitched_values(corpus, corpus.part.whole, name, as_stored)
        return
    for shard, held in with_session(partial(held_documents, corpus)):
        if selection := corpus.part:
            whole = column_values(selection.whole, name, as_stored=as_stored)
            chunks = aligned({"values": whole, "kept": selection.flags()})
            parts: Iterator[NDArray[Any]] = (chunk["values"][chunk["kept"]] for chunk in chunks)
        else:
            parts = _parsed(_columns(shard)[name], np.dtype(object) if as_stored else dtype)
        done = 0
        while done < held.stop:
            values = next(parts)
            yield values[max(0, held.start - done) : held.stop - done]
            done += len(values)


def _stitched_values(
    corpus: TokenSpace, whole: TokenSpace, name: str, as_stored: bool
) -> Iterator[NDArray[Any]]:
    """A document has the value of the one that it was cut from. Those come in any order."""
    values = column_values(whole, name, as_stored=as_stored)
    with tempfile.TemporaryFile() as file:
        pages = _Pages(file, aligned({"ends": document_ends(whole), "values": values}))
        yield from map(pages.values_at, _document_origins(corpus))


class _Pages:
    """A column in a file, from which some documents' values can be read without the rest."""

    def __init__(self, file: IO[bytes], chunks: Iterator[dict[str, NDArray[Any]]]) -> None:
        self._file, self._offsets, last_ends = file, [], []
        for chunk in chunks:
            for first in range(0, len(chunk["ends"]), _PAGE_DOCUMENTS):
                page = slice(first, first + _PAGE_DOCUMENTS)
                self._offsets.append(file.tell())
                last_ends.append(chunk["ends"][page][-1])
                pickle.dump((chunk["ends"][page], chunk["values"][page]), file)
        self._last_ends = np.array(last_ends)

    def values_at(self, tokens: Indices) -> NDArray[Any]:
        """Return the value of the document that holds each token."""
        pages, found = self._last_ends.searchsorted(tokens, "right"), []
        for in_page in np.split(np.arange(len(tokens)), 1 + np.flatnonzero(np.diff(pages))):
            self._file.seek(self._offsets[pages[in_page[0]]])
            ends, values = pickle.load(self._file)
            found.append(values[ends.searchsorted(tokens[in_page], "right")])
        return np.concatenate(found)


def _document_origins(corpus: TokenSpace) -> Iterator[Indices]:
    """Yield where some documents of a stitched corpus at a time start in its whole."""
    last_end = 0
    for ends in document_ends(corpus):
        starts, last_end = np.r_[last_end, ends[:-1]], ends[-1]
        by_shard = np.split(starts, starts.searchsorted(corpus.shard_starts[1:-1]))
        for shard, first, in_shard in zip(
            corpus.shards, corpus.shard_starts, by_shard, strict=False
        ):
            if len(in_shard):
                runs = cast(Part, shard).runs(in_shard[0] - first, in_shard[-1] - first + 1)
                stops = in_shard[0] + np.cumsum(np.diff(runs))
                yield in_shard + (runs[:, 1] - stops)[stops.searchsorted(in_shard, "right")]


def columns_at(corpus: TokenSpace, numbers: Indices) -> dict[str, dict[int, Any]]:
    """Return each column's values for some stored documents. Only their shards are read."""
    found: dict[str, dict[int, Any]] = {name: {} for name in column_names(corpus)}
    first = 0
    for shard, held in with_session(partial(held_documents, corpus)) if found else ():
        in_shard = numbers[(numbers >= first) & (numbers < first + len(held))]
        for name, values in found.items():
            parts, done = _parsed(_columns(shard)[name], np.dtype(object)), first - held.start
            while len(in_shard) and done <= in_shard.max():
                part = next(parts)
                in_part = in_shard[(in_shard >= done) & (in_shard < done + len(part))]
                values.update(zip(in_part.tolist(), part[in_part - done], strict=True))
                done += len(part)
        first += len(held)
    return found


def aligned(streams: Mapping[str, Iterator[NDArray[Any]]]) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield equally many values from each stream at a time, until one of them ends.

    >>> [chunk["b"] for chunk in aligned({"a": iter([[1], [2, 3]]), "b": iter([[4, 5], [6, 7]])})]
    [[4], [5], [6]]
    """
    held: dict[str, NDArray[Any]] = dict.fromkeys(streams, np.empty(0))
    while streams:
        for name, stream in streams.items():
            while len(held[name]) == 0:
                if (more := next(stream, None)) is None:
                    return
                held[name] = more
        count = min(map(len, held.values()))
        yield {name: values[:count] for name, values in held.items()}
        held = {name: values[count:] for name, values in held.items()}


def _parsed(column: KeptColumn, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """Read one JSON array in parts."""
    text, end = "", column.stop - len("]\n")
    for start in range(column.start + len("["), end, _BYTES_AT_ONCE):
        stop = min(end, start + _BYTES_AT_ONCE)
        text += with_session(partial(column.checksums.read, start=start, stop=stop)).decode()
        values, text = _whole_values(text + "," * (stop == end))
        yield np.fromiter(values, dtype, len(values))


def _whole_values(text: str) -> tuple[list[Any], str]:
    """Return the JSON values that are followed by a comma, and the text after those.

    >>> _whole_values('1,"a,b",[2,')
    ([1, 'a,b'], '[2,')
    """
    head, _, rest = text.rpartition(",")
    with suppress(ValueError):  # Unless that comma lies inside a value.
        return json.loads(f"[{head}]"), rest
    values, at, decode = [], 0, json.JSONDecoder().raw_decode
    with suppress(ValueError):
        while True:
            value, stop = decode(head, at)
            values.append(value)
            at = stop + 1
    return values, text[at:]


def _stored(corpus: TokenSpace) -> TokenSpace:
    return _stored(corpus.part.whole) if corpus.part else corpus


def _columns(shard: Shard) -> dict[str, KeptColumn]:
    # Columns go with the stored documents, so not with those that separators mark.
    return {} if shard.documents is None else getattr(shard, "columns", {})


def column_dtype(corpus: TokenSpace, name: str) -> np.dtype[Any]:
    shards = _stored(corpus).shards
    for shard in shards:
        if name not in (columns := _columns(shard)):
            raise DataError(
                f"{shard.url} has no column {name!r}. It has {name_some([*columns]) or 'none'}. A "
                "column is stored by st.write(keep=[...]) or `streamtok tokenize --keep`."
            )
    return dtype_of({kind for shard in shards for kind in _columns(shard)[name].kinds})
