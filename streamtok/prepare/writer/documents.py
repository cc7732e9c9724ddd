"""Turns what is given to `write` into documents, by the rules of `open_corpus` for a table."""

import copy
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamtok.corpus import common_dtype
from streamtok.errors import DataError, name_some
from streamtok.formats import OpenOptions
from streamtok.formats.prepacked import LEAST_ROWS, padding_id
from streamtok.formats.readers.arrow import choose_columns, documents_of
from streamtok.formats.support.columns import Columns, Documents, Kind, Lists

Batch: TypeAlias = tuple[Documents, dict[str, list[Any]]]
"""Documents, and their values of the fields to keep."""

_BATCH_DOCUMENTS, _BATCH_TOKENS, _TABLE_BYTES = 4096, 1 << 21, 16 << 20
_LISTS_OF: dict[type, Kind] = {bool: "integers", int: "integers", float: "floats"}


class _Record(NamedTuple):
    columns: Columns
    rows: dict[str, NDArray[Any]]
    kept: dict[str, Any]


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


def batches_of(documents: Any, options: OpenOptions, keep: Sequence[str]) -> Iterator[Batch]:
    """Yield an even number of documents at a time, so that no pair is parted, and then the rest."""
    # With a custom format, a function changes the rows as they are read.
    if is_dataset(documents) and documents.format["type"] != "custom":
        yield from _dataset_batches(documents, options, keep)
        return
    held, num_tokens = [], 0
    for record in _checked_records(documents, options, keep):
        held.append(record)
        num_tokens += len(record.rows[record.columns.tokens])
        if (num_tokens >= _BATCH_TOKENS or len(held) >= _BATCH_DOCUMENTS) and len(held) % 2 == 0:
            yield _joined(held, options)
            held, num_tokens = [], 0
    if held:
        yield _joined(held, options)


def _dataset_batches(dataset: Any, options: OpenOptions, keep: Sequence[str]) -> Iterator[Batch]:
    """Read a dataset's columns as arrays, never as Python lists."""
    import pyarrow as pa

    _require(keep, dataset.column_names, "The dataset")
    columns = choose_columns(pa, "the dataset", dataset.data.schema, options, keep)
    wanted = dataset.select_columns([*{*columns.names, *keep}])
    num_rows = _TABLE_BYTES * len(wanted.data) // max(1, wanted.data.nbytes)
    for table in wanted.with_format("arrow").iter(max(2, num_rows - num_rows % 2)):
        for rows in table.combine_chunks().to_batches():
            kept = {name: rows.column(name).to_pylist() for name in keep}
            yield _batch(documents_of(rows, columns), kept, options)


def _checked_records(
    records: Iterable[Any], options: OpenOptions, keep: Sequence[str]
) -> Iterator[_Record]:
    columns, last_kinds = None, None
    for number, record in enumerate(records):
        label = f"Document {number:,}"
        if not isinstance(record, Mapping):
            has_mask = _is_tokens_and_mask(record)
            masks = {"loss_mask": np.asarray(record[1])} if has_mask else {}
            record = {"input_ids": _as_ids(record[0] if has_mask else record, label)} | masks
        kinds = {key: _kind(value) for key, value in record.items()}
        if columns is None or kinds != last_kinds:
            chosen = Columns.choose("the documents", kinds, options, keep)
            if columns and chosen != columns:
                raise DataError(
                    f"{label} has lists in {name_some(chosen.names)}, but those before it have "
                    f"them in {name_some(columns.names)}. Give every document a mask, or none."
                )
            columns, last_kinds = chosen, kinds
            _require(keep, record, label)
        rows = {name: _row(record[name], name, columns, label) for name in columns.names}
        # Copied, because a generator may fill the same objects again.
        yield _Record(columns, rows, {name: copy.deepcopy(record[name]) for name in keep})


def _kind(value: Any) -> Kind:
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        first = next(iter(value[:1]), None)
        first = first.item() if first is not None and getattr(first, "ndim", 1) == 0 else first
        return _LISTS_OF.get(type(first), "list")
    is_number = isinstance(value, numbers.Real) or hasattr(value, "__index__")
    return "number" if is_number else "other"


def _require(keep: Sequence[str], keys: Iterable[str], label: str) -> None:
    if missing := [name for name in keep if name not in keys]:
        raise DataError(
            f"{label} has no {name_some(missing)} to keep. It has {name_some([*keys], 20)}. Where "
            "a value is unknown, set it to None."
        )


