"""The seam between formats and everything above them: a shard turns token spans into reads."""

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Problem, Samples
from streamtok.errors import DataError
from streamtok.order.permutation import derive, key_from
from streamtok.storage import File, Read, Session, Store


class _CacheStore(Store):
    def __reduce__(self) -> Any:
        return "CACHE"  # So that it is still itself after pickling.


CACHE = _CacheStore(patience_s=0)  # What cannot be read is built again, so nothing is waited for.
BYTE = np.dtype(np.uint8)


class DocumentIndex(Protocol):
    """A shard's stored document boundaries, read a few at a time."""

    @property
    def num_documents(self) -> int: ...

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        """Return where documents `first` to `stop` end, in tokens from the start of the shard.

        Ends never decrease, an empty document repeats the one before, and the shard's last end
        is its `num_tokens`. An index that says otherwise raises `DataError`.
        """


class Stored(NamedTuple):
    """Bytes of a file. The other fields are those of `core.Values`."""

    file: File
    start: int
    stop: int
    skip: int = 0
    sums: Any = None
    sum_bytes: int = 0


class InPlace(NamedTuple):
    """Where some tokens can be used as they are stored, with no copy or decoding."""

    tokens: Stored
    mask: Stored | None = None
    samples: Samples | None = None


class Array:
    """A shard's tokens, or its mask. `Shard` says what the other methods are for."""

    __slots__ = ()

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        """Return the reads that fill `out`, of any wide enough dtype, with values from `start`.

        The session is for formats that must consult an index first.
        """
        raise NotImplementedError

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        return None

    def damage(self, token: int) -> DataError | None:
        return None

    def unchecked(self) -> "Array":
        return self


@dataclass(frozen=True, slots=True)
class StoredArray(Array):
    """Values lying back to back in a file, from `offset_bytes` on."""

    file: File
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    offset_bytes: int = 0

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        offset = self.offset_bytes + start * self.dtype.itemsize
        if out.dtype == self.dtype:
            return [Read(self.file, offset, out.view(np.uint8).data)]
        stored = np.empty(len(out), self.dtype)
        convert = partial(np.copyto, out, stored, casting="unsafe")
        return [Read(self.file, offset, stored.view(np.uint8).data, convert)]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        at, size = self.offset_bytes, self.dtype.itemsize
        stored = Stored(self.file, at + start * size, at + stop * size)
        return InPlace(stored) if self.dtype.isnative else None


@dataclass(frozen=True, slots=True)
class AtLeast(Array):
    """A mask made from labels or other wide values: there is loss where they reach `least`."""

    values: "Shard"
    least: int

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        stored = np.empty(len(out), self.values.dtype)
        compare = Read.computed(partial(np.greater_equal, stored, self.least, out=out))
        return [*await self.values.token_reads(session, start, stored), compare]


@dataclass(frozen=True, eq=False)
class Computed(Array):
    """Values that `fill(start, out)` gives. It runs in a thread, and must pickle."""

    fill: Callable[[int, NDArray[Any]], None]

    async def reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return [Read.computed(partial(self.fill, start, out))]


