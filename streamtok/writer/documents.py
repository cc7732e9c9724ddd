"""Checks the documents that a user passes to `write`, and gathers them into batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamtok.corpus import common_dtype
from streamtok.errors import DataError
from streamtok.writer.shards import PIECE_TOKENS, Piece, Reader, reader_of

_BATCH_DOCUMENTS = 4096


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
    return _as_ids(documents, "The array") if is_flat else None


def batches(
    documents: Iterable[Any], eos_id: int | None
) -> Iterator[tuple[NDArray[np.int64], Reader]]:
    """Yield the lengths and the tokens of many documents at a time."""
    held: list[Piece] = []
    num_tokens, has_masks = 0, None
    for number, document in enumerate(documents):
        tokens, mask = _ended(*_checked(document, f"Document {number:,}"), eos_id)
        has_masks = mask is not None if has_masks is None else has_masks
        if has_masks != (mask is not None):
            raise DataError(
                f"Document {number:,} has {'no' if has_masks else 'a'} mask, unlike those before "
                "it. Give every document a mask, or none."
            )
        if held and (num_tokens + len(tokens) > PIECE_TOKENS or len(held) == _BATCH_DOCUMENTS):
            yield _joined(held)
            held, num_tokens = [], 0
        held.append((tokens, mask))
        num_tokens += len(tokens)
    if held:
        yield _joined(held)


def _is_tokens_and_mask(documents: Any) -> bool:
    if not isinstance(documents, tuple) or len(documents) != 2:
        return False
    try:
        tokens, mask = map(np.asarray, documents)
    except ValueError:  # Rows of unequal length.
        return False
    return mask.ndim == 1 and mask.shape == tokens.shape and bool(np.isin(mask, (0, 1)).all())


def _checked(document: Any, label: str) -> Piece:
    mask = None
    if isinstance(document, tuple) and len(document) == 2 and np.ndim(document[0]) > 0:
        document, mask = document
    # Copied, because a generator may fill the same buffer again.
    tokens = _as_ids(document, label).copy()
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


def _as_ids(values: Any, label: str) -> NDArray[Any]:
    if isinstance(values, str | bytes):
        raise TypeError(f"{label} is text. Pass its token ids, or use `streamtok tokenize`.")
    if isinstance(values, Mapping):
        raise TypeError(
            f'{label} is a dict. Pass its ids, such as row["input_ids"], or a (tokens, mask) tuple.'
        )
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


def _ended(tokens: NDArray[Any], mask: NDArray[Any] | None, eos_id: int | None) -> Piece:
    if eos_id is None or (len(tokens) and int(tokens[-1]) == eos_id):
        return tokens, mask
    if mask is not None:
        mask = np.append(mask, len(mask) > 0 and mask[-1])
    return _concatenated([tokens, np.array([eos_id], np.min_scalar_type(eos_id))]), mask


def _joined(documents: list[Piece]) -> tuple[NDArray[np.int64], Reader]:
    lengths = np.array([len(tokens) for tokens, _ in documents], np.int64)
    masks = [mask for _, mask in documents if mask is not None]
    tokens = _concatenated([tokens for tokens, _ in documents])
    return lengths, reader_of(tokens, np.concatenate(masks) if masks else None)


def _concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if len(arrays) == 1:
        return arrays[0]
    # NumPy would join uint64 and a signed type as floats.
    dtype = common_dtype(array.dtype for array in arrays)
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")
