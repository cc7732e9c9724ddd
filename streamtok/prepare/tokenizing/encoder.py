"""Batches of documents to ids, with the tokens around each text and the mask of what is learnt."""

from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.prepare.tokenizing.cutting import split, without_context
from streamtok.prepare.tokenizing.engines import Bytes, Fast, Reference
from streamtok.prepare.tokenizing.records import Document, segments_of


class Tokens(NamedTuple):
    ids: NDArray[Any]
    lengths: NDArray[np.int64]
    mask: NDArray[np.bool_] | None

    def of(self, documents: NDArray[np.bool_]) -> "Tokens":
        """Return those of the documents that are marked."""
        wanted = documents.repeat(self.lengths)
        mask = None if self.mask is None else self.mask[wanted]
        return Tokens(self.ids[wanted], self.lengths[documents], mask)


class Encoder(NamedTuple):
    reference: Reference | Bytes
    fast: Fast | None
    dtype: str
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    kind: str

    @property
    def engine(self) -> str:
        if self.fast:
            return "gigatoken"
        return "bytes" if isinstance(self.reference, Bytes) else "tokenizers"

    def encode(self, documents: list[Document]) -> Tokens:
        texts, dropped, starts, ends, *_ = zip(*documents, strict=True)
        if self.kind == "text":
            encoded = (self.fast or self.reference).encode([*texts])
            ids, lengths = without_context(encoded, np.array(dropped))
            tokens = Tokens(ids.astype(self.dtype, copy=False), lengths, None)
        else:
            tokens = self._masked(documents)
        tokens = _with_edge(tokens, self.suffix, np.array(ends), at_end=True)
        tokens = _with_edge(tokens, self.prefix, np.array(starts), at_end=False)
        return _with_equal_prompts(tokens) if self.kind == "pairs" else tokens

    def _masked(self, documents: list[Document]) -> Tokens:
        """A token counts if any of its characters does."""
        if isinstance(self.reference, Bytes):  # Bytes can be cut anywhere.
            found = _by_segments(documents, self.reference)
        else:
            found = _by_segments(documents, self.fast) if self.fast else {}
            rest = [number for number in range(len(documents)) if number not in found]
            offsets = self.reference.offsets([documents[number].text for number in rest])
            for number, (ids, spans) in zip(rest, offsets, strict=True):
                first = np.searchsorted(documents[number].switches, spans[:, 0], "right")
                last = np.searchsorted(documents[number].switches, spans[:, 1], "left")
                found[number] = np.array(ids, np.uint32), (first % 2 == 1) | (last > first)
        all_ids, masks = zip(*(found[number] for number in range(len(documents))), strict=True)
        lengths = np.array([*map(len, all_ids)])
        return Tokens(np.concatenate(all_ids).astype(self.dtype), lengths, np.concatenate(masks))


def _by_segments(documents: list[Document], engine: Fast | Bytes) -> dict[int, tuple[Any, Any]]:
    """Return the ids and mask of each document that gives the same ids when cut at its switches."""
    segments = [segments_of(document.text, document.switches) for document in documents]
    all_ids = iter(split(*engine.encode([*chain.from_iterable(segments)])))
    found = {}
    for number, whole in enumerate(split(*engine.encode([each.text for each in documents]))):
        ids = [*islice(all_ids, len(segments[number]))]
        if whole.tobytes() == np.concatenate(ids).tobytes():
            found[number] = whole, (np.arange(len(ids)) % 2 == 1).repeat([*map(len, ids)])
    return found


def _with_edge(
    tokens: Tokens, added: tuple[int, ...], wanted: NDArray[np.bool_], at_end: bool
) -> Tokens:
    """Add ids at one edge of each wanted document, unless it has the outermost already.

    >>> tokens = Tokens(np.array([5, 0, 6]), np.array([2, 1]), None)
    >>> _with_edge(tokens, (0,), np.array([True, True]), at_end=True)[:2]
    (array([5, 0, 6, 0]), array([2, 2]))
    """
    ids, lengths, mask = tokens
    if not added or not wanted.any():
        return tokens
    edges = np.cumsum(lengths) - (0 if at_end else lengths)
    present = lengths > 0
    present[present] = ids[edges[present] - at_end] == added[-at_end]
    missing = wanted & ~present
    places = edges[missing].repeat(len(added))
    return Tokens(
        np.insert(ids, places, np.tile(added, missing.sum())),
        lengths + missing * len(added),
        None if mask is None else np.insert(mask, places, at_end),
    )


def _with_equal_prompts(tokens: Tokens) -> Tokens:
    """Where one answer's first token reaches into the prompt, both are scored from there."""
    assert tokens.mask is not None
    masks = split(tokens.mask, tokens.lengths)
    for pair in zip(masks[::2], masks[1::2], strict=True):
        firsts = [int(mask.argmax()) for mask in pair]
        for mask, first in zip(pair, firsts, strict=True):
            mask[min(firsts) : first] = True
    return tokens
