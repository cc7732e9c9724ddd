"""Records: the items of any indexed dataset, in a pipeline's order, collated into batches.

They lie in no corpus, so there is nothing to plan or fetch: they make their own batches.
"""

import copy
import sys
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from streamtok.batch import is_tensor, map_leaves
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import checked_int
from streamtok.order import Indices
from streamtok.rows.base import Rows
from streamtok.rows.collate import IGNORED_LABEL, Collate, is_record, stack
from streamtok.rows.layout import Spans
from streamtok.storage import Session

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
        # Collate functions need an item to learn the fields from, even if this rank has none.
        indices = asked = (rows + self.indices.start).tolist() or [self.indices.start]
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

        if pad_to is None:
            if real_rows == 0:
                return _emptied(self.collate(copies(1)), self.collate(copies(2)))
            return self.collate(items)
        batch = self.collate([*items, *copies(pad_to - len(items))])
        batch = dict(batch) if isinstance(batch, Mapping) else {"data": batch}
        batch.setdefault("loss_mask", np.ones(pad_to, np.bool_))
        for key in _FILLER_VALUES.keys() & batch.keys():
            batch[key] = self._marked(key, range(real_rows, pad_to), batch[key])
        return batch

    def _marked(self, key: str, filler: range, values: Any, is_nested: bool = False) -> Any:
        """Return a batch's labels or mask with its last rows, the `filler`, out of the loss."""
        fill = partial(_filled, value=_FILLER_VALUES[key])
        if getattr(values, "shape", ())[:1] == (filler.stop,):
            return fill(values, rows=slice(filler.start, None)) if filler else values
        # The default collate makes a list of arrays only of fields. Others make one of items.
        lists_items = isinstance(values, list) and not (self.collate is stack and is_record(values))
        is_zipped = type(values) is tuple and not any(map(np.iterable, values))
        if (lists_items or is_zipped) and len(values) == filler.stop:
            return values[: filler.start] + map_leaves(fill, values[filler.start :])
        mark = partial(self._marked, key, filler, is_nested=True)
        if isinstance(values, Mapping):
            return {name: mark(field) for name, field in values.items()}
        if is_record(values) or (is_nested and isinstance(values, list)):
            return getattr(values, "_make", type(values))(map(mark, values))
        if is_nested and not getattr(values, "ndim", 0):
            return values
        raise DataError(
            f'last_batch="pad" cannot mark its filler rows, since {key!r} does not have one entry '
            'for each item. Use last_batch="keep" or "drop" with this collate function.'
        )


def _filled(values: Any, value: int, rows: Any = ...) -> Any:
    """Return a copy with `value` in those rows, if it is of a type that can hold that."""
    if not hasattr(values, "ndim"):
        return type(values)(value) if type(values) in (bool, int, float) else values
    values = values.clone() if is_tensor(values) else np.array(values)
    if value >= 0 or (values.is_signed() if is_tensor(values) else values.dtype.kind in "if"):
        values[rows] = value
    return values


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

    if is_exactly("torch.utils.data", "Subset"):
        chosen = [int(dataset.indices[index]) for index in indices]
        return _stored(dataset.dataset, chosen) or chosen
    is_plain = type(dataset) in (list, tuple, range, np.ndarray, np.memmap) or is_tensor(dataset)
    if is_exactly("datasets", "Dataset"):
        dataset = dataset.with_format(None)  # Without its transform.
    elif not (is_plain or is_exactly("torch.utils.data", "TensorDataset")):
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
