"""Where a job's records come from, files or Python objects, and how they are shared out."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeAlias

from streamtok.prepare.tokenizing.inputs import Input, find_inputs, stored_split
from streamtok.prepare.tokenizing.options import Options
from streamtok.prepare.tokenizing.readers import WHOLE, FileReader
from streamtok.prepare.tokenizing.records import Reading, Records

_FIRST_RECORDS = 64
_DATASET_ROWS = 256


@dataclass(frozen=True)
class Given:
    """Records that the caller holds."""

    records: Iterable[Any]
    split: str | None = None

    @property
    def can_slice(self) -> bool:
        return isinstance(self.records, Sequence) or is_dataset(self.records)


Source: TypeAlias = Input | Given


class GivenReader:
    unit = "record"

    def __init__(self, source: Given, share: range, reading: Reading) -> None:
        self._source, self._share, self._reading = source, share, reading
        self.name = f"The {source.split} records" if source.split else "The source"

    def records(self, advance: Callable[[float], None]) -> Records:
        records: Any = self._source.records
        start, stop = self._share.start, self._share.stop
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

    def place(self, number: int) -> int:
        return number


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
        head = [*islice(source, 1)]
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
    return [Given(source)], {}


def peek(sources: Sequence[Source], reading: Reading) -> tuple[Sequence[Source], list[Any]]:
    """Return the sources, as good as unread, and the first few records."""
    first = sources[0]
    if isinstance(first, Given) and isinstance(first.records, Iterator):
        head = [*islice(first.records, _FIRST_RECORDS)]
        return [replace(first, records=chain(head, first.records)), *sources[1:]], head
    for source in sources:
        if isinstance(source, Input) and source.format == "text":
            break
        records = reader_of(source, WHOLE, reading).records(lambda amount: None)
        if head := [record for _, record in islice(records, _FIRST_RECORDS)]:
            return sources, head
    return sources, []


def size_of(source: Source) -> int:
    """In bytes for a file, in records otherwise, and 0 if it is not known."""
    if isinstance(source, Input):
        return source.file.size
    return len(source.records) if source.can_slice else 0  # type: ignore[arg-type]


def shares(sources: Sequence[Source], number: int, num_parts: int) -> list[tuple[Source, range]]:
    """Return a part's ranges of the sources. Parts in order give the sources in order."""
    if num_parts == 1:
        return [(source, WHOLE) for source in sources]
    sizes = [max(1, size_of(source)) for source in sources]
    start, stop = (sum(sizes) * each // num_parts for each in (number, number + 1))
    found: list[tuple[Source, range]] = []
    for source, size in zip(sources, sizes, strict=True):
        if share := range(max(start, 0), min(stop, size)):
            found.append((source, share))
        start, stop = start - size, stop - size
    return found


def is_dataset(records: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(records, datasets.Dataset)


def _rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
