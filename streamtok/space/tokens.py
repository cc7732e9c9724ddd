"""One token space over shards in a fixed order, and the runs of it that are muted."""

import base64
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.errors import DataError
from streamtok.formats import Shard
from streamtok.limits import checked_int
from streamtok.order import Indices
from streamtok.space.tables import files_digest
from streamtok.storage import Read, Session, with_session

Channel: TypeAlias = Literal["tokens", "mask"]
"""Something a corpus has one of for each token."""

Space = TypeVar("Space", bound="TokenSpace")
_READ_TOKENS = 1 << 20


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the narrowest integer type that holds all of these."""
    dtype = np.result_type(*set(dtypes))
    return dtype if dtype.kind in "iu" else np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Muted:
    """Runs of tokens that rise and do not touch, in a corpus as it was opened."""

    starts: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    stops: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def adding(self, starts: Indices, stops: Indices) -> "Muted":
        """
        >>> Muted().adding(np.array([7, 0, 2, 5]), np.array([9, 2, 4, 5]))
        Muted(starts=array([0, 7]), stops=array([4, 9]))
        """
        is_filled = starts < stops
        starts = np.sort(np.r_[self.starts, starts[is_filled]])
        stops = np.sort(np.r_[self.stops, stops[is_filled]])
        touching = np.flatnonzero(starts[1:] <= stops[:-1])
        return Muted(np.delete(starts, touching + 1), np.delete(stops, touching))

    def between(self, start: int, stop: int) -> list[slice]:
        """Return those of some tokens that are muted, counted from `start`."""
        near = slice(self.stops.searchsorted(start, "right"), self.starts.searchsorted(stop))
        runs = np.c_[self.starts[near], self.stops[near]].clip(start, stop) - start
        return [slice(*run) for run in runs.tolist()]

    def first_lacking(self, other: "Muted") -> int | None:
        """Return the first token that is muted in `other` and not here."""
        holders = self.starts.searchsorted(other.starts, "right")
        muted_until = np.maximum(np.r_[0, self.stops][holders], other.starts)
        lacking: Indices = muted_until[muted_until < other.stops]
        return lacking.item(0) if len(lacking) else None

    @cached_property
    def record(self) -> str:
        """Gaps and lengths in turn, as little-endian int64, a byte of all of them at a time."""
        steps = np.diff(np.c_[self.starts, self.stops].ravel(), prepend=0).astype("<i8")
        planes = steps.view(np.uint8).reshape(-1, 8).T
        return base64.b64encode(zlib.compress(planes.tobytes())).decode()

    @classmethod
    def from_record(cls, record: str) -> "Muted":
        planes = np.frombuffer(zlib.decompress(base64.b64decode(record)), np.uint8).reshape(8, -1)
        edges = planes.T.copy().view("<i8").cumsum()
        return cls(edges[0::2], edges[1::2])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Part(Shard):
    """A shard whose tokens are some of another corpus's."""

    whole: "TokenSpace"
    bits: NDArray[np.uint8] | None = None
    """If it is a selection of whole documents in stored order: a bit for each of `whole`'s."""
    file_starts: NDArray[np.int64] | None = None
    """In a selection, where each file's tokens start, then the last's end."""
    is_read_in_place: bool = False
    """Whether the engine reads the blocks of `whole`. If not, it keeps copies without the gaps."""

    def runs(self, start: int, stop: int) -> NDArray[np.int64]:
        """Return the start and stop in `whole` of each part of these tokens."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TokenSpace:
    """The part of a `Corpus` that knows nothing of documents, and that they are found in."""

    shards: tuple[Shard, ...]
    num_tokens: int
    dtype: np.dtype[Any]
    eos_id: int | None = None
    bos_id: int | None = None
    vocab_size: int | None = None
    cache_dir: Path | None = None
    fingerprint: dict[str, Any] = field(default_factory=dict)
    tokenizers: tuple[tuple[str, dict[str, Any]], ...] = ()
    """The tokenizers that its manifests record, each with a shard that it made."""
    first_token: int = 0
    """Where in its first shard a slice of a corpus starts."""
    muted: Muted | None = None
    """What `mute` has taken out of the loss. A corpus of parts has that of their whole."""

    def __len__(self) -> int:
        return self.num_tokens

    def __repr__(self) -> str:
        return f"Corpus({self.num_tokens:,} {self.dtype} tokens in {len(self.shards):,} shards)"

    def __getitem__(self, tokens: slice) -> Self:
        if not isinstance(tokens, slice) or tokens.step not in (None, 1):
            raise TypeError("Slice a corpus with no step, or get its tokens with corpus.read().")
        kept = range(self.num_tokens)[tokens]
        if len(kept) == self.num_tokens:
            return self
        first = min(bisect_right(self.shard_starts, kept.start), len(self.shards)) - 1
        stop = max(first + 1, bisect_left(self.shard_starts, kept.start + len(kept)))
        start = self.slice_start + kept.start
        return replace(
            self,
            shards=self.shards[first:stop],
            num_tokens=len(kept),
            first_token=kept.start - self.shard_starts[first],
            fingerprint=self.fingerprint | {"slice": [start, start + len(kept)]},
        )

    @property
    def slice_start(self) -> int:
        """Where it starts in the corpus that it is a slice of, or 0."""
        return int(self.fingerprint.get("slice", [0])[0])

    @property
    def part(self) -> Part | None:
        """Its first shard, if it is made from another corpus. Then they are all parts of that."""
        return shard if isinstance(shard := self.shards[0], Part) else None

    @cached_property
    def shard_starts(self) -> list[int]:
        """Where each shard starts, then where the last ends. In a slice these may lie outside."""
        sizes = (shard.num_tokens for shard in self.shards)
        return list(accumulate(sizes, initial=-self.first_token))

    @cached_property
    def file_starts(self) -> NDArray[np.int64]:
        """Like `shard_starts`, but of the files behind a selection too."""
        if self.part and self.part.file_starts is not None:
            return self.part.file_starts - self.first_token
        return np.array(self.shard_starts)

    @cached_property
    def has_mask(self) -> bool:
        """Whether some tokens may be left out of the loss."""
        return self.muted is not None or any(shard.has_mask for shard in self.shards)

    @cached_property
    def stores_mask(self) -> bool:
        """Whether the files say which tokens to train on."""
        return any(shard.stores_mask for shard in self.shards)

    @cached_property
    def has_index(self) -> bool:
        """Whether any of the files record where their documents end."""
        return any(shard.num_tokens and shard.documents is not None for shard in self.shards)

    @cached_property
    def is_fully_indexed(self) -> bool:
        return all(shard.documents is not None for shard in self.shards if shard.num_tokens)

    @cached_property
    def cache_key(self) -> str | None:
        """Text that changes whenever the tokens or documents do, or None if nothing is sure to."""
        view = (self.first_token, self.num_tokens, self.eos_id, self.bos_id)
        if self.part:
            made = (self.fingerprint["sample"], [shard.signature for shard in self.shards])
            return self.part.whole.cache_key and repr((self.part.whole.cache_key, view, made))
        files = files_digest(self.shards)
        return files and repr((files, view, self.fingerprint["sample"]))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return tokens `start` to `stop`, in the corpus's dtype, whichever shards hold them."""
        start = checked_int("start", start, 0, self.num_tokens)
        stop = checked_int("stop", stop, start, self.num_tokens)
        return with_session(lambda session: self.fetch(session, start, stop))

    async def fetch(
        self, session: Session, start: int, stop: int, channel: Channel = "tokens"
    ) -> NDArray[Any]:
        """Like `read`, for code that has a session."""
        out = np.empty(stop - start, self.dtype if channel == "tokens" else np.uint8)
        reads: list[Read] = []
        for done in range(0, len(out), _READ_TOKENS):
            part = out[done : done + _READ_TOKENS]
            reads += await self.reads(session, channel, start + done, part)
        await session.fill(reads)
        if channel == "tokens" and len(impossible := self.impossible_ids(out)):
            raise self.impossible_id_error(start + int(impossible[0]), int(out[impossible[0]]))
        return out

    async def reads(
        self, session: Session, channel: Channel, start: int, out: NDArray[Any]
    ) -> list[Read]:
        """Return the reads that fill `out` with one channel, from token `start` on."""
        stop = start + len(out)
        assert 0 <= start <= stop <= self.num_tokens
        reads: list[Read] = []
        for shard, offset, piece in self.pieces(start, stop):
            shard_reads = shard.token_reads if channel == "tokens" else shard.mask_reads
            reads += await shard_reads(session, offset, out[piece])
        if channel == "mask" and (muted := self.muted_between(start, stop)):
            await session.fill(reads)
            for run in muted:
                out[run] = 0
            return []
        return reads

    def muted_between(self, start: int, stop: int) -> list[slice]:
        """Return which of these tokens to take out of its shards' masks, counted from `start`."""
        if self.muted is None or self.part:  # Parts read their masks through their whole.
            return []
        return self.muted.between(self.slice_start + start, self.slice_start + stop)

    def origin(self, token: int) -> tuple[Shard, int]:
        """Return the shard that holds a token, and the token's offset in it."""
        index = bisect_right(self.shard_starts, token) - 1
        return self.shards[index], token - self.shard_starts[index]

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Shard, int, slice]]:
        """Cut tokens at the shards. Yield each shard, the offset in it, and which tokens it has."""
        done = 0
        while start + done < stop:
            shard, offset = self.origin(start + done)
            first, done = done, min(stop - start, done + shard.num_tokens - offset)
            yield shard, offset, slice(first, done)

    def runs_in_whole(self, start: int, stop: int) -> NDArray[np.int64]:
        """For a corpus of parts, return where each stretch of these tokens starts and stops."""
        runs = [np.empty((0, 2), np.int64)]
        for shard, offset, piece in self.pieces(start, stop):
            runs.append(cast(Part, shard).runs(offset, offset + piece.stop - piece.start))
        return np.concatenate(runs)

    def impossible_ids(self, tokens: NDArray[Any]) -> NDArray[np.intp]:
        """Return the indices of the ids outside the vocabulary, if its size is known."""
        size = self.vocab_size
        if size is None or (tokens.min(initial=0) >= 0 and tokens.max(initial=0) < size):
            return np.empty(0, np.intp)
        return np.flatnonzero((tokens < 0) | (tokens >= size))

    def impossible_id_error(self, token: int, token_id: int) -> DataError:
        if self.part:
            in_whole = self.runs_in_whole(token, token + 1).item(0)
            return self.part.whole.impossible_id_error(in_whole, token_id)
        shard, offset = self.origin(token)
        return DataError(
            f"{shard.url} holds the id {token_id} at token offset {offset}, outside "
            f"vocab_size={self.vocab_size}. Check that it was written as {shard.dtype}, and with "
            "the tokenizer you expect."
        )


def stored_corpus(corpus: Space) -> Space:
    """Return the corpus whose shards are the files behind this one."""
    return stored_corpus(cast(Space, corpus.part.whole)) if corpus.part else corpus


def stored_spans(corpus: TokenSpace, start: int, stop: int) -> list[tuple[int, int]]:
    """Return where these tokens start and stop in `stored_corpus(corpus)`, cut at its shards."""
    if not corpus.part:
        return [(start + cut.start, start + cut.stop) for *_, cut in corpus.pieces(start, stop)]
    runs = corpus.runs_in_whole(start, stop).tolist()
    return [span for run in runs for span in stored_spans(corpus.part.whole, *run)]


def bits_between(bits: NDArray[np.uint8], first: int, stop: int) -> NDArray[np.bool_]:
    flags = np.unpackbits(bits[first // 8 : -(-stop // 8)], bitorder="little").view(bool)
    return flags[first % 8 :][: stop - first]
