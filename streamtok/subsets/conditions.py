"""Filters that are data and not code: `[("score", ">=", 0.5), ("lang", "in", ["en", "no"])]`."""

import difflib
import math
import operator
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError, name_some
from streamtok.space.columns import column_dtype, column_names
from streamtok.space.tokens import TokenSpace

Comparison: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
Condition: TypeAlias = tuple[str, Comparison, tuple[Any, ...]]


def conditions_in(corpus: TokenSpace, keep: Any) -> list[Condition]:
    """Return what `keep` says, in the columns' own types, if it is a list of conditions."""
    first = keep[0] if isinstance(keep, list | tuple) and keep else None
    if not (isinstance(first, list | tuple) and len(first) == 3 and isinstance(first[0], str)):
        return []
    names, conditions = [*column_names(corpus), "length"], []
    for column, comparison, value in keep:
        if column not in names:
            near = difflib.get_close_matches(column, names, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else "Store it with keep=."
            raise DataError(f"There is no column {column!r}, only {name_some(names, 20)}. {advice}")
        is_number = column == "length" or not column_dtype(corpus, column).hasobject
        is_listed = isinstance(value, list | tuple)
        try:
            if comparison not in get_args(Comparison) or is_listed != comparison.endswith("in"):
                raise ValueError("'in' and 'not in' take a list; ==, !=, <, <=, > and >= one value")
            values = value if is_listed else [value]
            wanted = tuple(map(_number, values) if is_number else values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot tell if {column} {comparison} {value!r}: {error}.") from None
        conditions.append((column, comparison, wanted))
    return conditions


def meet(conditions: list[Condition], chunk: dict[str, NDArray[Any]]) -> NDArray[np.bool_]:
    """Judge documents, as a function given to `select` would. A missing value is in no order."""
    kept = np.ones(len(chunk["length"]), bool)
    for column, comparison, wanted in conditions:
        values = chunk[column]
        if values.dtype == object and not {list, dict}.isdisjoint(map(type, values)):
            raise DataError(f"The column {column!r} holds lists or objects. Select by a function.")
        if compare := _ORDERINGS.get(comparison):
            kept &= np.not_equal(values, None)  # type: ignore[call-overload]
            kept[kept] = compare(values[kept], wanted[0])
        else:
            kept &= _is_among(values, wanted) == (comparison in ("==", "in"))
    return kept


def _is_among(values: NDArray[Any], wanted: tuple[Any, ...]) -> NDArray[np.bool_]:
    if values.dtype != object:
        return np.isin(values, wanted) | (np.isnan(values) & any(map(math.isnan, wanted)))
    # As text, since a recipe cannot say whether its 7 is a number, and such a column may hold both.
    texts = set(map(str, wanted))
    return np.fromiter((str(value) in texts for value in values), bool, len(values))


def _number(value: Any) -> float:
    if value is None:
        return np.nan  # As a column of numbers holds a missing one.
    is_whole = str(value).lstrip("-").isdecimal()  # A float would round a long id.
    return int(value) if is_whole else float(value)
