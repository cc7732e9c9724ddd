"""Where a job's records come from, files or Python objects, and how they are shared out."""

import json
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np

from streamtok.batch import map_leaves
from streamtok.errors import DataError
from streamtok.prepare.tokenizing.inputs import Advance, Input, find_inputs, stored_split
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.readers import WHOLE, FileReader, Reading, Records
from streamtok.prepare.writer.documents import is_dataset
from streamtok.storage.listing import in_order

_FIRST_RECORDS = 64
_DATASET_ROWS = 256


@dataclass
class Given:
    """Records that the caller holds."""

    records: Any
    split: str | None = None
    is_read_once: bool = False
    _begun: Iterator[Any] | None = None
    _head_hash: int | None = None

    @property
    def can_slice(self) -> bool:
        return isinstance(self.records, Sequence) or is_dataset(self.records)

    @property
    def size(self) -> int:
        """In records, or 0 if it is not known."""
        return len(self.records) if self.can_slice else 0

    def peek(self) -> list[Any]:
        """The next reading goes on from here, as a stream may wrap what cannot start again."""
        rest = self._begun or iter(self.records)
        head = [*map(_copied, islice(rest, _FIRST_RECORDS))]
        head_hash = hash(json.dumps(head, skipkeys=True, default=lambda other: None))
        if self._head_hash not in (None, head_hash):
            raise DataError("The stream began differently when read again. Pass iter(source).")
        self._begun, self._head_hash = chain(head, rest), head_hash
        return head

    def __iter__(self) -> Iterator[Any]:
        if not self.can_slice:
            self.peek()
        begun, self._begun = self._begun, None
        return begun or iter(self.records)


Source: TypeAlias = Input | Given


class Spooled:
    """An iterator's records in a file that has no name, to be read as often as needed."""

    def __init__(self, records: Iterable[Any]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for record in records:
            pickle.dump(_copied(record), self._file)  # Not every mapping pickles.
            self._count += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


class GivenReader:
    unit, num_before = "record", 0

    def __init__(self, source: Given, share: range, reading: Reading) -> None:
        self.source, self._share, self._reading = source, share, reading
        self.name = f"The {source.split} records" if source.split else "The source"

    def records(self, advance: Advance) -> Records:
        records, start, stop = self.source.records, self._share.start, self._share.stop
        if is_dataset(records):
            table = records.select(range(len(records))[start:stop])
            if table.format["type"] != "custom":
                table = table.with_format(None, self._reading.columns_among(table.column_names))
            records = chain.from_iterable(map(_rows, table.iter(_DATASET_ROWS)))
        else:
            records = islice(self.source, start, stop)
        for number, record in enumerate(records, start + 1):
            if number % _DATASET_ROWS == 0:
                advance(_DATASET_ROWS)
            yield number, dict(record) if isinstance(record, Mapping) else record


Readers: TypeAlias = Iterator[FileReader | GivenReader]


def find_sources(
    source: Any, options: Options, storage_options: Mapping[str, Any] | None
) -> tuple[Sequence[Source], dict[str, str]]:
    """Return what to read, and the files that are not read with the reason for each."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    # A plain dict or a data frame would give its headings as texts.
    splits = source.values() if isinstance(source, Mapping) else []
    is_table = hasattr(source, "columns") or not all(map(_is_from_datasets, splits))
    if is_table or isinstance(source, bytes) or not isinstance(source, Iterable):
        raise TypeError(f"source must be paths, records or a Dataset, not {type(source).__name__}.")
    # Any other iterable may be a generator in a wrapper, such as tqdm, and so is read only once.
    if is_read_once := not (isinstance(source, Sequence | Mapping) or _is_from_datasets(source)):
        head = (source := Given(source)).peek()
        if head and all(isinstance(text, str) and os.path.isfile(text) for text in head):
            raise ValueError("These strings would be stored as texts. To read files, pass a list.")
        if head and isinstance(head[0], os.PathLike):
            source = in_order(source)
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        if any(len(path) > 4096 or "\n" in path for path in map(os.fspath, source)):
            raise ValueError("A list of strings names files. For texts, pass iter(texts).")
        return find_inputs([*source], options, storage_options)
    if options.splits:
        raise ValueError("splits= names files, but the source is records. Pass a DatasetDict.")
    if isinstance(source, Mapping):
        return [Given(records, stored_split(name)) for name, records in source.items()], {}
    if is_read_once and options.is_shared:
        # Only its records can tell a rank whether what another has stored is what it was given.
        return [Given(Spooled(source))], {}
    return [Given(source, is_read_once=is_read_once)], {}


def _is_from_datasets(records: Any) -> bool:
    """A `Dataset`, or an `IterableDataset`, which can be read again though not sliced."""
    return hasattr(records, "features")


def _copied(record: Any) -> Any:
    """A generator may fill the same objects again."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, record)


def first_records(sources: Sequence[Source], reading: Reading) -> list[Any]:
    for reader in readers_of(sources, reading, 0, 1):
        if isinstance(reader.source, Input) and reader.source.format == "text":
            break
        if isinstance(reader.source, Given) and not reader.source.can_slice:
            head = reader.source.peek()
        else:
            head = [record for _, record in islice(reader.records(lambda _: None), _FIRST_RECORDS)]
        if head:
            return head
    return []


def readers_of(sources: Sequence[Source], reading: Reading, part: int, parts: int) -> Readers:
    """Yield a reader for each of a part's ranges. Parts in order give the sources in order."""
    sizes = [max(1, source.size) for source in sources]
    start, stop = (sum(sizes) * each // parts for each in (part, part + 1))
    for source, size in zip(sources, sizes, strict=True):
        share = WHOLE if parts == 1 else range(max(start, 0), min(stop, size))
        reader: Any = FileReader if isinstance(source, Input) else GivenReader
        if share:
            yield reader(source, share, reading)
        start, stop = start - size, stop - size


def _rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
