"""Turns batches of documents into ids with their separators, off the caller's thread."""

import os
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.tokenizing.cutting import Document
from streamtok.tokenizing.tokenizers import Encoded, Tokenizer

STEP_CHARS = min(os.cpu_count() or 1, 64) << 18
"""Enough text to keep every core busy for a moment."""
BATCHES_AT_ONCE = 2
"""The tokenizer spreads one over all cores. The second fills the gaps that Python leaves."""


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, dtype: str, eos_id: int | None, bos_id: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._dtype = dtype
        self._eos_id = eos_id
        self._bos_id = bos_id
        self._pool = ThreadPoolExecutor(BATCHES_AT_ONCE, "streamtok-tokenize")
        self._closed = False

    def submit(self, documents: list[Document]) -> Future[Encoded]:
        return self._pool.submit(self._encode, documents)

    def close(self) -> None:
        """Abandon the batches at hand, and wait only for the steps that have begun."""
        self._closed = True
        self._pool.shutdown()

    def _encode(self, documents: list[Document]) -> Encoded:
        ids, counts = self._encode_pieces([piece for each in documents for piece in each.pieces])
        dropped = np.array([count for each in documents for count in each.dropped])
        if dropped.any():
            runs = np.column_stack([dropped, counts - dropped]).ravel()
            ids = ids[np.tile([False, True], len(counts)).repeat(runs)]
        last_pieces = np.cumsum([len(each.pieces) for each in documents]) - 1
        lengths = np.diff(np.cumsum(counts - dropped)[last_pieces], prepend=0)

        ids = ids.astype(self._dtype, copy=False)
        if self._eos_id is not None:
            wanted = np.array([each.ends_text for each in documents])
            ids, lengths = _with_separator(ids, lengths, self._eos_id, wanted, at_end=True)
        if self._bos_id is not None:
            wanted = np.array([each.starts_text for each in documents])
            ids, lengths = _with_separator(ids, lengths, self._bos_id, wanted, at_end=False)
        return ids, lengths

    def _encode_pieces(self, pieces: list[str]) -> Encoded:
        """Go in steps, as one long document can make a batch of many times the usual size."""
        ends = np.cumsum([*map(len, pieces)])
        cuts = [0, *np.flatnonzero(np.diff(ends // (2 * STEP_CHARS))) + 1, len(pieces)]
        steps = []
        for first, stop in pairwise(cuts):
            if self._closed:
                raise CancelledError
            steps.append(self._tokenizer.encode(pieces[first:stop]))
        ids, counts = map(np.concatenate, zip(*steps, strict=True))
        return ids, counts


def _with_separator(
    ids: NDArray[Any], lengths: NDArray[np.int64], id: int, wanted: NDArray[np.bool_], at_end: bool
) -> Encoded:
    """Put `id` at one edge of each wanted document, unless it is there already.

    >>> _with_separator(np.array([5, 0, 6]), np.array([2, 1]), 0, np.array([True, True]), True)
    (array([5, 0, 6, 0]), array([2, 2]))
    """
    edges = np.cumsum(lengths) - (0 if at_end else lengths)
    present = lengths > 0
    present[present] = ids[edges[present] - at_end] == id
    missing = wanted & ~present
    return np.insert(ids, edges[missing], id), lengths + missing
