"""The fields that were kept with documents: all of them in order, or those of some rows."""

import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamtok.errors import DataError, nearest
from streamtok.formats import Shard
from streamtok.formats.layout import dtype_of
from streamtok.order import Indices
from streamtok.space.boundaries import document_ends, documents_in, documents_of, has_boundaries
from streamtok.space.tokens import TokenSpace, bits_between, stored_corpus, stored_spans
from streamtok.storage import with_session

Chunks: TypeAlias = Iterator[NDArray[Any]]
_PAGE_DOCUMENTS = 1024


def column_names(corpus: TokenSpace) -> list[str]:
    """Return the columns that every shard has."""
    by_shard = [shard.columns for shard in stored_corpus(corpus).shards]
    return [name for name in by_shard[0] if all(name in columns for columns in by_shard)]


def column_dtype(corpus: TokenSpace, name: str) -> np.dtype[Any]:
    shards = stored_corpus(corpus).shards
    for shard in shards:
        if name not in shard.columns:
            raise DataError(
                f"{shard.url} has no column {name!r}. {nearest(name, shard.columns)} A column is "
                "stored by st.write(keep=[...]) or `streamtok tokenize --keep`."
            )
    return dtype_of({kind for shard in shards for kind in shard.columns[name].kinds})


def column_values(corpus: TokenSpace, name: str, *, as_stored: bool = False) -> Chunks:
    """Yield the values of some documents at a time. Those `as_stored` are objects."""
    dtype = column_dtype(corpus, name)
    if not (part := corpus.part):
        for run in documents_of(corpus).runs:
            values = _stored_values(run.indexed, name, object if as_stored else dtype)
            yield values[run.first : run.stop]
        return
    in_whole = column_values(part.whole, name, as_stored=as_stored)
    if part.bits is None:
        yield from _stitched_values(corpus, part.whole, in_whole)
        return
    for run in documents_of(corpus).runs:  # A selection has one, or an empty slice of it none.
        num_seen = num_kept = 0
        for values in in_whole:
            kept = values[bits_between(part.bits, num_seen, num_seen + len(values))]
            yield kept[max(0, run.first - num_kept) : max(0, run.stop - num_kept)]
            num_seen, num_kept = num_seen + len(values), num_kept + len(kept)


class RowDocuments:
    """Which stored documents some rows hold, and their columns: looked up for all at first need."""

    def __init__(self) -> None:
        self._spans: defaultdict[TokenSpace, list[tuple[int, int, int]]] = defaultdict(list)

    def add(self, row: int, corpus: TokenSpace, start: int, stop: int) -> None:
        self._spans[corpus].append((row, start, stop))

    @cached_property
    def numbers(self) -> dict[int, list[int]]:
        """For each row, its documents in the order that they come in it."""
        found: defaultdict[int, list[int]] = defaultdict(list)
        for corpus, spans in self._spans.items():
            if not has_boundaries(stored := stored_corpus(corpus)):
                continue
            parts = [(row, part) for row, *span in spans for part in stored_spans(corpus, *span)]
            held = with_session(partial(documents_in, stored, spans=[part for _, part in parts]))
            for (row, _), documents in zip(parts, held, strict=True):
                found[row] += documents
        return {row: [*dict.fromkeys(documents)] for row, documents in found.items()}

    @cached_property
    def columns(self) -> dict[int, dict[str, list[Any]]]:
        """For each row, each column's value for each of those."""
        found = {}
        for corpus, spans in self._spans.items():
            rows = {row: self.numbers.get(row, []) for row, _, _ in spans}
            columns = _columns_at(stored_corpus(corpus), np.array([*chain(*rows.values())]))
            for row, numbers in rows.items():
                found[row] = {name: [columns[name][n] for n in numbers] for name in columns}
        return found


def _columns_at(corpus: TokenSpace, numbers: Indices) -> dict[str, dict[int, Any]]:
    """Return each column's values for some stored documents. Only their shards are read."""
    found: dict[str, dict[int, Any]] = {name: {} for name in column_names(corpus)}
    done = 0
    for shard, first, stop, _ in documents_of(corpus).runs if found else ():
        held = numbers[(numbers >= done) & (numbers < done + stop - first)]
        for name in found if len(held) else ():
            values = _stored_values(shard, name, object)
            found[name].update(zip(held.tolist(), values[held - done + first], strict=True))
        done += stop - first
    return found


def aligned(streams: Mapping[str, Chunks]) -> Iterator[dict[str, NDArray[Any]]]:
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


def _stored_values(shard: Shard, name: str, dtype: DTypeLike) -> NDArray[Any]:
    return np.fromiter(json.loads(with_session(shard.columns[name].read)), dtype)


def _stitched_values(corpus: TokenSpace, whole: TokenSpace, in_whole: Chunks) -> Chunks:
    """A document has the value of the one that it was cut from.

    Those come in any order, so the whole's column is first put in a file, in pages.
    """
    with tempfile.TemporaryFile() as file:
        index = []
        for chunk in aligned({"ends": document_ends(whole), "values": in_whole}):
            for first in range(0, len(chunk["ends"]), _PAGE_DOCUMENTS):
                ends, values = (array[first : first + _PAGE_DOCUMENTS] for array in chunk.values())
                index.append((ends[-1], file.tell()))
                pickle.dump((ends, values), file)
        last_ends, offsets = np.array(index).T
        for origins in _document_origins(corpus):
            pages, found = last_ends.searchsorted(origins, "right"), []
            for in_page in np.split(np.arange(len(pages)), 1 + np.flatnonzero(np.diff(pages))):
                file.seek(offsets[pages[in_page[0]]])
                ends, values = pickle.load(file)
                found.append(values[ends.searchsorted(origins[in_page], "right")])
            yield np.concatenate(found)


def _document_origins(corpus: TokenSpace) -> Iterator[Indices]:
    """Yield where some documents of a stitched corpus at a time start in its whole."""
    last_end = 0
    for ends in document_ends(corpus):
        starts, last_end = np.r_[last_end, ends[:-1]], ends[-1]
        runs = corpus.runs_in_whole(int(starts[0]), int(last_end))
        stops = starts[0] + np.cumsum(np.diff(runs))
        yield starts + (runs[:, 1] - stops)[stops.searchsorted(starts, "right")]
