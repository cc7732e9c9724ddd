"""Chooses documents, to keep or to mute.

A selection is a bit for each, from which a cached pass works out where they lie. Muting is applied
by the stored corpus, so all its parts inherit it.
"""

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamtok.concurrency import for_each, in_thread
from streamtok.errors import DataError
from streamtok.formats.layout import shared_record
from streamtok.order import Indices
from streamtok.progress import progress
from streamtok.space.boundaries import Documents, document_ends, documents_of
from streamtok.space.columns import Chunks, aligned, column_dtype, column_names, column_values
from streamtok.space.tables import Append, Tables, cached_tables
from streamtok.space.tokens import Muted, Part, Space, TokenSpace, bits_between, stored_corpus
from streamtok.storage import Session, with_session
from streamtok.subsets.stitched import MAX_GAP_TOKENS, Listed, Lister, Stretches

Keep: TypeAlias = Callable[[dict[str, NDArray[Any]]], ArrayLike] | Iterable[Any] | ArrayLike
Bits: TypeAlias = NDArray[np.uint8]
Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]
Condition: TypeAlias = tuple[str, Comparison, tuple[Any, ...]]

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CLUSTER_DOCUMENTS = 1 << 14
_LAYOUT_VERSION = 2
_MOST_IN_GAPS = 0.25
"""As a share of the tokens kept. Blocks that held more would not fit the engine's memory."""


def select(corpus: Space, keep: Keep) -> Space:
    pairs = any(shard.pairs for shard in corpus.shards)
    if pairs and ("slice" in corpus.fingerprint or not all(shard.pairs for shard in corpus.shards)):
        raise DataError("To select preference pairs, open them by themselves, and do not slice.")
    if conditions := _conditions_in(corpus, keep):
        # Unlike a function, conditions can be recognised again, so their answer is cached.
        write = partial(_write_bits, corpus, conditions)
        answer = _tables(corpus, "filter", (column_names(corpus), conditions), write)
        bits = answer.read("bits").view(np.uint8)
    elif callable(keep):
        bits = _packed(corpus, _judged(corpus, keep, column_names(corpus)))
    else:
        bits = _given_bits(corpus, _as_array(keep), pairs)
    bits = _whole_pairs(bits) if pairs else bits
    choice = hashlib.blake2b(bits.data, digest_size=16).hexdigest()
    write = partial(_write_tables, corpus, bits)
    tables = _tables(corpus, "selection", (_LAYOUT_VERSION, choice), write)
    num_tokens, in_gaps, digest = tables.read("summary").tolist()
    shard = Stretches(
        url=f"<selected from {corpus.shards[0].url}>",
        format="selected",
        dtype=corpus.dtype,
        num_tokens=num_tokens,
        signature=int(choice, 16),
        documents=tables,
        whole=corpus,
        places=Listed(tables),
        bits=bits,
        file_starts=tables.read("files"),
        is_read_in_place=in_gaps <= _MOST_IN_GAPS * num_tokens and _shows_its_edges(corpus),
        pairs=pairs,
        tokenizer=shared_record(shard.tokenizer for shard in corpus.shards),
    )
    data = dict(corpus.fingerprint)
    name = repr((data.get("selection"), data.pop("slice", None), digest)).encode()
    data["selection"] = hashlib.blake2b(name, digest_size=8).hexdigest()
    return replace(corpus, shards=(shard,), num_tokens=num_tokens, first_token=0, fingerprint=data)


def _shows_its_edges(corpus: TokenSpace) -> bool:
    """Whether the corpus's own blocks would show an edge between any two of its documents."""
    if corpus.has_index or any(shard.finds_starts for shard in corpus.shards):
        return corpus.is_fully_indexed
    return len({corpus.eos_id, corpus.bos_id} - {None}) == 1


def _tables(corpus: TokenSpace, kind: str, key: object, write: Callable[[Append], None]) -> Tables:
    key, build = corpus.cache_key and (corpus.cache_key, key), partial(_in_thread, write)
    return with_session(partial(cached_tables, corpus.cache_dir, kind, key, build))


async def _in_thread(write: Callable[[Append], None], session: Session, append: Append) -> None:
    await in_thread(partial(write, append))


def _write_bits(corpus: TokenSpace, conditions: list[Condition], append: Append) -> None:
    names = {column for column, _, _ in conditions} - {"length"}
    append("bits", _packed(corpus, _judged(corpus, partial(_meet, conditions), names)).view("<i8"))


