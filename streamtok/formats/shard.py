"""The seam between formats and everything above them: a shard turns token spans into reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from streamtok.storage import File, Read, Session


@dataclass(frozen=True)
class OpenOptions:
    """What the user told `open_corpus` about the files."""

    dtype: np.dtype[Any] | None = None
    column: str | None = None
    mask: str | Literal[False] | None = None
    cache_dir: Path | None = None
    check_dtype: bool = True


class DocumentIndex(Protocol):
    """A shard's stored document boundaries, read a piece at a time."""

    @property
    def num_documents(self) -> int: ...

    async def ends(self, session: Session, first: int, stop: int) -> NDArray[np.int64]:
        """Return where documents `first` to `stop` end, in tokens from the start of the shard.

        Ends never decrease, an empty document repeats the one before, and the shard's last end
        is its `num_tokens`. An index that says otherwise raises `DataError`.
        """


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
    reads_index: ClassVar[bool] = False
    """Whether working out its reads may itself take a read."""

    @property
    def has_mask(self) -> bool:
        return False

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

    def __repr__(self) -> str:
        return f"Shard({self.url!r}, {self.format}, {self.num_tokens:,} {self.dtype} tokens)"


@dataclass(frozen=True, slots=True)
class StoredArray:
    """Values lying back to back in a file, from `offset_bytes` on."""

    file: File
    dtype: np.dtype[Any]
    """As stored, byte order included."""
    offset_bytes: int = 0

    def read_into(self, start: int, out: NDArray[Any]) -> Read:
        """Read values from `start` straight into `out`, or through a copy if its dtype differs."""
        offset = self.offset_bytes + start * self.dtype.itemsize
        if out.dtype == self.dtype:
            return Read(self.file, offset, out.view(np.uint8).data)
        stored = np.empty(len(out), self.dtype)
        convert = partial(np.copyto, out, stored, casting="unsafe")
        return Read(self.file, offset, stored.view(np.uint8).data, convert)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ContiguousShard(Shard):
    """A shard whose tokens, and mask if it has one, each lie in one piece."""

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
