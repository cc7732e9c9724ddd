"""Cuts a stream of tokens into shards. The bytes depend on the documents, not on their batching."""

import hashlib
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats.layout import MAX_SEQUENCE_TOKENS, ShardRecord, shard_file
from streamtok.limits import MAX_SHARDS
from streamtok.writer.draft import Draft
from streamtok.writer.folders import Append

Piece: TypeAlias = tuple[NDArray[Any], NDArray[Any] | None]
"""Tokens, and their mask if there is one."""
Reader: TypeAlias = Callable[[int, int], Piece]
"""Returns tokens `start` to `stop` of what is being added."""

PIECE_TOKENS = 1 << 21
_MEGATRON_CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}
_FAIRSEQ_UINT32 = 9


def reader_of(tokens: NDArray[Any], mask: NDArray[Any] | None = None) -> Reader:
    return lambda start, stop: (tokens[start:stop], None if mask is None else mask[start:stop])


class ShardWriter:
    """Adds shards to a draft, inside a `with` block. Call `finish` to complete the last one."""

    def __init__(self, draft: Draft, shard_tokens: int) -> None:
        self._draft = draft
        self._shard_tokens = shard_tokens
        self._dtype = np.dtype(draft.manifest.dtype).newbyteorder("<")
        self._stack = ExitStack()
        self.num_documents = draft.manifest.num_documents or 0
        self._start_shard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def add_documents(self, lengths: NDArray[np.int64], read: Reader) -> None:
        """Add whole documents. One that does not fit starts a new shard, and is never split."""
        if len(lengths) and lengths.max() > MAX_SEQUENCE_TOKENS:
            raise DataError(
                f"Document {self.num_documents + int(lengths.argmax()):,} has {lengths.max():,} "
                f"tokens, over the limit of {MAX_SEQUENCE_TOKENS:,}. Split it."
            )
        ends = np.cumsum(lengths)
        first = start = 0
        while first < len(lengths):
            limit = start + max(0, self._shard_tokens - self._num_tokens)
            if self._num_tokens == 0 and ends[-1] > start:
                limit = max(limit, ends[np.searchsorted(ends, start, "right")])
            # Empty documents always fit, so no shard is ever left without tokens.
            stop = int(np.searchsorted(ends, limit, "right"))
            if stop == first:
                self._close_shard()
                continue
            self._copy(read, start, int(ends[stop - 1]), ends)
            self._lengths.append(lengths[first:stop].astype("<i4"))
            first, start = stop, int(ends[stop - 1])
        self.num_documents += len(lengths)

    def add_tokens(self, num_tokens: int, read: Reader) -> None:
        """Add tokens that have no document boundaries, filling each shard exactly."""
        if num_tokens > MAX_SHARDS * self._shard_tokens:
            raise ValueError(f"That would make over {MAX_SHARDS:,} shards. Raise shard_tokens.")
        for start in range(0, num_tokens, self._shard_tokens):
            self._copy(read, start, min(num_tokens, start + self._shard_tokens), None)
            self._close_shard()

    def finish(self) -> None:
        if self._num_tokens:
            self._close_shard()

    def _start_shard(self) -> None:
        self._files: dict[str, _CheckedFile] = {}
        self._lengths: list[NDArray[np.int32]] = []
        self._num_tokens = 0
        self._highest_id = 0

    def _copy(self, read: Reader, start: int, stop: int, ends: NDArray[np.int64] | None) -> None:
        limits = np.iinfo(self._dtype)
        for at in range(start, stop, PIECE_TOKENS):
            tokens, mask = read(at, min(stop, at + PIECE_TOKENS))
            lowest, highest = int(tokens.min()), int(tokens.max())
            if lowest < 0 or highest > limits.max:
                index = int(tokens.argmin() if lowest < 0 else tokens.argmax())
                raise self._impossible_id(int(tokens[index]), at + index, ends)
            self._highest_id = max(self._highest_id, highest)
            self._write("bin", tokens.astype(self._dtype, copy=False).tobytes())
            if mask is not None:
                self._write("mask", (mask != 0).tobytes())
        self._num_tokens += stop - start

    def _impossible_id(self, id: int, offset: int, ends: NDArray[np.int64] | None) -> DataError:
        where = f"Token {offset:,} is"
        if ends is not None:
            document = self.num_documents + int(np.searchsorted(ends, offset, "right"))
            where = f"Document {document:,} holds"
        if id < 0:
            return DataError(
                f"{where} the id {id}, but ids are never negative. To leave tokens out of the "
                "loss, pass each document as a (tokens, mask) pair."
            )
        wider = "uint32" if id < 1 << 32 else "int64"
        return DataError(
            f"{where} the id {id}, which does not fit in {self._dtype.name}. Use a wider dtype, "
            f'such as "{wider}".'
        )

    def _write(self, kind: str, data: bytes) -> None:
        name = shard_file(self._draft.manifest.name, len(self._draft.manifest.shards), kind)
        if name not in self._files:
            self._files[name] = _CheckedFile(self._stack.enter_context(self._draft.create(name)))
        self._files[name].write(data)

    def _close_shard(self) -> None:
        if self._lengths:
            lengths = np.concatenate(self._lengths)
        else:
            starts = np.arange(0, self._num_tokens, MAX_SEQUENCE_TOKENS)
            lengths = np.diff(starts, append=self._num_tokens).astype("<i4")
        for data in _megatron_index(lengths, self._dtype, self._highest_id):
            self._write("idx", data)
        self._stack.close()
        files = {name: self._files[name].describe() for name in sorted(self._files)}
        num_documents = len(lengths) if self._lengths else None
        self._draft.add(ShardRecord(self._num_tokens, num_documents, files))
        self._start_shard()


class _CheckedFile:
    def __init__(self, append: Append) -> None:
        self._append = append
        self._hash = hashlib.sha256()
        self._size = 0

    def write(self, data: bytes) -> None:
        self._append(data)
        self._hash.update(data)
        self._size += len(data)

    def describe(self) -> dict[str, Any]:
        return {"bytes": self._size, "sha256": self._hash.hexdigest()}


def _megatron_index(
    lengths: NDArray[np.int32], dtype: np.dtype[Any], highest_id: int
) -> Iterator[bytes]:
    """Yield the index of a shard that has one sequence for each document."""
    # Megatron has no uint32. Below 2**31 int32 has the same bytes; above, use a code it refuses.
    as_uint32 = _MEGATRON_CODES["int32"] if highest_id < 1 << 31 else _FAIRSEQ_UINT32
    code = _MEGATRON_CODES.get(dtype.name, as_uint32)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(lengths) + 1)
    yield header + lengths.tobytes()
    yield ((np.cumsum(lengths, dtype=np.int64) - lengths) * dtype.itemsize).astype("<i8").tobytes()
    yield np.arange(len(lengths) + 1, dtype="<i8").tobytes()
