"""Where a job's records come from, files or Python objects, and how they are shared out."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

from streamtok.prepare.tokenizing.inputs import Input, find_inputs, stored_split
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.readers import WHOLE, FileReader, Reading, Records
from streamtok.prepare.writer.documents import is_dataset

_FIRST_RECORDS = 64
_DATASET_ROWS = 256


@dataclass(frozen=True)
class Given:
    """Records that the caller holds."""

    records: Any
    split: str | None = None
    head: list[Any] | None = None
    """The first few, if they can be read only once."""

    @property
    def can_slice(self) -> bool:
        return isinstance(self.records, Sequence) or is_dataset(self.records)

    @property
    def size(self) -> int:
        """In records, or 0 if it is not known."""
        return len(self.records) if self.can_slice else 0


Source: TypeAlias = Input | Given


class Spooled:
    """An iterator's records in a file that has no name, to be read as often as needed."""

    def __init__(self, records: Iterable[Any]) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for record in records:
            pickle.dump(record, self._file)
            self._count += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


class GivenReader:
    unit, num_before = "record", 0

    def __init__(self, source: Given, share: range, reading: Reading) -> None:
        self._source, self._share, self._reading = source, share, reading
        self.name = f"The {source.split} records" if source.split else "The source"

    def records(self, advance: Callable[[float], None]) -> Records:
        records, start, stop = self._source.records, self._share.start, self._share.stop
        if is_dataset(records):
            table = records.select(range(len(records))[start:stop])
            if table.format["type"] != "custom":
                table = table.with_format(None, self._reading.columns_among(table.column_names))
            records = chain.from_iterable(map(_rows, table.iter(_DATASET_ROWS)))
        else:
            records = islice(records, start, stop)
        for number, record in enumerate(records, start + 1):
            if number % _DATASET_ROWS == 0:
                advance(_DATASET_ROWS)
            yield number, dict(record) if isinstance(record, Mapping) else record


def reader_of(source: Source, share: range, reading: Reading) -> FileReader | GivenReader:
    if isinstance(source, Input):
        return FileReader(source, share, reading)
    return GivenReader(source, share, reading)


def find_sources(
    source: Any, options: Options, storage_options: Mapping[str, Any] | None
) -> tuple[Sequence[Source], dict[str, str]]:
    """Return what to read, and the files that are not read with the reason for each."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    # A plain dict or a data frame would give its headings as texts.
    splits = source.values() if isinstance(source, Mapping) else []
    is_table = hasattr(source, "columns") or not all(hasattr(each, "features") for each in splits)
    if is_table or isinstance(source, bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"source must be paths, dicts, a Dataset or a DatasetDict, not {type(source).__name__}."
        )
    if isinstance(source, Iterator):
        # Copied, because a generator may fill the same dict again.
        source = (dict(record) if isinstance(record, Mapping) else record for record in source)
        head = [*islice(source, _FIRST_RECORDS)]
        source = chain(head, source)
        source = [*source] if head and isinstance(head[0], os.PathLike) else source
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        if any(len(path) > 4096 or "\n" in path for path in map(os.fspath, source)):
            raise ValueError("A list of strings names files. For texts, pass iter(texts).")
        return find_inputs([*source], options, storage_options)
    if options.splits:
        raise ValueError("splits= names files, but the source is records. Pass a DatasetDict.")
    if isinstance(source, Mapping):
        return [Given(records, stored_split(name)) for name, records in source.items()], {}
    if not isinstance(source, Iterator):
        return [Given(source)], {}
    # Only its records can tell a rank whether what another has stored is what it was given.
    return [Given(Spooled(source)) if options.is_shared else Given(source, head=head)], {}


def first_records(sources: Sequence[Source], reading: Reading) -> list[Any]:
    for source in sources:
        if isinstance(source, Input) and source.format == "text":
            break
        if isinstance(source, Given) and source.head is not None:
            return source.head
        records = reader_of(source, WHOLE, reading).records(lambda amount: None)
        if head := [record for _, record in islice(records, _FIRST_RECORDS)]:
            return head
    return []


def shares(sources: Sequence[Source], number: int, num_parts: int) -> list[tuple[Source, range]]:
    """Return a part's ranges of the sources. Parts in order give the sources in order."""
    if num_parts == 1:
        return [(source, WHOLE) for source in sources]
    sizes = [max(1, source.size) for source in sources]
    start, stop = (sum(sizes) * each // num_parts for each in (number, number + 1))
    found: list[tuple[Source, range]] = []
    for source, size in zip(sources, sizes, strict=True):
        if share := range(max(start, 0), min(stop, size)):
            found.append((source, share))
        start, stop = start - size, stop - size
    return found


def _rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
