"""Checks the documents that a user passes to `write`, and gathers them into batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import common_dtype
from streamtok.errors import DataError
from streamtok.formats import OpenOptions
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.edges import Lists
from streamtok.formats.support.padding import LEAST_ROWS, padding_id
from streamtok.prepare.writer.shards import Chunk, Columns

T = TypeVar("T")
Batch: TypeAlias = tuple[Documents, Columns]

_BATCH_DOCUMENTS, _BATCH_TOKENS = 4096, 1 << 21


def flat_tokens(documents: Any) -> NDArray[Any] | None:
    """Return `documents` as an array if it is one run of tokens, and otherwise None."""
    if _is_tokens_and_mask(documents):
        raise TypeError(
            "documents looks like one (tokens, mask) tuple, whose mask would be stored as tokens. "
            "Pass [(tokens, mask)], or a list if these are two documents."
        )
    if isinstance(documents, list | tuple | range):
        is_flat = len(documents) > 0 and isinstance(documents[0], int | float | np.number)
    else:
        is_flat = getattr(documents, "ndim", None) == 1 and documents.dtype != object
    return as_ids(documents, "The array") if is_flat else None


def sequence_batches(documents: Iterable[Any], options: OpenOptions) -> Iterator[Batch]:
    """Gather ids, or tuples of ids and a mask, into batches."""
    for held in gathered(_checked(documents), lambda document: len(document[0])):
        rows = joined([tokens for tokens, _ in held])
        masks = [mask for _, mask in held if mask is not None]
        if masks and options.mask is False:
            raise ValueError("mask=False is given, but so are masks. Leave out one or the other.")
        yield Documents(rows.values, rows.lengths, np.concatenate(masks) if masks else None), {}


def gathered(items: Iterable[T], count_tokens: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield an even number of items at a time, so that no pair is parted, and then the rest."""
    held, num_tokens = [], 0
    for item in items:
        held.append(item)
        num_tokens += count_tokens(item)
        if (num_tokens >= _BATCH_TOKENS or len(held) >= _BATCH_DOCUMENTS) and len(held) % 2 == 0:
            yield held
            held, num_tokens = [], 0
    if held:
        yield held


def refuse_padded_documents(documents: Documents, options: OpenOptions) -> None:
    """Raise if documents of one length look padded, and nothing says what to train on."""
    lengths = documents.lengths
    is_said = documents.mask is not None or options.mask is False
    if is_said or len(lengths) < LEAST_ROWS or lengths.min() != lengths.max():
        return
    pad_id = padding_id(documents.tokens.reshape(len(lengths), lengths[0]))
    if pad_id is not None:
        raise DataError(
            f"The documents all have {lengths[0]:,} tokens, and look padded with the id {pad_id}. "
            "Remove the padding, or give each an attention_mask that is 0 there. To train on every "
            "token, pass mask=False."
        )


def ended(documents: Documents, eos_id: int | None) -> Documents:
    """Append `eos_id` where it is lacking, masked like the token before it.

    >>> ended(Documents(np.array([5, 0, 6]), np.array([2, 0, 1])), 0)[:2]
    (array([5, 0, 0, 6, 0]), array([2, 1, 2]))
    """
    if eos_id is None:
        return documents
    tokens, lengths, mask = documents[:3]
    ends, filled = np.cumsum(lengths), lengths > 0
    lacking, trained = np.ones(len(lengths), bool), np.zeros(len(lengths), bool)
    lacking[filled] = tokens[ends[filled] - 1] != eos_id
    if mask is not None:
        trained[filled] = mask[ends[filled] - 1]
        mask = np.insert(mask, ends[lacking], trained[lacking])
    wide = tokens.astype(common_dtype([tokens.dtype, np.min_scalar_type(eos_id)]), copy=False)
    return Documents(np.insert(wide, ends[lacking], eos_id), lengths + lacking, mask)


def _is_tokens_and_mask(documents: Any) -> bool:
    if not isinstance(documents, tuple) or len(documents) != 2:
        return False
    try:
        tokens, mask = map(np.asarray, documents)
    except ValueError:  # Rows of unequal length.
        return False
    return mask.ndim == 1 and mask.shape == tokens.shape and bool(np.isin(mask, (0, 1)).all())


def _checked(documents: Iterable[Any]) -> Iterator[Chunk]:
    has_masks = None
    for number, document in enumerate(documents):
        label = f"Document {number:,}"
        has_mask = isinstance(document, tuple) and len(document) == 2 and np.ndim(document[0]) > 0
        # Copied, because a generator may fill the same buffer again.
        tokens = as_ids(document[0] if has_mask else document, label).copy()
        if has_masks not in (None, has_mask):
            raise DataError(
                f"{label} has {'a' if has_mask else 'no'} mask, unlike those before it. Give "
                "every document a mask, or none."
            )
        has_masks, trained = has_mask, None
        if has_mask:
            trained = (mask := np.asarray(document[1])).astype(bool)
            if mask.shape != tokens.shape or (mask != trained).any():
                raise DataError(
                    f"{label} must have a mask with one value for each token, and none other than "
                    "0 and 1. For Hugging Face labels, pass np.array(labels) != -100."
                )
        yield tokens, trained


def as_ids(values: Any, label: str) -> NDArray[Any]:
    try:
        ids = np.asarray(values)
    except ValueError:  # Rows of unequal length.
        ids = np.empty((0, 0))
    if ids.ndim != 1:
        raise TypeError(
            f"{label}, of type {type(values).__name__}, is neither token ids in one dimension nor "
            "a (tokens, mask) tuple. For tokens that are not in documents, pass one flat array. "
            "For text, use `streamtok tokenize`."
        )
    if len(ids) == 0:
        return np.empty(0, np.uint8)
    if ids.dtype.kind not in "iu":
        raise DataError(f"{label} holds {ids.dtype} values. Ids are integers that fit in int64.")
    return ids


def joined(rows: list[NDArray[Any]]) -> Lists:
    dtypes = {row.dtype for row in rows}
    # NumPy would join uint64 and a signed type as floats.
    dtype = common_dtype(dtypes) if all(dtype.kind in "iu" for dtype in dtypes) else None
    values = np.concatenate(rows, dtype=dtype, casting="unsafe")
    return Lists(values, np.array([*map(len, rows)], np.int64))