@dataclass(frozen=True, slots=True)
class KeptColumn:
    """One line of a shard's file of columns."""

    text: Array
    start: int
    stop: int
    kinds: frozenset[str]

    async def read(self, session: Session) -> bytes:
        line = np.empty(self.stop - self.start, BYTE)
        await session.fill(await self.text.reads(session, self.start, line))
        return line.tobytes()


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    """One file or object holding tokens. Shards pickle and hold no connection."""

    url: str
    """Its path or URL, without credentials."""
    format: str
    dtype: np.dtype[Any]
    """The type of its tokens, in this machine's byte order."""
    num_tokens: int
    tokens: Array = field(default_factory=Array)
    """A shard that is made of others leaves this out, and has `token_reads` of its own."""
    mask: Array | None = None
    mask_is_filling: bool = False
    columns: Mapping[str, KeptColumn] = field(default_factory=dict)
    """The fields that were kept with its documents."""
    signature: int = 0
    """A checksum of some bytes seen on opening. It tells shards apart but survives a move."""
    documents: DocumentIndex | None = None
    eos_id: int | None = None
    bos_id: int | None = None
    """The ids that end and start its documents, where the files say: the corpus's defaults."""
    dtype_is_given: bool = False
    """Whether its dtype rests on the user's word, since the files do not record it."""
    finds_starts: bool = False
    """Whether it has no index, and yet `document_starts` knows more than its separators say."""
    row_tokens: int | None = None
    """The length of its rows, if they were all packed or padded to one before they were stored."""
    tokenizer: dict[str, Any] | None = None
    """The record of the tokenizer that made it, where the files have one."""
    pairs: bool = False
    """Whether documents 2i and 2i + 1 are the chosen and the rejected side of a pair."""
    num_trained: int | None = None
    """How many tokens its mask marks, where the files say."""
    checks_reads: bool = False
    """Whether each read is compared with checksums that were written with the data."""
    content_key: object | None = None
    """A value that changes whenever its content does, or None if only its files can tell."""
    sha256s: Mapping[File, str] = field(default_factory=dict)
    """The SHA-256 that each of its files was written with, where that is recorded."""
    part_sums: Mapping[str, str] = field(default_factory=dict)
    """What checksums it has of all its "tokens", "mask" and "ends". States keep them."""
    as_before: Mapping[str, str] = field(default_factory=dict)
    """The arguments that read it as it was read for states of version 1, if any."""

    @property
    def is_remote(self) -> bool:
        """Whether its tokens, or those that it was cut from, lie behind a network."""
        return "://" in self.url

    @property
    def has_mask(self) -> bool:
        return self.mask is not None

    @property
    def stores_mask(self) -> bool:
        """Whether its mask is part of the data, and not one that only leaves out filling."""
        return self.has_mask and not self.mask_is_filling

    def source_files(self) -> list[File]:
        """Return the files that it was opened from, sidecars included."""
        files: list[File] = []

        # Pickling visits all that a shard refers to, so no format can forget to name a sidecar.
        class Collector(pickle.Pickler):
            def persistent_id(self, item: object) -> str | None:
                if isinstance(item, File):
                    files.append(item)
                # An array may be a whole corpus, which must not be copied.
                return "seen" if isinstance(item, File | np.ndarray) else None

        Collector(io.BytesIO()).dump(self)
        return [file for file in dict.fromkeys(files) if file.store is not CACHE]

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return await self.tokens.reads(session, start, out)

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        """Return the reads that fill `out` with a byte per token: not 0 if it is trained on."""
        if self.mask is None:
            return [Read.computed(partial(out.fill, 1))]
        return await self.mask.reads(session, start, out)

    async def document_starts(
        self, session: Session, start: int, tokens: NDArray[Any]
    ) -> NDArray[np.int64]:
        """Given its tokens from `start` on, say which begin a document. Only if `finds_starts`."""
        raise NotImplementedError

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        """Return None if these tokens can only be had through `token_reads`."""
        place = await self.tokens.in_place(session, start, stop)
        if place is None or self.mask is None:
            return place
        mask = await self.mask.in_place(session, start, stop)
        return mask and InPlace(place.tokens, mask.tokens, place.samples)

    def damage(self, problem: Problem, token: int) -> DataError:
        """Word what the core found wrong with bytes from `in_place`."""
        array = self.mask if self.mask and problem == Problem.BAD_MASK_SUM else self.tokens
        unknown = DataError(f"{self.url} is damaged near token {token:,}. Copy it again.")
        return array.damage(token) or unknown

    def __repr__(self) -> str:
        return f"Shard({self.url!r}, {self.format}, {self.num_tokens:,} {self.dtype} tokens)"


def tokens_from_array(array: NDArray[Any], start: int, out: NDArray[Any]) -> None:
    np.copyto(out, array[start : start + len(out)], casting="unsafe")


def random_tokens(seed: int, vocab_size: int, start: int, out: NDArray[Any]) -> None:
    noise = derive(key_from("synthetic", seed), np.arange(start, start + len(out)))
    out[:] = ((noise >> np.uint64(32)) * np.uint64(vocab_size)) >> np.uint64(32)
