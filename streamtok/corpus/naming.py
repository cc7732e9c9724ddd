"""Which stored documents some rows hold, and their columns: looked up for all at the first need."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from streamtok.corpus.boundaries import documents_in, has_boundaries
from streamtok.corpus.columns import columns_at
from streamtok.corpus.space import TokenSpace
from streamtok.corpus.stitched import stored_corpus, stored_spans
from streamtok.storage import with_session


class RowDocuments:
    def __init__(self, corpora: Sequence[TokenSpace]) -> None:
        self._corpora = corpora
        self._spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)

    def add(self, row: int, corpus: int, start: int, stop: int) -> None:
        self._spans[corpus].append((row, start, stop))

    @cached_property
    def numbers(self) -> dict[int, list[int]]:
        """For each row, its documents in the order that they come in it."""
        found: defaultdict[int, list[int]] = defaultdict(list)
        for number, spans in self._spans.items():
            corpus = self._corpora[number]
            if has_boundaries(stored := stored_corpus(corpus)):
                parts = [
                    (row, part) for row, *span in spans for part in stored_spans(corpus, *span)
                ]
                held = with_session(partial(documents_in, stored, spans=[p for _, p in parts]))
                for (row, _), own in zip(parts, held, strict=True):
                    found[row] += own
        return {row: [*dict.fromkeys(own)] for row, own in found.items()}

    def columns(self, row: int) -> dict[str, list[Any]]:
        values = self._values.get(row, {})
        return {name: [own[number] for number in self.numbers[row]] for name, own in values.items()}

    @cached_property
    def _values(self) -> dict[int, dict[str, dict[int, Any]]]:
        found: dict[int, dict[str, dict[int, Any]]] = {}
        for number, spans in self._spans.items():
            rows = {row for row, _, _ in spans}
            wanted = np.array([own for row in rows for own in self.numbers.get(row, ())], np.int64)
            found |= dict.fromkeys(rows, columns_at(stored_corpus(self._corpora[number]), wanted))
        return found
