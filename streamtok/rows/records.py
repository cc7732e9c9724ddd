"""Records: the items of any indexed dataset, in a pipeline's order, collated into batches.

They lie in no corpus, so there is nothing to plan or fetch: they make their own batches.
"""

import copy
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.batch import is_tensor
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import MAX_POSITION, MAX_SEQ_LEN, checked_int
from streamtok.order import Indices
from streamtok.rows.base import Rows
from streamtok.rows.layout import Spans
from streamtok.storage import Session

Collate: TypeAlias = Callable[[list[Any]], Any]

IGNORED_LABEL = -100
"""The label that `torch.nn.functional.cross_entropy` leaves out."""
_FILLER_VALUES = {"loss_mask": 0, "attention_mask": 0, "segment_ids": 0, "labels": IGNORED_LABEL}
_SAMPLED_ITEMS = 16
_SAMPLED_VALUES = 256


def records(
    dataset: Any,
    *,
    collate: Collate | None = None,
    workers: int = 1,
    fingerprint: str | None = None,
) -> Rows:
    """View an indexed dataset as rows: a list, an array, a torch or Hugging Face dataset.

    Args:
        dataset: Any object with `__len__` and `__getitem__`. If it has torch's `__getitems__`,
            that is asked for a batch at a time.
        collate: Joins a list of items into a batch. The default stacks numbers and arrays inside
            dicts and tuples. `pad_collate` is for sequences of different lengths.
        workers: How many threads read at once, a batch each. With 0 nothing is read ahead, and
            each batch is read as the loop asks for it.
        fingerprint: A name for this version of the data, which a checkpoint must match. By default
            a checksum of a few items, if they can be read without running your code.
    """
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    has_other_keys = isinstance(dataset, Mapping) and 0 not in dataset
    if not is_indexed or has_other_keys or isinstance(dataset, Corpus | Rows | str | bytes):
        raise TypeError(
            f"records takes a dataset with a length and items 0, 1, 2, ..., not {type(dataset)}. "
            "Pass one split of it, and load a streamed one in full. For a corpus, use st.windows."
        )
    workers = checked_int("workers", workers, 0, 1024)
    if fingerprint is None:
        fingerprint = _sampled_checksum(dataset)
    elif not isinstance(fingerprint, str) or len(fingerprint) > 100:
        raise TypeError(f"fingerprint must be a string of up to 100 characters: {fingerprint!r}.")
    return Records(dataset, range(len(dataset)), collate or stack, workers, fingerprint)


class Records(Rows):
    corpora = ()
    max_row_tokens = mean_row_tokens = 0
    block_rows = 1

    def __init__(
        self, dataset: Any, indices: range, collate: Collate, threads: int, fingerprint: str | None
    ) -> None:
        self.dataset, self.indices, self.num_rows = dataset, indices, len(indices)
        self.collate, self.threads, self.fingerprint = collate, threads, fingerprint

    def _slice(self, start: int, stop: int) -> Rows:
        indices = self.indices[start:stop]
        return Records(self.dataset, indices, self.collate, self.threads, self.fingerprint)

    async def spans(self, session: Session, rows: Indices) -> Spans:
        nothing = np.empty(0, np.int64)
        return Spans(np.zeros(len(rows) + 1, np.int64), nothing, nothing, nothing)

    def identity(self) -> dict[str, Any]:
        items = [self.indices.start, self.indices.stop]
        return {"rows": "records", "items": items, "fingerprint": self.fingerprint}

    def batch(self, rows: Indices, pad_to: int | None) -> Any:
        """Read and collate some items."""
        # Collate functions need an item to learn the fields from, even if this rank has none.
        indices = (rows + self.indices.start).tolist() or [self.indices.start]
        asked = indices
        try:
            # Looked up on the class, or a wrapper that forwards attributes would be bypassed.
            if getattr(type(self.dataset), "__getitems__", None):
                items = self.dataset.__getitems__(indices)
            else:
                items = []
                for index in indices:
                    asked = [index]
                    items.append(self.dataset[index])
                asked = indices
            return self._collated(items, len(rows), pad_to)
        except Exception as error:
            error.add_note(f"While reading the dataset at {np.array(asked)}, or collating that.")
            raise

    def _collated(self, items: list[Any], real_rows: int, pad_to: int | None) -> Any:
        def copies(count: int) -> list[Any]:
            # Shallow copies, as some collate functions pop keys from their items.
            return [copy.copy(items[-1]) for _ in range(count)]

        if pad_to is not None:
            batch = self.collate([*items, *copies(pad_to - len(items))])
            return _with_filler_marked(batch, real_rows, pad_to)
        if real_rows == 0:
            return _emptied(self.collate(copies(1)), self.collate(copies(2)))
        return self.collate(items)


def _with_filler_marked(batch: Any, real_rows: int, num_rows: int) -> dict[str, Any]:
    marked = dict(batch) if isinstance(batch, Mapping) else {"data": batch}
    marked.setdefault("loss_mask", np.ones(num_rows, np.bool_))
    for key in _FILLER_VALUES.keys() & marked.keys():
        values: Any = marked[key]
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            continue  # Labels that are text are in no loss.
        if getattr(values, "shape", ())[:1] != (num_rows,):
            raise DataError(
                f'last_batch="pad" cannot mark its filler rows, since {key!r} is not an array with '
                'a row for each item. Make it one, rename it, or use last_batch="keep" or "drop".'
            )
        if real_rows < num_rows:
            marked[key] = values.clone() if is_tensor(values) else np.array(values)
            values, filler = marked[key], _FILLER_VALUES[key]
            holds_negatives = values.is_signed() if is_tensor(values) else values.dtype.kind in "if"
            if filler >= 0 or holds_negatives:
                values[real_rows:] = filler
    return marked


