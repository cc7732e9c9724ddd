"""Checks the documents that a user passes to `write`, and gathers them into batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import common_dtype
from streamtok.errors import DataError
from streamtok.formats.support.columns import Documents
from streamtok.prepare.writer.shards import CHUNK_TOKENS, Chunk, Columns

_BATCH_DOCUMENTS = 4096


class Batch(NamedTuple):
    documents: Documents
    columns: Columns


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


def sequence_batches(documents: Iterable[Any], together: int) -> Iterator[Batch]:
    """Gather ids, or tuples of ids and a mask, into batches of a multiple of `together`."""
    held: list[Chunk] = []
    num_tokens, has_masks = 0, None
    for number, document in enumerate(documents):
        tokens, mask = _checked(document, f"Document {number:,}")
        has_masks = mask is not None if has_masks is None else has_masks
        if has_masks != (mask is not None):
            raise DataError(
                f"Document {number:,} has {'no' if has_masks else 'a'} mask, unlike those before "
                "it. Give every document a mask, or none."
            )
        if is_full(len(held), num_tokens + len(tokens), together):
            yield _joined(held)
            held, num_tokens = [], 0
        held.append((tokens, mask))
        num_tokens += len(tokens)
    if held:
        yield _joined(held)


def is_full(num_held: int, num_tokens: int, together: int) -> bool:
    is_large = num_tokens > CHUNK_TOKENS or num_held >= _BATCH_DOCUMENTS
    return is_large and num_held > 0 and num_held % together == 0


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


def _checked(document: Any, label: str) -> Chunk:
    mask = None
    if isinstance(document, tuple) and len(document) == 2 and np.ndim(document[0]) > 0:
        document, mask = document
    # Copied, because a generator may fill the same buffer again.
    tokens = as_ids(document, label).copy()
    if mask is None:
        return tokens, None
    mask = np.asarray(mask)
    if mask.shape != tokens.shape:
        raise DataError(
            f"{label} has {len(tokens):,} tokens, but a mask of shape {mask.shape}. A mask has "
            "one value for each token."
        )
    trained = mask.astype(bool)
    if mask.dtype != bool and (mask != trained).any():
        raise DataError(
            f"{label} has a mask with values other than 0 and 1. For Hugging Face labels, pass "
            "np.array(labels) != -100."
        )
    return tokens, trained


def as_ids(values: Any, label: str) -> NDArray[Any]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{label} is text. Pass its token ids, or use `streamtok tokenize`.")
    if isinstance(values, Mapping):
        raise TypeError(f"{label} is a dict, unlike those before it. Make all of them dicts.")
    try:
        ids = np.asarray(values)
    except ValueError:  # Rows of unequal length.
        ids = np.empty((0, 0))
    if ids.ndim != 1:
        raise TypeError(
            f"{label} must be token ids in one dimension, or a (tokens, mask) tuple of two such. "
            "To write tokens that are not in documents, pass one flat array."
        )
    if len(ids) == 0:
        return np.empty(0, np.uint8)
    if ids.dtype.kind not in "iu":
        raise DataError(f"{label} holds {ids.dtype} values. Ids are integers that fit in int64.")
    return ids


def _joined(documents: list[Chunk]) -> Batch:
    lengths = np.array([len(tokens) for tokens, _ in documents], np.int64)
    masks = [mask for _, mask in documents if mask is not None]
    tokens = concatenated([tokens for tokens, _ in documents])
    return Batch(Documents(tokens, lengths, np.concatenate(masks) if masks else None), {})


def concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if len(arrays) == 1:
        return arrays[0]
    if any(array.dtype.kind not in "iu" for array in arrays):
        return np.concatenate(arrays)
    # NumPy would join uint64 and a signed type as floats.
    dtype = common_dtype(array.dtype for array in arrays)
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")
