"""Windows: rows cut from a corpus at a fixed stride, and how later epochs may shift them."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import MAX_SEQ_LEN, MAX_TOKENS, check_flags, checked_int
from streamtok.order import Indices, Order
from streamtok.order.orders import default_block_rows
from streamtok.order.permutation import key_from, permute
from streamtok.rows.base import Rows
from streamtok.rows.checks import check_corpus, require_targets
from streamtok.rows.layout import Labelling, Layout, Spans
from streamtok.space.boundaries import require_boundaries
from streamtok.storage import Session


def windows(
    corpus: Corpus,
    seq_len: int,
    *,
    stride: int | None = None,
    document_masks: bool = False,
    shift_each_epoch: bool = False,
) -> Rows:
    """View a corpus as rows of `seq_len` (input, target) pairs.

    Args:
        corpus: The tokens.
        seq_len: How many columns a batch has. Each row is cut from `seq_len + 1` tokens.
        stride: How many tokens apart rows start. The default, `seq_len`, makes each token a target
            once. `seq_len + 1` gives disjoint chunks, and 1 a row at every offset. If the files
            hold rows of `seq_len + 1` tokens, the default makes each of those one window.
        document_masks: Adds `segment_ids`, `position_ids`, and a `loss_mask` that leaves out
            predicting one document's text from another. The corpus needs a document index, an
            `eos_id` or a `bos_id`; it is not scanned.
        shift_each_epoch: Moves all rows by a seeded offset, below `stride`, in each epoch after
            the first. For many passes over a small corpus. It costs at most one row an epoch.
    """
    check_corpus(corpus, paired=False)
    seq_len = checked_int("seq_len", seq_len, 1, MAX_SEQ_LEN)
    if stride is None:
        stored_lengths = {shard.row_tokens for shard in corpus.shards if shard.num_tokens}
        stores_windows = stored_lengths == {seq_len + 1} and corpus.first_token % (seq_len + 1) == 0
        stride = seq_len + 1 if stores_windows else seq_len
    stride = checked_int("stride", stride, 1, MAX_TOKENS)
    check_flags(document_masks=document_masks, shift_each_epoch=shift_each_epoch)
    if corpus.num_tokens < (least := seq_len + (stride if shift_each_epoch else 1)):
        raise DataError(
            f"seq_len={seq_len} needs {least:,} tokens, and there are {len(corpus):,} in the "
            "corpus. Use a shorter seq_len, or more data."
        )
    if document_masks:
        require_boundaries(corpus)
    return Windows(corpus, seq_len, stride, document_masks, shift_each_epoch)


class Windows(Rows):
    def __init__(
        self, corpus: Corpus, seq_len: int, stride: int, document_masks: bool, shifts: bool
    ) -> None:
        self.corpus, self.corpora, self.seq_len, self.stride = corpus, [corpus], seq_len, stride
        self.shift_limit = stride if shifts else 0
        self.num_rows = (corpus.num_tokens - seq_len - (self.shift_limit or 1)) // stride + 1
        self.max_row_tokens = self.mean_row_tokens = seq_len + 1
        # Neighbours that are mostly the same text must not be served close together.
        self.block_rows = 1 if 2 * stride < seq_len else default_block_rows(stride)
        self.layout = Layout(
            columns=seq_len,
            multiple_of=seq_len,
            labellings=[Labelling(finds_documents=document_masks)],
            has_loss_mask=document_masks or corpus.has_mask,
            has_segments=document_masks,
            is_one_span=True,
        )
        require_targets(self)

    def shard_edges(self) -> Indices:
        return np.clip(-(-self.corpus.file_starts // self.stride), 0, len(self))

    async def spans(self, session: Session, rows: Indices) -> Spans:
        return Spans.windows(np.zeros_like(rows), rows * self.stride, self.seq_len + 1)

    def rows_near(self, token: int) -> range:
        first = max(0, -(-(token - self.seq_len) // self.stride))
        return range(first, min(len(self), token // self.stride + 1))

    def identity(self) -> dict[str, Any]:
        identity = {
            "rows": "windows",
            "seq_len": self.seq_len,
            "stride": self.stride,
            "data": self.corpus.fingerprint,
        }
        if self.shift_limit:
            identity["shift_each_epoch"] = True
        if self.corpus.stores_mask:
            identity["stored_mask"] = True
        if self.layout.has_segments:
            identity |= {
                "document_masks": True,
                "eos_id": self.corpus.eos_id,
                "bos_id": self.corpus.bos_id,
                "num_documents": self.corpus.num_documents,
            }
            if any(shard.row_tokens and shard.finds_starts for shard in self.corpus.shards):
                identity["divides_rows"] = True
        return identity


def shift_of(rows: Rows, seed: int, epoch: int) -> int:
    """Return how many tokens later the rows of one source start in an epoch."""
    return int(_offsets(max(1, rows.shift_limit), seed, np.array([epoch]))[0])


def shifted(spans: Spans, rows: Rows, order: Order, seed: int, positions: Indices) -> Spans:
    """Return the spans of the rows at these positions, where their epochs put them."""
    if not rows.shift_limit:
        return spans
    limits = np.array([part.rows.shift_limit for part in rows.parts])[spans.corpus]
    epochs, starts = order.epochs_at(positions)[spans.owners], spans.starts.copy()
    for limit in np.unique(limits[limits > 0]).tolist():
        starts[limits == limit] += _offsets(limit, seed, epochs[limits == limit])
    return replace(spans, starts=starts)


def _offsets(limit: int, seed: int, epochs: Indices) -> Indices:
    """The first epoch's is 0, and none comes again until all have been used. States depend on each.

    >>> offsets = _offsets(4, 0, np.arange(4)).tolist()
    >>> offsets[0], sorted(offsets)
    (0, [0, 1, 2, 3])
    """
    distinct, which = np.unique(np.r_[0, epochs % limit], return_inverse=True)
    offsets = permute(distinct, limit, key_from("shift", seed))
    return ((offsets - offsets[0]) % limit)[which[1:]]