def _packed(corpus: TokenSpace, chunks: Iterable[NDArray[np.bool_]]) -> Bits:
    """Return a bit for each document, in whole words. Those that no chunk reaches are 0."""
    bits, done = np.zeros(-(-documents_of(corpus).count // 64) * 8, np.uint8), 0
    for flags in chunks:
        packed = np.packbits(np.r_[np.zeros(done % 8, bool), flags], bitorder="little")
        bits[done // 8 : done // 8 + len(packed)] |= packed
        done += len(flags)
    return bits


def _given_bits(corpus: TokenSpace, keep: NDArray[Any], pairs: bool) -> Bits:
    count = documents_of(corpus).count
    if keep.dtype == bool:
        if keep.shape != (count,):
            raise ValueError(f"keep has {keep.size:,} booleans, for {count:,} documents.")
        return _packed(corpus, [keep])
    numbers, bits = _checked_numbers(keep, count), _packed(corpus, [])
    if len(numbers) == count > 2 and numbers.max() <= 1:
        raise TypeError("keep holds only 0 and 1. If it is a mask, pass it as booleans.")
    np.bitwise_or.at(bits, numbers >> 3, np.uint8(1) << (numbers & 7).astype(np.uint8))
    if pairs and (bits != _whole_pairs(bits)).any():
        raise ValueError("Documents 2i and 2i + 1 are two sides of a pair. Name both or neither.")
    return bits


def _as_array(values: Any) -> NDArray[Any]:
    is_lazy = isinstance(values, Iterable) and not hasattr(values, "__getitem__")
    array = np.asarray([*values] if is_lazy else values)
    return array if array.size else array.astype(np.int64)


def _checked_numbers(numbers: NDArray[Any], count: int) -> Indices:
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise TypeError(f"Pass a list of document numbers, not {numbers.dtype} of {numbers.shape}.")
    if len(absent := numbers[(numbers < 0) | (numbers >= count)]):
        raise ValueError(f"There is no document {absent[0]}: they are from 0 to {count - 1:,}.")
    return numbers.astype(np.int64, copy=False)


def _whole_pairs(bits: Bits) -> Bits:
    both = bits & (bits >> 1) & 0x55
    return (both | (both << 1)).astype(np.uint8, copy=False)


def _lengths(corpus: TokenSpace, doing: str) -> Iterator[Indices]:
    last_end = 0
    with progress(f"{doing} {len(corpus):,} tokens", len(corpus)) as advance:
        for ends in document_ends(corpus):
            yield np.diff(ends, prepend=last_end)
            advance(int(ends[-1] - last_end))
            last_end = ends[-1]


def _judged(corpus: TokenSpace, keep: Callable[..., Any], names: Iterable[str]) -> Chunks:
    columns = {name: column_values(corpus, name) for name in names}
    for chunk in aligned(columns | {"length": _lengths(corpus, "Choosing documents among")}):
        size, flags = len(chunk["length"]), np.asarray(keep(chunk))
        if flags.dtype != bool or flags.shape != (size,):
            got = f"{flags.dtype} in shape {flags.shape}"
            raise TypeError(f"keep must return a boolean for each of {size} documents, not {got}.")
        yield flags


def _write_tables(corpus: TokenSpace, bits: Bits, append: Append) -> None:
    lister, digest = Lister(append), hashlib.blake2b(digest_size=6)
    files, kept_files = corpus.file_starts, np.zeros_like(corpus.file_starts)
    in_gaps = last_stop = 0
    for edges in filter(len, _kept_stretches(corpus, bits, append)):
        starts, stops = edges[0::2], edges[1::2]
        lister.add(starts, stops)
        digest.update(edges.astype("<i8").data)
        gaps = starts - np.r_[last_stop or starts[0], stops[:-1]]
        in_gaps, last_stop = in_gaps + int(gaps[gaps <= MAX_GAP_TOKENS].sum()), stops.item(-1)
        last = np.maximum(0, starts.searchsorted(files) - 1)
        after_file = stops[last] - files.clip(starts[last], stops[last])
        kept_files += np.cumsum(stops - starts)[last] - after_file
    if lister.num_tokens == 0:
        raise DataError("The selection has no tokens. Check keep.")
    append("files", kept_files)
    append("summary", np.array([lister.num_tokens, in_gaps, int(digest.hexdigest(), 16)]))


def _kept_stretches(corpus: TokenSpace, bits: Bits, append: Append) -> Iterator[Indices]:
    """Yield starts and stops in turn, and meanwhile write where the kept documents end."""
    num_seen = seen_tokens = kept_tokens = 0
    unclosed = np.empty(0, np.int64)  # Where a stretch starts that goes on into the next chunk.
    for lengths in _lengths(corpus, "Selecting from"):
        kept, filled = bits_between(bits, num_seen, num_seen + len(lengths)), lengths > 0
        append("ends", kept_tokens + np.cumsum(lengths[kept]))
        starts = seen_tokens + np.cumsum(lengths) - lengths
        edges = np.r_[unclosed, starts[filled][np.diff(kept[filled], prepend=len(unclosed) > 0)]]
        closed, unclosed = np.split(edges, [len(edges) // 2 * 2])
        yield closed
        num_seen, seen_tokens = num_seen + len(lengths), seen_tokens + int(lengths.sum())
        kept_tokens += int(lengths[kept].sum())
    if len(unclosed):
        yield np.r_[unclosed, seen_tokens]


# Conditions, such as [("score", ">=", 0.5), ("lang", "in", ["en", "no"])]


def _conditions_in(corpus: TokenSpace, keep: Any) -> list[Condition]:
    """Return what `keep` says, in the columns' own types, if it is a list of conditions."""
    first = keep[0] if isinstance(keep, list | tuple) and keep else None
    if not (isinstance(first, list | tuple) and len(first) == 3 and isinstance(first[0], str)):
        return []
    conditions = []
    for column, comparison, value in keep:
        is_number = column == "length" or not column_dtype(corpus, column).hasobject
        is_listed = isinstance(value, list | tuple)
        try:
            if comparison not in get_args(Comparison) or is_listed != comparison.endswith("in"):
                raise ValueError("'in' and 'not in' take a list; ==, !=, <, <=, > and >= one value")
            values = value if is_listed else [value]
            wanted = tuple(map(_number, values) if is_number else values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot tell if {column} {comparison} {value!r}: {error}.") from None
        conditions.append((column, comparison, wanted))
    return conditions


def _meet(conditions: list[Condition], chunk: dict[str, NDArray[Any]]) -> NDArray[np.bool_]:
    """Judge documents, as a function given to `select` would. A missing value is in no order."""
    kept = np.ones(len(chunk["length"]), bool)
    for column, comparison, wanted in conditions:
        values = chunk[column]
        if values.dtype == object and not {list, dict}.isdisjoint(map(type, values)):
            raise DataError(f"The column {column!r} holds lists or objects. Select by a function.")
        if compare := _ORDERINGS.get(comparison):
            kept &= np.not_equal(values, None)  # type: ignore[call-overload]
            kept[kept] = compare(values[kept], wanted[0])
        else:
            kept &= _is_among(values, wanted) == (comparison in ("==", "in"))
    return kept


def _is_among(values: NDArray[Any], wanted: tuple[Any, ...]) -> NDArray[np.bool_]:
    if values.dtype != object:
        return np.isin(values, wanted) | (np.isnan(values) & any(map(math.isnan, wanted)))
    # As text, since a recipe cannot say whether its 7 is a number, and such a column may hold both.
    texts = set(map(str, wanted))
    return np.fromiter((str(value) in texts for value in values), bool, len(values))


def _number(value: Any) -> float:
    if value is None:
        return np.nan  # As a column of numbers holds a missing one.
    is_whole = str(value).lstrip("-").isdecimal()  # A float would round a long id.
    return int(value) if is_whole else float(value)


# Muting


def mute(corpus: Space, documents: Iterable[int]) -> Space:
    stored, muted = stored_corpus(corpus), corpus.muted or Muted()
    if not (numbers := _as_array(documents)).size:
        return with_muted(corpus, muted)
    in_corpus = documents_of(stored)
    numbers = _checked_numbers(numbers, in_corpus.count)
    is_paired = any(shard.pairs for shard in stored.shards)
    if is_paired:  # One side alone would turn the comparison into another.
        numbers = np.r_[numbers, numbers ^ 1]
    spans = stored.slice_start + with_session(partial(_spans, in_corpus, np.unique(numbers)))
    if not is_paired and _starts_documents_with_bos(stored):
        spans += 1  # A BOS is the last target of the document before it.
    return with_muted(corpus, muted.adding(*spans.T))


async def _spans(documents: Documents, numbers: Indices, session: Session) -> Indices:
    """Return the start and stop of each. Those that lie close together take one read."""

    async def read(cluster: Indices) -> Indices:
        first = max(0, cluster.item(0) - 1)
        edges = np.r_[0, await documents.ends(session, first, cluster.item(-1) + 1)]
        return np.c_[edges[cluster - first], edges[cluster - first + 1]]

    clusters = np.split(numbers, 1 + np.flatnonzero(np.diff(numbers // _CLUSTER_DOCUMENTS)))
    return np.concatenate(await for_each(read, clusters))


def _starts_documents_with_bos(stored: TokenSpace) -> bool:
    """An index outranks `bos_id`, which may be an id that ends its documents."""
    indexed = [shard for shard in stored.shards if shard.num_tokens and shard.documents is not None]
    if stored.bos_id is None or not indexed:
        return stored.bos_id is not None
    return bool(replace(stored, shards=(indexed[0],), first_token=0).read(0, 1) == stored.bos_id)


def with_muted(corpus: Space, muted: Muted) -> Space:
    if not corpus.part:
        return replace(corpus, muted=muted)
    whole = with_muted(corpus.part.whole, muted)
    shards = tuple(replace(cast(Part, shard), whole=whole) for shard in corpus.shards)
    return replace(corpus, shards=shards, muted=muted)
