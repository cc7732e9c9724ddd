"""Chooses documents: a bit for each, from which a cached pass works out where they lie."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamtok.concurrency import in_thread
from streamtok.errors import DataError, name_some
from streamtok.formats.layout import shared_record
from streamtok.order import Indices
from streamtok.progress import progress
from streamtok.space.boundaries import count_documents, document_ends, feed_ends
from streamtok.space.columns import aligned, column_names, column_values
from streamtok.space.tables import Append, TableIndex, cached_tables
from streamtok.space.tokens import TokenSpace
from streamtok.storage import Session, with_session
from streamtok.subsets.conditions import Conditions, conditions_in
from streamtok.subsets.selected import Selected
from streamtok.subsets.stitched import MAX_GAP_TOKENS, Listed, Lister, Space

Keep: TypeAlias = Callable[[dict[str, NDArray[Any]]], ArrayLike] | Iterable[Any] | ArrayLike
Bits: TypeAlias = NDArray[np.uint8]

_LAYOUT_VERSION = 2
_NUMBERS_AT_ONCE = 1 << 18
_MOST_IN_GAPS = 0.25
"""As a share of the tokens kept. Blocks that held more would not fit the engine's memory."""


def select(corpus: Space, keep: Keep) -> Space:
    pairs = any(shard.pairs for shard in corpus.shards)
    if pairs and not all(shard.pairs for shard in corpus.shards):
        raise DataError("Only some of the corpus is preference pairs. Open those by themselves.")
    if pairs and "slice" in corpus.fingerprint:
        raise ValueError("A slice of tokens could cut a pair in two. Select from the whole corpus.")
    if conditions := conditions_in(corpus, keep):
        bits = _meeting(corpus, conditions, pairs)
    else:
        bits = _chosen(corpus, keep, pairs)
    choice = hashlib.blake2b(bits.data, digest_size=16).hexdigest()
    key = corpus.cache_key and (_LAYOUT_VERSION, corpus.cache_key, choice)
    build = partial(_build, corpus, bits)
    tables = with_session(partial(cached_tables, corpus.cache_dir, "selection", key, build))
    num_tokens, in_gaps, digest = tables.read("summary").tolist()
    shard = Selected(
        url=f"<selected from {corpus.shards[0].url}>",
        format="selected",
        dtype=corpus.dtype,
        num_tokens=num_tokens,
        signature=int(choice, 16),
        documents=TableIndex(tables),
        whole=corpus,
        places=Listed(tables),
        masks_seams=False,
        bits=bits,
        tables=tables,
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


def _meeting(corpus: TokenSpace, conditions: Conditions, pairs: bool) -> Bits:
    """Unlike a function, conditions can be recognised again, so their answer is cached."""
    key = corpus.cache_key and (corpus.cache_key, column_names(corpus), conditions, pairs)
    build = partial(_list_bits, corpus, conditions, pairs)
    tables = with_session(partial(cached_tables, corpus.cache_dir, "filter", key, build))
    return tables.read("bits").view(np.uint8)


async def _list_bits(
    corpus: TokenSpace, conditions: Conditions, pairs: bool, session: Session, append: Append
) -> None:
    await in_thread(lambda: append("bits", _chosen(corpus, conditions, pairs).view("<i8")))


def _chosen(corpus: TokenSpace, keep: Keep, pairs: bool) -> Bits:
    count = with_session(partial(count_documents, corpus))
    bits = np.zeros(-(-count // 64) * 8, np.uint8)
    given = None if callable(keep) else _as_array(keep)
    if given is not None and given.dtype != bool:
        _set_numbers(bits, given, count)
        if pairs and (bits != _whole_pairs(bits)).any():
            raise ValueError(
                "Documents 2i and 2i + 1 are the two sides of a pair. Name both of them or neither."
            )
        return bits
    if given is not None and len(given) != count:
        raise ValueError(f"keep has {len(given):,} booleans, for {count:,} documents.")
    done = 0
    for flags in _judged(corpus, keep, count) if callable(keep) else [np.asarray(given)]:
        if done % 8:
            flags = np.r_[np.zeros(done % 8, bool), flags]
        packed = np.packbits(flags, bitorder="little")
        bits[done // 8 : done // 8 + len(packed)] |= packed
        done += len(flags) - done % 8
    return _whole_pairs(bits) if pairs else bits


def _as_array(keep: Any) -> NDArray[Any]:
    is_lazy = isinstance(keep, Iterable) and not hasattr(keep, "__getitem__")
    given = np.asarray([*keep] if is_lazy else keep)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            "keep must be document numbers, a boolean for each document, or a function of columns, "
            f"not {type(keep).__name__} of {given.dtype} in shape {given.shape}."
        )
    return given if given.size else np.empty(0, np.int64)


def _set_numbers(bits: Bits, numbers: NDArray[Any], count: int) -> None:
    low, high = numbers.min(initial=0), numbers.max(initial=0)
    if low < 0 or high >= count:
        raise ValueError(
            f"There is no document {low if low < 0 else high}: they are numbered from 0 to "
            f"{count - 1:,}."
        )
    if len(numbers) == count > 2 and high <= 1:
        raise TypeError(
            "keep holds only 0 and 1, which could be document numbers or a mask. If it is a mask, "
            "pass it as booleans."
        )
    for start in range(0, len(numbers), _NUMBERS_AT_ONCE):
        some = numbers[start : start + _NUMBERS_AT_ONCE].astype(np.int64)
        np.bitwise_or.at(bits, some >> 3, (1 << (some & 7)).astype(np.uint8))


def _whole_pairs(bits: Bits) -> Bits:
    both = bits & (bits >> 1) & 0x55
    return (both | (both << 1)).astype(np.uint8, copy=False)


class _Chunk(dict[str, NDArray[Any]]):
    def __missing__(self, name: str) -> NDArray[Any]:
        raise KeyError(
            f"There is no column {name!r}, only {name_some([*self], 20)}. A column is stored by "
            "st.write(keep=[...]) or `streamtok tokenize --keep`, and every shard must have it."
        )


def _judged(corpus: TokenSpace, keep: Callable[..., Any], count: int) -> Iterator[NDArray[Any]]:
    def lengths() -> Iterator[Indices]:
        last = 0
        for ends in document_ends(corpus):
            yield np.diff(ends, prepend=last)
            last = ends[-1]

    names = keep.columns if isinstance(keep, Conditions) else column_names(corpus)
    columns = {name: column_values(corpus, name) for name in names}
    with progress(f"Choosing among {count:,} documents", count) as advance:
        for chunk in aligned(columns | {"length": lengths()}):
            size, flags = len(chunk["length"]), np.asarray(keep(_Chunk(chunk)))
            if flags.dtype != bool or flags.shape != (size,):
                raise TypeError(
                    f"keep was given {size:,} documents and must return a boolean for each, such "
                    f'as chunk["length"] > 10, not {flags.dtype} in shape {flags.shape}.'
                )
            yield flags
            advance(size)


async def _build(corpus: TokenSpace, bits: Bits, session: Session, append: Append) -> None:
    builder = _Builder(corpus, bits, append)
    await feed_ends(corpus, session, builder.add, "Selecting from")
    await in_thread(builder.finish)


class _Builder:
    """Takes document ends in order, and writes a selection's tables."""

    def __init__(self, corpus: TokenSpace, bits: Bits, append: Append) -> None:
        self._bits, self._append, self._stretches = bits, append, Lister(append)
        self._num_seen = self._last_end = self._num_documents = self._num_tokens = 0
        self._in_gaps = self._last_stop = 0
        self._open = np.empty(0, np.int64)
        """Where the stretch starts that has not ended yet, if there is one."""
        self._digest = hashlib.blake2b(digest_size=6)
        self._files = corpus.file_starts.clip(0, corpus.num_tokens)
        self._kept_files = np.zeros_like(self._files)

    def add(self, ends: Indices) -> None:
        first, stop = self._num_seen, self._num_seen + len(ends)
        flags = np.unpackbits(self._bits[first // 8 : -(-stop // 8)], bitorder="little")
        kept = flags[first % 8 :][: len(ends)].view(bool)
        lengths = np.diff(ends, prepend=self._last_end)
        kept_ends = self._num_tokens + np.cumsum(lengths[kept])
        self._append("ends", kept_ends)
        self._num_seen, self._last_end = stop, int(ends[-1])
        self._num_documents += len(kept_ends)
        self._num_tokens = int(kept_ends.max(initial=self._num_tokens))
        filled = lengths > 0
        turns = np.diff(kept[filled], prepend=len(self._open) > 0)
        self._turn((ends - lengths)[filled][turns])

    def finish(self) -> None:
        if self._num_tokens == 0:
            raise DataError(
                f"The selection has no tokens: it keeps {self._num_documents:,} of "
                f"{self._num_seen:,} documents. Check keep."
            )
        self._turn(np.full(len(self._open), self._last_end))
        self._append("files", self._kept_files)
        digest = int(self._digest.hexdigest(), 16)
        summary = [self._num_tokens, self._in_gaps, digest]
        self._append("summary", np.array(summary))

    def _turn(self, offsets: Indices) -> None:
        """At each of these, a stretch starts or the open one ends."""
        offsets = np.r_[self._open, offsets]
        offsets, self._open = np.split(offsets, [len(offsets) // 2 * 2])
        if len(offsets) == 0:
            return
        starts, stops = offsets[0::2], offsets[1::2]
        self._stretches.add(starts, stops)
        self._digest.update(offsets.astype("<i8").data)
        gaps = starts - np.r_[self._last_stop or starts[0], stops[:-1]]
        self._in_gaps += int(gaps[gaps <= MAX_GAP_TOKENS].sum())
        self._last_stop = stops.item(-1)
        last = np.maximum(0, starts.searchsorted(self._files) - 1)
        before = np.cumsum(stops - starts)[last]
        self._kept_files += before - (stops[last] - self._files.clip(starts[last], stops[last]))
