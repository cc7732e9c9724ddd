"""Files that must be read through once: decoded into the cache, once per machine.

A decoded file is an entry of raw tokens, document ends and perhaps a mask.
"""

import json
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.cache import Entry, cached
from streamtok.concurrency import in_thread
from streamtok.errors import DataError, StorageError, StreamtokError, printable
from streamtok.formats.base import HEAD_BYTES, Probe, damaged
from streamtok.formats.shard import BYTE, CACHE, Array, InPlace, Shard
from streamtok.formats.support.checksums import CheckedArray
from streamtok.formats.support.columns import Documents
from streamtok.formats.support.identity import read_stamp
from streamtok.formats.support.indexes import StoredEnds
from streamtok.progress import progress
from streamtok.storage import File, Read, Session
from streamtok.storage.kept import kept_as

Decoder: TypeAlias = Callable[[IO[bytes]], Iterator[Documents]]
"""Runs in a thread, if the cache lacks the result or it is damaged. It must pickle."""

_LAYOUT_VERSION = 3
_FETCH_BYTES = 8 << 20


async def decoded(file: File, format: str, key: object, decode: Decoder, probe: Probe) -> Shard:
    """Open what `decode` yields. `key` is all that this depends on, other than the file."""
    # Without a version, even the query of a URL helps to tell files apart.
    place, options = file.url if file.version else file.path, probe.options
    async with probe.decoders:
        key = (_LAYOUT_VERSION, place, await read_stamp(file, probe.session), (format, key))
        build = partial(_build, file, decode)
        entry = await cached(options.cache_dir, "decoded", key, build, probe.session)
    facts = json.loads((await in_thread(partial(entry.read, "facts.json"))).tobytes())
    dtype, sums = np.dtype(facts["dtype"]), {part: str(crc) for part, crc in facts["crcs"].items()}
    num_tokens = entry.file("tokens").size // dtype.itemsize
    ends = _CachedArray(entry, "ends", np.dtype("<i8"))
    return Shard(
        url=file.url,
        format=format,
        dtype=dtype.newbyteorder("="),
        num_tokens=num_tokens,
        tokens=_CachedArray(entry, "tokens", dtype),
        mask=_CachedArray(entry, "mask", BYTE) if "mask" in sums else None,
        signature=facts["signature"],
        documents=StoredEnds(file, ends, entry.file("ends").size // 8, num_tokens),
        content_key=entry.folder.name,
        part_sums={part: sums[part] for part in sums if part != "ends" or options.document_index},
        as_before=facts["as_before"],
    )


@dataclass(frozen=True, eq=False)
class _CachedArray(Array):
    entry: Entry
    name: str
    dtype: np.dtype[Any]

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        def copy() -> None:
            size = self.dtype.itemsize
            data = self.entry.read(self.name, start * size, (start + len(out)) * size)
            out[:] = data.view(self.dtype)

        return [Read.computed(copy)]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        try:
            return await self._checked.in_place(session, start, stop)
        except StorageError:  # A file is gone or cut short. Copying from it builds it again.
            return None

    @cached_property
    def _checked(self) -> CheckedArray:
        sealed = self.entry.file(self.name)
        file = File(CACHE, sealed.path, sealed.stored_bytes, version="")
        return CheckedArray(file, self.dtype, sealed.size, file, sealed.size, sealed.key)


async def _build(file: File, decode: Decoder, session: Session, folder: Path) -> None:
    title = f"Reading {file.url} once, into the cache"
    is_local = file.store.is_local
    # Decoders block and seek, so they get a real file. Closing it stops them on cancellation.
    with progress(title, file.size if is_local else 2 * file.size) as advance, ExitStack() as stack:
        if is_local:
            # The session's read raises if the file is gone, or has changed since it was listed.
            await session.read(file, 0, min(1, file.size))
            source: IO[bytes] = stack.enter_context(open(file.path, "rb"))
        else:
            source = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            for start in range(0, file.size, _FETCH_BYTES):
                stop = min(file.size, start + _FETCH_BYTES)
                data = await session.read(kept_as(file, None), start, stop)  # The result is kept.
                advance(await in_thread(partial(source.write, data)))
            source.seek(0)
        await in_thread(partial(_write, file, _decode(file, decode, source, advance), folder))
    if is_local:  # Nor may it have changed meanwhile.
        await session.read(file, 0, min(1, file.size))


def _decode(
    file: File, decode: Decoder, source: IO[bytes], advance: Callable[[float], None]
) -> Iterator[Documents]:
    """Pass on what a decoder yields, and blame the file for whatever the decoder raises."""
    done = 0
    try:
        for documents in decode(source):
            advance(source.tell() - done)
            done = source.tell()
            yield documents
    except StreamtokError:
        raise
    except Exception as error:
        raise damaged(file, printable(f"it cannot be decoded ({error})")) from error


def _write(file: File, documents: Iterator[Documents], folder: Path) -> None:
    dtype, num_tokens, head = "|u1", 0, b""
    crcs: dict[str, int] = {}
    as_before: dict[str, str] = {}
    with ExitStack() as stack:
        files = {n: stack.enter_context(open(folder / n, "wb")) for n in ("tokens", "ends", "mask")}
        for some in documents:
            if len(some.tokens):
                if num_tokens and some.tokens.dtype.str != dtype:
                    raise DataError(f"{file.url} holds tokens of several dtypes. Use one.")
                dtype = some.tokens.dtype.str
                head = (head + some.tokens[:HEAD_BYTES].tobytes())[:HEAD_BYTES]
            ends = (num_tokens + np.cumsum(some.lengths)).astype("<i8")
            for name, values in zip(files, (some.tokens, ends, some.mask), strict=True):
                if values is not None:
                    files[name].write(data := np.ascontiguousarray(values).data)
                    crcs[name] = zlib.crc32(data, crcs.get(name, 0))
            num_tokens += len(some.tokens)
            as_before.update(some.as_before)
    facts = {"dtype": dtype, "signature": zlib.crc32(head), "crcs": crcs, "as_before": as_before}
    (folder / "facts.json").write_text(json.dumps(facts))
