"""Preference pairs: a chosen and a rejected document in each row, one above the other."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from streamtok.corpus import Corpus
from streamtok.rows.documents import Documents
from streamtok.rows.layout import Labelling, Layout


def pairs(
    corpus: Corpus,
    max_len: int,
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    overflow: Literal["truncate", "drop", "error"] | None = None,
    columns: Iterable[str] = (),
) -> "Pairs":
    """View a corpus of preference pairs as one pair per row.

    A batch's arrays are `[B, 2, T]`: chosen, then rejected. `loss_mask` covers the answers.

    Args:
        corpus: What `tokenize` wrote from `chosen` and `rejected`, or `st.write(..., pairs=True)`.
        max_len: The most columns that a side may fill. One of n tokens fills n - 1.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        multiple_of: A batch's width is rounded up to a multiple of this.
        overflow: What becomes of a longer side: `"truncate"` cuts its end off, and `"drop"` leaves
            out the whole pair. By default it is an error. A pair from `tokenize` is also left
            out if cutting makes its sides equal.
        columns: Stored columns of numbers to put in each batch, as `[B]`, under their own names.
    """
    if overflow not in (None, "truncate", "drop", "error"):
        raise ValueError(f'overflow must be "truncate", "drop" or "error", not {overflow!r}.')
    return Pairs.of(corpus, max_len, pad_id, multiple_of, overflow or "error", columns)


class Pairs(Documents):
    is_paired = True

    @property
    def layout(self) -> Layout:
        return replace(super().layout, lines=2, labellings=[Labelling(pad_id=self.pad_id)])

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"rows": "pairs"}
