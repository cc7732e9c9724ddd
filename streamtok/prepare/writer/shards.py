"""Cuts a stream of tokens into shards. The bytes depend on the documents, not on their batching."""

import hashlib
import struct
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats import layout
from streamtok.formats.layout import MAX_SEQUENCE_TOKENS, SPAN_BYTES, Manifest, ShardRecord
from streamtok.limits import MAX_SHARDS
from streamtok.prepare.writer.folders import Append
from streamtok.storage.sealed import checksums_of

Chunk: TypeAlias = tuple[NDArray[Any], NDArray[Any] | None]
"""Tokens, and their mask if there is one."""
Reader: TypeAlias = Callable[[int, int], Chunk]
"""Returns tokens `start` to `stop` of what is being added."""
Create: TypeAlias = Callable[[str], AbstractContextManager[Append]]
Columns: TypeAlias = Mapping[str, Any]
"""For each name, a list or an array of one value for each document."""

CHUNK_TOKENS = 1 << 24
"""Large, since each read of a corpus that is being copied opens a connection."""
_MEGATRON_CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}
_FAIRSEQ_UINT32 = 9
_PAIRS = "Pairs need two documents each, chosen and then rejected, with masks of their answers."


def check_num_shards(count: int) -> None:
    if count > MAX_SHARDS:
        raise DataError(f"That makes over {MAX_SHARDS:,} shards. Raise shard_tokens.")


def reader_of(tokens: NDArray[Any], mask: NDArray[Any] | None = None) -> Reader:
    return lambda start, stop: (tokens[start:stop], None if mask is None else mask[start:stop])


