"""Turns dicts and datasets into documents, by the rules that `open_corpus` has for a table."""

import copy
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.formats import OpenOptions
from streamtok.formats.readers.arrow import choose_columns, documents_of
from streamtok.formats.support.columns import Columns, Documents, Kind
from streamtok.prepare.writer.documents import Batch, as_ids, gathered, joined

_TABLE_BYTES = 16 << 20
_LISTS_OF: dict[type, Kind] = {bool: "integers", int: "integers", float: "floats"}


class _Record(NamedTuple):
    columns: Columns
    rows: dict[str, NDArray[Any]]
    kept: dict[str, Any]


def is_stored_dataset(documents: object) -> bool:
    """Whether this is a `datasets.Dataset` whose rows no function changes as they are read."""
    kind: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    return isinstance(documents, kind) and documents.format["type"] != "custom"


def dataset_batches(dataset: Any, options: OpenOptions, keep: Sequence[str]) -> Iterator[Batch]:
    """Read a dataset's columns an even number of rows at a time, never as Python lists."""
    import pyarrow as pa

    _require(keep, dataset.column_names, "The dataset")
    columns = choose_columns(pa, "the dataset", dataset.data.schema, options, keep)
    wanted = dataset.select_columns([*{*columns.names, *keep}])
    num_rows = _TABLE_BYTES * len(wanted.data) // max(1, wanted.data.nbytes)
    for table in wanted.with_format("arrow").iter(max(2, num_rows - num_rows % 2)):
        for rows in table.combine_chunks().to_batches():
            kept = {name: rows.column(name).to_pylist() for name in keep}
            yield _batch(documents_of(rows, columns), kept)


def record_batches(
    records: Iterable[Any], options: OpenOptions, keep: Sequence[str]
) -> Iterator[Batch]:
    """Gather dicts into batches, with the fields to `keep`."""
    checked = _checked_records(records, options, keep)
    for held in gathered(checked, lambda record: len(record.rows[record.columns.tokens])):
        columns = held[0].columns
        lists = {name: joined([record.rows[name] for record in held]) for name in columns.names}
        kept = {name: [record.kept[name] for record in held] for name in keep}
        yield _batch(columns.combine(lists), kept)


def _checked_records(
    records: Iterable[Any], options: OpenOptions, keep: Sequence[str]
) -> Iterator[_Record]:
    columns, last_kinds = None, None
    for number, record in enumerate(records):
        label = f"Record {number:,}"
        if not isinstance(record, Mapping):
            raise TypeError(f"{label} is not a dict, unlike those before it.")
        kinds = {key: _kind(value) for key, value in record.items()}
        if columns is None or kinds != last_kinds:
            chosen = Columns.choose("the records", kinds, options, keep)
            if columns and chosen != columns:
                raise DataError(
                    f"{label} has lists in {name_some(chosen.names)}, but those before it have "
                    f"them in {name_some(columns.names)}. Give every record the same."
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
        return as_ids(values, f"{name!r} in {label.lower()}").copy()
    row = np.atleast_1d(np.asarray(values)).copy()
    if row.ndim != 1 or row.dtype.kind not in "biuf":
        raise DataError(f"{name!r} in {label.lower()} is not a list of numbers.")
    return row if len(row) else np.empty(0, np.uint8)


def _batch(documents: Documents, kept: dict[str, list[Any]]) -> Batch:
    """Give each document the values of the row that it came from."""
    if documents.per_row is not None:
        owners = np.repeat(np.arange(len(documents.per_row)), documents.per_row)
        kept = {name: [values[row] for row in owners] for name, values in kept.items()}
    return documents, kept