def _emptied(one: Any, two: Any) -> Any:
    """Given batches of one item and of two, return that of none: cut whatever grew.

    >>> _emptied({"x": np.ones((1, 3)), "y": ["a"]}, {"x": np.ones((2, 3)), "y": ["a", "a"]})
    {'x': array([], shape=(0, 3), dtype=float64), 'y': []}
    """
    if isinstance(one, Mapping):
        return {key: _emptied(one[key], two[key]) for key in one}
    if isinstance(one, tuple | list):
        fields = list(map(_emptied, one, two)) if len(one) == len(two) else []
        return one._make(fields) if hasattr(one, "_make") else type(one)(fields)
    if getattr(one, "ndim", 0):
        grew = [was != now for was, now in zip(one.shape, two.shape, strict=True)]
        return one[tuple(slice(0 if axis_grew else None) for axis_grew in grew)]
    if one == two:
        return one
    raise DataError(
        f'last_batch="keep" leaves this rank an empty batch, and there is no telling what the '
        f'collate function\'s {type(one).__name__} would be in one. Use last_batch="drop".'
    )


def _sampled_checksum(dataset: Any) -> str | None:
    """Checksum a few stored items. Computed ones may be random, slow or failing, so are not."""
    last = len(dataset) - 1
    count = min(_SAMPLED_ITEMS, last + 1)
    stored = _stored(dataset, [nth * last // max(1, count - 1) for nth in range(count)])
    return None if stored is None else f"{zlib.crc32(ascii(_plain(stored)).encode()):08x}"


def _stored(dataset: Any, indices: list[int]) -> list[Any] | None:
    def is_exactly(module: str, name: str) -> bool:
        return type(dataset) is getattr(sys.modules.get(module), name, None)

    if is_exactly("datasets", "Dataset"):
        dataset = dataset.with_format(None)  # Without its transform.
    elif is_exactly("torch.utils.data", "Subset"):
        chosen = [int(dataset.indices[index]) for index in indices]
        return _stored(dataset.dataset, chosen) or chosen
    elif not (
        type(dataset) in (list, tuple, range, np.ndarray, np.memmap)
        or is_tensor(dataset)
        or is_exactly("torch.utils.data", "TensorDataset")
    ):
        return None
    return [dataset[index] for index in indices]


def _plain(value: Any) -> Any:
    """Reduce a value to what is the same in every process, whichever container holds it."""
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(field)) for key, field in value.items())
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return _plain((value[:_SAMPLED_VALUES] if value.ndim else value).tolist())
    if isinstance(value, tuple | list):
        return [_plain(field) for field in value[:_SAMPLED_VALUES]]
    return value if isinstance(value, int | float | str | bytes) else None


# Collating: a list of items becomes one batch, with its rows first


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
    if _is_record(first):
        columns = enumerate(zip(*items, strict=True))
        stacked = [stack(values, f"{name}[{index}]") for index, values in columns]
        return first._make(stacked) if hasattr(first, "_make") else type(first)(stacked)
    arrays = _numbers(items)
    if arrays is None:
        # An empty list may as well be an empty list of strings.
        if any((alone := _numbers([item])) and 0 not in alone[0].shape for item in items):
            other = next(item for item in items if _numbers([item]) is None)
            raise DataError(
                f"{name} holds numbers in some items and {type(other).__name__} values in others. "
                "Filter those out, or pass a collate of your own."
            )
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
    batch, lengths = {}, None
    for field, values in fields.items():
        name = f"item[{field!r}]"
        arrays = _numbers(values)
        if arrays is None or any(array.ndim == 0 for array in arrays):
            batch[field] = stack(values, name)
            continue
        fill = pad_id if field == key else IGNORED_LABEL if field == "labels" else 0
        batch[field] = _padded([np.asarray(array) for array in arrays], fill, multiple_of, name)
        if field == key:
            lengths = np.array([len(array) for array in arrays])
    if lengths is None:
        raise DataError(
            f"pad_collate takes sequences of numbers, or dicts with one under {key!r}, and finds "
            f"none in these items. Name the field with key=, or pass a collate of your own."
        )
    columns = np.arange(batch[key].shape[1])
    is_real = columns < lengths[:, None]
    return batch | {"attention_mask": is_real, "position_ids": columns * is_real} | batch


def _padded(arrays: list[NDArray[Any]], fill: int, multiple_of: int, name: str) -> NDArray[Any]:
    # An empty list has no dtype or inner shape of its own.
    filled = [array for array in arrays if len(array)] or [np.empty(0, np.int64)]
    if len(inner_shapes := {array.shape[1:] for array in filled}) > 1:
        raise DataError(
            f"{name} varies in more than its length, and pad_collate pads only the first axis. "
            "Pass a collate of your own."
        )
    dtype = np.result_type(*{array.dtype for array in filled})
    if dtype.kind in "iu":  # What embeddings and losses take, and what any `fill` fits.
        dtype = np.dtype(np.int64)
    width = -(-max(map(len, arrays)) // multiple_of) * multiple_of
    padded = np.full((len(arrays), width, *inner_shapes.pop()), fill, dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array.reshape(len(array), *row.shape[1:])
    return padded


def _fields(items: Sequence[Any], name: str) -> dict[Any, list[Any]]:
    keys = items[0].keys()
    for item in items:
        if not isinstance(item, Mapping) or item.keys() != keys:
            found = list(item) if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise DataError(
                f"Every {name} must have the same keys, but one has {list(keys)} and another "
                f"{found}. Make them agree, or pass a collate of your own."
            )
    return {key: [item[key] for item in items] for key in keys}


def _is_record(item: Any) -> bool:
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