class ShardWriter(ExitStack):
    """Adds shards to those of a manifest, inside a `with` block.

    Attributes:
        shards: Those that are complete. Call `close_shard` to complete the last.
        num_documents: How many documents have been added, those of the first shards included.
    """

    def __init__(self, manifest: Manifest, shard_tokens: int, create: Create) -> None:
        super().__init__()
        self.shards = [*manifest.shards]
        self.num_documents = self.num_stored
        self._name = manifest.name
        self._together = 2 if manifest.pairs else 1
        self._shard_tokens = shard_tokens
        self._create = create
        self._dtype = np.dtype(manifest.dtype).newbyteorder("<")
        self._start_shard()

    @property
    def num_stored(self) -> int:
        """How many documents the complete shards hold."""
        return sum(shard.num_documents or 0 for shard in self.shards)

    def add(self, lengths: NDArray[np.int64], read: Reader, columns: Columns) -> None:
        """Add whole documents. One that does not fit starts a new shard, and is never split."""
        if lengths.max(initial=0) > MAX_SEQUENCE_TOKENS:
            number = self.num_documents + int(lengths.argmax())
            raise DataError(f"Document {number:,} has too many tokens for an index. Split it.")
        together = self._together
        if len(lengths) % together:
            raise DataError(_PAIRS)
        ends = np.cumsum(lengths)
        cuts = ends[together - 1 :: together]  # Where a shard may end: never inside a pair.
        first = start = 0
        while first < len(lengths):
            limit = start + max(0, self._shard_tokens - self._num_tokens)
            if self._num_tokens == 0 and ends[-1] > start:  # A new shard takes one of any length.
                limit = max(limit, cuts[np.searchsorted(cuts, start, "right")])
            # Empty documents always fit, so they never start a shard.
            stop = together * int(np.searchsorted(cuts, limit, "right"))
            if stop == first:
                self.close_shard()
                continue
            self._copy(read, start, int(ends[stop - 1]), ends)
            self._lengths.append(lengths[first:stop].astype("<i4"))
            for name, values in columns.items():
                self._add_values(name, values[first:stop])
            first, start = stop, int(ends[stop - 1])
        self.num_documents += len(lengths)

    def add_tokens(self, num_tokens: int, read: Reader) -> None:
        """Add tokens that have no document boundaries, filling each shard exactly."""
        if self._together > 1:
            raise DataError(_PAIRS)
        check_num_shards(-(-num_tokens // self._shard_tokens))
        for start in range(0, num_tokens, self._shard_tokens):
            self._copy(read, start, min(num_tokens, start + self._shard_tokens), None)
            self.close_shard()

    def close_shard(self) -> None:
        """Complete the shard that is being written, if there is one."""
        if self._lengths:
            lengths = np.concatenate(self._lengths)
        elif self._num_tokens:
            starts = np.arange(0, self._num_tokens, MAX_SEQUENCE_TOKENS)
            lengths = np.diff(starts, append=self._num_tokens).astype("<i4")
        else:
            return
        check_num_shards(len(self.shards) + 1)
        self._write("bin", b"")
        self._write_index(lengths)
        columns = []
        for name, (encoded, kinds) in self._columns.items():
            line = b"[%b]\n" % b",".join(encoded)
            self._write("columns", line)
            columns.append({"name": name, "bytes": len(line), "kinds": sorted(kinds)})
        for file in [self._files[kind] for kind in layout.SHARD_KINDS if kind in self._files]:
            self._write("crc", file.table())
        self.close()
        files = {file.name: file.record() for _, file in sorted(self._files.items())}
        num_documents = len(lengths) if self._lengths else None
        trained = self._num_trained if "mask" in self._files else None
        self.shards.append(ShardRecord(self._num_tokens, num_documents, files, trained, columns))
        self._start_shard()

    def _start_shard(self) -> None:
        self._files: dict[str, _CheckedFile] = {}
        self._lengths: list[NDArray[np.int32]] = []
        self._columns: dict[str, tuple[list[bytes], set[str]]] = {}
        self._num_tokens = self._num_trained = self._highest_id = 0

    def _write_index(self, lengths: NDArray[np.int32]) -> None:
        # Megatron has no uint32. Below 2**31 int32 has the same bytes; above, a code it refuses.
        as_uint32 = _MEGATRON_CODES["int32"] if self._highest_id < 1 << 31 else _FAIRSEQ_UINT32
        code = _MEGATRON_CODES.get(self._dtype.name, as_uint32)
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(lengths) + 1)
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * self._dtype.itemsize
        self._write("idx", header + lengths.tobytes() + offsets.astype("<i8").tobytes())
        self._write("idx", np.arange(len(lengths) + 1, dtype="<i8").tobytes())

    def _add_values(self, name: str, values: Any) -> None:
        try:
            data, kinds = layout.encode_values(values)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The field {name!r} cannot be kept: {error}. Convert it to one of JSON's types."
            ) from error
        encoded, known_kinds = self._columns.setdefault(name, ([], set()))
        encoded.append(data)
        known_kinds |= kinds

    def _copy(self, read: Reader, start: int, stop: int, ends: NDArray[np.int64] | None) -> None:
        limits = np.iinfo(self._dtype)
        for at in range(start, stop, CHUNK_TOKENS):
            tokens, mask = read(at, min(stop, at + CHUNK_TOKENS))
            lowest = int(tokens.min()) if tokens.dtype.kind == "i" else 0
            highest = int(tokens.max())
            if lowest < 0 or highest > limits.max:
                index = int(tokens.argmin() if lowest < 0 else tokens.argmax())
                raise self._impossible_id(int(tokens[index]), at + index, ends)
            self._highest_id = max(self._highest_id, highest)
            self._write("bin", tokens.astype(self._dtype).view(np.uint8).data)
            if mask is not None:
                trained = mask != 0
                self._write("mask", trained.view(np.uint8).data)
                self._num_trained += int(np.count_nonzero(trained))
            elif self._together > 1:
                raise DataError(_PAIRS)
        self._num_tokens += stop - start

    def _impossible_id(self, id: int, offset: int, ends: NDArray[np.int64] | None) -> DataError:
        where = f"Token {offset:,} is"
        if ends is not None:
            document = self.num_documents + int(np.searchsorted(ends, offset, "right"))
            where = f"Document {document:,} holds"
        return DataError(
            f"{where} the id {id}, which does not fit in {self._dtype.name}. Use a wider dtype. "
            "Ids are never negative: to leave tokens out of the loss, pass (tokens, mask) tuples."
        )

    def _write(self, kind: str, data: bytes | memoryview) -> None:
        if kind not in self._files:
            name = layout.shard_file(self._name, len(self.shards), kind)
            self._files[kind] = _CheckedFile(name, self.enter_context(self._create(name)))
        self._files[kind].write(data)


class _CheckedFile:
    def __init__(self, name: str, append: Append) -> None:
        self.name, self._append = name, append
        self._hash = hashlib.sha256()
        self._size = 0
        self._checksums: list[NDArray[np.uint32]] = []
        self._open_span = b""

    def write(self, data: bytes | memoryview) -> None:
        self._append(data)
        self._hash.update(data)
        self._size += len(data)
        unchecked = memoryview(self._open_span + data)
        whole = len(unchecked) - len(unchecked) % SPAN_BYTES
        self._checksums.append(checksums_of(unchecked[:whole]))
        self._open_span = bytes(unchecked[whole:])

    def table(self) -> bytes:
        key = layout.checksum_key(self._hash.hexdigest())
        checksums = np.concatenate([*self._checksums, checksums_of(memoryview(self._open_span))])
        return (checksums ^ np.uint32(key)).astype("<u4").tobytes()

    def record(self) -> dict[str, Any]:
        return {"bytes": self._size, "sha256": self._hash.hexdigest()}
