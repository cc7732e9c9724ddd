"""Records: the items of any indexed dataset, in a pipeline's order.

They lie in no corpus, so there is nothing to plan or fetch: they make their own batches.
"""

import copy
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streamtok.batch import is_tensor, map_leaves
from streamtok.corpus import Corpus
from streamtok.errors import DataError
from streamtok.limits import checked_int
from streamtok.order import Indices
from streamtok.rows.base import Rows
from streamtok.rows.collate import IGNORED_LABEL, Collate, stack
from streamtok.rows.layout import Layout
from streamtok.rows.spans import Spans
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
    _check_indexed(dataset)
    if collate is not None and not callable(collate):
        raise TypeError(f"collate must be a function of a list of items, not {collate!r}.")
    workers = checked_int("workers", workers, 0, 1024)
    if fingerprint is None:
        fingerprint = _sampled_checksum(dataset)
    elif not isinstance(fingerprint, str):
        raise TypeError(f"fingerprint must be a string, not {fingerprint!r}.")
    elif len(fingerprint) > 100:
        raise ValueError("fingerprint goes in every checkpoint, and is limited to 100 characters.")
    return Records(dataset, range(len(dataset)), collate or stack, workers, fingerprint)


def _check_indexed(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, Corpus | Rows | str | bytes):
        raise TypeError(
            f"records takes a dataset of items, not {kind}. For tokens, use "
            "st.windows(st.open_corpus(...), seq_len)."
        )
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"records needs __len__ and __getitem__ to shuffle and resume exactly, and a {kind} "
            "lacks them. Load a streamed dataset in full, or store its tokens with st.write."
        )
    if isinstance(dataset, Mapping) and len(dataset) and 0 not in dataset:
        raise TypeError(
            f"records reads items 0, 1, 2, ..., but this {kind} has keys such as "
            f"{next(iter(dataset))!r}. Pass one split of it."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Records(Rows):
    dataset: Any
    indices: range
    collate: Collate
    threads: int
    fingerprint: str | None

    def __repr__(self) -> str:
        return f"Records({len(self):,} items of a {type(self.dataset).__name__})"

    def __len__(self) -> int:
        return len(self.indices)

    def _slice(self, start: int, stop: int) -> Rows:
        return replace(self, indices=self.indices[start:stop])

    @property
    def corpora(self) -> Sequence[Corpus]:
        return ()

    @property
    def max_row_tokens(self) -> int:
        return 0

    @property
    def block_rows(self) -> int:
        return 1

    @property
    def layout(self) -> Layout:
        raise TypeError("Records are not rows of tokens.")

    async def spans(self, session: Session, rows: Indices) -> Spans:
        nothing = np.empty(0, np.int64)
        return Spans(np.zeros(len(rows) + 1, np.int64), nothing, nothing, nothing)

    def batch(self, rows: Indices, pad_to: int | None) -> Any:
        """Read and collate some items."""
        return _Unread(self, (rows + self.indices.start).tolist(), pad_to).read()

    def identity(self) -> dict[str, Any]:
        return {
            "rows": "records",
            "items": [self.indices.start, self.indices.stop],
            "fingerprint": self.fingerprint,
        }


@dataclass(frozen=True)
class _Unread:
    """A batch whose items are read by whichever thread expands it."""

    records: Records
    indices: list[int]
    pad_to: int | None

    def read(self) -> Any:
        # Collate functions need an item to learn the fields from, even if this rank has none.
        indices = self.indices or [self.records.indices.start]
        items = _read_items(self.records.dataset, indices)
        try:
            return self._collated(items)
        except Exception as error:
            error.add_note(f"While collating the dataset's items {_listed(indices)}.")
            raise

    def _collated(self, items: list[Any]) -> Any:
        def collate_with_copies(count: int) -> Any:
            # Shallow copies, as some collate functions pop keys from their items.
            return self.records.collate([*items, *(copy.copy(spare) for _ in range(count))])

        if self.pad_to is None and self.indices:
            return self.records.collate(items)
        spare = copy.copy(items[-1])
        if self.pad_to is None:
            return _emptied(self.records.collate([copy.copy(spare)]), collate_with_copies(1))
        batch = collate_with_copies(self.pad_to - len(items))
        # The default collate makes lists only of fields, and of things that are not numbers.
        is_custom = self.records.collate is not stack
        return _with_filler_marked(batch, len(self.indices), self.pad_to, lists_hold_rows=is_custom)


def _read_items(dataset: Any, indices: list[int]) -> list[Any]:
    reading = indices
    try:
        # Looked up on the class, or a wrapper that forwards attributes would be bypassed.
        if getattr(type(dataset), "__getitems__", None):
            return dataset.__getitems__(indices)
        items = []
        for index in indices:
            reading = [index]
            items.append(dataset[index])
        return items
    except Exception as error:
        error.add_note(f"While reading the dataset at {_listed(reading)}.")
        raise


def _listed(indices: list[int]) -> str:
    return np.array2string(np.array(indices), separator=", ", threshold=64, max_line_width=1000)


def _with_filler_marked(
    batch: Any, real_rows: int, num_rows: int, *, lists_hold_rows: bool
) -> dict[str, Any]:
    def mark(key: str, values: Any) -> Any:
        is_rows = lists_hold_rows and isinstance(values, list)
        if isinstance(values, Mapping | tuple | list) and not is_rows:
            return map_leaves(lambda leaf: mark(key, leaf) if _has_rows(leaf) else leaf, values)
        if not (is_rows or _has_rows(values)) or len(values) != num_rows:
            raise DataError(
                f'last_batch="pad" cannot mark its filler rows, since {key!r} does not have one '
                'entry per item. Use last_batch="keep" or "drop" with this collate function.'
            )
        if real_rows == num_rows:
            return values
        if is_rows:
            filled = partial(_filled, rows=..., filler=_FILLER_VALUES[key])
            return values[:real_rows] + map_leaves(filled, values[real_rows:])
        return _filled(values, slice(real_rows, None), _FILLER_VALUES[key])

    marked = dict(batch) if isinstance(batch, Mapping) else {"data": batch}
    marked.setdefault("loss_mask", np.ones(num_rows, np.bool_))
    return marked | {key: mark(key, marked[key]) for key in _FILLER_VALUES if key in marked}


def _has_rows(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 0


def _filled(values: Any, rows: Any, filler: int) -> Any:
    """Return a copy with `filler` in those rows, if it is of a type that can hold that."""
    if is_tensor(values):
        values, holds_negatives = values.clone(), values.is_signed()
    elif hasattr(values, "ndim"):
        values = np.array(values)
        holds_negatives = values.dtype.kind in "if"
    else:
        return type(values)(filler) if type(values) in (bool, int, float) else values
    if filler >= 0 or holds_negatives:
        values[rows] = filler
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
