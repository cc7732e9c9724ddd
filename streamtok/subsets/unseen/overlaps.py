"""Refuses sources that share tokens: what one has not reached, another may have trained on."""

from itertools import compress, pairwise
from typing import NoReturn

import numpy as np

from streamtok.errors import DataError
from streamtok.rows import Rows
from streamtok.rows.base import unsliced
from streamtok.rows.windows import Windows
from streamtok.space.tokens import Part, TokenSpace


def refuse_overlaps(sources: dict[str, Rows]) -> None:
    claims = _Claims()
    for name, rows in sources.items():
        (whole, first_row), corpus = unsliced(rows), rows.corpora[0]
        if isinstance(whole, Windows) and rows is not whole:
            # Slices of windows that meet share a token, which is a target only in the first.
            first = first_row * whole.stride + (first_row > 0)
            corpus = corpus[first : (first_row + len(rows) - 1) * whole.stride + whole.seq_len + 1]
        if isinstance(whole, Windows) or claims.add(name, whole.identity(), first_row, len(rows)):
            claims.add_corpus(name, corpus)
    claims.check()


class _Claims:
    """Parts of one thing are compared with each other. The first also claims all of that thing."""

    def __init__(self) -> None:
        self._ranges: dict[str, list[tuple[int, int, str]]] = {}
        self._selections: dict[str, dict[str, Part]] = {}

    def add(self, name: str, key: object, start: int, length: int) -> bool:
        """Return whether this is the first claim on `key`."""
        ranges = self._ranges.setdefault(repr(key), [])
        ranges.append((start, start + length, name))
        return len(ranges) == 1

    def add_corpus(self, name: str, corpus: TokenSpace) -> None:
        while part := corpus.part:
            data = dict(corpus.fingerprint)
            start = data.pop("slice", [0])[0]
            if not self.add(name, data, start, len(corpus)):
                return
            corpus = part.whole
            if part.is_selection:
                (others := self._selections.setdefault(repr(corpus.fingerprint), {}))[name] = part
                if len(others) > 1:
                    return
        for shard, start in zip(corpus.shards, corpus.shard_starts, strict=False):
            # Shards with no file have no name of their own.
            key = corpus.fingerprint["sample"] if shard.url.startswith("<") else shard.url
            first, stop = max(0, -start), min(shard.num_tokens, len(corpus) - start)
            if first < stop:
                self.add(name, key, first, stop - first)

    def check(self) -> None:
        for ranges in self._ranges.values():
            for (_, stop, one), (start, _, other) in pairwise(sorted(ranges)):
                if start < stop and one != other:
                    _refuse(one, other)
        for group in self._selections.values():
            names = list(group)
            for flags in zip(*(selection.flags() for selection in group.values()), strict=True):
                for document in np.flatnonzero(np.count_nonzero(flags, axis=0) > 1):
                    one, other, *_ = compress(names, (kept[document] for kept in flags))
                    _refuse(one, other)


def _refuse(one: str, other: str) -> NoReturn:
    raise DataError(
        f"The sources {one!r} and {other!r} draw on the same tokens, so what is new to one may "
        "have been trained on through the other. Pass tokens=, and each goes on through its "
        "own epoch all the same."
    )
