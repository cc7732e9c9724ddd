"""Tells whether a job's input is what it was. In doubt it has changed."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np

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
        else:
            can_read = source.can_slice or (
                reads_streams and not isinstance(source.records, Iterator)
            )
            if not (can_read and _add(source.records, digest.update)):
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


def _add(records: Any, add: Callable[[Any], None]) -> bool:
    if not is_dataset(records) or records.format["type"] == "custom":
        try:
            for record in records:
                add(json.dumps(record, default=_as_json).encode())
        except (TypeError, ValueError):
            return False
        return True
    # A Dataset's own fingerprint is of the steps that made it, which may give another result.
    add(repr(records.features).encode())
    for table in records.with_format("arrow").iter(10_000):
        for batch in table.combine_chunks().to_batches():
            add(batch.serialize())
    return True


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes | date | Decimal):
        return repr(value)
    raise TypeError
