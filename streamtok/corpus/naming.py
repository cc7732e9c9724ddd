"""Which stored documents some rows hold, and their columns: looked up for all at the first need."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from streamtok.space.boundaries import documents_in, has_boundaries
from streamtok.space.columns import columns_at
from streamtok.space.tokens import TokenSpace, stored_corpus
from streamtok.storage import with_session
from streamtok.subsets.stitched import stored_spans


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
        for nth, spans in self._spans.items():
            corpus = self._corpora[nth]
            if not has_boundaries(stored := stored_corpus(corpus)):
                continue
            parts = [(row, part) for row, *span in spans for part in stored_spans(corpus, *span)]
            held = with_session(partial(documents_in, stored, spans=[part for _, part in parts]))
            for (row, _), documents in zip(parts, held, strict=True):
                found[row] += documents
        return {row: [*dict.fromkeys(documents)] for row, documents in found.items()}

    def columns(self, row: int) -> dict[str, list[Any]]:
        return {
            name: [column[document] for document in self.numbers[row]]
            for name, column in self._values.get(row, {}).items()
        }

    @cached_property
    def _values(self) -> dict[int, dict[str, dict[int, Any]]]:
        """For each row, the columns of its corpus, each by document."""
        found: dict[int, dict[str, dict[int, Any]]] = {}
        for nth, spans in self._spans.items():
            rows = {row for row, _, _ in spans}
            documents = [document for row in rows for document in self.numbers.get(row, ())]
            columns = columns_at(stored_corpus(self._corpora[nth]), np.array(documents, np.int64))
            found |= dict.fromkeys(rows, columns)
        return found
