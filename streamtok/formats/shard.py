"""The seam between formats and everything above them: a shard turns token spans into reads."""

import io
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamtok.core import Problem, Samples
from streamtok.errors import DataError
from streamtok.storage import File, Read, Session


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(ABC):
    """One file or object holding tokens. Shards pickle and hold no connection."""

    url: str
    """Its path or URL, without credentials."""
    format: str
    dtype: np.dtype[Any]
    """The type of its tokens, in this machine's byte order."""
    num_tokens: int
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

    @property
    def has_mask(self) -> bool:
        return False

    @property
    def stores_mask(self) -> bool:
        """Whether its mask is part of the data, and not one that only leaves out filling."""
        return self.has_mask

    @property
    def checks_reads(self) -> bool:
        """Whether each read is compared with checksums that were written with the data."""
        return False

    @property
    def content_key(self) -> object | None:
        """A value that changes whenever its content does, or None if only its files can tell."""
        return None

    def source_files(self) -> list[File]:
        """Return the files that it was opened from, sidecars included."""
        files: list[File] = []

        # Pickling visits all that a shard refers to, so no format can forget to name a sidecar.
        class Collector(pickle.Pickler):
            def persistent_id(self, item: object) -> str | None:
                if not isinstance(item, File):
                    return None
                files.append(item)
                return item.path

        Collector(io.BytesIO()).dump(self)
        return [*dict.fromkeys(files)]

    def file_checksums(self) -> dict[File, str]:
        """Return the SHA-256 that each of its files was written with, where that is recorded."""
        return {}

    def part_checksums(self) -> dict[str, str]:
        """Return what checksums it has of all its "tokens", "mask" and "ends". States keep them."""
        return {}

    def version_1_arguments(self) -> dict[str, str]:
        """Return the arguments that read it as it was read for states of version 1, if any."""
        return {}

    @abstractmethod
    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        """Return the reads that fill `out`, of any wide enough dtype, with tokens from `start`.

        The session is for formats that must consult an index first.
        """

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        """Return the reads that fill `out` with a byte per token: not 0 if it is trained on."""
        return [Read.computed(partial(out.fill, 1))]

    async def document_starts(
        self, session: Session, start: int, tokens: NDArray[Any]
    ) -> NDArray[np.int64]:
        """Given its tokens from `start` on, say which begin a document. Only if `finds_starts`."""
        raise NotImplementedError

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        """Return None if these tokens can only be had through `token_reads`."""
        return None

    def damage(self, problem: Problem, token: int) -> DataError:
        """Word what the core found wrong with bytes from `in_place`."""
        return DataError(f"{self.url} is damaged near token {token:,}. Copy it again.")

    def __repr__(self) -> str:
        return f"Shard({self.url!r}, {self.format}, {self.num_tokens:,} {self.dtype} tokens)"


@dataclass(frozen=True, slots=True)
class StoredArray:
    """Values lying back to back in a file, from `offset_bytes` on."""

    file: File
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    offset_bytes: int = 0

    def between(self, start: int, stop: int) -> Stored:
        size = self.dtype.itemsize
        return Stored(self.file, self.offset_bytes + start * size, self.offset_bytes + stop * size)

    def read_into(self, start: int, out: NDArray[Any]) -> Read:
        """Read values from `start` straight into `out`, or through a copy if its dtype differs."""
        offset = self.offset_bytes + start * self.dtype.itemsize
        if out.dtype == self.dtype:
            return Read(self.file, offset, out.view(np.uint8).data)
        stored = np.empty(len(out), self.dtype)
        convert = partial(np.copyto, out, stored, casting="unsafe")
        return Read(self.file, offset, stored.view(np.uint8).data, convert)


class StoredLabels(StoredArray):
    """Labels, read as a mask: they are negative where there is no loss."""

    def read_into(self, start: int, out: NDArray[Any]) -> Read:
        stored = np.empty(len(out), self.dtype)
        read = super().read_into(start, stored)
        return read._replace(decode=lambda: np.greater_equal(stored, 0, out=out))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ContiguousShard(Shard):
    """A shard whose tokens, and mask if it has one, each lie side by side."""

    tokens: StoredArray
    mask: StoredArray | None = None

    @property
    def has_mask(self) -> bool:
        return self.mask is not None

    async def token_reads(self, session: Session, start: int, out: NDArray[Any]) -> Sequence[Read]:
        return [self.tokens.read_into(start, out)]

    async def mask_reads(
        self, session: Session, start: int, out: NDArray[np.uint8]
    ) -> Sequence[Read]:
        if self.mask is None:
            return await super().mask_reads(session, start, out)
        return [self.mask.read_into(start, out)]

    async def in_place(self, session: Session, start: int, stop: int) -> InPlace | None:
        if self.tokens.dtype != self.dtype or (self.mask and self.mask.dtype.itemsize > 1):
            return None
        mask = None if self.mask is None else self.mask.between(start, stop)
        return InPlace(self.tokens.between(start, stop), mask)