def _row(values: Any, name: str, columns: Columns, label: str) -> NDArray[Any]:
    if name == columns.tokens:
        return _as_ids(values, f"{name!r} in {label.lower()}").copy()
    row = np.atleast_1d(np.asarray(values)).copy()
    if row.ndim != 1 or row.dtype.kind not in "biuf":
        raise DataError(f"{name!r} in {label.lower()} is not a list of numbers.")
    return row if len(row) else np.empty(0, np.uint8)


def _joined(held: list[_Record], options: OpenOptions) -> Batch:
    columns, lists = held[0].columns, {}
    for name in columns.names:
        rows = [record.rows[name] for record in held]
        dtypes = {row.dtype for row in rows}
        # NumPy would join uint64 and a signed type as floats.
        dtype = common_dtype(dtypes) if all(dtype.kind in "iu" for dtype in dtypes) else None
        values = np.concatenate(rows, dtype=dtype, casting="unsafe")
        lists[name] = Lists(values, np.array([*map(len, rows)], np.int64))
    kept = {name: [record.kept[name] for record in held] for name in held[0].kept}
    return _batch(columns.combine(lists), kept, options)


def _batch(documents: Documents, kept: dict[str, list[Any]], options: OpenOptions) -> Batch:
    """Give each document the values of the row that it came from."""
    _refuse_padded(documents, options)
    if documents.per_row is not None:
        owners = np.repeat(np.arange(len(documents.per_row)), documents.per_row)
        kept = {name: [values[row] for row in owners] for name, values in kept.items()}
    return documents, kept


def _refuse_padded(documents: Documents, options: OpenOptions) -> None:
    """Raise if documents of one length look padded, and nothing says what to train on."""
    lengths = documents.lengths
    is_said = documents.mask is not None or options.mask is False
    if is_said or len(lengths) < LEAST_ROWS or lengths.min() != lengths.max():
        return
    pad_id = padding_id(documents.tokens.reshape(len(lengths), lengths[0]))
    if pad_id is not None:
        raise DataError(
            f"The documents all have {lengths[0]:,} tokens, and look padded with the id {pad_id}. "
            "Remove the padding, mark it in an attention_mask, or train on it with mask=False."
        )


def with_edge(
    documents: Documents,
    added: tuple[int, ...],
    *,
    at_end: bool,
    wanted: ArrayLike = True,
    is_learnt: bool = False,
) -> Documents:
    """Add ids at one edge of each wanted document, unless it has the outermost already.

    Those at the end are learnt if the token before them is, or with `is_learnt`.

    >>> with_edge(Documents(np.array([5, 0, 6]), np.array([2, 0, 1])), (0,), at_end=True)[:2]
    (array([5, 0, 0, 6, 0]), array([2, 1, 2]))
    """
    if not added or not np.any(wanted):
        return documents
    tokens, lengths, mask = documents[:3]
    edges, filled = np.cumsum(lengths) - (0 if at_end else lengths), lengths > 0
    outermost = edges[filled] - at_end
    lacking, learnt = np.full(len(lengths), wanted), np.full(len(lengths), is_learnt)
    lacking[filled] &= tokens[outermost] != added[-at_end]
    places = edges[lacking].repeat(len(added))
    if mask is not None:
        learnt[filled] |= np.logical_and(mask[outermost], at_end)
        mask = np.insert(mask, places, learnt[lacking].repeat(len(added)))
    wide = tokens.astype(common_dtype([tokens.dtype, np.min_scalar_type(max(added))]), copy=False)
    tokens = np.insert(wide, places, np.tile(added, lacking.sum()))
    return Documents(tokens, lengths + lacking * len(added), mask)


def is_dataset(records: Any) -> bool:
    return isinstance(records, getattr(sys.modules.get("datasets"), "Dataset", ()))


def _is_tokens_and_mask(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and np.ndim(value[0]) == 1


def _as_ids(values: Any, label: str) -> NDArray[Any]:
    try:
        ids = np.asarray(values)
    except ValueError:  # Rows of unequal length.
        ids = np.empty((0, 0))
    if ids.ndim != 1:
        raise TypeError(
            f"{label}, a {type(values).__name__}, is neither ids in one dimension nor a (tokens, "
            "mask) tuple. Without documents, pass one flat array. For text, use st.tokenize."
        )
    if len(ids) == 0:
        return np.empty(0, np.uint8)
    if ids.dtype.kind not in "iu":
        raise DataError(f"{label} holds {ids.dtype} values. Ids are integers that fit in int64.")
    return ids
