"""Short runs of tokens from all over a corpus, by which it is checked and later recognised.

Where they lie follows from the files' headers. But the files' sizes nearly tell, so a bucket is
asked for the bytes around each likely place while the headers are still on their way.
"""

from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streamtok.concurrency import map_concurrently
from streamtok.errors import StorageError
from streamtok.formats import Shard
from streamtok.formats.base import contiguous
from streamtok.formats.shard import ContiguousShard
from streamtok.space.tokens import TokenSpace
from streamtok.storage import File, Read, Session

# Checkpoints depend on these two.
_SAMPLES = 32
_SAMPLE_TOKENS = 512

_GUESS_BYTES = 12 << 10  # A sample of the widest tokens, and as much on each side for headers.
_SIDECARS = (
    ".idx",
    ".mask",
    ".columns",
    ".crc",
    ".index",
    ".loss",
    ".metadata",
    ".csv.gz",
    ".json",
)
_NOT_BACK_TO_BACK = (".parquet", ".arrow", ".mds", ".zstd")


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: defaultdict[str, list[tuple[int, bytearray]]] = defaultdict(list)

    async def read_ahead(self, files: list[File]) -> None:
        """Guess that these files are tokens and little else. A wrong guess only costs time."""
        files = [file for file in files if file.size and not file.name.endswith(_SIDECARS)]
        if any(file.name.endswith(_NOT_BACK_TO_BACK) for file in files):
            return
        edges = list(accumulate((file.size for file in files), initial=0))
        ranges = []
        for start in _spread(edges[-1], _GUESS_BYTES):
            stop = start + _GUESS_BYTES
            for nth in range(bisect_right(edges, start) - 1, len(files)):
                file, at = files[nth], edges[nth]
                if at >= stop:
                    break
                if not file.store.is_local:
                    ranges.append((file, max(0, start - at), min(file.size, stop - at)))
        if len(ranges) <= 4 * _SAMPLES:
            with suppress(StorageError):  # If that file is a shard, reading it will fail again.
                fetched = await self._session.read_many(ranges)
                for (file, start, _), data in zip(ranges, fetched, strict=True):
                    self._held[file.url].append((start, data))

    async def take(self, corpus: TokenSpace) -> dict[int, NDArray[Any]]:
        """Return the samples, evenly spread from the first token to the last, by their offset."""
        corpus = replace(corpus, shards=tuple(map(_unchecked, corpus.shards)))
        length = min(corpus.num_tokens, _SAMPLE_TOKENS)
        samples = {at: np.empty(length, corpus.dtype) for at in _spread(corpus.num_tokens, length)}
        reads = await map_concurrently(
            lambda start: corpus.reads(self._session, "tokens", start, samples[start]),
            samples,
            at_once=_SAMPLES,
        )
        await self._session.fill([self._unless_held(read) for group in reads for read in group])
        return samples

    def _unless_held(self, read: Read) -> Read:
        for start, data in self._held[read.file.url] if read.file else ():
            at, size = read.offset - start, read.buffer.nbytes
            if 0 <= at <= len(data) - size:
                read.buffer.cast("B")[:] = data[at : at + size]
                return Read.computed(read.decode or (lambda: None))
        return read


def _unchecked(shard: Shard) -> Shard:
    """Checksums would take two more round trips, and no sample is trained on."""
    if shard.checks_reads:
        return contiguous(shard.format, cast(ContiguousShard, shard).tokens, shard.num_tokens, b"")
    return shard


def _spread(size: int, length: int) -> list[int]:
    return sorted({max(0, size - length) * i // (_SAMPLES - 1) for i in range(_SAMPLES)})
