"""Tells whether a job's input is what it was. In doubt it has changed."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from streamtok.prepare.tokenizing.inputs import Input
from streamtok.prepare.tokenizing.sources import Source, is_dataset

MOST_HASHED_BYTES = 128 << 20
"""More than this in local files is known by their times, so that the answer comes at once."""


def digest_of(sources: Sequence[Source], *, reads_streams: bool) -> str | None:
    """Return None if nothing would show a change, as for a stream that is not to be read."""
    digest = hashlib.sha256()
    is_small = sum(s.file.size for s in sources if isinstance(s, Input)) <= MOST_HASHED_BYTES
    for source in sources:
        digest.update(repr(source.split).encode())
        if isinstance(source, Input):
            if not (source.file.store.is_local or source.file.version):
                return None
            digest.update(ascii(_stamp(source, is_small)).encode())
        elif source.can_slice or (reads_streams and not isinstance(source.records, Iterator)):
            try:
                _add(source.records, digest.update)
            except (pickle.PickleError, TypeError, ValueError, AttributeError):
                return None
        else:
            return None
    return digest.hexdigest()


def _stamp(source: Input, is_small: bool) -> object:
    file = source.file
    if not file.store.is_local:
        return file.size, file.version
    if is_small:
        with open(file.path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    status = os.stat(file.path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # No tool can set the last.


def _add(records: Any, add: Callable[[Any], None]) -> None:
    if is_dataset(records) and records.format["type"] != "custom":
        # A Dataset's own fingerprint is of the steps that made it, which may give another result.
        add(repr(records.features).encode())
        for table in records.with_format("arrow").iter(10_000):
            for batch in table.combine_chunks().to_batches():
                add(batch.serialize())
    else:
        pickler = pickle.Pickler(SimpleNamespace(write=add), protocol=4)
        pickler.fast = True  # Or equal values would differ by which of them are one object.
        for record in records:
            pickler.dump(record)
