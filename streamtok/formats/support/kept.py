"""Fields that are kept with each document. A shard's file holds one JSON array a line.

The manifest says which kinds of value each array holds, so that a column has one NumPy type however
its documents were cut into shards.
"""

import datetime
import decimal
import json
import uuid
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamtok.formats.support.checksums import CheckedArray

_KINDS = {bool: "bool", int: "int", float: "float", type(None): "null", str: "text"}


def encode_values(values: Iterable[Any]) -> tuple[bytes, set[str]]:
    """Return some values as JSON with commas between them, and the kinds that they are of.

    >>> encode_values(np.array([1, 2]))
    (b'1,2', {'int'})
    """
    plain = _plain(values) if hasattr(values, "tolist") else [*values]
    if not set(map(type, plain)) <= _KINDS.keys():
        plain = json.loads(json.dumps(plain, default=_plain))
    kinds = {_KINDS.get(kind, "other") for kind in set(map(type, plain))}
    if "int" in kinds:
        whole = [value for value in plain if type(value) is int]
        widest = max(~min(whole), max(whole))
        if widest >= 1 << 63:
            kinds.add("other")
        if widest > 1 << 53:  # A float would round it.
            kinds.add("long")
    return json.dumps(plain, separators=(",", ":"))[1:-1].encode(), kinds


def dtype_of(kinds: Set[str]) -> np.dtype[Any]:
    """Return the type that holds such values exactly. Among numbers, a missing one is NaN."""
    if kinds == {"bool"}:
        return np.dtype(bool)
    if kinds <= {"int", "long"}:
        return np.dtype(np.int64)
    is_numeric = kinds <= {"int", "float", "null"} and kinds != {"null"}
    return np.dtype(np.float64 if is_numeric else object)


@dataclass(frozen=True, slots=True)
class KeptColumn:
    """One line of a shard's file of columns."""

    checksums: CheckedArray
    start: int
    stop: int
    kinds: frozenset[str]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "M":
        value = value.astype("datetime64[us]")  # Nanoseconds would become a number.
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):  # What pandas has for None.
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):  # Warehouses export ids as such, with no places.
        return int(value) if value.is_finite() and value.same_quantum(1) else float(value)
    if isinstance(value, uuid.UUID):
        return str(value)
    raise TypeError(f"it holds {type(value).__name__} values")
