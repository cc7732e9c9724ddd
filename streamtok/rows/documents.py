"""Documents: one to a row, padded to the longest in the batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from streamtok.corpus import Corpus
from streamtok.limits import MAX_SEQ_LEN, checked_int
from streamtok.order.balancing import Balancing
from streamtok.rows.document_plan import DocumentPlan, Overflow, Rules, checked_overflow
from streamtok.rows.layout import Layout
from streamtok.rows.padded import MAX_PAD_ID, PaddedRows
from streamtok.rows.stored_columns import stored_columns
from streamtok.rows.targets import check_pairing


def documents(
    corpus: Corpus,
    max_len: int,
    *,
    pad_id: int = 0,
    multiple_of: int = 1,
    overflow: Overflow | None = None,
    columns: Iterable[str] = (),
) -> "Documents":
    """View a corpus as one document per row. The first call reads all boundaries, and is cached.

    A document of n tokens fills n - 1 columns, and one more with `bos_id`. `rows.counts` says what
    was split, truncated or dropped.

    Args:
        corpus: Tokens with a document index, an `eos_id` or a `bos_id`.
        max_len: The most columns that a document may fill.
        pad_id: The id in padding. It may also occur in the text, since masks go by lengths.
        multiple_of: A batch's width is rounded up to a multiple of this, which limits how many
            shapes a compiler sees.
        overflow: What becomes of a longer document: `"split"` over several rows, `"truncate"`,
            `"drop"` or `"error"`. By default it is split, or an error if there is a stored mask.
        columns: Stored columns of numbers to put in each batch, as `[B]`, under their own names.
    """
    return Documents.of(corpus, max_len, pad_id, multiple_of, overflow, columns)


@dataclass(frozen=True, eq=False)
class Documents(PaddedRows):
    max_len: int
    multiple_of: int
    is_paired: ClassVar[bool] = False

    @classmethod
    def of(
        cls,
        corpus: Corpus,
        max_len: int,
        pad_id: int,
        multiple_of: int,
        overflow: Overflow | None,
        columns: Iterable[str],
    ) -> Self:
        max_len = checked_int("max_len", max_len, 1, MAX_SEQ_LEN)
        pad_id = checked_int("pad_id", pad_id, 0, MAX_PAD_ID)
        multiple_of = checked_int("multiple_of", multiple_of, 1, MAX_SEQ_LEN)
        overflow = checked_overflow(corpus, overflow)
        # Only where the corpus says so: states that were saved over older ones count on every row.
        distinct = all((shard.tokenizer or {}).get("distinct_sides") for shard in corpus.shards)
        rules = Rules(max_len, "max_len", overflow, paired=cls.is_paired, distinct_sides=distinct)
        check_pairing(corpus, paired=cls.is_paired)
        stored = stored_columns(corpus, columns, per_token=False)
        return cls(DocumentPlan(corpus, rules), pad_id, stored, max_len, multiple_of)

    @property
    def layout(self) -> Layout:
        return self._layout(self.max_len, self.multiple_of)

    @property
    def balancing(self) -> Balancing:
        return "length"

    def identity(self) -> dict[str, Any]:
        return {"rows": "documents", "max_len": self.max_len} | super().identity()
