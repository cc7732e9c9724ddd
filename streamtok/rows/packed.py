"""Packed rows: whole documents side by side, with next to no padding."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from streamtok.corpus import Corpus
from streamtok.limits import MAX_SEQ_LEN, checked_int
from streamtok.order.balancing import Balancing
from streamtok.rows.document_plan import DocumentPlan, Overflow, Rules, checked_overflow
from streamtok.rows.layout import Layout
from streamtok.rows.padded import MAX_PAD_ID, PaddedRows
from streamtok.rows.stored_columns import stored_columns
from streamtok.rows.targets import check_pairing


def packed(
    corpus: Corpus,
    seq_len: int,
    *,
    pad_id: int = 0,
    overflow: Overflow | None = None,
    max_document_len: int | None = None,
    columns: Iterable[str] = (),
) -> "Packed":
    """View a corpus as rows of whole documents. The first call plans them, and is cached.

    `rows.padding` is the share of columns left unused, and `rows.counts` says what was split,
    truncated or dropped.

    Args:
        corpus: Tokens with a document index, an `eos_id` or a `bos_id`.
        seq_len: How many columns a batch has.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        overflow: What becomes of a document that is too long: `"split"` into pieces, `"truncate"`,
            `"drop"` or `"error"`. By default it is split, or an error if there is a stored mask.
        max_document_len: The most columns that one document may fill. By default `seq_len`.
        columns: Stored columns of numbers to put in each batch, as `[B, T]`, under their own names.
    """
    seq_len = checked_int("seq_len", seq_len, 1, MAX_SEQ_LEN)
    pad_id = checked_int("pad_id", pad_id, 0, MAX_PAD_ID)
    name, limit = "seq_len", seq_len
    if max_document_len is not None:
        name, limit = "max_document_len", checked_int("max_document_len", max_document_len, 1)
    if limit > seq_len:
        raise ValueError(f"max_document_len={limit} must not be above seq_len={seq_len}.")
    rules = Rules(limit, name, checked_overflow(corpus, overflow), capacity=seq_len)
    check_pairing(corpus, paired=False)
    stored = stored_columns(corpus, columns, per_token=True)
    return Packed(DocumentPlan(corpus, rules), pad_id, stored, seq_len)


@dataclass(frozen=True, eq=False)
class Packed(PaddedRows):
    seq_len: int

    @property
    def padding(self) -> float:
        """The share of all columns that is padding."""
        return 1 - self.counts.pairs / (len(self) * self.seq_len)

    @property
    def layout(self) -> Layout:
        return self._layout(self.seq_len, self.seq_len)

    @property
    def max_row_tokens(self) -> int:
        return 2 * self.seq_len  # A piece of one pair is two tokens.

    @property
    def mean_row_tokens(self) -> int:
        # A block's last rows fill their gaps from among the next block's documents.
        return super().mean_row_tokens * 5 // 4

    @property
    def balancing(self) -> Balancing:
        return "cost"

    def identity(self) -> dict[str, Any]:
        limits = {"seq_len": self.seq_len, "max_document_len": self.plan.rules.limit}
        return {"rows": "packed"} | limits | super().identity()
