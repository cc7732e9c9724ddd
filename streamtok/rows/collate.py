"""Collating: a list of items becomes one batch, with its rows first."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from streamtok.batch import is_tensor
from streamtok.errors import DataError
from streamtok.limits import MAX_POSITION, MAX_SEQ_LEN, checked_int

Collate: TypeAlias = Callable[[list[Any]], Any]

IGNORED_LABEL = -100
"""The label that `torch.nn.functional.cross_entropy` leaves out."""


def stack(items: Sequence[Any], name: str = "item") -> Any:
    """Stack numbers and arrays, field by field. Anything else, such as text, becomes a list.

    >>> stack([{"x": [1, 2], "y": (0.5, "a")}, {"x": [3, 4], "y": (1.5, "b")}])
    {'x': array([[1, 2],
           [3, 4]]), 'y': (array([0.5, 1.5]), ['a', 'b'])}
    """
    first = items[0]
    if isinstance(first, Mapping):
        fields = _fields(items, name).items()
        return {key: stack(values, f"{name}[{key!r}]") for key, values in fields}
    if is_record(first):
        columns = enumerate(zip(*items, strict=True))
        stacked = [stack(values, f"{name}[{index}]") for index, values in columns]
        return first._make(stacked) if hasattr(first, "_make") else type(first)(stacked)
    arrays = _numbers(items)
    if arrays is None:
        # An empty list may as well be an empty list of strings.
        if any((alone := _numbers([item])) and 0 not in alone[0].shape for item in items):
            raise DataError(f"{name} holds numbers in only some items. Filter out the others.")
        return list(items)
    if len(shapes := {tuple(array.shape) for array in arrays}) > 1:
        raise DataError(
            f"{name} has the shapes {min(shapes)} and {max(shapes)} in one batch, which cannot "
            "be stacked. Pass collate=st.pad_collate(pad_id), or a function of your own."
        )
    # Tensors stay tensors, since NumPy has no bfloat16.
    return sys.modules["torch"].stack(arrays) if all(map(is_tensor, arrays)) else np.array(arrays)


def pad_collate(pad_id: int, *, multiple_of: int = 1, key: str = "input_ids") -> Collate:
    """Make a collate function for `records` whose items are sequences of different lengths.

    Items are token sequences, or dicts with one under `key`. Each sequence of numbers is padded on
    the right to the longest in its field: the tokens with `pad_id`, `labels` with -100 and others
    with 0. The batch gains `attention_mask`, true on real tokens, and `position_ids`, unless the
    items bring their own. Both come from lengths, so `pad_id` may also be a real token.

    Args:
        pad_id: The token to fill up with.
        multiple_of: Round the padded length up to a multiple of this.
        key: The field that holds the tokens.

    Examples:
        >>> batch = pad_collate(9)([[5, 6, 7], [8]])
        >>> batch["input_ids"].tolist(), batch["position_ids"].tolist()
        ([[5, 6, 7], [8, 9, 9]], [[0, 1, 2], [0, 0, 0]])
    """
    return partial(
        _pad_and_stack,
        pad_id=checked_int("pad_id", pad_id, 0, MAX_POSITION),
        multiple_of=checked_int("multiple_of", multiple_of, 1, MAX_SEQ_LEN),
        key=key,
    )


def _pad_and_stack(items: list[Any], *, pad_id: int, multiple_of: int, key: str) -> dict[str, Any]:
    fields = _fields(items, "item") if isinstance(items[0], Mapping) else {key: items}
    if isinstance(items[0], tuple) and any(hasattr(field, "__len__") for field in items[0]):
        fields = {}  # There is no telling which of its fields holds the tokens.
    batch, is_real = {}, {}
    for field, values in fields.items():
        arrays = _numbers(values)
        if arrays is None or any(array.ndim == 0 for array in arrays):
            batch[field] = stack(values, f"item[{field!r}]")
        elif len({array.shape[1:] for array in arrays if len(array)}) > 1:
            raise DataError(f"pad_collate pads only the first axis, and {field!r} varies in more.")
        else:
            fill = pad_id if field == key else IGNORED_LABEL if field == "labels" else 0
            batch[field], is_real[field] = _padded(arrays, fill, multiple_of)
    if key not in is_real:
        raise DataError(f"pad_collate takes token sequences, or dicts with one under key={key!r}.")
    positions = np.arange(batch[key].shape[1]) * is_real[key]
    return batch | {"attention_mask": is_real[key], "position_ids": positions} | batch


def _padded(arrays: list[Any], fill: int, multiple_of: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays as the rows of one, and where that is not padding."""
    lengths = np.array([len(array) for array in arrays])
    is_real = np.arange(-(-lengths.max() // multiple_of) * multiple_of) < lengths[:, None]
    # An empty list has no dtype or inner shape of its own.
    values = np.concatenate([array for array in arrays if len(array)] or [np.empty(0, np.int64)])
    # int64 is what embeddings and losses take, and what any `fill` fits.
    dtype = np.int64 if values.dtype.kind in "iu" else values.dtype
    padded = np.full((*is_real.shape, *values.shape[1:]), fill, dtype)
    padded[is_real] = values
    return padded, is_real


def _fields(items: Sequence[Any], name: str) -> dict[Any, list[Any]]:
    keys = items[0].keys()
    for item in items:
        if not isinstance(item, Mapping) or item.keys() != keys:
            found = list(item) if isinstance(item, Mapping) else "none"
            raise DataError(f"Every {name} must have the same keys, not {list(keys)} and {found}.")
    return {key: [item[key] for item in items] for key in keys}


def is_record(item: Any) -> bool:
    """A tuple holds fields. So does a list of arrays, while a list of numbers is one value."""
    if isinstance(item, list):
        return bool(item) and (isinstance(item[0], np.ndarray) or is_tensor(item[0]))
    return isinstance(item, tuple)


def _numbers(values: Sequence[Any]) -> list[Any] | None:
    """Return each value as an array or tensor of numbers, or None if any is something else."""
    if any(isinstance(value, str | bytes | Mapping) for value in values):
        return None
    try:
        arrays = [value if is_tensor(value) else np.asarray(value) for value in values]
    except ValueError:  # Ragged inside.
        return None
    are_numbers = all(is_tensor(array) or array.dtype.kind in "biufc" for array in arrays)
    return arrays if are_numbers else None
