"""Records: the items of any indexed dataset, in a pipeline's order.

They lie in no corpus, so there is nothing to plan or fetch: they make their own batches.
"""

import copy
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamtok.batch import is_tensor
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import checked_int
from streamtok.order import Indices
from streamtok.rows.base import Rows
from streamtok.rows.collate import IGNORED_LABEL, Collate, stack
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
