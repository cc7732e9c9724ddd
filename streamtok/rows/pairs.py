"""Preference pairs: a chosen and a rejected document in each row, one above the other."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from streamtok.corpus import Corpus
from streamtok.limits import MAX_SEQ_LEN, checked_int
from streamtok.rows.document_plan import DocumentPlan, Rules, checked_overflow
from streamtok.rows.documents import Documents
from streamtok.rows.layout import Labelling, Layout
from streamtok.rows.padded import MAX_PAD_ID
from streamtok.rows.targets import check_pairing


def pairs(
    corpus: Corpus,
    max_len: int,
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    overflow: Literal["truncate", "drop", "error"] | None = None,
) -> "Pairs":
    """View a corpus of preference pairs as one pair per row.

    A batch's arrays are `[B, 2, T]`: chosen, then rejected. `loss_mask` covers the answers.

    Args:
        corpus: What `tokenize` wrote from `chosen` and `rejected`, or `st.write(..., pairs=True)`.
        max_len: The most columns that a side may fill. One of n tokens fills n - 1.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        multiple_of: A batch's width is rounded up to a multiple of this.
        overflow: What becomes of a longer side: `"truncate"` cuts its end off, and `"drop"` leaves
            out the whole pair. By default it is an error.
    """
    max_len = checked_int("max_len", max_len, 1, MAX_SEQ_LEN)
    pad_id = checked_int("pad_id", pad_id, 0, MAX_PAD_ID)
    multiple_of = checked_int("multiple_of", multiple_of, 1, MAX_SEQ_LEN)
    if overflow not in (None, "truncate", "drop", "error"):
        raise ValueError(f'overflow must be "truncate", "drop" or "error", not {overflow!r}.')
    rules = Rules(max_len, "max_len", checked_overflow(corpus, overflow or "error"), paired=True)
    check_pairing(corpus, paired=True)
    return Pairs(DocumentPlan(corpus, rules), pad_id, max_len, multiple_of)


@dataclass(frozen=True, eq=False)
class Pairs(Documents):
    @property
    def layout(self) -> Layout:
        return replace(super().layout, lines=2, labellings=[Labelling(pad_id=self.pad_id)])

    @property
    def max_row_tokens(self) -> int:
        return 2 * super().max_row_tokens

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"rows": "pairs"}
