"""A corpus: a token space, and the documents in it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamtok.space.boundaries import document_ends, documents_of
from streamtok.space.columns import column_dtype, column_values
from streamtok.space.tokens import TokenSpace
from streamtok.subsets.choosing import Keep, mute, select


class Handover(NamedTuple):
    """What `unseen` has to tell the next stage about a corpus."""

    weight: int | None = None
    """The weight that it had in a mixture, and keeps by default."""
    next_change: int | None = None
    """The position at which that mixture's weights were still to change."""
    is_for_one_pass: bool = False
    """Whether it is a remainder that nobody has compared with the next stage's length."""
    whole_source: "Callable[[], Corpus] | None" = None
    """Makes all that it is left from. That is less than its files, if the rows were a slice."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Corpus(TokenSpace):
    """Tokens in shards, wherever those lie. Get one from `open_corpus` or `synthetic`.

    A corpus holds no tokens, connections or threads, and pickles. `corpus[a:b]` is a corpus of
    those tokens.

    Attributes:
        shards: The files that hold the tokens, in order. Each has a `url` and `num_tokens`.
        num_tokens: How many tokens there are.
        dtype: The type that they are stored in.
    """

    handover: Handover = field(default_factory=Handover)

    @cached_property
    def num_documents(self) -> int | None:
        """How many documents there are, or None where the files don't record it.

        In a slice, a document that is cut counts as one.
        """
        return documents_of(self).count if self.has_index and self.is_fully_indexed else None

    def document_lengths(self) -> NDArray[np.int64]:
        """Return each document's length in tokens, separators included. Empty ones count, as 0.

        A shard's own index says where its documents end. Shards without one are scanned for
        `eos_id` and `bos_id`, once: the result is cached.
        """
        return np.diff(np.concatenate([[0], *self.document_ends()]))

    def column(self, name: str) -> NDArray[Any]:
        """Return a field that was kept when the corpus was written: a value for each document."""
        return np.concatenate([np.empty(0, column_dtype(self, name)), *column_values(self, name)])

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        """Yield the offsets at which documents end, in order, in arrays of at most 2 MiB."""
        return document_ends(self)

    def select(self, keep: Keep) -> Self:
        """Return a corpus of some of the documents, in stored order. No token is copied.

        Where they lie is worked out once and cached, at about 8 bytes for each. Of preference
        pairs, a pair is kept only if both its documents are.

        Args:
            keep: Document numbers; or a boolean for each document; or a function that returns
                booleans for some documents at a time, given a dict of arrays: their `"length"`
                and each stored column; or conditions on those that must all hold, such as
                `[("score", ">=", 0.5)]`, whose answer is cached.
        """
        return select(self, keep)

    def mute(self, documents: Iterable[int]) -> Self:
        """Return the same tokens, with no loss on some documents. Its rows have a `loss_mask`.

        No row moves, so a run's checkpoints still load. A preference pair is muted whole.

        Args:
            documents: Their numbers from before any `select` or `unseen`, as `locate` gives them.
                A slice of tokens numbers its own from 0.
        """
        return mute(self, documents)
