"""Cuts long text into pieces that can be tokenized apart and still give the same ids.

We cut where the ids of the text before the cut do not depend on the text after it, and tokenize
each piece behind a little of what came before, whose ids are then dropped.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Encoded: TypeAlias = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of several texts back to back, and how many each has."""
Encode: TypeAlias = Callable[[list[str]], Encoded]

_CONTEXT_CHARS = 128
_WORD_END = re.compile(r"(?<=\S)\s")
_TRIES = 16


def pieces(stretches: Iterable[str], chars: int, encode: Encode) -> Iterator[tuple[str, int]]:
    """Yield pieces of about `chars`, each with how many of its first ids are the last piece's."""
    held: list[str] = []
    num_held = dropped = 0
    for stretch in stretches:
        held.append(stretch)
        num_held += len(stretch)
        if num_held <= chars + _CONTEXT_CHARS:
            continue
        text, start = "".join(held), 0
        while len(text) - start > chars + _CONTEXT_CHARS:
            cut, context_ids = _find_cut(text, start + chars, encode)
            yield text[start:cut], dropped
            start, dropped = (cut - _CONTEXT_CHARS if context_ids else cut), context_ids
        held, num_held = [text[start:]], len(text) - start
    if num_held:
        yield "".join(held), dropped


def without_context(encoded: Encoded, dropped: NDArray[np.int64]) -> Encoded:
    """Drop the first ids of each piece.

    >>> without_context((np.array([1, 2, 2, 3]), np.array([2, 2])), np.array([0, 1]))
    (array([1, 2, 3]), array([2, 1]))
    """
    ids, counts = encoded
    if dropped.any():
        runs = np.column_stack([dropped, counts - dropped]).ravel()
        ids = ids[np.tile([False, True], len(counts)).repeat(runs)]
    return ids, counts - dropped


def split(values: NDArray[Any], lengths: NDArray[np.int64]) -> list[NDArray[Any]]:
    return [values[start:stop] for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]


def _find_cut(text: str, latest: int, encode: Encode) -> tuple[int, int]:
    """Return a place to cut, and the number of ids in its context, or 0 if no place is clean."""
    word_ends = [end.start() for end in _WORD_END.finditer(text, latest - 1024, latest)]
    for cut in [*reversed(word_ends[-_TRIES:]), *range(latest, latest - _TRIES, -1)]:
        before, after = text[cut - _CONTEXT_CHARS : cut], text[cut : cut + _CONTEXT_CHARS]
        (before + after).encode()  # Half of a surrogate pair must raise a UnicodeError.
        ids, (count, _) = encode([before, before + after])
        if count and np.array_equal(ids[:count], ids[count : 2 * count]):
            return cut, int(count)
    return latest, 0
